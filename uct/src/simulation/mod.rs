//! A network in memory that delays, refuses and fails as a seed dictates, for testing the layers above.
//!
//! It has no socket, thread or clock. Nothing moves until [`Network::step`] is called, so the same
//! seed and the same calls give the same run. Only a context from [`Network::add_host`] has it: no
//! setting selects it.
//!
//! ```
//! use rucx_uct::simulation::{Network, Options, Style};
//! use rucx_uct::{Config, ConnectOptions, Core, Envelope, Event, EventSink};
//!
//! struct Ignore;
//! impl EventSink for Ignore {
//!     fn message(&mut self, _: &mut Core, _: Envelope) {}
//!     fn event(&mut self, _: &mut Core, _: Event) {}
//! }
//!
//! let network = Network::new(7, Options::new(Style::Socket));
//! let mut near = Core::new(&network.add_host(Config::default())?)?;
//! let mut far = Core::new(&network.add_host(Config::default())?)?;
//! let (from, to) = (near.open_interface("tcp")?, far.open_interface("tcp")?);
//! let endpoint = near.connect(from, far.address(to)?, &ConnectOptions::new())?;
//! while network.step() {}
//! near.progress(&mut Ignore);
//! near.check_connected(endpoint)?;
//! # Ok::<(), rucx_uct::Error>(())
//! ```

mod connection;
mod domain;
mod interface;
mod state;

use std::fmt;
use std::sync::{Arc, Mutex};

use rucx_ucs::{Config, Result};

use self::domain::SimDomain;
use self::state::State;
use crate::Context;
use crate::sync::lock;

/// The kind of transport that a [`Network`] behaves like, and whose name it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Style {
    /// As `shm`: a message is at the peer when it has been sent.
    Ring,
    /// As `tcp`: messages queue and travel, and long ones are streamed.
    Socket,
    /// As `rc`: messages queue and travel, and puts and gets need nothing from the target's worker.
    Adapter,
}

/// How a [`Network`] behaves.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The kind of transport.
    pub style: Style,
    /// The longest operation that is copied, in bytes.
    pub max_bcopy: usize,
    /// How many operations one direction of a connection holds.
    pub capacity: usize,
    /// The percentage of operations that are refused although there is room.
    pub refusal_percent: u8,
    /// How many separate paths lead from one host to another.
    pub paths: usize,
    /// Whether to keep a [trace](Network::trace).
    pub keeps_trace: bool,
}

impl Options {
    /// One path that refuses only when it is full.
    pub fn new(style: Style) -> Self {
        let (max_bcopy, capacity) = (8192, 64);
        Self { style, max_bcopy, capacity, refusal_percent: 0, paths: 1, keeps_trace: false }
    }
}

/// Simulated hosts and the connections between them. Hosts are numbered from zero, as they are added.
#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

impl Network {
    /// A network with no host yet.
    pub fn new(seed: u64, options: Options) -> Self {
        Self(Arc::new(Mutex::new(State::new(seed, options))))
    }

    /// A context for one worker, whose only transport is this network. Its timers never fire.
    pub fn add_host(&self, config: Config) -> Result<Context> {
        let transport = match self.options().style {
            Style::Ring => "shm",
            Style::Socket => "tcp",
            Style::Adapter => "rc",
        };
        Context::simulated(config, transport, |services| {
            let host = lock(&self.0).add_host(services.regions.clone());
            Arc::new(SimDomain { network: self.clone(), host, transport })
        })
    }

    /// Does one of the things that can happen next. Returns false if there is none.
    pub fn step(&self) -> bool {
        let Some(mail) = lock(&self.0).step() else { return false };
        // Without the lock: a worker that is gone drops its mail, and so closes the connection.
        mail.into_iter().for_each(|(post, event)| post(event));
        true
    }

    /// Breaks one of the connections or dials between two hosts. Some of what is on its way is lost.
    pub fn break_one(&self, hosts: [usize; 2]) {
        lock(&self.0).break_one(hosts);
    }

    /// Ends a host with no goodbye. Some of what it has sent is lost. Its worker may only be dropped.
    pub fn kill(&self, host: usize) {
        lock(&self.0).kill(host);
    }

    /// How many ends of connections the living hosts have not closed.
    pub fn open_ends(&self) -> usize {
        lock(&self.0).open_ends()
    }

    /// Adds a line to the trace.
    pub fn note(&self, line: fmt::Arguments<'_>) {
        lock(&self.0).note(line);
    }

    /// All that has happened, a line for each event, if the [options](Options::keeps_trace) ask for it.
    pub fn trace(&self) -> String {
        lock(&self.0).trace.clone()
    }

    fn options(&self) -> Options {
        lock(&self.0).options
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Network").field(&self.options()).finish()
    }
}
