//! The program of the target `addresses`.
#![cfg_attr(fuzzing, no_main)]

rucx_fuzz::program!(addresses);
