//! The name of a transport on a device.

use std::fmt;

/// A transport on a device: what an interface is opened on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resource {
    /// Such as `shm` or `rc`.
    pub transport: &'static str,
    /// Such as `memory` or `mlx5_0:1`.
    pub device: String,
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.transport, self.device)
    }
}
