//! Thread modes: how the handles of a worker share its state.
//!
//! A layer writes its handles once, generic over [`Mode`]. [`Local`] costs no lock and no atomic
//! read-modify-write; [`Shared`] is `Send + Sync`.
#![allow(unsafe_code)]

use std::cell::{RefCell, RefMut};
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::fork::LeakOnFork;

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Local {}
    impl Sealed for super::Shared {}
}

/// [`Local`] or [`Shared`].
pub trait Mode: sealed::Sealed + Copy + fmt::Debug + Unpin + 'static {
    /// Whether other threads may use the state.
    const IS_SHARED: bool;
    /// A counted reference to state of type `T`.
    type Handle<T>: Clone + Unpin;
    /// Exclusive access to that state.
    type Guard<'a, T: 'a>: DerefMut<Target = T>;

    /// Puts `state` behind its first handle.
    fn share<T>(state: T) -> Self::Handle<T>;
    /// Takes exclusive access. The calling thread must not hold it already.
    fn lock<T>(handle: &Self::Handle<T>) -> Self::Guard<'_, T>;
    /// Whether the state was made before a fork. It is then never dropped, and must not be locked.
    fn is_inherited<T>(handle: &Self::Handle<T>) -> bool;
    /// Whether two handles refer to the same state.
    fn same<T>(a: &Self::Handle<T>, b: &Self::Handle<T>) -> bool;
}

/// Handles that stay on the thread that made them.
#[derive(Clone, Copy, Debug)]
pub enum Local {}

/// Handles that any thread may use, behind one lock.
#[derive(Clone, Copy, Debug)]
pub enum Shared {}

impl Mode for Local {
    const IS_SHARED: bool = false;
    type Handle<T> = Rc<LeakOnFork<RefCell<T>>>;
    type Guard<'a, T: 'a> = RefMut<'a, T>;

    fn share<T>(state: T) -> Self::Handle<T> {
        Rc::new(LeakOnFork::new(RefCell::new(state)))
    }

    #[inline(always)]
    fn lock<T>(handle: &Self::Handle<T>) -> RefMut<'_, T> {
        handle.borrow_mut()
    }

    #[inline]
    fn is_inherited<T>(handle: &Self::Handle<T>) -> bool {
        handle.is_inherited()
    }

    fn same<T>(a: &Self::Handle<T>, b: &Self::Handle<T>) -> bool {
        Rc::ptr_eq(a, b)
    }
}

impl Mode for Shared {
    const IS_SHARED: bool = true;
    type Handle<T> = Arc<LeakOnFork<Mutex<T>>>;
    type Guard<'a, T: 'a> = MutexGuard<'a, T>;

    fn share<T>(state: T) -> Self::Handle<T> {
        Arc::new(LeakOnFork::new(Mutex::new(state)))
    }

    #[inline(always)]
    fn lock<T>(handle: &Self::Handle<T>) -> MutexGuard<'_, T> {
        // Poison is ignored: user code never runs under the lock, and destructors still need it.
        handle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn is_inherited<T>(handle: &Self::Handle<T>) -> bool {
        handle.is_inherited()
    }

    fn same<T>(a: &Self::Handle<T>, b: &Self::Handle<T>) -> bool {
        Arc::ptr_eq(a, b)
    }
}

/// What a worker of mode `M` may keep: anything for [`Local`], `Send` values for [`Shared`].
///
/// # Safety
///
/// A type that is `Storable<Shared>` must be `Send`.
pub unsafe trait Storable<M: Mode>: 'static {}

// SAFETY: the condition concerns `Shared` only.
unsafe impl<T: 'static> Storable<Local> for T {}
// SAFETY: the bound says so.
unsafe impl<T: Send + 'static> Storable<Shared> for T {}

/// A boxed trait object that is `Send` exactly when `M` is [`Shared`].
pub struct Stored<M: Mode, T: ?Sized>(Box<T>, PhantomData<*const M>);

impl<M: Mode, T: ?Sized> Stored<M, T> {
    /// Wraps a value whose type has been erased.
    ///
    /// # Safety
    ///
    /// The type before erasure must be [`Storable<M>`], and the box must keep holding such a type.
    pub unsafe fn new(value: Box<T>) -> Self {
        Self(value, PhantomData)
    }

    /// Gives the box back.
    pub fn into_inner(self) -> Box<T> {
        self.0
    }
}

// SAFETY: the caller of `new` vouched that the value is `Storable<Shared>`, hence `Send`.
unsafe impl<T: ?Sized> Send for Stored<Shared, T> {}

impl<M: Mode, T: ?Sized> Deref for Stored<M, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<M: Mode, T: ?Sized> DerefMut for Stored<M, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<M: Mode, T: ?Sized> fmt::Debug for Stored<M, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Stored")
    }
}
