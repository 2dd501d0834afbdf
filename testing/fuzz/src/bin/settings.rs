//! The program of the target `settings`.
#![cfg_attr(fuzzing, no_main)]

rucx_fuzz::program!(settings);
