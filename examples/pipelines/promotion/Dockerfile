# The image that CI builds and tests in. forge sets BASE to a pinned toolchain, and `docker build` needs one given.
ARG BASE
FROM $BASE
COPY dependency /tmp/dependency
RUN make -s -C /tmp/dependency && install -m 644 /tmp/dependency/libhelper.a /usr/local/lib && rm -r /tmp/dependency
