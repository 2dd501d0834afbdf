//! The program of the target `handshake`.
#![cfg_attr(fuzzing, no_main)]

rucx_fuzz::program!(handshake);
