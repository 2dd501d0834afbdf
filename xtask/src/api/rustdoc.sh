#!/bin/sh
# rustdoc with its JSON output unlocked. Setting the variable for all of Cargo would rebuild every
# crate whose build script watches it.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
