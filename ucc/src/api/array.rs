//! Memory that rucx knows: allocated by it, or registered with it.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use rucx_ucp::{Failed, Region, RegionSlice};
use rucx_ucs::{Error, Result, Status};

use crate::Element;
use crate::error::invalid_argument;
use crate::memory::{span_of, span_of_mut};

/// The elements that pass through the stack at a time, which stay in the first-level cache.
const BATCH: usize = 512;

/// Elements in memory that was [allocated](crate::Communicator::allocate) or
/// [registered](crate::Communicator::register). Clones and slices are the same memory, and dropping
/// the last of them frees it.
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
    region: Region,
    /// The `Vec<T>` that was registered.
    vector: Option<Box<dyn Any + Send + Sync>>,
}

impl<T: Element> Array<T> {
    pub(super) fn whole(region: Region, vector: Option<Box<dyn Any + Send + Sync>>) -> Self {
        let bytes = RegionSlice::clone(&region);
        Self { bytes, backing: Some(Arc::new(Backing { region, vector })), element: PhantomData }
    }

    /// Another rank's memory.
    pub(super) fn mapped(bytes: RegionSlice) -> Self {
        Self { bytes, backing: None, element: PhantomData }
    }

    /// The same memory, as elements of another type.
    pub(super) fn cast<U>(self) -> Array<U> {
        Array { bytes: self.bytes, backing: self.backing, element: PhantomData }
    }

    #[inline]
    pub(super) fn bytes(&self) -> &RegionSlice {
        &self.bytes
    }

    /// Whether a clone, another rank or the memory's foreign owner can see the elements too.
    pub(super) fn has_other_users(&self) -> bool {
        let is_own =
            |backing: &Backing| backing.vector.is_some() || backing.region.key().is_mappable();
        !self
            .backing
            .as_ref()
            .is_some_and(|backing| Arc::strong_count(backing) == 1 && is_own(backing))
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

    /// Hands back the whole vector that was [registered](crate::Communicator::register).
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

pub(super) fn bytes_in<T: Element>(count: usize) -> Result<usize> {
    let too_many =
        || invalid_argument(format!("{count} elements of {} do not fit in memory", T::DATA_TYPE));
    count.checked_mul(size_of::<T>()).ok_or_else(too_many)
}
