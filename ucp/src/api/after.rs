//! Operations that wait for work on a device, such as the kernel that fills their buffer.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucs::Result;
use rucx_ucs::mode::Mode;

use super::held::HeldMessage;
use super::kind::{Get, MessageSend, Put, StreamWrite, TagRecv, TagSend};
use super::operation::{Kind, Operation, Post};
use super::worker::Worker;
use crate::device::Event;
use crate::raw::{Core, Data, Posted};

/// The kinds of [`Operation`] that can run [after](Operation::after) an event.
pub trait Deferrable: sealed::PostAfter {}

mod sealed {
    use super::*;

    pub trait PostAfter: Kind {
        /// # Safety
        ///
        /// As for [`Post::post`].
        unsafe fn post_after(
            &self,
            event: Arc<dyn Event>,
            core: &mut Core,
            held: &mut HeldMessage,
            data: Data,
        ) -> Result<Posted> {
            // SAFETY: passed on to the caller.
            unsafe { self.post(core, held, data.after(event)) }
        }
    }
}

impl<K: sealed::PostAfter> Deferrable for K {}
impl<M: Mode> sealed::PostAfter for TagSend<'_, M> {}
impl<M: Mode> sealed::PostAfter for MessageSend<'_, M> {}
impl<M: Mode> sealed::PostAfter for StreamWrite<'_, M> {}
impl<M: Mode> sealed::PostAfter for Put<'_, M> {}
impl<M: Mode> sealed::PostAfter for Get<'_, M> {}

impl<M: Mode> sealed::PostAfter for TagRecv<'_, M> {
    unsafe fn post_after(
        &self,
        event: Arc<dyn Event>,
        core: &mut Core,
        _: &mut HeldMessage,
        data: Data,
    ) -> Result<Posted> {
        // SAFETY: passed on to the caller.
        unsafe { core.tag_recv_after(event, self.selector(), data) }
    }
}

/// See [`Operation::after`].
#[derive(Debug)]
pub struct After<K> {
    kind: K,
    event: Arc<dyn Event>,
}

impl<K: Deferrable, B> Operation<K, B> {
    /// Leaves the buffer alone until `event` has happened. The call does not wait for that, and the
    /// worker polls the event meanwhile.
    ///
    /// The endpoint's later messages stay behind a send, and its later accesses behind a put or a
    /// get. A receive matches nothing until then, so a later one may overtake it.
    pub fn after(self, event: Arc<dyn Event>) -> Operation<After<K>, B> {
        self.map_kind(|kind| After { kind, event })
    }
}

impl<K: Deferrable> Post for After<K> {
    unsafe fn post(&self, core: &mut Core, held: &mut HeldMessage, data: Data) -> Result<Posted> {
        // SAFETY: passed on to the caller.
        unsafe { self.kind.post_after(self.event.clone(), core, held, data) }
    }
}

impl<K: Deferrable> Kind for After<K> {
    type Mode = K::Mode;
    type Output = K::Output;

    fn worker(&self) -> &Worker<K::Mode> {
        self.kind.worker()
    }

    fn output(word: u64, len: usize) -> K::Output {
        K::output(word, len)
    }
}
