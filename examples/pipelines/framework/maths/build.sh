#!/bin/sh
set -eu
cd "$(dirname "$0")"
cc -c -fPIC maths.c
cc -shared -o libmaths.so maths.o -lruntime
make_deb maths "$1"
