//! The program of the target `ucp`.
#![cfg_attr(fuzzing, no_main)]

rucx_fuzz::program!(ucp);
