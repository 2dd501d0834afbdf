//! A sender that closes or exits normally while its receiver is busy.
//!
//! Each side has a context of its own, so no other thread makes progress for it. The receiver makes
//! no call until the sender has gone. It then answers each message. An answer to a closed socket
//! makes the sender's kernel reset the connection and drop any data that it has not sent.

use std::thread;
use std::time::Duration;

use rucx_testkit::{Rng, pattern};
use rucx_ucp::{Context, Deadline, Endpoint, Result, Status};

use super::task::{POLL_INTERVAL, Purpose, Task};
use crate::protocol::{Event, Received, Work};

const MESSAGE: u64 = 1;
const ANSWER: u64 = 2;
/// The receiver takes this many messages before it is busy, which earns the sender credit.
const WARM_UP: u32 = 12;
const MAX_MESSAGES: u32 = 300;
/// Short enough to be sent eagerly.
const MAX_LEN: usize = 30 << 10;
/// A send that takes this long is waiting for the receiver.
const SEND_PATIENCE: Duration = Duration::from_millis(100);

/// A message starts with its number.
fn payload(task: &Task<'_>, number: u32) -> Vec<u8> {
    let seed = task.seed(Purpose::Message, 0, number.into());
    let len = Rng::with_seed(seed).usize(..MAX_LEN);
    [&number.to_le_bytes()[..], &pattern::bytes(seed, len)].concat()
}

pub(super) fn send(task: &Task<'_>) -> Result<()> {
    let mut rng = Rng::with_seed(task.seed(Purpose::Plan, 0, 0));
    let worker = Context::from_env()?.worker()?;
    let endpoint = worker.dial(String::from_utf8_lossy(&task.first_members_address()?))?;
    task.call("connect", || endpoint.connected().wait(Deadline::NEVER))?;
    task.report(Event::Connected);

    let (mut succeeded, mut outcome) = (Vec::new(), Ok(()));
    for number in 1..=rng.u32(WARM_UP..=MAX_MESSAGES) {
        let deadline = if number <= WARM_UP { Deadline::NEVER } else { SEND_PATIENCE.into() };
        match task.call("send", || endpoint.send(MESSAGE, payload(task, number)).wait(deadline)) {
            Ok(()) => succeeded.push(number),
            Err(error) if error.status() == Status::TimedOut => break,
            Err(error) => outcome = Err(error),
        }
        if number == WARM_UP && outcome.is_ok() {
            let answer = || endpoint.recv(ANSWER, &mut [0_u8; 0]).wait(Deadline::NEVER);
            outcome = task.call("await the answer", answer).map(drop);
        }
        if outcome.is_err() {
            break;
        }
    }
    succeeded.iter().for_each(|&number| {
        task.report(Event::Sent { last: number, succeeded: vec![number], cancelled: Vec::new() })
    });
    outcome?;

    if task.assignment.exits {
        task.report(Event::ReadyToExit);
        loop {
            thread::park();
        }
    }
    // Otherwise dropping the worker is all that it does.
    if rng.bool() {
        task.call("close", || endpoint.close().wait(Deadline::NEVER))?;
        task.report(Event::Flushed);
    }
    Ok(())
}

pub(super) fn receive(task: &Task<'_>, delivered: &mut Received) -> Result<()> {
    let worker = Context::from_env()?.worker()?;
    let listener = worker.listen(format!("{}:0", task.node.incarnation.ip()))?;
    task.report(Event::Address(listener.local_addr().to_string().into()));
    let endpoint =
        task.call("accept", || task.until_cancelled(|| listener.accept().wait(POLL_INTERVAL)))?;
    task.report(Event::Connected);

    let mut bytes = 0;
    let end = loop {
        match receive_one(task, &endpoint) {
            Ok((number, len)) => {
                delivered.received.push(number);
                bytes += len;
            }
            Err(error) => break error,
        }
        if delivered.received.len() >= WARM_UP as usize {
            // It fails once the connection has ended, and the next receive then says why.
            let _ = task.call("answer", || endpoint.send(ANSWER, "").wait(Deadline::NEVER));
        }
        if delivered.received.len() == WARM_UP as usize {
            task.await_cancel();
        }
    };
    if let Some(transport) = endpoint.info()?.transport {
        task.count_work(Work::Departures, delivered.received.len(), bytes, transport);
    }
    if end.status() == Status::NotConnected { Ok(()) } else { Err(end) }
}

/// The number and the length of the next message.
fn receive_one(task: &Task<'_>, endpoint: &Endpoint) -> Result<(u32, usize)> {
    let mut buffer = vec![0_u8; size_of::<u32>() + MAX_LEN];
    loop {
        match task.call("receive", || endpoint.recv(MESSAGE, &mut buffer).wait(Deadline::NEVER)) {
            Ok(info) => {
                let number = u32::from_le_bytes(*buffer.first_chunk().expect("it is long enough"));
                assert!(buffer[..info.len] == payload(task, number), "message {number} is wrong");
                return Ok((number, info.len));
            }
            // The send that was given up.
            Err(error) if error.status() == Status::Canceled => {}
            Err(error) => return Err(error),
        }
    }
}
