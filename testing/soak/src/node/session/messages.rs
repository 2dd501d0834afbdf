//! A session's tagged messages. Each has a number in its tag, and a payload that follows from it.

use std::thread;
use std::time::Duration;

use rucx_testkit::Rng;
use rucx_ucp::{Deadline, Result, Selector, Status, TagInfo};

use super::Session;
use crate::node::payload::{self, MAX_LEN, Quarantine};
use crate::node::task::{Purpose, Task};
use crate::protocol::{Event, Work};

/// The number of the message that opens a session.
pub(super) const HELLO: u32 = 0;
/// The number of the message after which the sender is silent.
const LAST: u32 = u32::MAX;
/// The most receives that are posted at once.
const WINDOW: usize = 3;

pub(super) fn tag(task: &Task<'_>, number: u32) -> u64 {
    task.assignment.activity << u32::BITS | u64::from(number)
}

/// What the sender does to a message that it has started.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Handling {
    Wait,
    Cancel,
    GiveUp,
}

pub(super) struct MessageSender<'a> {
    session: &'a Session<'a>,
    last_number: u32,
    quarantine: Quarantine,
}

impl<'a> MessageSender<'a> {
    pub(super) fn new(session: &'a Session<'a>) -> Self {
        Self { session, last_number: HELLO, quarantine: Quarantine::default() }
    }

    /// Starts several sends, and sees each to its end even if one fails.
    pub(super) fn burst(&mut self, rng: &mut Rng) -> Result<()> {
        let Session { task, endpoint, transport } = self.session;
        let numbers = self.last_number + 1..=self.last_number + rng.u32(1..=12);
        self.last_number = *numbers.end();
        let sends = Vec::from_iter(numbers.map(|number| {
            let data =
                payload::bytes(task.seed(Purpose::Message, task.assignment.rank, number.into()));
            let send = match rng.u8(..8) {
                0 => endpoint.send_sync(tag(task, number), data).start(),
                _ => endpoint.send(tag(task, number), data).start(),
            };
            let handling = match rng.u8(..16) {
                0 => Handling::Cancel,
                1 => Handling::GiveUp,
                _ => Handling::Wait,
            };
            if handling == Handling::Cancel {
                send.cancel();
            }
            (number, send, handling)
        }));

        let (mut succeeded, mut cancelled, mut bytes, mut outcome) = (vec![], vec![], 0, Ok(()));
        for (number, send, handling) in sends {
            let deadline = match handling {
                Handling::GiveUp => payload::short_deadline(rng).into(),
                _ => Deadline::NEVER,
            };
            let (result, data) = task.call("send", || Ok(send.wait(deadline)))?;
            match (result.as_ref().map_err(|error| error.status()), handling) {
                (Ok(()), _) => {
                    succeeded.push(number);
                    bytes += data.len();
                }
                // An abort gives the same status, and leaves delivery unknown.
                (Err(Status::Canceled), Handling::Cancel) if endpoint.error().is_none() => {
                    cancelled.push(number);
                }
                (Err(Status::TimedOut), Handling::GiveUp) => {}
                _ => outcome = outcome.and(result),
            }
            self.quarantine.keep(data);
        }
        task.count_work(Work::Messages, succeeded.len(), bytes, transport);
        task.report(Event::Sent { last: self.last_number, succeeded, cancelled });
        outcome.map_err(|error| error.context("send"))?;
        if rng.bool() {
            task.call("flush", || endpoint.flush().wait(Deadline::NEVER))?;
            task.report(Event::Flushed);
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        let Session { task, endpoint, .. } = self.session;
        task.call("send the last", || endpoint.send(tag(task, LAST), "").wait(Deadline::NEVER))
    }
}

/// Receives until the peer's last message, or until none is left of a connection that has ended.
/// Returns their numbers.
pub(super) fn receive_all(session: &Session<'_>) -> Vec<u32> {
    let Session { task, endpoint, .. } = session;
    let mut rng = Rng::with_seed(task.seed(Purpose::Receiving, task.assignment.rank, 0));
    let mut receiver = MessageReceiver {
        session,
        selector: Selector::masked(tag(task, 0), u64::MAX << u32::BITS),
        spare: Vec::new(),
        received: Vec::new(),
        has_received_last: false,
        quarantine: Quarantine::default(),
    };
    while !receiver.has_received_last {
        if rng.u8(..16) == 0 {
            // Lets messages arrive with no receive posted.
            thread::sleep(Duration::from_millis(rng.u64(..5)));
        }
        let round = match rng.u8(..3) {
            0 => receiver.claim(),
            1 => receiver.window(&mut rng),
            _ => receiver.cancel_receives(&mut rng),
        };
        // A receive also fails when its sender gives up, so only a probe shows the end.
        if let Err(error) = round
            && !receiver.has_received_last
        {
            match endpoint.probe(receiver.selector).now() {
                Ok(_) if error.status() == Status::Canceled => {}
                Ok(_) => _ = task.check::<()>(Err(error)),
                Err(end) => {
                    task.check::<()>(Err(end.context("receive")));
                    // The peer will receive no more, so a rendezvous send to it would never
                    // complete.
                    endpoint.abort();
                    break;
                }
            }
        }
    }
    receiver.received
}

struct MessageReceiver<'a> {
    session: &'a Session<'a>,
    selector: Selector,
    spare: Vec<Vec<u8>>,
    received: Vec<u32>,
    has_received_last: bool,
    quarantine: Quarantine,
}

impl MessageReceiver<'_> {
    fn claim(&mut self) -> Result<()> {
        let Session { task, endpoint, .. } = self.session;
        let message = task.call("claim", || endpoint.claim(self.selector).wait(Deadline::NEVER))?;
        let receive = message.recv(vec![0_u8; message.info().len]).start();
        let (result, buffer) = task.call("receive", || Ok(receive.wait(Deadline::NEVER)))?;
        let outcome = result.map(|info| self.accept(info, &buffer));
        self.quarantine.keep(buffer);
        outcome
    }

    fn window(&mut self, rng: &mut Rng) -> Result<()> {
        let Session { task, endpoint, .. } = self.session;
        let receives = Vec::from_iter((0..rng.usize(1..=WINDOW)).map(|_| {
            let buffer = self.spare.pop().unwrap_or_else(|| vec![0; MAX_LEN]);
            endpoint.recv(self.selector, buffer).start()
        }));
        let mut outcome = Ok(());
        for receive in receives {
            if self.has_received_last || rng.u8(..64) == 0 {
                receive.cancel();
            }
            match task.call("receive", || Ok(receive.wait(Deadline::NEVER)))? {
                (Ok(info), buffer) => {
                    self.accept(info, &buffer);
                    self.spare.push(buffer);
                }
                (Err(error), buffer) => {
                    self.quarantine.keep(buffer);
                    outcome = outcome.and(Err(error));
                }
            }
        }
        outcome
    }

    /// Drops some receives, and lets others time out, before, during and after their message. The
    /// message must stay at the head of the unexpected queue.
    fn cancel_receives(&mut self, rng: &mut Rng) -> Result<()> {
        let Session { task, endpoint, transport } = self.session;
        task.call("probe", || endpoint.probe(self.selector).wait(Deadline::NEVER))?;
        for _ in 0..rng.u8(1..6) {
            let buffer = self.spare.pop().unwrap_or_else(|| vec![0; MAX_LEN]);
            let (receive, pause) =
                (endpoint.recv(self.selector, buffer).start(), payload::short_deadline(rng));
            if rng.bool() {
                let _ = endpoint.disconnected().wait(pause);
                drop(receive);
            } else {
                let (result, buffer) = task.call("receive", || Ok(receive.wait(pause)))?;
                let result = result.map(|info| self.accept(info, &buffer));
                self.quarantine.keep(buffer);
                match result {
                    Ok(()) if self.has_received_last => break,
                    Ok(()) => continue,
                    Err(error) if error.status() == Status::TimedOut => {}
                    Err(error) => return Err(error),
                }
            }
            task.count_work(Work::CancelledReceives, 1, 0, transport);
        }
        Ok(())
    }

    fn accept(&mut self, info: TagInfo, buffer: &[u8]) {
        let (task, number) = (self.session.task, info.tag as u32);
        assert_eq!(info.tag, tag(task, number), "a receive took a tag that it did not select");
        assert!(!self.has_received_last, "message {number} came after the last");
        if number == LAST {
            self.has_received_last = true;
        } else {
            let seed = task.seed(Purpose::Message, task.peer(), number.into());
            payload::check(&buffer[..info.len], seed);
            self.received.push(number);
        }
    }
}
