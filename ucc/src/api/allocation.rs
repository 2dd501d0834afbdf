//! How a communicator makes [`Array`]s: it allocates memory, registers it, or lends its own.
#![allow(unsafe_code)]

use rucx_ucp::{Access, Failed, MemoryKind};
use rucx_ucs::Result;

use super::array::bytes_in;
use super::{Array, Communicator};
use crate::Element;

/// Which of a communicator's two [staged buffers](Communicator::staged_buffer).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Staging {
    /// The one for inputs.
    Send,
    /// The one for outputs.
    Receive,
}

impl Communicator {
    /// Allocates `count` zeros that the ranks of this host can map. A collective whose buffers are
    /// such memory on all of them makes no staging copy. Each allocation holds one descriptor.
    pub fn allocate<T: Element>(&self, count: usize) -> Result<Array<T>> {
        Ok(Array::whole(self.context().allocate(bytes_in::<T>(count)?, Access::ALL)?, None))
    }

    /// Registers a vector with the RDMA adapters, which then use it without a copy.
    /// [`Array::deregister`] hands it back.
    pub fn register<T: Element>(&self, mut vector: Vec<T>) -> Result<Array<T>, Failed<Vec<T>>> {
        let (start, len) = (vector.as_mut_ptr().cast(), size_of_val(&vector[..]));
        // SAFETY: the backing keeps the vector, untouched, until the region and its slices are gone.
        match unsafe { self.context().expose_raw(start, len, MemoryKind::Host, Access::READ) } {
            Ok(region) => Ok(Array::whole(region, Some(Box::new(vector)))),
            Err(error) => Err(Failed::new(error, vector)),
        }
    }

    /// Registers foreign memory, on the host or on a device. Dropping the array deregisters it.
    ///
    /// # Safety
    ///
    /// The range must be initialised and writable memory of that kind. It must stay so, with no
    /// Rust reference to it, until the array and all its clones and slices are gone.
    pub unsafe fn register_raw<T: Element>(
        &self,
        start: *mut T,
        count: usize,
        kind: MemoryKind,
    ) -> Result<Array<T>> {
        // SAFETY: the caller's promise is the same.
        let region = unsafe {
            self.context().expose_raw(start.cast(), bytes_in::<T>(count)?, kind, Access::READ)
        }?;
        Ok(Array::whole(region, None))
    }

    /// The first `count` elements of a buffer that the communicator keeps until it is suspended.
    /// It is [allocated](Self::allocate) on first use, and afresh when it is too short.
    pub fn staged_buffer<T: Element>(&self, which: Staging, count: usize) -> Result<Array<T>> {
        let (len, mut extras) = (bytes_in::<T>(count)?, self.extras());
        let kept = &mut extras.staged[which as usize];
        let buffer = match kept.take().filter(|buffer| buffer.len() >= len) {
            Some(buffer) => kept.insert(buffer),
            None => kept.insert(self.allocate(len)?),
        };
        buffer.slice(0..len).map(Array::cast)
    }
}
