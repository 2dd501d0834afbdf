//! What belongs to the calling thread. None of it has a destructor, so that calls work while the
//! thread ends.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;

use crate::error::{Error, Result};
use crate::handle::Handle;

struct Stack {
    contexts: [Handle; 32],
    len: usize,
}

thread_local! {
    static STACK: RefCell<Stack> = const { RefCell::new(Stack { contexts: [0; 32], len: 0 }) };
    pub(crate) static CAPTURE_MODE: Cell<c_int> = const { Cell::new(0) };
}

pub(crate) fn current() -> Option<Handle> {
    STACK.with_borrow(|stack| stack.contexts[..stack.len].last().copied())
}

pub(crate) fn push(context: Handle) -> Result {
    STACK.with_borrow_mut(|stack| {
        *stack.contexts.get_mut(stack.len).ok_or(Error::OutOfMemory)? = context;
        stack.len += 1;
        Ok(())
    })
}

pub(crate) fn pop() -> Option<Handle> {
    current().inspect(|_| STACK.with_borrow_mut(|stack| stack.len -= 1))
}

/// A number that no other running thread has.
pub(crate) fn id() -> usize {
    STACK.with(|stack| stack.as_ptr().addr())
}
