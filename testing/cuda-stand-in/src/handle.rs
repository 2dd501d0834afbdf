//! How a program refers to the driver's objects.

/// A context, stream, event, module or function. None is given out twice, except that a GPU's
/// primary context keeps its own.
pub(crate) type Handle = usize;
