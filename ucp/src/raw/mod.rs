//! The worker's core, for layers that embed it: ids instead of handles, pointers instead of borrows.
//!
//! A [`Core`] is `Send`, never blocks on a peer, and calls no code of its user's but a [`Packer`].
//! Posting an operation fails, [finishes it](Posted::Done) with no request at all, or yields a
//! [`RequestId`]. The outcome of a request is [taken](Core::take) once. To hear of it, [watch] the
//! request with a token, such as the address of the caller's own request object. Then, after
//! [`Core::progress`] and with nothing borrowed, run callbacks from [`Core::next_event`].
//!
//! [watch]: Core::watch
//!
//! # Safety
//!
//! Every call that takes a [`Data`] is `unsafe` for one reason. The memory must stay valid until the
//! operation has completed or the core is dropped: unchanged if it is read, and writable and
//! otherwise unused if it is written. [`Core::abandon`] completes any operation at once.
//!
//! ```
//! use rucx_ucp::raw::{Core, Data, Event, Posted, SendMode};
//!
//! let mut core = Core::new(&rucx_ucp::Context::from_env()?, &Default::default())?;
//! let endpoint = core.connect(&core.address().clone(), &Default::default())?;
//! let mut buffer = [0_u8; 5];
//! // SAFETY: both buffers outlive their operations, and nothing else uses them.
//! let (receive, send) = unsafe {
//!     let receive = core.tag_recv(7.into(), Data::host(buffer.as_mut_ptr(), 5))?;
//!     (receive, core.tag_send(endpoint, 7, Data::host(b"hello".as_ptr(), 5), SendMode::Auto)?)
//! };
//! if let Posted::Pending(request) = send {
//!     core.detach(request);
//! }
//! let Posted::Pending(request) = receive else { unreachable!("nothing had been sent") };
//! core.watch(request, 42);
//! while !matches!(core.next_event(), Some(Event::Completed { token: 42, .. })) {
//!     core.progress();
//! }
//! assert_eq!(core.take(request).unwrap().into_result()?, (7, 5));
//! assert_eq!(&buffer, b"hello");
//! # Ok::<(), rucx_ucp::Error>(())
//! ```
#![allow(unsafe_code)]

// The folders sort the files by topic. The modules stay siblings, since all work on one `State`.

// Making connections, feeding them, and ending them.
#[path = "connection/close.rs"]
mod close;
#[path = "connection/connect.rs"]
mod connect;
#[path = "connection/endpoint.rs"]
mod endpoint;
#[path = "connection/listen.rs"]
mod listen;
#[path = "connection/pump.rs"]
mod pump;
#[path = "connection/standoff.rs"]
mod standoff;
#[path = "connection/transport.rs"]
mod transport;

// Tagged messages, active messages and streams.
#[path = "message/arrival.rs"]
mod arrival;
#[path = "message/held.rs"]
mod held;
#[path = "message/rendezvous.rs"]
mod rendezvous;
#[path = "message/send.rs"]
mod send;
#[path = "message/stream.rs"]
mod stream;
#[path = "message/throttled.rs"]
mod throttled;

// Puts, gets and atomics.
#[path = "access/flush.rs"]
mod flush;
#[path = "access/plan.rs"]
mod plan;
#[path = "access/rma.rs"]
mod rma;
#[path = "access/target.rs"]
mod target;
#[path = "access/transfer.rs"]
mod transfer;
#[path = "access/whole.rs"]
mod whole;

// Operations in flight, and their buffers.
#[path = "request/data.rs"]
mod data;
#[path = "request/pieces.rs"]
mod pieces;
#[path = "request/queue.rs"]
mod queue;
#[path = "request/request.rs"]
mod request;
#[path = "request/roster.rs"]
mod roster;
#[path = "request/slots.rs"]
mod slots;

// What they have in common.
#[cfg(test)]
mod bad_input;
mod dispatch;
#[cfg(fuzzing)]
pub mod fuzzing;
mod quick;
mod requeue;
mod selector;
mod types;
mod unmatched;
mod wire;

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};

use rucx_ucs::Result;
use rucx_ucs::table::Table;
use rucx_uct::{Core as Net, EndpointId as LaneId, Signaller};
use rustc_hash::FxHashSet;

pub use rucx_uct::Sleep;

use self::connect::Pairings;
use self::data::Mover;
pub use self::data::{Data, Packer};
use self::endpoint::{Endpoint, Lanes};
use self::held::Store;
pub(crate) use self::listen::BACKLOG;
pub use self::listen::ConnectionRequest;
use self::listen::Sockets;
pub use self::pieces::Extent;
use self::request::Loan;
pub use self::requeue::{Receipt, Requeued};
use self::roster::Roster;
pub use self::selector::Selector;
use self::slots::Requests;
use self::target::Resolved;
use self::throttled::Throttled;
use self::transport::Transports;
pub use self::types::{
    ActiveHeader, Atomic, EndpointId, Event, Fill, ListenerId, MAX_HEADER, MessageId, MessageInfo,
    Outcome, Place, Posted, PutOptions, RequestId, SendMode,
};
use crate::matcher::{Expected, Unexpected};
use crate::{Address, Context, WorkerOptions};

/// The state of one worker. Dropping it ends every connection and lets go of every buffer.
pub struct Core {
    net: Net,
    state: State,
}

/// All but the layer below, which hands itself back with each thing that it reports.
struct State {
    // Before the requests, so that device copies end before anything that they use is dropped.
    mover: Mover,
    requests: Requests,
    loans: Table<Loan>,
    loans_by_request: Roster,
    expected: Expected,
    unexpected: Unexpected,
    store: Store,
    endpoints: Table<Endpoint>,
    lanes: Lanes,
    transports: Transports,
    pairings: Pairings,
    sockets: Sockets,
    events: VecDeque<Event>,
    /// The endpoints that have something to do without any further news.
    runnable: VecDeque<EndpointId>,
    throttled: Throttled,
    readable_streams: FxHashSet<EndpointId>,
    /// The extents of the message that is being written or read.
    extents: Vec<Extent>,
    last_resolved: Option<Resolved>,
    /// Where the last tagged message came from, and so where a new receive looks first.
    last_sender: Option<(LaneId, EndpointId)>,
    direct_receives_left: u32,
    /// Counts the tagged messages that have arrived, for their receipts.
    arrivals: u64,
    /// Whether `do_chores` has work.
    has_chores: bool,
    /// Whether memory was freed since the throttled endpoints were last looked at.
    has_room: bool,
    /// Whether the last round of the transports found nothing.
    is_quiet: bool,
    activity: bool,
    is_unbounded: bool,
    refuses_to_queue: bool,
    address: Address,
    context: Context,
}

impl Core {
    /// Opens every transport that the context allows. Fails if that leaves none.
    pub fn new(context: &Context, options: &WorkerOptions) -> Result<Self> {
        let mut net = Net::new(context.uct())?;
        let transports = Transports::open(&mut net, context)?;
        let state = State {
            mover: Mover::new(context),
            requests: Requests::default(),
            loans: Table::default(),
            loans_by_request: Roster::default(),
            expected: Expected::default(),
            unexpected: Unexpected::default(),
            store: Store::new(context.config().unexpected_limit(), options)?,
            endpoints: Table::default(),
            lanes: Lanes::default(),
            address: transports.address(&net)?,
            transports,
            pairings: Pairings::default(),
            sockets: Sockets::new(net.signaller()),
            events: VecDeque::new(),
            runnable: VecDeque::new(),
            throttled: Throttled::default(),
            readable_streams: FxHashSet::default(),
            extents: Vec::new(),
            last_resolved: None,
            last_sender: None,
            direct_receives_left: 0,
            arrivals: 0,
            has_chores: false,
            has_room: false,
            is_quiet: true,
            activity: false,
            is_unbounded: options.unbounded,
            refuses_to_queue: false,
            context: context.clone(),
        };
        Ok(Self { net, state })
    }

    /// The context that the worker was made on.
    pub fn context(&self) -> &Context {
        &self.state.context
    }

    /// What a peer needs to [connect](Self::connect).
    pub fn address(&self) -> &Address {
        &self.state.address
    }

    /// The memory that holds messages which have not been received or released, in bytes.
    pub fn unexpected_bytes(&self) -> usize {
        self.state.store.budget.held()
    }

    /// Does the work that is waiting, and disarms. Zero means that nothing happened.
    #[inline]
    pub fn progress(&mut self) -> usize {
        self.state.direct_receives_left = quick::DIRECT_RECEIVES;
        let mut work = self.net.progress(&mut self.state);
        if self.state.has_chores | self.state.sockets.has_mail() {
            self.state.is_quiet = work == 0;
            self.state.do_chores(&mut self.net);
            work += 1;
        }
        if work > 0 {
            self.state.activity = true;
        }
        work
    }

    /// The oldest event. Any call that takes `&mut self` may add some; take them all regularly.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.state.events.pop_front()
    }

    /// The request and token of the oldest event, if that is an [`Event::Completed`]. It is quicker
    /// than [`next_event`](Self::next_event).
    #[inline(always)]
    #[doc(hidden)]
    pub fn next_if_completed(&mut self) -> Option<(RequestId, u64)> {
        let &Event::Completed { request, token } = self.state.events.front()? else { return None };
        std::mem::forget(self.state.events.pop_front());
        Some((request, token))
    }

    /// The same for an [`Event::Message`].
    #[inline(always)]
    #[doc(hidden)]
    pub fn next_if_message(&mut self) -> Option<(u16, MessageId)> {
        let &Event::Message { id, message } = self.state.events.front()? else { return None };
        std::mem::forget(self.state.events.pop_front());
        Some((id, message))
    }

    /// The oldest [`Event::Completed`], ahead of events of other kinds.
    pub fn next_completion(&mut self) -> Option<Event> {
        let events = &mut self.state.events;
        events.remove(events.iter().position(|event| matches!(event, Event::Completed { .. }))?)
    }

    /// While this is on, a send, receive or remote access that would keep its buffer beyond the call
    /// fails with [`NoResource`](rucx_ucs::Status::NoResource) instead, and has no effect.
    #[inline]
    pub fn refuse_to_queue(&mut self, refuse: bool) {
        self.state.refuses_to_queue = refuse;
    }

    /// Whether [`next_event`](Self::next_event) has one.
    #[inline]
    pub fn has_events(&self) -> bool {
        !self.state.events.is_empty()
    }

    /// Whether, since this was last asked, anything has happened or been posted that a thread which
    /// sleeps on the worker should wake up for. See [`wake_sleepers`](Self::wake_sleepers).
    #[inline]
    pub fn take_activity(&mut self) -> bool {
        std::mem::take(&mut self.state.activity)
    }

    /// Prepares the [descriptor](AsFd) to become readable at the next event. `false` means that
    /// there is work already. After any other call on the core, arm again before sleeping.
    pub fn arm(&mut self) -> Result<bool> {
        Ok(self.is_idle() && self.net.arm()?)
    }

    /// As [`arm`](Self::arm), for one of several threads, which can unlock the core before it sleeps.
    pub fn prepare_sleep(&mut self) -> Result<Option<Sleep>> {
        if self.is_idle() { self.net.prepare_sleep() } else { Ok(None) }
    }

    /// Wakes the threads that [sleep](Self::prepare_sleep) on the worker. It is one branch if none does.
    #[inline]
    pub fn wake_sleepers(&mut self) {
        self.net.wake_sleepers();
    }

    /// A handle with which any thread wakes the worker.
    pub fn signaller(&self) -> Signaller {
        self.net.signaller()
    }

    fn is_idle(&self) -> bool {
        !self.state.has_chores && !self.state.sockets.has_mail() && !self.has_events()
    }

    /// Ends a call that made a request, or `NONE`. One that is over already need not be seen.
    #[inline(always)]
    fn posted(&mut self, id: RequestId) -> Posted {
        if id == RequestId::NONE {
            return Posted::Done(Outcome::default());
        }
        self.state.activity = true;
        match self.take(id) {
            Some(outcome) => Posted::Done(outcome),
            None => Posted::Pending(id),
        }
    }
}

impl State {
    #[inline(always)]
    fn check_queueing(&self) -> Result<()> {
        if self.refuses_to_queue { Err(pump::blocked()) } else { Ok(()) }
    }
}

impl AsFd for Core {
    /// Readable, after a successful [`arm`](Core::arm), once `progress` has something to do.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.net.as_fd()
    }
}

impl fmt::Debug for Core {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Core").field("address", &self.state.address))
            .field("endpoints", &self.state.endpoints.len())
            .field("requests", &self.state.requests.len())
            .field("unexpected_bytes", &self.unexpected_bytes())
            .finish()
    }
}
