//! The program of the target `verbs`.
#![cfg_attr(fuzzing, no_main)]

rucx_fuzz::program!(verbs);
