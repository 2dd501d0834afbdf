//! The fuzz targets that need this crate's private parts. See the crate `rucx-fuzz`.
//!
//! Each transport's own are in its folder. They share a [`WorkerUnderTest`]: a real worker, with operations
//! in flight, whose peer is the fuzzer.
#![allow(unsafe_code)]

use std::collections::HashMap;

use rucx_ucs::fuzzing::{Script, check_error, until};
use rucx_ucs::{AsyncContext, AsyncMode};

pub use crate::link::fuzzing::{handshake, route};
pub use crate::transport::fuzzing::{datagrams, greetings, ring, tcp};
use crate::{
    Access, Address, AtomicOp, Config, Context, Core, EndpointId, Envelope, Event, EventSink,
    InterfaceId, InterfaceOptions, Posted, Region, RemoteKey, Result, Span, SpanMut, Width,
};

/// The length of the worker's regions, and of the one that it believes its peer to have.
pub(crate) const REGION_BYTES: usize = 100_000;
const PATTERN: u8 = 0x5a;

/// Reads both ends of the ranges of a copy, since a sanitizer cannot see into assembly.
pub(crate) fn show_to_sanitizer(starts: [*const u8; 2], len: usize) {
    for start in starts.into_iter().filter(|_| len > 0) {
        for byte in [start, start.wrapping_add(len - 1)] {
            // SAFETY: only the racy copy calls this, whose caller vouches for both ranges.
            unsafe { byte.cast::<std::mem::MaybeUninit<u8>>().read_volatile() };
        }
    }
}

pub(crate) struct WorkerUnderTest {
    // First, so that it releases the buffers before they are freed.
    pub(crate) core: Core,
    pub(crate) interface: InterfaceId,
    operations: Operations,
    /// On the heap, where a sanitizer sees an access beyond it, or after its revocation.
    writable: Option<Region>,
    read_only: Region,
    allocation: Region,
    pub(crate) keys: [RemoteKey; 3],
}

#[derive(Default)]
struct Operations {
    endpoints: Vec<EndpointId>,
    has_lost_peer: bool,
    /// The operations in progress, each with its buffer. That is freed at the earliest moment.
    buffers: HashMap<u64, Vec<u8>>,
    tokens: u64,
}

impl Operations {
    /// Posts an operation on a new buffer of `len` bytes, in two pieces.
    fn post_with_buffer(
        &mut self,
        len: usize,
        post: impl FnOnce(&mut [SpanMut<'_>; 2], u64) -> Result<Posted>,
    ) {
        let mut buffer = vec![0; len];
        self.tokens += 1;
        let (front, back) = buffer.split_at_mut(len / 3);
        if let Ok(Posted::InProgress) = post(&mut [front.into(), back.into()], self.tokens) {
            self.buffers.insert(self.tokens, buffer);
        }
    }
}

impl EventSink for Operations {
    fn message(&mut self, core: &mut Core, envelope: Envelope) {
        assert!(envelope.resident <= envelope.len && core.payload().len() == envelope.resident);
        let wanted = if envelope.id.is_multiple_of(2) { envelope.len } else { envelope.len / 2 };
        // SAFETY: `post_with_buffer` keeps the buffer until the token completes or is cancelled.
        self.post_with_buffer(wanted.min(REGION_BYTES), |pieces, token| unsafe {
            core.receive_payload(0, pieces, token)
        });
    }

    fn event(&mut self, _: &mut Core, event: Event) {
        match event {
            Event::Accepted { endpoint } => self.endpoints.push(endpoint),
            Event::Completed { token, result } => {
                assert!(self.buffers.remove(&token).is_some(), "token {token} has completed twice");
                let _ = result.inspect_err(check_error);
            }
            Event::Disconnected { error, .. } => {
                check_error(&error);
                self.has_lost_peer = true;
            }
            _ => {}
        }
    }
}

impl WorkerUnderTest {
    /// It has no thread, so that an input always takes the same course.
    pub(crate) fn new(options: InterfaceOptions) -> Self {
        let events = AsyncContext::new(AsyncMode::Poll).unwrap();
        let context = Context::with_async_context(Config::default(), events);
        let mut core = Core::new(&context).unwrap();
        let interface = core.open_interface(options).unwrap();
        let on_heap = |access| context.expose(vec![PATTERN; REGION_BYTES], access).unwrap();
        let (writable, read_only) = (on_heap(Access::ALL), on_heap(Access::READ));
        let allocation = context.allocate(REGION_BYTES).unwrap();
        let allocation = context.expose(allocation, Access::ALL).unwrap();
        let keys = [&writable, &read_only, &allocation].map(Region::key);
        let (operations, writable) = (Operations::default(), Some(writable));
        Self { core, interface, operations, writable, read_only, allocation, keys }
    }

    pub(crate) fn address(&self) -> &Address {
        self.core.address(self.interface).unwrap()
    }

    pub(crate) fn is_connected(&self) -> bool {
        !self.operations.endpoints.is_empty() && !self.operations.has_lost_peer
    }

    pub(crate) fn dial(&mut self, address: &Address) {
        let endpoint = self.core.connect(self.interface, address, &Default::default());
        self.operations.endpoints.push(endpoint.unwrap());
    }

    pub(crate) fn progress(&mut self) {
        self.core.context().async_context().poll();
        self.core.progress(&mut self.operations);
    }

    /// Does one thing that a program might, as the script says.
    pub(crate) fn act(&mut self, script: &mut Script<'_>) {
        let Self { core, operations, allocation, .. } = self;
        let Some(&to) = operations.endpoints.last() else { return };
        // The peer is free to take any key for its own.
        let (key, len) = (&allocation.key(), script.size().min(REGION_BYTES));
        fn spans<'a>(pieces: &[SpanMut<'a>; 2]) -> [Span<'a>; 2] {
            pieces.each_ref().map(SpanMut::as_span)
        }
        // SAFETY: `post_with_buffer` keeps each buffer until its token completes or is cancelled.
        unsafe {
            match script.u8() % 10 {
                0 => drop(core.am_bcopy(to, 0, 0, &[(&vec![0; len]).into()])),
                1 => operations.post_with_buffer(len, |it, token| {
                    core.am_zcopy(to, 0, 0, &[], &spans(it), token)
                }),
                2 => operations.post_with_buffer(len, |it, token| {
                    core.put_zcopy(to, &spans(it), key, 0, Some(7), Some(token))
                }),
                3 | 4 => operations
                    .post_with_buffer(len, |it, token| core.get_zcopy(to, it, key, 0, token)),
                5 => operations.post_with_buffer(0, |_, token| {
                    core.atomic(to, AtomicOp::Add(1), Width::U64, key, len as u64, Some(token))
                }),
                6 => operations.post_with_buffer(0, |_, token| core.flush(to, token)),
                7 => {
                    let token = operations.tokens.wrapping_sub(len as u64);
                    core.cancel(to, token);
                    operations.buffers.entry(token).and_modify(|buffer| *buffer = Vec::new());
                }
                8 => drop(core.arm()),
                _ => self.writable = None,
            }
        }
    }

    /// Checks the promises, once the peer has gone.
    pub(crate) fn finish(mut self) {
        until("the end of the connection", || {
            self.progress();
            !self.is_connected()
        });
        std::mem::take(&mut self.operations.endpoints)
            .into_iter()
            .for_each(|it| self.core.close(it));
        self.progress();
        assert!(self.operations.buffers.is_empty(), "an operation has not completed");
        let untouched = self.read_only.revoke().unwrap()[..] == [PATTERN; REGION_BYTES];
        assert!(untouched, "the peer has written to a region that it may only read");
    }
}
