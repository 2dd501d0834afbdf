//! A session's remote accesses: numbered puts, each followed by one increment of a counter.
//!
//! The puts take turns between two slots, so the slot that the counter names is never half written.

use std::sync::atomic::Ordering::SeqCst;

use rucx_testkit::{Rng, pattern};
use rucx_ucp::{Access, AtomicOp, Deadline, Extent, Region, RemoteKey, Result, Status};

use super::Session;
use crate::node::payload::{self, MAX_LEN, Quarantine};
use crate::node::task::{Purpose, Task};
use crate::protocol::{Event, Work};

const COUNTER: u64 = 0;
const FIRST_SLOT: usize = 64;
const REGION_LEN: usize = FIRST_SLOT + 2 * MAX_LEN;
const INCREMENT: AtomicOp = AtomicOp::Add(1);

fn slot(number: u64) -> usize {
    FIRST_SLOT + (number % 2) as usize * MAX_LEN
}

/// The memory that the peer accesses: mapped, if it is allocated and the peer is on the same host.
pub(super) struct Target(Region);

impl Target {
    pub(super) fn new(task: &Task<'_>) -> Result<Self> {
        let context = task.node.worker.context();
        Ok(Self(match task.seed(Purpose::Plan, task.assignment.rank, 1) % 2 {
            0 => context.allocate(REGION_LEN, Access::ALL)?,
            _ => context.expose(vec![0_u8; REGION_LEN], Access::ALL)?,
        }))
    }

    pub(super) fn key(&self) -> RemoteKey {
        self.0.key()
    }

    /// The counter, after checking that the put which it counted last is whole.
    pub(super) fn check(&self, task: &Task<'_>) -> Result<u64> {
        let number = self.0.atomic_u64(COUNTER as usize)?.load(SeqCst);
        if number > 0 {
            let seed = task.seed(Purpose::Put, task.peer(), number);
            let read = |offset, bytes: &mut [u8]| self.0.read(slot(number) + offset, bytes);
            pattern::check_with(seed, payload::len(seed), read)?;
        }
        Ok(number)
    }
}

pub(super) struct Accesses<'a> {
    session: &'a Session<'a>,
    key: &'a RemoteKey,
    last_number: u64,
    quarantine: Quarantine,
}

impl<'a> Accesses<'a> {
    pub(super) fn new(session: &'a Session<'a>, key: &'a RemoteKey) -> Self {
        Self { session, key, last_number: 0, quarantine: Quarantine::default() }
    }

    /// Puts the next payload and counts it, and then gets it back.
    pub(super) fn round(&mut self, rng: &mut Rng) -> Result<()> {
        let Session { task, endpoint, transport } = self.session;
        self.last_number += 1;
        let seed = task.seed(Purpose::Put, task.assignment.rank, self.last_number);
        let data = payload::bytes(seed);
        let (len, put) = (data.len(), task.call("put", || self.put_and_count(&data, rng)));
        self.quarantine.keep(data);
        put?;
        task.report(Event::Signalled(self.last_number));

        let gives_up = rng.u8(..8) == 0;
        let deadline = if gives_up { payload::short_deadline(rng).into() } else { Deadline::NEVER };
        let (mut copy, offset) = (vec![0_u8; len], slot(self.last_number) as u64);
        let got = task.call("get", || endpoint.get(&mut copy, self.key, offset).wait(deadline));
        let got = got.map(|()| payload::check(&copy, seed));
        self.quarantine.keep(copy);
        match got {
            Ok(()) => task.count_work(Work::Accesses, 3, 2 * len, transport),
            Err(error) if gives_up && error.status() == Status::TimedOut => {
                task.count_work(Work::Accesses, 2, len, transport);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Each of the three ways to order a flag after its data.
    fn put_and_count(&self, data: &[u8], rng: &mut Rng) -> Result<()> {
        let (endpoint, key, never) = (&self.session.endpoint, self.key, Deadline::NEVER);
        let offset = slot(self.last_number) as u64;
        match rng.u8(..3) {
            0 => endpoint.put(data, key, offset).signal(INCREMENT, key, COUNTER).wait(never)?,
            1 => {
                let (shuffled, extents) = shuffle(data, offset, rng);
                endpoint.put_vectored(shuffled, key, &extents).wait(never)?;
                endpoint.fence()?;
                endpoint.update(INCREMENT, key, COUNTER).wait(never)?;
            }
            _ => {
                endpoint.put(data, key, offset).acknowledged().wait(never)?;
                let before = endpoint.fetch(INCREMENT, key, COUNTER).wait(never)?;
                assert_eq!(before + 1, self.last_number, "an increment was lost or doubled");
                return Ok(());
            }
        }
        endpoint.flush().wait(never)
    }
}

/// The pieces of `data` in a random order, and where each belongs.
fn shuffle(data: &[u8], offset: u64, rng: &mut Rng) -> (Vec<u8>, Vec<Extent>) {
    let step = data.len() / rng.usize(1..200) + 1;
    let mut pieces = Vec::from_iter((offset..).step_by(step).zip(data.chunks(step)));
    rng.shuffle(&mut pieces);
    let (extents, bytes): (Vec<_>, Vec<_>) = (pieces.into_iter())
        .map(|(offset, bytes)| (Extent { offset, len: bytes.len() }, bytes))
        .unzip();
    (bytes.concat(), extents)
}
