//! One engine writes numbered blocks to another, with notifications, and reads from its cache.
//!
//! Each block has a slot of its own on both sides, so a late write cannot hide.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use rucx_testkit::{Rng, pattern};
use rucx_ucp::{Deadline, Error, Result, Status};
use rucx_xfer::{ConnectionState, Engine, Memory, MemoryOptions, Piece, RemoteMemory, Request};

use super::payload::{self, POISON};
use super::task::{POLL_INTERVAL, Purpose, Task};
use crate::protocol::{Event, Incarnation, Received, Work};

const BLOCKS: u32 = 48;
const SLOT: usize = 128 << 10;
/// The timeout of a transfer that is meant to run to its end.
const FOR_EVER: Duration = Duration::MAX;

/// A node's engine, with a cache whose contents differ for each incarnation.
pub(super) struct NodeEngine {
    engine: Engine,
    _cache: Memory,
    /// For each slot, the incarnation that this engine last connected to.
    met: Mutex<HashMap<usize, Incarnation>>,
}

impl NodeEngine {
    pub(super) fn open(incarnation: Incarnation) -> Result<Self> {
        let engine = Engine::new(&incarnation.engine_name())?;
        let contents = pattern::bytes(incarnation.number, 2 * SLOT);
        let _cache = engine.register(contents, MemoryOptions::named(cache_name(incarnation)))?;
        Ok(Self { engine, _cache, met: Mutex::default() })
    }

    pub(super) fn disconnect_all(&self) {
        for (peer, _) in self.engine.connections() {
            self.engine.disconnect(&peer, FOR_EVER).unwrap();
        }
    }

    /// Connects, or goes on with the connection of an earlier activity. Returns the peer's cache.
    fn connect(&self, task: &Task<'_>, peer: Incarnation) -> Result<RemoteMemory> {
        let (engine, name) = (&self.engine, &peer.engine_name());
        // The death of the peer's predecessor must surface on an idle connection too.
        if self.met.lock().unwrap().insert(peer.slot, peer) != Some(peer) {
            while matches!(engine.connection(name), ConnectionState::Connected) {
                thread::sleep(POLL_INTERVAL);
            }
        }
        engine.connect(name, rucx_ucp::Config::from_env()?.connect_timeout())?;
        // If the peer has died, its replacement may have accepted the connection.
        task.until_cancelled(|| engine.find_memory(name, &cache_name(peer), POLL_INTERVAL))
            .inspect_err(|_| drop(engine.disconnect(name, FOR_EVER)))
    }
}

fn cache_name(incarnation: Incarnation) -> String {
    format!("cache {}", incarnation.number)
}

fn slots_name(task: &Task<'_>) -> String {
    format!("slots {}", task.assignment.activity)
}

/// The seed, offset and length of a block.
fn block(task: &Task<'_>, number: u32) -> (u64, usize, usize) {
    let seed = task.seed(Purpose::Write, 0, number.into());
    (seed, number as usize * SLOT, payload::len(seed).min(SLOT))
}

fn register_slots(task: &Task<'_>, options: MemoryOptions) -> Result<Memory> {
    let (engine, len) = (&task.node.transfers.engine, BLOCKS as usize * SLOT);
    Ok(match task.seed(Purpose::Plan, task.assignment.rank, 0) % 2 {
        0 => engine.register(engine.allocate(len)?, options)?,
        _ => engine.register(vec![0; len], options)?,
    })
}

fn read_slot(memory: &Memory, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    memory.read(offset, &mut bytes).unwrap();
    bytes
}

/// The target: it checks each block as soon as its notification is there.
pub(super) fn serve(task: &Task<'_>, delivered: &mut Received) -> Result<()> {
    let engine = &task.node.transfers.engine;
    let slots = register_slots(task, MemoryOptions::named(slots_name(task)))?;
    let mut is_over = false;
    loop {
        let patience = if is_over { Duration::ZERO } else { POLL_INTERVAL };
        let Ok(notification) = engine.wait_notification(patience) else {
            if std::mem::replace(&mut is_over, task.is_cancelled()) {
                return Ok(slots.deregister().map(drop)?);
            }
            continue;
        };
        let word = u64::from_le_bytes(notification.bytes.try_into().unwrap());
        // Any other notification is from an earlier activity, whose sender died or gave up.
        if word >> u32::BITS == task.assignment.activity {
            let (seed, offset, len) = block(task, word as u32);
            pattern::check(&read_slot(&slots, offset, len), seed);
            delivered.received.push(word as u32);
        }
    }
}

/// The initiator: it connects, and then writes and reads blocks.
pub(super) fn issue(task: &Task<'_>) -> Result<()> {
    let (transfers, peer) = (&task.node.transfers, task.assignment.members[1]);
    let (engine, name) = (&transfers.engine, &peer.engine_name());
    let cache = task.call("connect", || transfers.connect(task, peer))?;
    let slots = task.call("find memory", || {
        task.until_cancelled(|| engine.find_memory(name, &slots_name(task), POLL_INTERVAL))
    })?;
    task.report(Event::Connected);

    let local = register_slots(task, MemoryOptions::private())?;
    let mut issuer = Issuer { task, engine, name, cache, slots, local, next: 0 };
    let mut rng = Rng::with_seed(task.seed(Purpose::Sending, 0, 0));
    let mut outcome = Ok(());
    while outcome.is_ok() && issuer.next < BLOCKS {
        thread::sleep(payload::pause(&mut rng));
        outcome = issuer.burst(&mut rng);
    }
    task.check(outcome);
    for (_, offset, len) in (0..issuer.next).map(|number| block(task, number)) {
        pattern::check(&read_slot(&issuer.local, offset, len), POISON);
    }
    issuer.local.deregister().expect("no transfer is left");
    if rng.bool() {
        task.call("disconnect", || engine.disconnect(name, FOR_EVER))?;
    }
    Ok(())
}

struct Issuer<'a> {
    task: &'a Task<'a>,
    engine: &'a Engine,
    name: &'a str,
    cache: RemoteMemory,
    slots: RemoteMemory,
    local: Memory,
    next: u32,
}

/// A transfer that has started.
struct Started {
    request: Request,
    /// Where in the cache a read starts.
    source: Option<usize>,
    is_cut_short: bool,
}

impl Issuer<'_> {
    /// Starts a few transfers, and checks that each is reported once.
    fn burst(&mut self, rng: &mut Rng) -> Result<()> {
        let (task, engine) = (self.task, self.engine);
        let (mut started, mut outcome) = (BTreeMap::new(), Ok(()));
        for number in self.next..BLOCKS.min(self.next + rng.u32(1..=4)) {
            match self.start(number, rng) {
                Ok(transfer) => drop(started.insert(number, transfer)),
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            }
            self.next += 1;
        }
        let (mut succeeded, mut count, mut bytes) = (Vec::new(), 0, 0);
        while !started.is_empty() {
            for completion in task.call("transfer", || engine.wait_completions(Deadline::NEVER))? {
                let number = completion.tag as u32;
                let transfer = started.remove(&number).expect("a transfer completes once");
                let status = |result: &Result<()>| result.as_ref().err().map(Error::status);
                assert_eq!(status(&transfer.request.cancel()), status(&completion.result));
                let (_, offset, len) = block(task, number);
                if completion.result.is_ok() {
                    (count, bytes) = (count + 1, bytes + len);
                }
                match (status(&completion.result), transfer.source) {
                    (None, Some(source)) => {
                        let incarnation = task.assignment.members[1].number;
                        pattern::check_at(
                            &read_slot(&self.local, offset, len),
                            incarnation,
                            source,
                        );
                    }
                    (None, None) => succeeded.push(number),
                    (Some(Status::Canceled | Status::TimedOut), _) if transfer.is_cut_short => {}
                    _ => outcome = outcome.and(completion.result),
                }
                self.local.write(offset, &pattern::bytes(POISON, len))?;
            }
        }
        let transport = engine.statistics(self.name).and_then(|statistics| statistics.transport);
        task.count_work(Work::Transfers, count, bytes, transport.expect("it has been connected"));
        task.report(Event::Sent {
            last: self.next.saturating_sub(1),
            succeeded,
            cancelled: Vec::new(),
        });
        outcome.map_err(|error| error.context("transfer"))
    }

    fn start(&self, number: u32, rng: &mut Rng) -> Result<Started> {
        let (seed, offset, len) = block(self.task, number);
        let source = rng.bool().then(|| rng.usize(..SLOT));
        let step = len / rng.usize(1..100) + 1;
        let mut starts = Vec::from_iter((0..len).step_by(step));
        rng.shuffle(&mut starts);
        let pieces = starts.iter().map(|&start| {
            let remote = match source {
                Some(source) => self.cache.at((source + start) as u64),
                None => self.slots.at((offset + start) as u64),
            };
            Piece::new(self.local.at(offset + start), remote, step.min(len - start))
        });
        let transfer = if source.is_some() {
            self.engine.read(self.name, pieces)
        } else {
            self.local.write(offset, &pattern::bytes(seed, len))?;
            let word = self.task.assignment.activity << u32::BITS | u64::from(number);
            self.engine.write(self.name, pieces).notify(word.to_le_bytes())
        };
        let (cancels, times_out) = (rng.u8(..16) == 0, rng.u8(..16) == 0);
        let timeout = if times_out { payload::short_deadline(rng) } else { FOR_EVER };
        let request = transfer.timeout(timeout).tag(number.into()).start()?;
        if cancels {
            thread::sleep(payload::short_deadline(rng));
            let _ = request.cancel();
        }
        Ok(Started { request, source, is_cut_short: cancels || times_out })
    }
}
