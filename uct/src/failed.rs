//! An error that hands back what the operation was given.

use std::fmt;

use rucx_ucs::{Error, Status};

/// A failure, together with the buffer or other value that the operation owned.
///
/// `?` turns it into an [`Error`] and drops the value.
pub struct Failed<T> {
    error: Error,
    value: T,
}

impl<T> Failed<T> {
    /// Pairs an error with the value to hand back.
    pub fn new(error: Error, value: T) -> Self {
        Self { error, value }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The error's status.
    pub fn status(&self) -> Status {
        self.error.status()
    }

    /// The error and the value.
    pub fn into_parts(self) -> (Error, T) {
        (self.error, self.value)
    }
}

impl<T> From<Failed<T>> for Error {
    fn from(failed: Failed<T>) -> Self {
        failed.error
    }
}

impl<T> fmt::Debug for Failed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> fmt::Display for Failed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Failed<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}
