//! Two nodes on one connection. Each sends messages and accesses the other's memory on one thread,
//! and receives on another.
//!
//! Most sessions end after the last message. In the others, one side closes or aborts while its
//! peer is still sending.

mod accesses;
mod messages;

use std::thread;

use rucx_testkit::Rng;
use rucx_ucp::{Address, Deadline, Endpoint, RemoteKey, Result, Shared};

use self::accesses::{Accesses, Target};
use self::messages::MessageSender;
use super::payload;
use super::task::{POLL_INTERVAL, Purpose, Task};
use crate::protocol::{Event, Received, now};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    Orderly,
    Close,
    Abort,
}

struct Session<'a> {
    task: &'a Task<'a>,
    endpoint: Endpoint<Shared>,
    transport: &'static str,
}

pub(super) fn run(task: &Task<'_>, delivered: &mut Received) -> Result<()> {
    let mut plan = Rng::with_seed(task.seed(Purpose::Plan, 0, 0));
    let (quitter, ending) = (plan.usize(..2), plan.u8(..8));
    let ending = match ending {
        0 if quitter == task.assignment.rank => Ending::Close,
        1 if quitter == task.assignment.rank => Ending::Abort,
        _ => Ending::Orderly,
    };
    let target = Target::new(task)?;
    let endpoint = task.call("connect", || connect(task))?;
    let key = task
        .call("swap keys", || swap_keys(task, &endpoint, &target.key()))
        .inspect_err(|_| endpoint.abort())?;
    let transport = endpoint.info()?.transport.expect("a message has come over it");
    task.report(Event::Connected);

    let session = &Session { task, endpoint, transport };
    let has_quit;
    (has_quit, delivered.received) = thread::scope(|scope| {
        let receiver = scope.spawn(|| messages::receive_all(session));
        (task.check(session.send_traffic(&key, ending)) == Some(true), receiver.join().unwrap())
    });
    // The peer of a side that has quit may still be writing.
    if !has_quit {
        delivered.signals = target.check(task)?;
    }
    task.call("close", || session.endpoint.close().wait(Deadline::NEVER))
}

fn connect(task: &Task<'_>) -> Result<Endpoint<Shared>> {
    let worker = &task.node.worker;
    match &task.assignment.address {
        Some(address) => worker.connect(&Address::from_bytes(address)?),
        None if task.assignment.rank == 0 => {
            let listener = worker.listen(format!("{}:0", task.node.incarnation.ip()))?;
            task.report(Event::Address(listener.local_addr().to_string().into()));
            task.until_cancelled(|| listener.accept().wait(POLL_INTERVAL))
        }
        None => worker.dial(String::from_utf8_lossy(&task.first_members_address()?)),
    }
}

fn swap_keys(task: &Task<'_>, endpoint: &Endpoint<Shared>, key: &RemoteKey) -> Result<RemoteKey> {
    let tag = messages::tag(task, messages::HELLO);
    endpoint.send(tag, key.to_bytes()).wait(Deadline::NEVER)?;
    let hello = task.until_cancelled(|| endpoint.claim(tag).wait(POLL_INTERVAL))?;
    let mut packed = vec![0_u8; hello.info().len];
    hello.recv(&mut packed).wait(Deadline::NEVER)?;
    RemoteKey::from_bytes(&packed)
}

impl Session<'_> {
    /// Says whether this side has quit.
    fn send_traffic(&self, key: &RemoteKey, ending: Ending) -> Result<bool> {
        let task = self.task;
        let mut rng = Rng::with_seed(task.seed(Purpose::Sending, task.assignment.rank, 0));
        let (mut sender, mut accesses) = (MessageSender::new(self), Accesses::new(self, key));
        for _ in 0..rng.u32(1..80) {
            // The pause ends early if the connection does, and the next operation then says why.
            let _ = self.endpoint.disconnected().wait(payload::pause(&mut rng));
            if rng.bool() { sender.burst(&mut rng) } else { accesses.round(&mut rng) }?;
        }
        if ending == Ending::Orderly {
            return sender.finish().map(|()| false);
        }
        task.report(Event::Quitting(now()));
        match ending {
            Ending::Abort => self.endpoint.abort(),
            _ => _ = task.check(task.call("quit", || self.endpoint.close().wait(Deadline::NEVER))),
        }
        Ok(true)
    }
}
