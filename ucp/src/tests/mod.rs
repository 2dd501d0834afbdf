//! Tests that need the crate's internals.

mod bad_input;
mod simulation;
