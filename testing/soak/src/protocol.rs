//! What the supervisor and its nodes say to each other.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// The nodes' `RUCX_FAILURE_TIMEOUT`.
pub(crate) const FAILURE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the members of an activity may take to connect, and their `RUCX_CONNECT_TIMEOUT`.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// The failure timeout and the connect timeout with `--survivable`. The first is long enough that
/// random loss seldom takes every probe, and the second outlasts an outage and TCP's back-off after
/// it.
pub(crate) const SURVIVABLE_TIMEOUTS: [Duration; 2] =
    [Duration::from_secs(8), Duration::from_secs(35)];

/// The time on a clock that all processes share.
pub(crate) fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).expect("the clock exists").into()
}

/// One process in a node's slot. Its replacement has the same slot, host and port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Incarnation {
    pub(crate) slot: usize,
    pub(crate) number: u64,
}

impl Incarnation {
    pub(crate) fn host(self) -> usize {
        self.slot / 2
    }

    pub(crate) fn ip(self) -> String {
        format!("10.77.0.{}", self.host() + 1)
    }

    pub(crate) fn engine_name(self) -> String {
        format!("{}:{}", self.ip(), 7100 + self.slot)
    }
}

/// What the members of an activity do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Kind {
    /// Two exchange tagged messages and access each other's memory, over one endpoint.
    Session,
    /// Several run collectives, and shrink when one fails.
    Job,
    /// The first one's engine writes to the second one's, and reads from it.
    Transfers,
    /// The second sends to the first, which is busy, and then closes, drops its worker or exits.
    Departure,
}

/// What one member is to do in an activity.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub(crate) activity: u64,
    pub(crate) kind: Kind,
    pub(crate) seed: u64,
    pub(crate) members: Vec<Incarnation>,
    pub(crate) rank: usize,
    /// The other worker's address, if a session connects by that and not through a listener.
    pub(crate) address: Option<Vec<u8>>,
    /// Whether the sender of a departure leaves by the exit of its process.
    pub(crate) exits: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    Begin(Assignment),
    Pass(u64, Notice),
    /// Drop what ended activities have left, and report the [`Resources`].
    Measure,
    /// Print the calls that have not returned.
    Explain,
    /// Call `exit`, and close nothing first.
    Exit,
}

/// A message from the supervisor to a member of an activity.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The address at which the first member listens.
    Address(Vec<u8>),
    /// Stop waiting for a member that has gone, and to which there is no connection that could
    /// fail.
    Cancel,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Ready { address: Vec<u8>, resources: Resources },
    Resources(Resources),
    Event(u64, Event),
}

/// What a member reports about an activity. The supervisor gets it even if the member is then
/// killed.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    Address(Vec<u8>),
    /// It has connected to the others.
    Connected,
    /// Operations have succeeded.
    Succeeded {
        work: Work,
        count: usize,
        bytes: usize,
        transport: String,
    },
    /// What became of a burst of numbered messages or notified writes, up to number `last`.
    Sent {
        last: u32,
        succeeded: Vec<u32>,
        cancelled: Vec<u32>,
    },
    /// A flush or a close has succeeded, so the peer has all that had succeeded before.
    Flushed,
    /// Its sends are over, and it waits for [`Command::Exit`].
    ReadyToExit,
    /// So many of its signalled puts have been flushed.
    Signalled(u64),
    /// It is about to close or abort before the activity is over.
    Quitting(Duration),
    Failed {
        at: Duration,
        error: String,
        /// Whether the error says that the peer closed normally.
        is_clean_end: bool,
    },
    /// Every operation that it started has completed.
    Ended(Received),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Work {
    Messages,
    Accesses,
    Collectives,
    Shrinks,
    Transfers,
    /// The messages of a sender that left while the receiver was busy.
    Departures,
    /// Receives that were dropped, or timed out.
    CancelledReceives,
}

/// What has reached a member from the other one.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Received {
    /// The numbers of the messages or notifications, in the order of their arrival.
    pub(crate) received: Vec<u32>,
    pub(crate) signals: u64,
}

/// What a node holds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Resources {
    pub(crate) descriptors: usize,
    pub(crate) threads: usize,
    pub(crate) shared_mappings: usize,
    pub(crate) unexpected_bytes: usize,
    pub(crate) heap_bytes: usize,
    pub(crate) resident_bytes: usize,
}
