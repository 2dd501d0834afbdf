//! The program of the target `bootstrap`.
#![cfg_attr(fuzzing, no_main)]

rucx_fuzz::program!(bootstrap);
