//! Device memory as the kernel hands it from one driver to another.

use std::os::fd::OwnedFd;

/// A dma-buf that holds a region of device memory.
#[derive(Debug)]
pub struct DmaBuf {
    pub(crate) fd: OwnedFd,
    pub(crate) offset: u64,
}

impl DmaBuf {
    /// The buffer `fd`, in which the region starts at `offset`.
    pub fn new(fd: OwnedFd, offset: u64) -> Self {
        Self { fd, offset }
    }
}
