#!/bin/sh
# Builds the shim, and prints a folder in which it is libibverbs.so.1.
# The argument is the library to forward to, by default the system's.
set -eu
real=$(realpath "${1:-$(cc -print-file-name=libibverbs.so.1)}")
cd "$(dirname "$0")/../.."
version=$({ echo "$real"; cat testing/verbs-shim/*; } | cksum | cut -d' ' -f1)
folder=$(realpath -m "${CARGO_TARGET_DIR:-target}")/verbs-shim/$version
if [ ! -e "$folder/libibverbs.so.1" ]; then
    mkdir -p "$folder"
    # The shim takes the real library's name, so it depends on that one by its path. The loader
    # then finds there whatever the shim does not define.
    cc -shared -x c /dev/null -Wl,-soname,"$real" -o "$folder/real.$$"
    cc -shared -fPIC -O1 -Wall -Wextra -Werror -fvisibility=hidden -DREAL_LIBRARY="\"$real\"" \
        testing/verbs-shim/*.c -Wl,-soname,libibverbs.so.1,-z,nodelete,-Bsymbolic,--no-as-needed \
        "$folder/real.$$" -o "$folder/shim.$$"
    rm "$folder/real.$$"
    mv "$folder/shim.$$" "$folder/libibverbs.so.1"
fi
echo "$folder"
