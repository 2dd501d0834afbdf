//! Printing that survives a closed pipe, and the one message of a failure.

use std::fmt;
use std::io::{self, ErrorKind, Write};
use std::process::{self, ExitCode};

/// `println!`, except that a reader that has gone ends the program quietly.
macro_rules! say {
    () => { say!("") };
    ($($argument:tt)*) => { $crate::output::write_line(format_args!($($argument)*)) };
}

/// `eprintln!` in one write, which never panics.
macro_rules! note {
    ($($argument:tt)*) => { $crate::output::write_stderr(&(format!($($argument)*) + "\n")) };
}

/// Returns an error that exits with the status of wrong usage.
macro_rules! misuse {
    ($($argument:tt)*) => { return Err($crate::output::UsageError(format!($($argument)*)).into()) };
}

pub(crate) fn write_line(line: fmt::Arguments<'_>) {
    match writeln!(io::stdout(), "{line}") {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::BrokenPipe => process::exit(0),
        Err(error) => {
            write_stderr(&format!("rucx: cannot write to standard output: {error}\n"));
            process::exit(1)
        }
    }
}

pub(crate) fn write_stderr(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Arguments that parse, but make no sense together.
#[derive(Debug)]
pub(crate) struct UsageError(pub(crate) String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// An error and its causes, without those that it quotes already.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    let mut text = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

pub(crate) fn fail(error: &anyhow::Error) -> ExitCode {
    note!("rucx: {}", describe(error));
    ExitCode::from(if error.is::<UsageError>() { 2 } else { 1 })
}
