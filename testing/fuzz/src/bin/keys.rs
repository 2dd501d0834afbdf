//! The program of the target `keys`.
#![cfg_attr(fuzzing, no_main)]

rucx_fuzz::program!(keys);
