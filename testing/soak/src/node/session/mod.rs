//! Two nodes on one endpoint. Each speaks, with messages and remote accesses, and listens.
//!
//! Most sessions end in good order. In the others, one side closes or aborts while its peer speaks.

mod accesses;
mod messages;

use std::thread;

use rucx_testkit::Rng;
use rucx_ucp::{Address, Deadline, Endpoint, RemoteKey, Result, Shared};

use self::accesses::{Accesses, Target};
use self::messages::Speaker;
use super::payload;
use super::task::{Purpose, SLICE, Task};
use crate::protocol::{News, Receipt, now};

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

pub(super) fn run(task: &Task<'_>, receipt: &mut Receipt) -> Result<()> {
    let mut plan = Rng::with_seed(task.seed(Purpose::Plan, 0, 0));
    let (quitter, ending) = (plan.usize(..2), plan.u8(..8));
    let ending = match ending {
        0 if quitter == task.part.rank => Ending::Close,
        1 if quitter == task.part.rank => Ending::Abort,
        _ => Ending::Orderly,
    };
    let target = Target::new(task)?;
    let endpoint = task.call("connect", || connect(task))?;
    let key = task
        .call("swap keys", || swap_keys(task, &endpoint, &target.key()))
        .inspect_err(|_| endpoint.abort())?;
    let transport = endpoint.info()?.transport.expect("a message has come over it");
    task.tell(News::Up);

    let session = &Session { task, endpoint, transport };
    let has_quit;
    (has_quit, receipt.received) = thread::scope(|scope| {
        let listener = scope.spawn(|| messages::listen(session));
        (task.check(session.speak(&key, ending)) == Some(true), listener.join().unwrap())
    });
    // The peer of a side that has quit may still be writing.
    if !has_quit {
        receipt.signals = target.check(task)?;
    }
    task.call("close", || session.endpoint.close().wait(Deadline::NEVER))
}

fn connect(task: &Task<'_>) -> Result<Endpoint<Shared>> {
    let worker = &task.node.worker;
    match &task.part.address {
        Some(address) => worker.connect(&Address::from_bytes(address)?),
        None if task.part.rank == 0 => {
            let listener = worker.listen(format!("{}:0", task.node.life.ip()))?;
            task.tell(News::Invitation(listener.local_addr().to_string().into()));
            task.until_called_off(|| listener.accept().wait(SLICE))
        }
        None => worker.dial(String::from_utf8_lossy(&task.invitation()?)),
    }
}

fn swap_keys(task: &Task<'_>, endpoint: &Endpoint<Shared>, key: &RemoteKey) -> Result<RemoteKey> {
    let tag = messages::tag(task, messages::HELLO);
    endpoint.send(tag, key.to_bytes()).wait(Deadline::NEVER)?;
    let hello = task.until_called_off(|| endpoint.claim(tag).wait(SLICE))?;
    let mut packed = vec![0_u8; hello.info().len];
    hello.recv(&mut packed).wait(Deadline::NEVER)?;
    RemoteKey::from_bytes(&packed)
}

impl Session<'_> {
    /// Says whether this side has quit.
    fn speak(&self, key: &RemoteKey, ending: Ending) -> Result<bool> {
        let task = self.task;
        let mut rng = Rng::with_seed(task.seed(Purpose::Speaking, task.part.rank, 0));
        let (mut speaker, mut accesses) = (Speaker::new(self), Accesses::new(self, key));
        for _ in 0..rng.u32(1..80) {
            // The pause ends early if the connection does, and the next operation then says why.
            let _ = self.endpoint.disconnected().wait(payload::pause(&mut rng));
            if rng.bool() { speaker.burst(&mut rng) } else { accesses.round(&mut rng) }?;
        }
        if ending == Ending::Orderly {
            return speaker.finish().map(|()| false);
        }
        task.tell(News::Quitting(now()));
        match ending {
            Ending::Abort => self.endpoint.abort(),
            _ => _ = task.check(task.call("quit", || self.endpoint.close().wait(Deadline::NEVER))),
        }
        Ok(true)
    }
}
