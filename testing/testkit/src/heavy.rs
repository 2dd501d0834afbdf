//! Tests that are too big for a debug build run small there, and at full size in a stage of their own.

/// Set by the stage `heavy` of `cargo xtask test`, and inherited by children.
const HEAVY: &str = "TESTKIT_HEAVY";

/// `full` in the stage `heavy`, and `light` in any other run.
///
/// That stage runs the integration tests that have `heavy` in their names, one at a time, in an
/// optimised build that still checks for overflow.
pub fn heavy<T>(full: T, light: T) -> T {
    if std::env::var_os(HEAVY).is_some() { full } else { light }
}
