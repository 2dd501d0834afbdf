//! The state of a worker.

use std::collections::VecDeque;
use std::fmt;

use rucx_ucs::Result;
use rucx_ucs::table::Table;
use rucx_uct::{Accessor, Core as Uct};
use rustc_hash::FxHashSet;

use super::device_work::DeviceWork;
use super::event::Event;
use super::transports::Transports;
use crate::address::Address;
use crate::buffer::data::CopyScratch;
use crate::buffer::pieces::Extent;
use crate::collections::owner_index::OwnerIndex;
use crate::context::Context;
use crate::credit::throttled::Throttled;
use crate::descriptor::store::DescriptorStore;
use crate::endpoint::lane::Lanes;
use crate::endpoint::state::Endpoint;
use crate::ids::EndpointId;
use crate::options::WorkerOptions;
use crate::request::completion::Completed;
use crate::request::record::UctOp;
use crate::request::table::Requests;
use crate::rma::bound_keys::BoundKeys;
use crate::rma::passive::{AtomicRepeats, AtomicResponder};
use crate::tag::matcher::{Expected, Unexpected};
use crate::tag::posted::PostedReceive;
use crate::trace::Traces;
use crate::wireup::dial_queue::DialQueue;
use crate::wireup::pairing::Pairings;
use crate::wireup::sockets::Sockets;

/// The state of one worker. Dropping it ends every connection and lets go of every buffer.
pub struct Core {
    pub(crate) uct: Uct,
    pub(crate) state: State,
}

/// All but the uct worker, which is passed beside it so that a uct callback can borrow both.
pub(crate) struct State {
    // Before the requests, so that device copies end before anything that they use is dropped.
    pub(crate) scratch: CopyScratch,
    pub(crate) requests: Requests,
    pub(crate) uct_ops: Table<UctOp>,
    pub(crate) uct_ops_by_request: OwnerIndex,
    pub(crate) expected: Expected<PostedReceive>,
    pub(crate) unexpected: Unexpected,
    pub(crate) store: DescriptorStore,
    pub(crate) endpoints: Table<Endpoint>,
    pub(crate) lanes: Lanes,
    pub(crate) transports: Transports,
    pub(crate) pairings: Pairings,
    pub(crate) dial_queue: DialQueue,
    pub(crate) sockets: Sockets,
    pub(crate) events: VecDeque<Event>,
    pub(crate) completed: Completed,
    /// The endpoints that can make progress without waiting for an event.
    pub(crate) runnable: VecDeque<EndpointId>,
    pub(crate) throttled: Throttled,
    pub(crate) readable_streams: FxHashSet<EndpointId>,
    /// The extents of the message that is being written or read.
    pub(crate) extents: Vec<Extent>,
    pub(crate) accessor: Accessor,
    pub(crate) bound_keys: BoundKeys,
    pub(crate) devices: DeviceWork,
    /// `None` unless atomics are to reach passive targets.
    pub(crate) atomic_repeats: Option<Box<AtomicRepeats>>,
    /// Counts the tagged messages that have arrived, for their receipts.
    pub(crate) arrivals: u64,
    /// Whether `do_deferred_work` has work.
    pub(crate) has_deferred_work: bool,
    /// Whether the async context has queued events in `sockets`.
    pub(crate) has_socket_events: bool,
    /// Whether memory was freed since the throttled endpoints were last looked at.
    pub(crate) has_room: bool,
    /// Whether the last round of the transports found nothing.
    pub(crate) is_quiet: bool,
    pub(crate) activity: bool,
    pub(crate) is_unbounded: bool,
    pub(crate) refuses_to_queue: bool,
    pub(crate) refuses_peers: bool,
    pub(crate) logs_traffic: bool,
    pub(crate) traces: Traces,
    pub(crate) address: Address,
    pub(crate) context: Context,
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

impl Drop for Core {
    fn drop(&mut self) {
        let open = self.state.endpoints.iter().filter(|(_, endpoint)| !endpoint.has_ended);
        open.for_each(|(_, endpoint)| self.state.log_traffic(&self.uct, endpoint));
    }
}

impl Core {
    /// Opens every transport that the context allows. Fails if that leaves none.
    pub fn new(context: &Context, options: &WorkerOptions) -> Result<Self> {
        let mut uct = Uct::new(context.uct())?;
        let signaller = uct.signaller();
        uct.set_responders(move || AtomicResponder::new(signaller.clone()));
        let transports = Transports::open(&mut uct, context)?;
        let state = State {
            scratch: CopyScratch::new(context),
            requests: Requests::default(),
            uct_ops: Table::default(),
            uct_ops_by_request: OwnerIndex::default(),
            expected: Expected::default(),
            unexpected: Unexpected::default(),
            store: DescriptorStore::new(context.config().unexpected_limit(), options)?,
            endpoints: Table::default(),
            lanes: Lanes::default(),
            address: transports.address(&uct)?,
            transports,
            pairings: Pairings::default(),
            dial_queue: DialQueue::default(),
            sockets: Sockets::new(uct.signaller()),
            events: VecDeque::new(),
            completed: Completed::default(),
            runnable: VecDeque::new(),
            throttled: Throttled::default(),
            readable_streams: FxHashSet::default(),
            extents: Vec::new(),
            accessor: context.uct().accessor(),
            bound_keys: BoundKeys::default(),
            devices: DeviceWork::default(),
            atomic_repeats: options.passive_targets.then(Box::default),
            arrivals: 0,
            has_deferred_work: false,
            has_socket_events: false,
            has_room: false,
            is_quiet: true,
            activity: false,
            is_unbounded: options.unbounded,
            refuses_to_queue: false,
            refuses_peers: false,
            logs_traffic: options.logs_traffic,
            traces: Traces::new(uct.id()),
            context: context.clone(),
        };
        Ok(Self { uct, state })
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
}
