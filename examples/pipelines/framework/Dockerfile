# The image that the packages are built in. forge sets BASE to a pinned toolchain, and `docker build` needs one given.
ARG BASE
FROM $BASE
COPY make_deb.sh /usr/local/bin/make_deb
