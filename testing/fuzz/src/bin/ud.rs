//! The program of the target `ud`.
#![cfg_attr(fuzzing, no_main)]

rucx_fuzz::program!(ud);
