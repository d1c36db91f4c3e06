#!/bin/sh
# Packs the library and the header called $1, of the working folder, as the file $2.
set -eu
install -D "lib$1.so" "stage/usr/lib/lib$1.so"
install -D -m 644 "$1.h" "stage/usr/include/$1.h"
mkdir stage/DEBIAN
printf 'Package: %s\nVersion: 1.0\nArchitecture: %s\nMaintainer: The forge project\nDescription: An example\n' \
  "$1" "$(dpkg --print-architecture)" > stage/DEBIAN/control
dpkg-deb --root-owner-group --build stage "$2" >/dev/null
