#!/bin/sh
set -eu
cd "$(dirname "$0")"
cc -c -fPIC runtime.c
cc -shared -o libruntime.so runtime.o
make_deb runtime "$1"
