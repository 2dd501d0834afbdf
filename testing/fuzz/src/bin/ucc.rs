//! The program of the target `ucc`.
#![cfg_attr(fuzzing, no_main)]

rucx_fuzz::program!(ucc);
