//! Memory that rucx knows: allocated by it, or registered with it.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use rucx_ucp::{Access, Failed, MemoryKind, Region, RegionSlice};
use rucx_ucs::{Error, Result, Status};

use super::Communicator;
use super::buffer::{span_of, span_of_mut};
use crate::Element;
use crate::error::invalid_argument;

/// The elements that pass through the stack at a time, which stay in the first-level cache.
const BATCH: usize = 512;

/// Elements in memory that was [allocated](Communicator::allocate) or
/// [registered](Communicator::register). Clones and slices are the same memory, and dropping the
/// last of them frees it.
///
/// Other ranks and running operations may be using that memory, so it is no slice. Compute straight into
/// it with [`fill_from`](Self::fill_from), and from it with [`iter`](Self::iter).
pub struct Array<T> {
    // Before the backing, whose memory it may point into.
    bytes: RegionSlice,
    /// `None` for another rank's memory.
    backing: Option<Arc<Backing>>,
    element: PhantomData<T>,
}

struct Backing {
    _region: Region,
    /// The `Vec<T>` that was registered.
    vector: Option<Box<dyn Any + Send + Sync>>,
}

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
        Ok(Array {
            bytes: buffer.bytes.slice(0, len)?,
            backing: buffer.backing.clone(),
            element: PhantomData,
        })
    }
}

impl<T: Element> Array<T> {
    fn whole(region: Region, vector: Option<Box<dyn Any + Send + Sync>>) -> Self {
        let bytes = RegionSlice::clone(&region);
        Self {
            bytes,
            backing: Some(Arc::new(Backing { _region: region, vector })),
            element: PhantomData,
        }
    }

    /// Another rank's memory.
    pub(super) fn mapped(bytes: RegionSlice) -> Self {
        Self { bytes, backing: None, element: PhantomData }
    }

    #[inline]
    pub(super) fn bytes(&self) -> &RegionSlice {
        &self.bytes
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len() / size_of::<T>()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The first element.
    pub fn as_ptr(&self) -> *mut T {
        self.bytes.as_ptr().cast()
    }

    /// The same memory, cut down to `range`.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.len() {
            return Err(Error::new(
                Status::OutOfRange,
                format!("{range:?} is not within {} elements", self.len()),
            ));
        }
        let bytes = self.bytes.slice(range.start * size_of::<T>(), range.len() * size_of::<T>())?;
        Ok(Self { bytes, ..self.clone() })
    }

    /// Fills `destination` with the elements from `index` on. Host memory only.
    pub fn read(&self, index: usize, destination: &mut [T]) -> Result<()> {
        let source = self.bytes.span().slice(bytes_in::<T>(index)?, size_of_val(destination))?;
        span_of_mut(destination).copy_from(source)
    }

    /// Stores `source` from `index` on. Host memory only.
    pub fn write(&self, index: usize, source: &[T]) -> Result<()> {
        self.bytes
            .span_mut()
            .slice(bytes_in::<T>(index)?, size_of_val(source))?
            .copy_from(span_of(source))
    }

    /// Stores what `elements` yields, from the start on, until either ends. Host memory only.
    pub fn fill_from(&self, elements: impl IntoIterator<Item = T>) -> Result<()> {
        let (mut elements, mut batch) = (elements.into_iter(), [T::default(); BATCH]);
        for index in (0..self.len()).step_by(BATCH) {
            let places = batch.iter_mut().take(self.len() - index);
            let filled = places.zip(&mut elements).map(|(place, new)| *place = new).count();
            self.write(index, &batch[..filled])?;
            if filled < BATCH {
                break;
            }
        }
        Ok(())
    }

    /// The elements, by value. Host memory only.
    pub fn iter(&self) -> Result<impl Iterator<Item = T> + use<'_, T>> {
        self.read(0, &mut [T::default()][..self.len().min(1)])?;
        Ok((0..self.len()).step_by(BATCH).flat_map(|index| {
            let (mut batch, count) = ([T::default(); BATCH], BATCH.min(self.len() - index));
            self.read(index, &mut batch[..count]).expect("it is host memory, and within the array");
            batch.into_iter().take(count)
        }))
    }

    /// A copy of all elements. Host memory only.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut copy = vec![T::default(); self.len()];
        self.read(0, &mut copy).map(|()| copy)
    }

    /// The elements as a slice.
    ///
    /// # Safety
    ///
    /// They must be aligned host memory, which nothing else uses while the slice lives: no clone of
    /// the array, no running operation, and no rank that has it through a window.
    pub unsafe fn as_mut_slice(&mut self) -> &mut [T] {
        if self.is_empty() {
            return &mut [];
        }
        // SAFETY: `self` keeps the memory, and the caller rules out other uses.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len()) }
    }

    /// Hands back the whole vector that was [registered](Communicator::register).
    ///
    /// Fails with [`Status::Busy`] while a clone or a slice of the array exists.
    pub fn deregister(mut self) -> Result<Vec<T>, Failed<Self>> {
        let (status, cause) = match self.backing.as_mut().map(Arc::get_mut) {
            Some(None) => (Status::Busy, "the array is in use: drop its clones and slices first"),
            Some(Some(Backing { vector: vector @ Some(_), .. })) => {
                let vector = vector.take().and_then(|vector| vector.downcast().ok());
                drop(self);
                return Ok(*vector.expect("`register` boxed a `Vec<T>`"));
            }
            _ => (Status::InvalidParam, "the array is not a registered vector; drop it instead"),
        };
        Err(Failed::new(Error::new(status, cause), self))
    }
}

impl<T> Clone for Array<T> {
    fn clone(&self) -> Self {
        Self { bytes: self.bytes.clone(), backing: self.backing.clone(), element: PhantomData }
    }
}

impl<T: Element> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array({} of {})", self.len(), T::DATA_TYPE)
    }
}

fn bytes_in<T: Element>(count: usize) -> Result<usize> {
    let too_many =
        || invalid_argument(format!("{count} elements of {} do not fit in memory", T::DATA_TYPE));
    count.checked_mul(size_of::<T>()).ok_or_else(too_many)
}
