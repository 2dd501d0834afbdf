//! The program of the target `shm`.
#![cfg_attr(fuzzing, no_main)]

rucx_fuzz::program!(shm);
