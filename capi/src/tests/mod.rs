//! Tests that need the crate's internals.

mod exports;
