#!/bin/sh
# Builds the stand-in, and prints a folder for LD_LIBRARY_PATH in which it is libcuda.so.1.
set -eu
cd "$(dirname "$0")/../.."
cargo build --quiet --package rucx-cuda-stand-in
folder=$(realpath "${CARGO_TARGET_DIR:-target}")/debug/cuda-stand-in
mkdir -p "$folder"
ln -sf ../libcuda_stand_in.so "$folder/libcuda.so.1"
echo "$folder"
