# The image that CI builds and tests in. forge sets BASE to a pinned toolchain, and `docker build` needs one given.
ARG BASE
FROM $BASE
COPY dependency /tmp/dependency
RUN make -s -C /tmp/dependency && install -D -m 644 -t /usr/local/lib /tmp/dependency/libhelper.a && rm -r /tmp/dependency
