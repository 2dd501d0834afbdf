//! The program of the target `tcp`.
#![cfg_attr(fuzzing, no_main)]

rucx_fuzz::program!(tcp);
