//! Calling closures on a child's state, so that a test of two processes reads from top to bottom.
//!
//! ```
//! use rucx_testkit::{Server, spawn};
//!
//! let mut child = spawn((), |parent, ()| {
//!     let (mut server, mut total) = (Server::new(parent), 40_u32);
//!     while server.serve(&mut total) {}
//! });
//! assert_eq!(child.call(2, |total: &mut u32, more: u32| *total + more), 42);
//! ```

#![allow(unsafe_code)]

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd};

use crate::{Channel, Value, entry};

/// The first byte of a call's frame. No value's frame starts with it, since MessagePack leaves this
/// byte unused.
const CALL: u8 = 0xc1;

impl Channel {
    /// Has the [`Server`] at the other end run `action(state, argument)`, and returns the result.
    /// The closure must capture nothing.
    #[track_caller]
    pub fn call<S: Any, A: Value, R: Value>(
        &mut self,
        argument: A,
        action: impl Fn(&mut S, A) -> R + Copy,
    ) -> R {
        self.start_call(argument, action);
        self.recv()
    }

    /// Like [`call`](Self::call), leaving the result to a later [`recv`](Self::recv).
    #[track_caller]
    pub fn start_call<S: Any, A: Value, R: Value>(
        &mut self,
        argument: A,
        action: impl Fn(&mut S, A) -> R + Copy,
    ) {
        let distance = entry::locate(move |parent, state| {
            let parent = parent.as_mut().expect("a server keeps its channel");
            let state = state.downcast_mut().expect("the server's state has the closure's type");
            let result = action(state, parent.recv());
            parent.send(&result);
        });
        self.send_frame(&[&[CALL], &distance.to_ne_bytes()[..]].concat());
        self.send(&argument);
    }
}

/// The child's side of [`Channel::call`]. Its descriptor is readable when a call is waiting.
#[derive(Debug)]
pub struct Server(Option<Channel>);

impl Server {
    /// Serves the calls that come over `parent`.
    pub fn new(parent: Channel) -> Self {
        Self(Some(parent))
    }

    /// Waits for one call and runs it on `state`. False once the parent has hung up.
    pub fn serve(&mut self, state: &mut dyn Any) -> bool {
        let Some(frame) = self.0.as_mut().and_then(Channel::recv_frame) else { return false };
        let distance = frame.strip_prefix(&[CALL]).and_then(|rest| rest.try_into().ok());
        let distance = usize::from_ne_bytes(distance.expect("a server takes only calls"));
        // SAFETY: only `start_call` makes such a frame, in a process of this same executable.
        (unsafe { entry::resolve(distance) })(&mut self.0, state);
        true
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("a server keeps its channel").as_fd()
    }
}
