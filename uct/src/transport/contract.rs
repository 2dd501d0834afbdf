//! What a transport implements, and what it may count on.
//!
//! The core has already checked every operation: the endpoint is connected, the capability is
//! there, sizes are within the attributes' limits, the key allows the access, and every copied
//! operand is host memory. A transport that is full returns `Status::NoResource`, having done
//! nothing, and later reports `Event::Writable`.
//!
//! A `Span<'static>` is the caller's memory. The transport may use it until it reports the
//! operation complete; for an operation with no token, until a later operation or flush on the
//! endpoint completes. `cancel` and `close` must stop using it before they return.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rucx_ucs::table::Id;
use rucx_ucs::{Error, Result, Status};
use smallvec::SmallVec;

use crate::link::{Connector, Identity, Link, LinkEvent, Medium, Negotiator, Opaque};
use crate::memory::Pin;
use crate::services::Services;
use crate::{
    AtomicOp, Directions, DomainAttributes, EndpointId, Envelope, Event, Handoff, HostSpan,
    InterfaceAttributes, InterfaceOptions, Mapping, Posted, Region, RemoteKey, Resource, Span,
    SpanMut, Width,
};

/// A family of transports that share memory domains.
pub(crate) struct Component {
    pub(crate) transports: &'static [&'static str],
    /// Finds the domains, or says why there is none.
    pub(crate) discover: fn(&Services) -> Result<Domains>,
}

pub(crate) type Domains = Vec<Arc<dyn Domain>>;

pub(crate) trait Domain: Send + Sync {
    fn name(&self) -> &str;
    fn attributes(&self) -> DomainAttributes;
    fn resources(&self) -> Vec<Resource>;

    /// Registers the region with the adapter, unless that is needless or done already.
    fn pin(&self, _region: &Region, _dma_buf: Option<&crate::DmaBuf>) -> Result<Option<Pin>> {
        Ok(None)
    }

    /// Whether the span has a registration with the adapter.
    fn has_pinned(&self, _memory: Span<'_>) -> bool {
        false
    }

    /// As `pin`, with no right for peers.
    ///
    /// # Safety
    ///
    /// The pin may be used only for bytes that have been mapped ever since this call.
    #[allow(unsafe_code)]
    unsafe fn pin_locally(&self, _memory: Span<'_>) -> Result<Option<Pin>> {
        unsupported("registration")
    }

    fn open(&self, setup: Setup<'_>) -> Result<Opened>;

    /// The attributes and medium that `open` would give, if opening can be deferred to the first
    /// connection. The negotiator must then need no link handler and pass no descriptor.
    fn describe(&self, _setup: Setup<'_>) -> Result<Option<(InterfaceAttributes, Medium)>> {
        Ok(None)
    }

    /// The connector of the interface that was opened last, for a transport that does not use
    /// links.
    fn connector(
        &self,
        _identity: Identity,
        _post: Arc<dyn Fn(LinkEvent) + Send + Sync>,
    ) -> Option<Box<dyn Connector>> {
        None
    }
}

/// What an interface is opened with.
pub(crate) struct Setup<'a> {
    pub(crate) services: &'a Services,
    pub(crate) resource: &'a Resource,
    pub(crate) options: &'a InterfaceOptions,
    /// Wakes the worker from another thread.
    pub(crate) worker: crate::Signaller,
}

pub(crate) struct Opened {
    pub(crate) backend: Box<dyn Transport>,
    /// The core adds the address lengths, the private data limit, and the flags that it provides.
    pub(crate) attributes: InterfaceAttributes,
    /// How connections are made. `None` for a transport that reaches only its own interface.
    pub(crate) wireup: Option<(Medium, Arc<dyn Negotiator>)>,
}

/// A checked range of a peer's region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remote<'a> {
    pub(crate) key: &'a RemoteKey,
    pub(crate) offset: u64,
    /// Also the total length of the local operands.
    pub(crate) len: usize,
}

/// The destination of a get.
pub(crate) type Pieces = SmallVec<[SpanMut<'static>; 2]>;

/// A message at the head of a transport's queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arrival<'a> {
    pub(crate) endpoint: EndpointId,
    pub(crate) id: u8,
    pub(crate) header: u64,
    pub(crate) len: usize,
    /// The start of the payload, or all of it. The core goes on reading it after the borrow ends:
    /// it must stay in place, whatever is sent meanwhile, until the next `next_message` or
    /// `progress`, or the `close` of its endpoint.
    pub(crate) resident: Span<'a>,
}

/// The message that is being delivered.
pub(crate) struct Current {
    pub(crate) phase: Phase,
    pub(crate) envelope: Envelope,
    /// The address of its resident bytes.
    pub(crate) start: *const u8,
}

// SAFETY: `start` points into memory of a transport, which is `Send` and moves with it in the core.
#[allow(unsafe_code)]
unsafe impl Send for Current {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// There is no current message, and the other fields are stale.
    None,
    /// The message waits behind earlier events.
    Waiting,
    Delivered,
}

impl Default for Current {
    fn default() -> Self {
        let endpoint = EndpointId(Id::from_bits(0));
        let envelope = Envelope { endpoint, id: 0, header: 0, len: 0, resident: 0 };
        Self { phase: Phase::None, envelope, start: std::ptr::dangling() }
    }
}

/// What transports have to report, in order. The core delivers it before the next message.
#[derive(Default)]
pub(crate) struct Events {
    pub(crate) reports: VecDeque<Report>,
    pub(crate) current: Current,
    /// The endpoint whose last message must stay in place whatever happens, even if it is closed.
    /// Only a transport with `AM_HELD_IN_PLACE` must honour this.
    pub(crate) held: Option<EndpointId>,
    /// How many payloads have been held, which tells one hold from the next.
    pub(crate) holds: u64,
    /// The address of the cache line that a reply to the latest message would be written to, if the
    /// transport expects one. See [`Core::prepare_reply`](crate::Core::prepare_reply).
    pub(crate) reply_line: Option<NonZeroUsize>,
}

pub(crate) enum Report {
    Event(Event),
    Down(EndpointId, Error),
}

impl Events {
    /// Makes a message the current one. The core delivers it after the reports so far.
    #[inline(always)]
    pub(crate) fn present(&mut self, Arrival { endpoint, id, header, len, resident }: Arrival<'_>) {
        let envelope = Envelope { endpoint, id, header, len, resident: resident.len() };
        self.current = Current { phase: Phase::Waiting, envelope, start: resident.as_ptr() };
    }

    pub(crate) fn push(&mut self, event: Event) {
        self.reports.push_back(Report::Event(event));
    }

    pub(crate) fn complete(&mut self, token: u64, result: Result<u64>) {
        self.push(Event::Completed { token, result });
    }

    /// Nothing more will arrive on `endpoint`. The core answers with `close`. Repeats do no harm.
    pub(crate) fn down(&mut self, endpoint: EndpointId, error: Error) {
        self.reports.push_back(Report::Down(endpoint, error));
    }
}

pub(crate) fn unsupported<T>(what: &str) -> Result<T> {
    Err(Error::new(Status::Unsupported, format!("this transport has no {what}")))
}

/// One interface of a transport.
#[allow(unused_variables, reason = "the names document the default methods")]
pub(crate) trait Transport: Send {
    /// Takes a connection whose handshake is done. `session` is what the negotiator made.
    fn attach(&mut self, endpoint: EndpointId, link: Link, session: Opaque) -> Result<()> {
        unsupported("connections")
    }

    /// Takes what the negotiator's `control` made for this endpoint.
    fn notice(&mut self, endpoint: EndpointId, notice: Opaque, events: &mut Events) {}

    /// The control connection has ended. Deliver what had arrived, then report `down` with `error`.
    /// The core refuses new operations from now on.
    fn peer_gone(&mut self, endpoint: EndpointId, error: Error, events: &mut Events) {
        events.down(endpoint, error);
    }

    /// Whether a message that was handed off may not have reached the peer's host.
    fn has_undelivered(&mut self, endpoint: EndpointId) -> bool {
        false
    }

    /// Removes the endpoint without waiting for the peer, and completes its operations with
    /// `cause`. If that is `Canceled`, the user closed it: send what is queued, and let the link
    /// send its goodbye. Otherwise abort the link.
    fn close(&mut self, endpoint: EndpointId, cause: &Error, events: &mut Events);

    /// Drops the interface, whose endpoints have been closed. It may go on delivering what they sent.
    fn shut_down(self: Box<Self>) {}

    /// Does one round of I/O. Says whether anything moved or a message may be waiting. If it
    /// receives, it may present the first message already.
    fn progress(&mut self, directions: Directions, events: &mut Events) -> bool;

    /// Releases the previous message, and [presents](Events::present) the next if there is one. It
    /// never presents a message of a closed endpoint.
    fn next_message(&mut self, events: &mut Events);

    /// Directs the next bytes of the current message, after its resident part, to `destination`.
    /// What no destination takes is discarded. Later messages wait their turn.
    fn receive_rest(
        &mut self,
        endpoint: EndpointId,
        destination: Pieces,
        token: u64,
    ) -> Result<Posted> {
        unsupported("streamed messages")
    }

    /// Replaces the destination that `receive_rest` was given with `token`, if that is in progress,
    /// with as many bytes at the end of `destination`.
    fn redirect_rest(&mut self, endpoint: EndpointId, token: u64, destination: SpanMut<'static>) {}

    /// Readable, after a successful `arm`, once `progress` has something to do.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Pushes out what is queued and prepares to sleep. False if `progress` has work now.
    fn arm(&mut self, events: &mut Events) -> Result<bool>;

    /// Called before the first `progress` after an `arm`.
    fn disarm(&mut self) {}

    /// `am_bcopy` of one piece, with all its arguments and its result in registers. After `None`
    /// nothing has been sent, and `am_bcopy` says why.
    fn am_send(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: HostSpan<'_>,
    ) -> Option<Handoff> {
        let payload = payload.span();
        self.am_bcopy(endpoint, id, header, &[payload], payload.len()).ok()
    }

    /// Serves `am_short` too. `len` is the total length of `payload`.
    fn am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
        len: usize,
    ) -> Result<Handoff>;

    /// Completes once the message is in the kernel or acknowledged. `Event::Sent` does not count it.
    /// The default is for transports that copy at once, and whose `am_bcopy` never queues.
    fn am_zcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        prefix: &[u8],
        payload: &[Span<'static>],
        token: u64,
    ) -> Result<Posted> {
        let pieces: SmallVec<[Span<'_>; 17]> =
            [prefix.into()].into_iter().chain(payload.iter().copied()).collect();
        let len = pieces.iter().map(Span::len).sum();
        self.am_bcopy(endpoint, id, header, &pieces, len).map(|_| Posted::Done(0))
    }

    /// Serves `put_short` too. A refusal by the target surfaces in the next flush.
    fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'_>],
        remote: Remote<'_>,
    ) -> Result<()> {
        unsupported("put")
    }

    /// Completes once `source` may be reused.
    fn put_zcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'static>],
        remote: Remote<'_>,
        immediate: Option<u32>,
        token: Option<u64>,
    ) -> Result<Posted> {
        unsupported("put")
    }

    /// With `GET_SHORT`, this must never return `InProgress`. With `zcopy` and a domain that has
    /// `NEED_MEMH`, the pieces should be pinned; otherwise they are any host memory.
    fn get(
        &mut self,
        endpoint: EndpointId,
        destination: Pieces,
        remote: Remote<'_>,
        zcopy: bool,
        token: u64,
    ) -> Result<Posted> {
        unsupported("get")
    }

    /// With a token, completes with the word's old value.
    fn atomic(
        &mut self,
        endpoint: EndpointId,
        op: AtomicOp,
        width: Width,
        remote: Remote<'_>,
        token: Option<u64>,
    ) -> Result<Posted> {
        unsupported("atomics")
    }

    /// Whether put, get and atomics can use this key.
    fn reaches(&mut self, endpoint: EndpointId, key: &RemoteKey) -> bool {
        false
    }

    /// Lets the peer read `memory`, and adds to `key` what it needs for that. The token completes
    /// once that access has ended, and never with an error.
    fn open_window(
        &mut self,
        endpoint: EndpointId,
        memory: Span<'static>,
        key: &mut RemoteKey,
        token: u64,
    ) -> Result<()> {
        unsupported("windows")
    }

    /// Starts to close a window. `cancel` closes it at once.
    fn close_window(&mut self, endpoint: EndpointId, token: u64) {}

    /// `cancel`, only for a get that waits for the peer's progress. The connection goes on.
    fn recall(&mut self, endpoint: EndpointId, token: u64, events: &mut Events) {}

    /// Maps a peer's allocation.
    fn map(&mut self, endpoint: EndpointId, key: &RemoteKey) -> Result<Mapping> {
        unsupported("mapping of a peer's memory")
    }

    /// What `map` has mapped, unless that has been revoked.
    fn mapped(&mut self, endpoint: EndpointId, key: &RemoteKey) -> Option<&Mapping> {
        None
    }

    /// Wakes the peer's worker if it sleeps. Needed where writes land without the peer's `progress`.
    fn wake_peer(&mut self, endpoint: EndpointId) {}

    /// Completes once earlier puts and atomics are in the target's memory, earlier gets are done,
    /// and the peer's host has the earlier messages, even if its worker is busy. Never `NoResource`.
    fn flush(&mut self, endpoint: EndpointId, token: u64) -> Result<Posted> {
        Ok(Posted::Done(0))
    }

    /// Makes earlier operations take effect before later ones.
    fn fence(&mut self, endpoint: EndpointId) -> Result<()> {
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        Ok(())
    }

    /// While `open`, operations may be staged; they are posted together when it closes, and by
    /// `progress`, `flush` and `arm`.
    fn batch(&mut self, endpoint: EndpointId, open: bool) -> Result<()> {
        Ok(())
    }

    /// Releases the operation's buffers now, without the peer's help, and completes it with
    /// `Canceled`. It may still take effect. Does nothing if it has completed.
    fn cancel(&mut self, endpoint: EndpointId, token: u64, events: &mut Events) {}
}
