//! What the supervisor and its nodes say to each other.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// The nodes' `RUCX_FAILURE_TIMEOUT`.
pub(crate) const FAILURE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the members of an activity may take to meet, and their `RUCX_CONNECT_TIMEOUT`.
pub(crate) const MEETING_TIMEOUT: Duration = Duration::from_secs(8);
/// The same two where nothing may fail. All of this many probes are seldom lost by chance, and a
/// meeting outlasts an outage and TCP's back-off after it.
pub(crate) const SURVIVABLE_TIMEOUTS: [Duration; 2] =
    [Duration::from_secs(8), Duration::from_secs(35)];

/// The time on a clock that all processes share.
pub(crate) fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).expect("the clock exists").into()
}

/// One life of a node. Its successor has the same slot, host and port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Life {
    pub(crate) slot: usize,
    pub(crate) number: u64,
}

impl Life {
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

/// One member's part in an activity.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) activity: u64,
    pub(crate) kind: Kind,
    pub(crate) seed: u64,
    pub(crate) members: Vec<Life>,
    pub(crate) rank: usize,
    /// The other worker's address, if a session connects by that and not through a listener.
    pub(crate) address: Option<Vec<u8>>,
    /// Whether the sender of a departure leaves by the exit of its process.
    pub(crate) exits: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Begin(Part),
    Pass(u64, Note),
    /// Drop what ended activities have left, and report the [`Level`].
    Measure,
    /// Print the calls that have not returned.
    Explain,
    /// Call `exit`, and close nothing first.
    Exit,
}

/// News for a member of an activity.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// Where to meet the first member.
    Invitation(Vec<u8>),
    /// Wait no more for a member with which there is no connection to fail.
    CalledOff,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Ready { address: Vec<u8>, level: Level },
    Level(Level),
    News(u64, News),
}

/// What a member says about an activity. Once sent, it outlives the member.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum News {
    Invitation(Vec<u8>),
    /// It has met the others.
    Up,
    /// Operations have succeeded.
    Did {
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
    /// Its sends are over, and it waits for [`Order::Exit`].
    ReadyToExit,
    /// So many of its signalled puts have been flushed.
    Signalled(u64),
    /// It is about to close or abort in mid-course.
    Quitting(Duration),
    Failed {
        at: Duration,
        error: String,
        /// Whether the error says that the peer closed in good order.
        is_clean_end: bool,
    },
    /// Every operation that it started has completed.
    Ended(Receipt),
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
pub(crate) struct Receipt {
    /// The numbers of the messages or notifications, in the order of their arrival.
    pub(crate) received: Vec<u32>,
    pub(crate) signals: u64,
}

/// What a node holds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Level {
    pub(crate) descriptors: usize,
    pub(crate) threads: usize,
    pub(crate) shared_mappings: usize,
    pub(crate) unexpected_bytes: usize,
    pub(crate) heap_bytes: usize,
    pub(crate) resident_bytes: usize,
}
