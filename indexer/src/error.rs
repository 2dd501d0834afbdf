//! The operator's errors. Each names the tensor or attribute at fault.

use std::fmt;

/// A result whose error is the indexer's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of fault an [`Error`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A required tensor is absent.
    Missing,
    /// An attribute is out of range, or cannot be read.
    Attribute,
    /// A tensor is given that has no place in this call.
    Unexpected,
    /// A tensor has the wrong element type.
    DType,
    /// A tensor has the wrong shape, or not the bytes that its shape needs.
    Shape,
    /// A length, residual, page number or offset is out of range.
    Value,
    /// The plan was made for other inputs, or the workspace for a smaller plan.
    Plan,
    /// The system refused memory or a thread.
    Resource,
    /// There is no usable GPU, or its driver reported a failure.
    Gpu,
}

/// Why a call was refused. No output has been written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    name_len: usize,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, name: &str, fault: fmt::Arguments<'_>) -> Self {
        Self { kind, message: format!("{name} {fault}"), name_len: name.len() }
    }

    /// The sort of fault.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The tensor or attribute at fault, such as `"block_table"`.
    pub fn name(&self) -> &str {
        &self.message[..self.name_len]
    }

    /// The status that CANN gives: 161001 for a missing tensor, and 161002 for all else.
    pub fn cann_status(&self) -> i32 {
        if self.kind == ErrorKind::Missing { 161_001 } else { 161_002 }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Makes an error from its kind, the name at fault, and the rest of the sentence.
macro_rules! fault {
    ($kind:ident, $name:expr, $($text:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, $name, format_args!($($text)+))
    };
}

/// Returns that [`fault!`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($fault:tt)+) => {
        if !$condition {
            return Err($crate::error::fault!($($fault)+));
        }
    };
}

pub(crate) use {fault, require};

/// An empty vector with room for `len` items, whose number the caller's sizes decide.
pub(crate) fn try_with_capacity<T>(name: &str, len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    require!(items.try_reserve_exact(len).is_ok(), Resource, name, "does not fit in memory");
    Ok(items)
}
