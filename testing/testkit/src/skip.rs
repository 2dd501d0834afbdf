//! Tests that cannot run say why, in a line that `cargo xtask test` collects.

use std::io::Write;
use std::path::PathBuf;
use std::{env, io, thread};

/// Tells a child process which test it belongs to.
pub(crate) const TEST_NAME: &str = "TESTKIT_TEST";

/// Reports that this test cannot run here, and returns from the enclosing function.
///
/// `skip!(why, remedy)` is for what can be installed or allowed, so CI counts it as a failure.
/// `skip!(hardware: why, what)` is for what cannot, such as a GPU or a CPU feature.
#[macro_export]
macro_rules! skip {
    (hardware: $why:expr, $what:expr $(,)?) => {
        $crate::skip!($why, format_args!("needs hardware: {}", $what))
    };
    ($why:expr, $remedy:expr $(,)?) => {{
        $crate::report_skip($why, $remedy);
        return;
    }};
}

/// Skips the test unless it can [run children as other users](crate::restrict::user).
#[macro_export]
macro_rules! require_root {
    () => {
        if !$crate::is_root() {
            $crate::skip!("only root can start processes as other users", "run the test as root");
        }
    };
}

/// Whether this process is root of a user namespace that has the usual range of users.
pub fn is_root() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let counts = map.split_whitespace().skip(2).step_by(3).filter_map(|it| it.parse::<u64>().ok());
    nix::unistd::geteuid().is_root() && counts.sum::<u64>() > u64::from(u16::MAX)
}

/// Prints [`skip!`]'s line without returning.
pub fn report_skip(why: impl std::fmt::Display, remedy: impl std::fmt::Display) {
    // One write, past the harness's capture, which would hide the line of a test that returns.
    let line = format!("SKIPPED {}: {why}; {remedy}\n", test_name());
    io::stderr().write_all(line.as_bytes()).expect("standard error is open");
}

/// The running test's name, also in its child processes.
pub fn test_name() -> String {
    env::var(TEST_NAME).unwrap_or_else(|_| thread::current().name().unwrap_or("?").to_owned())
}

/// Whether a program of this name is installed.
pub fn has_program(name: &str) -> bool {
    find_program(name).is_some()
}

pub(crate) fn find_program(name: &str) -> Option<PathBuf> {
    let mut folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    folders.extend(["/usr/sbin".into(), "/sbin".into()]);
    folders.iter().map(|folder| folder.join(name)).find(|file| file.is_file())
}
