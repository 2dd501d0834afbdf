//! GPU memory with an IPC handle, through which a rank's buffers pass if they have none.
//!
//! PyTorch's expandable segments are such buffers. A copy on the GPU costs a small part of what
//! staging on the host does.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucp::device::{Device, DeviceBuffer, Export, Placement};
use rucx_ucs::Result;

use super::deferred;
use crate::memory::WritableSpan;

/// Copying this much takes several times as long as the steps between two chunks.
pub(crate) const BOUNCE_LEN: usize = 32 << 20;

pub(crate) struct BounceBuffer {
    /// `None` only during the drop.
    memory: Option<DeviceBuffer>,
    pub(super) ordinal: u16,
    pub(super) export: Export,
}

impl BounceBuffer {
    pub(super) fn new(device: &Arc<dyn Device>, ordinal: u16) -> Result<Self> {
        let memory = DeviceBuffer::placed(device, Placement::Device(ordinal), BOUNCE_LEN)?;
        match device.export(memory.span().as_ptr()) {
            Ok(export) => Ok(Self { memory: Some(memory), ordinal, export }),
            Err(error) => {
                deferred::free(memory);
                Err(error)
            }
        }
    }

    pub(super) fn span(&self) -> WritableSpan<'_> {
        let memory = self.memory.as_ref().expect("it has not been dropped");
        // SAFETY: a device buffer is writable, and only one collective uses it at a time.
        unsafe { WritableSpan::from_span(memory.span()) }
    }
}

impl Drop for BounceBuffer {
    fn drop(&mut self) {
        self.memory.take().into_iter().for_each(deferred::free);
    }
}
