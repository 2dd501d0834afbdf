//! The program of the target `xfer`.
#![cfg_attr(fuzzing, no_main)]

rucx_fuzz::program!(xfer);
