//! The connections of one call of `shrink`, and what their failures say about the other ranks.
//!
//! They go from a fresh worker to each rank's old one, so they work whatever has become of the old
//! connections. A link that fails is dialled again, and its last message is repeated.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucp::raw::{Core, Data, Posted, RequestId, SendMode};
use rucx_ucp::{ConnectOptions, Context, EndpointId, Span};
use rucx_ucs::{Error, Result};

use super::agreement::Liveness;
use crate::ErrorClass;
use crate::desk::{Connection, Fabric, Inbox, SHRINK};

/// The pause between dials doubles from a millisecond up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Links {
    // Dropped first, which ends every operation on the buffers below.
    core: Core,
    links: BTreeMap<usize, Link>,
    inbox: Inbox,
}

struct Link {
    state: State,
    liveness: Liveness,
    pause: Duration,
    last_message: Option<Arc<[u8]>>,
    sends: Vec<(RequestId, Arc<[u8]>)>,
}

#[derive(Clone, Copy)]
enum State {
    Down {
        until: Instant,
    },
    /// `old` is the state of the old connection when the dial began.
    Dialling {
        endpoint: EndpointId,
        since: Instant,
        old: Connection,
    },
    Up(EndpointId),
}

impl Links {
    pub(super) fn new(context: &Context, size: usize) -> Result<Self> {
        let core = Core::new(context, &Default::default())?;
        Ok(Self { core, links: BTreeMap::new(), inbox: Inbox::new(size) })
    }

    /// Sends a message now, or as soon as `rank` has been dialled.
    pub(super) fn send(&mut self, rank: usize, message: Arc<[u8]>) {
        let link = self.links.entry(rank).or_insert_with(Link::new);
        link.last_message = Some(message);
        link.post(&mut self.core);
    }

    pub(super) fn progress(&mut self, old: &mut Fabric) -> Result<()> {
        self.core.progress();
        while self.core.next_event().is_some() {}
        self.links.iter_mut().try_for_each(|(&rank, link)| link.advance(&mut self.core, old, rank))
    }

    /// The messages that have come to the old worker, and the answers of tombstones.
    pub(super) fn take_messages(&mut self, old: &mut Fabric) -> Vec<Vec<u8>> {
        let messages =
            old.take_shrink_messages().into_iter().chain(self.inbox.take(&mut self.core));
        messages.map(|(_, bytes)| bytes).collect()
    }

    /// Asking about a rank starts to dial it.
    pub(super) fn liveness(&mut self, rank: usize) -> Liveness {
        self.links.entry(rank).or_insert_with(Link::new).liveness
    }

    /// Whether every message has left, but for those to ranks that cannot be reached.
    pub(super) fn is_flushed(&self) -> bool {
        self.links.values().all(|link| {
            link.liveness != Liveness::Alive
                || matches!(link.state, State::Up(_)) && link.sends.is_empty()
        })
    }
}

impl Link {
    fn new() -> Self {
        Self {
            state: State::Down { until: Instant::now() },
            liveness: Liveness::Alive,
            pause: Duration::from_millis(1),
            last_message: None,
            sends: Vec::new(),
        }
    }

    fn post(&mut self, core: &mut Core) {
        let (State::Dialling { endpoint, .. } | State::Up(endpoint), Some(message)) =
            (self.state, &self.last_message)
        else {
            return;
        };
        let data = Data::contiguous(Span::from(message));
        // SAFETY: `sends` keeps the bytes until the request has been taken, or the core is gone.
        let posted = unsafe { core.tag_send(endpoint, SHRINK, data, SendMode::Eager) };
        // A send fails only with its endpoint, which `advance` sees.
        if let Ok(Posted::Pending(request)) = posted {
            self.sends.push((request, message.clone()));
        }
    }

    fn advance(&mut self, core: &mut Core, fabric: &mut Fabric, rank: usize) -> Result<()> {
        self.sends.retain(|&(request, _)| core.take(request).is_none());
        match self.state {
            State::Down { until } if self.liveness != Liveness::Gone && until <= Instant::now() => {
                let (old, since) = (fabric.connection(rank), Instant::now());
                let options = ConnectOptions::new().timeout(dial_timeout(core, old));
                match core.connect(fabric.address(rank), &options) {
                    Ok(endpoint) => self.state = State::Dialling { endpoint, since, old },
                    Err(error) => self.on_dial_failed(error, old, fabric.is_near(rank), true)?,
                }
                self.post(core);
            }
            State::Down { .. } => {}
            State::Dialling { endpoint, since, old } => match core.is_connected(endpoint) {
                Ok(false) => {}
                Ok(true) => (self.state, self.liveness) = (State::Up(endpoint), Liveness::Alive),
                Err(error) => {
                    core.abort(endpoint);
                    let was_prompt = since.elapsed() < dial_timeout(core, old) / 2;
                    self.on_dial_failed(error, old, fabric.is_near(rank), was_prompt)?;
                }
            },
            State::Up(endpoint) if core.is_connected(endpoint).is_err() => {
                core.abort(endpoint);
                self.back_off();
            }
            State::Up(_) => {}
        }
        Ok(())
    }

    /// A cut looks much like a death. One that drops packets in one direction even resets the old
    /// connection, and a firewall can refuse dials. So across hosts it takes both to be certain.
    fn on_dial_failed(
        &mut self,
        error: Error,
        old: Connection,
        is_near: bool,
        was_prompt: bool,
    ) -> Result<()> {
        // A failure of this rank's own, such as a spent limit, says nothing about the other.
        if ErrorClass::of(&error) != ErrorClass::Remote {
            return Err(error);
        }
        self.liveness = match old {
            Connection::Open => Liveness::Alive,
            _ if is_near && was_prompt => Liveness::Gone,
            // It listens and does not answer, so it is stopped.
            _ if is_near => Liveness::Alive,
            Connection::ClosedByPeer if error.is_refused() => Liveness::Gone,
            _ => Liveness::Unreachable,
        };
        self.back_off();
        Ok(())
    }

    fn back_off(&mut self) {
        self.state = State::Down { until: Instant::now() + self.pause };
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
    }
}

/// Where the old connection tells a stopped rank from a silent host, a dial need not wait long.
fn dial_timeout(core: &Core, old: Connection) -> Duration {
    let config = core.context().config();
    match old {
        Connection::None => config.connect_timeout(),
        _ => config.failure_timeout().min(config.connect_timeout()),
    }
}
