//! The connections of one call of `shrink`, and what their failures say about the other ranks.
//!
//! They go from a fresh worker to that of each rank, so they work whatever has become of the old
//! connections. A link that fails is dialled again, and its last message is repeated.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucp::raw::{Core, Event};
use rucx_ucp::{ConnectOptions, Context, EndpointId};
use rucx_ucs::{Error, Result};

use super::agreement::Liveness;
use crate::ErrorClass;
use crate::local::{Connection, PointToPoint};
use crate::worker::{Control, Kind, Outbox, Route};

/// The back-off between dials doubles from a millisecond up to this.
const MAX_BACKOFF: Duration = Duration::from_millis(100);

pub(super) struct Links {
    // Dropped first, which ends every operation on the buffers below.
    core: Core,
    links: BTreeMap<usize, Link>,
    outbox: Outbox,
    /// What tombstones have answered.
    answers: Vec<Vec<u8>>,
}

struct Link {
    state: State,
    liveness: Liveness,
    backoff: Duration,
    /// Known from the first dial on.
    route: Route,
    last_message: Option<Arc<[u8]>>,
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
    pub(super) fn new(context: &Context) -> Result<Self> {
        let core = Core::new(context, &Default::default())?;
        Ok(Self { core, links: BTreeMap::new(), outbox: Outbox::default(), answers: Vec::new() })
    }

    /// Sends a message now, or as soon as `rank` has been dialled.
    pub(super) fn send(&mut self, rank: usize, message: Arc<[u8]>) {
        let link = self.links.entry(rank).or_insert_with(Link::new);
        link.last_message = Some(message);
        link.post(&mut self.core, &mut self.outbox);
    }

    pub(super) fn progress(&mut self, old: &mut PointToPoint) -> Result<()> {
        self.core.progress();
        self.outbox.reap(&mut self.core);
        for (&rank, link) in &mut self.links {
            link.advance(&mut self.core, &mut self.outbox, old, rank)?;
        }
        while let Some(event) = self.core.next_event() {
            let Event::Message { id, message } = event else { continue };
            match Control::take(&mut self.core, id, message) {
                Some(Control { kind: Kind::Shrink, endpoint, body, .. }) if body.is_empty() => {
                    let links = self.links.values_mut();
                    let left = links.filter(|link| link.endpoint() == Some(endpoint));
                    left.for_each(|link| link.liveness = Liveness::Gone);
                }
                Some(Control { kind: Kind::Shrink, body, .. }) => self.answers.push(body),
                _ => {}
            }
        }
        Ok(())
    }

    /// The messages that have come to the old communicator, and the answers of tombstones.
    pub(super) fn take_messages(&mut self, old: &mut PointToPoint) -> Vec<Vec<u8>> {
        let mut messages = old.take_shrink_messages();
        messages.append(&mut self.answers);
        messages
    }

    /// Asking about a rank starts to dial it.
    pub(super) fn liveness(&mut self, rank: usize) -> Liveness {
        self.links.entry(rank).or_insert_with(Link::new).liveness
    }

    /// Whether every message has left, but for those to ranks that cannot be reached.
    pub(super) fn is_flushed(&self) -> bool {
        self.links.values().all(|link| {
            link.liveness != Liveness::Alive
                || matches!(link.state, State::Up(endpoint) if !self.outbox.has_any_for(endpoint))
        })
    }
}

impl Link {
    fn new() -> Self {
        Self {
            state: State::Down { until: Instant::now() },
            liveness: Liveness::Alive,
            backoff: Duration::from_millis(1),
            last_message: None,
            route: Route::default(),
        }
    }

    fn endpoint(&self) -> Option<EndpointId> {
        match self.state {
            State::Dialling { endpoint, .. } | State::Up(endpoint) => Some(endpoint),
            State::Down { .. } => None,
        }
    }

    /// Sends the last message. With none it sends an empty one, so as to hear if the rank has left:
    /// its worker may live on for other communicators.
    fn post(&self, core: &mut Core, outbox: &mut Outbox) {
        if let Some(endpoint) = self.endpoint() {
            outbox.send(core, endpoint, (Kind::Shrink, self.route), self.last_message.clone());
        }
    }

    fn advance(
        &mut self,
        core: &mut Core,
        outbox: &mut Outbox,
        p2p: &PointToPoint,
        rank: usize,
    ) -> Result<()> {
        match self.state {
            State::Down { until } if self.liveness != Liveness::Gone && until <= Instant::now() => {
                let (old, since) = (p2p.connection(rank), Instant::now());
                let options = ConnectOptions::new().timeout(dial_timeout(core, old));
                let (address, id) = p2p.address(rank);
                self.route.to = (id, rank);
                match core.connect(address, &options) {
                    Ok(endpoint) => self.state = State::Dialling { endpoint, since, old },
                    Err(error) => self.on_dial_failed(error, old, p2p.is_near(rank), true)?,
                }
                self.post(core, outbox);
            }
            State::Down { .. } => {}
            State::Dialling { endpoint, since, old } => match core.is_connected(endpoint) {
                Ok(false) => {}
                Ok(true) => (self.state, self.liveness) = (State::Up(endpoint), Liveness::Alive),
                Err(error) => {
                    core.abort(endpoint);
                    let was_prompt = since.elapsed() < dial_timeout(core, old) / 2;
                    self.on_dial_failed(error, old, p2p.is_near(rank), was_prompt)?;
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

    /// A partition looks much like a death. One that drops packets in one direction even resets the old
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
        self.state = State::Down { until: Instant::now() + self.backoff };
        self.backoff = MAX_BACKOFF.min(2 * self.backoff);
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
