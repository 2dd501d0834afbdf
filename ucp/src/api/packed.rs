//! Buffers that are not memory: a value that packs and unpacks itself.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{BorrowedPacker, BufferLayout, Packer, RecvBuffer, SendBuffer};

/// A value that is sent and received through its [`Packer`], a fragment at a time.
///
/// Unpacking cannot be undone, so it also keeps the bytes that it was last given. From those a
/// receive that is cancelled puts its message back.
#[derive(Debug)]
pub struct Packed<P: Packer + 'static>(NonNull<Contents<P>>);

struct Contents<P> {
    value: P,
    received: Vec<u8>,
}

// SAFETY: it owns its contents as a box would, and every `Packer` is `Send`.
unsafe impl<P: Packer> Send for Packed<P> {}

impl<P: Packer> Packed<P> {
    /// Wraps the value.
    pub fn new(value: P) -> Self {
        Self(Box::leak(Box::new(Contents { value, received: Vec::new() })).into())
    }

    /// Gives it back.
    pub fn into_inner(self) -> P {
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: `new` leaked this box, and `drop` will not run.
        unsafe { Box::from_raw(this.0.as_ptr()) }.value
    }

    fn lend(&mut self, is_destination: bool) -> BufferLayout<'_> {
        // SAFETY: `self` owns the contents, and is borrowed exclusively.
        let len = unsafe { self.0.as_ref() }.value.packed_len();
        let packer = PackerRef { contents: self.0, len, is_destination };
        BufferLayout::Packed(BorrowedPacker::new(Box::new(packer)))
    }
}

impl<P: Packer> Drop for Packed<P> {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// The worker's pointer to a [`Packed`] value. A panic in it fails the operation, and nothing else.
struct PackerRef<P> {
    contents: NonNull<Contents<P>>,
    len: usize,
    is_destination: bool,
}

// SAFETY: it stands for a `&mut Contents<P>`, and every `Packer` is `Send`.
unsafe impl<P: Packer> Send for PackerRef<P> {}

impl<P: Packer> PackerRef<P> {
    fn call<T>(&mut self, method: impl FnOnce(&mut Contents<P>) -> Result<T>) -> Result<T> {
        // SAFETY: only an operation calls this, whose poster keeps the `Packed` and leaves it alone.
        let contents = unsafe { self.contents.as_mut() };
        rucx_ucs::unwind::contain(|| method(contents))
            .unwrap_or_else(|| Err(Error::new(Status::InvalidParam, "the packer panicked")))
    }
}

impl<P> Contents<P> {
    /// The copy of `len` received bytes at `offset`.
    fn received(&mut self, offset: usize, len: usize) -> Result<&mut [u8]> {
        let missing = (offset + len).saturating_sub(self.received.len());
        self.received.try_reserve(missing).map_err(|_| {
            Error::new(
                Status::NoMemory,
                format!("cannot allocate {} bytes for a message", offset + len),
            )
        })?;
        self.received.resize(self.received.len() + missing, 0);
        Ok(&mut self.received[offset..offset + len])
    }
}

impl<P: Packer> Packer for PackerRef<P> {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack(&mut self, offset: usize, fragment: &mut [u8]) -> Result<usize> {
        if !self.is_destination {
            return self.call(|contents| contents.value.pack(offset, fragment));
        }
        self.call(|contents| {
            fragment.copy_from_slice(contents.received(offset, fragment.len())?);
            Ok(fragment.len())
        })
    }

    fn unpack(&mut self, offset: usize, fragment: &[u8]) -> Result<()> {
        self.call(|contents| {
            contents.received(offset, fragment.len())?.copy_from_slice(fragment);
            contents.value.unpack(offset, fragment)
        })
    }
}

// SAFETY: the value is on the heap, and is reached only through this one.
unsafe impl<P: Packer> SendBuffer for Packed<P> {
    type Element = ();
    const IS_CONTIGUOUS: bool = false;

    fn source(&mut self) -> BufferLayout<'_> {
        self.lend(false)
    }
}

// SAFETY: as above.
unsafe impl<P: Packer> RecvBuffer for Packed<P> {
    fn destination(&mut self) -> BufferLayout<'_> {
        self.lend(true)
    }
}

// SAFETY: as for the value itself, which the borrow keeps.
unsafe impl<P: Packer> SendBuffer for &mut Packed<P> {
    type Element = ();
    const IS_CONTIGUOUS: bool = false;

    fn source(&mut self) -> BufferLayout<'_> {
        self.lend(false)
    }
}

// SAFETY: as above.
unsafe impl<P: Packer> RecvBuffer for &mut Packed<P> {
    fn destination(&mut self) -> BufferLayout<'_> {
        self.lend(true)
    }
}
