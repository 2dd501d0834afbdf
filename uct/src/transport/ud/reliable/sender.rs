//! The sending half: keeps each message until it is acknowledged, and finds out which were lost.
//!
//! A datagram counts as lost only once a later one is known to have arrived. A timeout just sends
//! the oldest again, to draw an acknowledgement, so a peer that is busy elsewhere costs one
//! datagram per timeout and does not shrink the congestion window.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use super::congestion::{CongestionWindow, RoundTrip};
use super::header::{Acknowledgement, Stamp};
use super::{Pool, WINDOW, distance};

/// A datagram that this many later ones have overtaken is lost, not merely late.
const REORDERING: i32 = 3;
/// How many retransmissions in a row a polling peer must miss before the connection fails.
const MISSES_TO_FAIL: u32 = 16;
const MAX_TIMEOUT: Duration = Duration::from_millis(500);

/// What a timeout asks of the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum TimeoutAction {
    /// Ask over the control connection for the peer's cumulative acknowledgement, and whether it is
    /// polling.
    Stalled,
    /// The peer keeps polling and nothing has got through for the failure timeout.
    Broken,
}

/// The peer acknowledged a message that was never sent.
#[derive(Debug, PartialEq, Eq)]
pub(in super::super) struct Violation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Unsent,
    InFlight {
        serial: u32,
        since: Instant,
    },
    Lost,
    /// The peer keeps it until those before it arrive.
    Arrived,
}

#[derive(Debug)]
struct Message {
    datagram: Vec<u8>,
    state: State,
}

/// A stretch of time in which nothing was acknowledged.
#[derive(Clone, Copy, Debug)]
struct Wait {
    since: Instant,
    deadline: Instant,
    timeouts: u32,
    /// Retransmissions after which the peer was polling.
    misses: u32,
}

#[derive(Debug)]
pub(super) struct Sender {
    /// The sequence number of `queue[0]`.
    oldest: u32,
    queue: VecDeque<Message>,
    /// Messages from this index on are unsent.
    transmitted: usize,
    in_flight: usize,
    lost: usize,
    /// Whether the next transmission is due to a timeout, and so ignores the congestion window.
    urgent: bool,
    next_serial: u32,
    /// The highest serial number that the peer has seen.
    echo: u32,
    /// Losses of datagrams before this serial number have already shrunk the window.
    recovery: u32,
    newly_acknowledged: usize,
    wait: Option<Wait>,
    /// Whether a [`TimeoutAction::Stalled`] is unanswered.
    asking: bool,
    window: CongestionWindow,
    round_trip: RoundTrip,
    failure_timeout: Duration,
}

impl Sender {
    pub(super) fn new(first: u32, failure_timeout: Duration) -> Self {
        Self {
            oldest: first,
            queue: VecDeque::new(),
            transmitted: 0,
            in_flight: 0,
            lost: 0,
            urgent: false,
            next_serial: first,
            echo: first.wrapping_sub(1),
            recovery: first,
            newly_acknowledged: 0,
            wait: None,
            asking: false,
            window: CongestionWindow::new(),
            round_trip: RoundTrip::new(MAX_TIMEOUT.min(failure_timeout / (MISSES_TO_FAIL + 4))),
            failure_timeout,
        }
    }

    pub(super) fn unacknowledged(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn unreported(&self) -> usize {
        self.queue.len() + self.newly_acknowledged
    }

    pub(super) fn poll_acknowledged(&mut self) -> usize {
        mem::take(&mut self.newly_acknowledged)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.wait.map(|wait| wait.deadline)
    }

    /// Each unacknowledged datagram with its sequence number, oldest first.
    pub(super) fn unacked_messages(&self) -> impl Iterator<Item = (u32, &[u8])> {
        let sequences = (0..).map(|index| self.oldest.wrapping_add(index));
        sequences.zip(self.queue.iter().map(|message| &message.datagram[..]))
    }

    pub(super) fn push(&mut self, datagram: Vec<u8>) {
        assert!(self.queue.len() < WINDOW, "the caller checks for room");
        self.queue.push_back(Message { datagram, state: State::Unsent });
    }

    pub(super) fn is_ready(&self) -> bool {
        let waiting = self.lost > 0 || self.transmitted < self.queue.len();
        waiting && (self.in_flight < self.window.size() || self.urgent)
    }

    /// The oldest message that is lost or unsent, if the congestion window has room for it.
    pub(super) fn transmit(&mut self, now: Instant) -> Option<(Stamp, &mut [u8])> {
        if !self.is_ready() {
            return None;
        }
        let index = match self.lost {
            0 => self.transmitted,
            _ => self.queue.iter().position(|message| message.state == State::Lost)?,
        };
        let serial = self.next_serial;
        self.next_serial = serial.wrapping_add(1);
        self.transmitted = self.transmitted.max(index + 1);
        self.urgent = false;
        self.set_state(index, State::InFlight { serial, since: now });
        if self.wait.is_none() {
            self.restart_wait(now);
        }
        let sequence = self.oldest.wrapping_add(index as u32);
        Some((Stamp { sequence, serial }, &mut self.queue[index].datagram))
    }

    pub(super) fn handle_acknowledgement(
        &mut self,
        now: Instant,
        Acknowledgement { next, mut early, echo }: Acknowledgement,
        pool: &mut Pool,
    ) -> Result<(), Violation> {
        // An acknowledgement that a later one has overtaken is ignored.
        let Ok(delivered) = usize::try_from(distance(self.oldest, next)) else { return Ok(()) };
        let reach = delivered + WINDOW - early.leading_zeros() as usize;
        if reach > self.transmitted || distance(echo, self.next_serial) <= 0 {
            return Err(Violation);
        }
        let heard_more = distance(self.echo, echo) > 0;
        if heard_more {
            self.echo = echo;
        }
        (0..delivered).for_each(|index| self.mark_arrived(index, Some(now)));
        while early != 0 {
            self.mark_arrived(delivered + early.trailing_zeros() as usize, Some(now));
            early &= early - 1;
        }
        self.retire(delivered, pool);
        if heard_more || delivered > 0 {
            self.find_losses(REORDERING);
            self.restart_wait(now);
        }
        Ok(())
    }

    pub(super) fn handle_cumulative_ack(
        &mut self,
        now: Instant,
        next: u32,
        pool: &mut Pool,
    ) -> Result<(), Violation> {
        let Ok(delivered @ 1..) = usize::try_from(distance(self.oldest, next)) else {
            return Ok(());
        };
        if delivered > self.transmitted {
            return Err(Violation);
        }
        (0..delivered).for_each(|index| self.mark_arrived(index, None));
        self.retire(delivered, pool);
        self.restart_wait(now);
        Ok(())
    }

    pub(super) fn handle_peer_polling(&mut self) {
        if let (true, Some(wait)) = (mem::take(&mut self.asking), &mut self.wait) {
            wait.misses += 1;
        }
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) -> Option<TimeoutAction> {
        let wait = self.wait.as_mut().filter(|wait| now >= wait.deadline)?;
        if wait.misses >= MISSES_TO_FAIL && now - wait.since >= self.failure_timeout {
            return Some(TimeoutAction::Broken);
        }
        wait.timeouts = wait.timeouts.saturating_add(1);
        wait.deadline = now + self.round_trip.timeout(wait.timeouts);
        // Until the peer answers it has not polled, so there is nothing new to ask.
        let stalled = wait.timeouts > 1 && !self.asking;
        self.find_losses(1);
        self.set_state(0, State::Lost);
        self.urgent = true;
        self.asking |= stalled;
        stalled.then_some(TimeoutAction::Stalled)
    }

    /// Records an arrival that was reported at `now`, or at no particular time.
    fn mark_arrived(&mut self, index: usize, now: Option<Instant>) {
        if let State::InFlight { serial, since } = self.queue[index].state {
            if let Some(now) = now.filter(|_| serial == self.echo) {
                self.round_trip.add_sample(now.saturating_duration_since(since));
            }
            if distance(self.recovery, serial) >= 0 {
                self.window.on_arrival();
            }
        }
        self.set_state(index, State::Arrived);
    }

    fn retire(&mut self, count: usize, pool: &mut Pool) {
        self.queue.drain(..count).for_each(|message| pool.give_back(message.datagram));
        self.oldest = self.oldest.wrapping_add(count as u32);
        self.transmitted -= count;
        self.newly_acknowledged += count;
        // Keep it close, or after a wrap-around it would compare as being ahead.
        if distance(self.recovery, self.next_serial) > 1 << 30 {
            self.recovery = self.next_serial.wrapping_sub(1 << 29);
        }
    }

    /// Marks as lost the datagrams that at least `overtaken` later ones have passed.
    fn find_losses(&mut self, overtaken: i32) {
        for index in 0..self.transmitted {
            let State::InFlight { serial, .. } = self.queue[index].state else { continue };
            if distance(serial, self.echo) >= overtaken {
                self.set_state(index, State::Lost);
                if distance(self.recovery, serial) >= 0 {
                    self.recovery = self.next_serial;
                    self.window.on_loss();
                }
            }
        }
    }

    fn restart_wait(&mut self, now: Instant) {
        self.wait = (self.transmitted > 0).then(|| Wait {
            since: now,
            deadline: now + self.round_trip.timeout(0),
            timeouts: 0,
            misses: 0,
        });
    }

    /// The one place where states change, so that their counts stay true.
    fn set_state(&mut self, index: usize, state: State) {
        match mem::replace(&mut self.queue[index].state, state) {
            State::InFlight { .. } => self.in_flight -= 1,
            State::Lost => self.lost -= 1,
            State::Unsent | State::Arrived => {}
        }
        match state {
            State::InFlight { .. } => self.in_flight += 1,
            State::Lost => self.lost += 1,
            State::Unsent | State::Arrived => {}
        }
    }
}
