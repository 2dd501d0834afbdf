//! One-sided writes, and flags that say that they have arrived, as GPU collectives use them.
//!
//! Rank 0 writes into rank 1's memory. The three checks follow MSCCL++'s InfiniBand tests.
//!
//! `cargo run --release --example rdma_signal [-- --transport rc]`

use std::cell::Cell;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use rucx_examples::{Options, PATIENCE, check, run_pair, swap};
use rucx_ucs::bootstrap::Bootstrap;
use rucx_uct::{
    Access, AtomicOp, AtomicOps, Capabilities, ConnectOptions, Context, Endpoint, EndpointAddress,
    Error, Region, RemoteKey, Result, Status, Width, Worker,
};

/// A region is 65,536 words of data and then a counter.
const COUNTER: usize = 8 * 65_536;
const QUEUE_DEPTH: u32 = 8192;
/// Only one write of the data in this many asks for a completion.
const SIGNAL_PERIOD: u64 = 1024;

/// A way to tell the target that the writes before it have arrived.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flag {
    /// Adds one to the counter.
    Atomic,
    /// Writes no bytes, and hands the target a number.
    Immediate,
}

struct Rank<'a> {
    job: &'a mut Bootstrap,
    worker: Worker,
    endpoint: Endpoint,
    region: Region,
    /// The key to the other rank's region.
    key: RemoteKey,
    last_immediate: Rc<Cell<u32>>,
    /// How many flags have been raised.
    flags: u64,
}

fn main() -> ExitCode {
    run_pair(run)
}

fn run(options: &Options, job: &mut Bootstrap) -> Result<()> {
    let context = Context::from_env()?;
    let transport = options.transport.as_deref().unwrap_or("shm");
    let (domain, resource) = context.find_resource(transport, options.device.as_deref())?;
    let worker = context.worker()?;
    let interface = worker.open_interface(&resource)?;
    let attributes = interface.attributes();
    let can_write = attributes.capabilities.contains(Capabilities::PUT_IMMEDIATE);
    check(
        can_write && job.size() == 2,
        "this example needs writes between processes: shm, tcp or rc",
    )?;

    // An adapter must pin the region before the key is taken.
    let region = context.expose(context.allocate(COUNTER + 8)?, Access::ALL)?;
    domain.attach(&region)?;
    let key = RemoteKey::from_bytes(&swap(job, &region.key().to_bytes())?)?;

    let last_immediate = Rc::new(Cell::new(0));
    let inbox = last_immediate.clone();
    interface.on_immediate(move |_, value| inbox.set(value));

    let endpoint = interface.create_endpoint()?;
    let peer = EndpointAddress::from_bytes(&swap(job, &endpoint.address()?.to_bytes())?)?;
    endpoint.connect_with(&peer, &ConnectOptions::new().queue_depth(QUEUE_DEPTH))?;
    endpoint.wait_connected(PATIENCE)?;

    // Without atomics (try RUCX_IB_ATOMICS=no), all signalling goes by immediate.
    let has_atomics = attributes.atomics64.contains(AtomicOps::ADD);
    let flags = &[Flag::Atomic, Flag::Immediate][usize::from(!has_atomics)..];
    // Soft-RoCE is a thousand times slower than an adapter.
    let (signals, rounds) =
        if resource.device.starts_with("rxe") { (500, 20) } else { (100_000, 10_000) };

    let mut rank = Rank { job, worker, endpoint, region, key, last_immediate, flags: 0 };
    let mut report =
        vec![format!("{signals} signalled writes, {:.2?} each", rank.write_words(signals)?)];
    report.push(format!(
        "{signals} flags ({:?}), {:.2?} each",
        flags[0],
        rank.count_up(flags[0], signals)?
    ));
    for &flag in flags {
        (0..rounds).try_for_each(|_| rank.data_then_flag(flag))?;
        report
            .push(format!("{rounds} rounds in which the flag ({flag:?}) never overtook the data"));
    }
    rank.meet()?;
    if rank.is_writer() {
        report.iter().for_each(|line| println!("{resource}: {line}"));
    }
    Ok(())
}

impl Rank<'_> {
    /// Writes 1, 2, … `count` to the first word, and waits for each. Returns the time of one.
    fn write_words(&mut self, count: u64) -> Result<Duration> {
        let time = self.repeat(count, |rank, value| {
            rank.region.write(0, &value.to_ne_bytes())?;
            let write = || Ok(rank.endpoint.put_zcopy(rank.region.slice(0, 8)?, &rank.key, 0)?);
            rank.worker.retry(PATIENCE, write)?.wait(PATIENCE)?;
            Ok(())
        })?;
        check(self.word(0)? == count, "the last write is missing")?;
        self.meet().map(|()| time)
    }

    /// Raises `count` flags, and waits for each. Returns the time of one.
    fn count_up(&mut self, flag: Flag, count: u64) -> Result<Duration> {
        let time = self.repeat(count, |rank, number| {
            let Self { worker, endpoint, key, .. } = rank;
            match flag {
                Flag::Atomic => {
                    let add =
                        || endpoint.atomic_fetch(AtomicOp::Add(1), Width::U64, key, COUNTER as u64);
                    check(
                        worker.retry(PATIENCE, add)?.wait(PATIENCE)? == number - 1,
                        "an addition was lost",
                    )
                }
                Flag::Immediate => {
                    let write =
                        || Ok(endpoint.put_immediate(Vec::<u8>::new(), key, 0, number as u32)?);
                    worker.retry(PATIENCE, write)?.wait(PATIENCE)?;
                    Ok(())
                }
            }
        })?;
        self.flags = count;
        if !self.is_writer() {
            self.await_flag(flag)?;
        }
        self.meet().map(|()| time)
    }

    /// One round: the writer fills the data with the round's number and raises the flag. The reader,
    /// on seeing the flag, must see all the data.
    fn data_then_flag(&mut self, flag: Flag) -> Result<()> {
        self.flags += 1;
        let round = self.flags;
        let data = round.to_ne_bytes().repeat(COUNTER / 8);
        if !self.is_writer() {
            self.await_flag(flag)?;
            let last_word = self.word(COUNTER - 8)?;
            let mut found = vec![0; COUNTER];
            self.region.read(0, &mut found)?;
            check(last_word == round && found == data, "the flag overtook the data")?;
            return self.job.send(0, 0, &[], PATIENCE);
        }

        let Self { worker, endpoint, key, .. } = &*self;
        let source = self.region.slice(0, COUNTER)?;
        source.write(0, &data)?;
        let completion = match round % SIGNAL_PERIOD {
            0 => Some(worker.retry(PATIENCE, || Ok(endpoint.put_zcopy(source.clone(), key, 0)?))?),
            _ => worker
                .retry(PATIENCE, || endpoint.put_unsignalled(&source, key, 0))
                .map(|()| None)?,
        };
        worker.retry(PATIENCE, || match flag {
            Flag::Atomic => endpoint.atomic_post(AtomicOp::Add(1), Width::U64, key, COUNTER as u64),
            Flag::Immediate => {
                Ok(endpoint.put_immediate(Vec::<u8>::new(), key, 0, round as u32).map(drop)?)
            }
        })?;
        completion.map(|request| request.wait(PATIENCE)).transpose()?;
        self.hear()
    }

    /// The writer times `count` operations and flushes them, while the reader waits.
    fn repeat(
        &mut self,
        count: u64,
        operation: impl Fn(&Self, u64) -> Result<()>,
    ) -> Result<Duration> {
        let start = Instant::now();
        if self.is_writer() {
            (1..=count).try_for_each(|number| operation(self, number))?;
            self.endpoint.flush(PATIENCE)?;
        }
        self.meet().map(|()| start.elapsed() / count as u32)
    }

    fn await_flag(&mut self, flag: Flag) -> Result<()> {
        self.poll(|rank| match flag {
            Flag::Atomic => Ok(rank.word(COUNTER)? == rank.flags),
            Flag::Immediate => Ok(u64::from(rank.last_immediate.get()) == rank.flags),
        })
    }

    /// A barrier that makes progress, which tcp needs of a target.
    fn meet(&mut self) -> Result<()> {
        self.job.send(1 - self.job.rank(), 0, &[], PATIENCE)?;
        self.hear()
    }

    /// Waits for a message from the other rank through the bootstrap.
    fn hear(&mut self) -> Result<()> {
        self.poll(|rank| match rank.job.recv(1 - rank.job.rank(), 0, Duration::ZERO) {
            Err(error) if error.status() == Status::TimedOut => Ok(false),
            heard => heard.map(|_| true),
        })
    }

    /// An RDMA write does not wake its target, so this polls.
    fn poll(&mut self, done: impl Fn(&mut Self) -> Result<bool>) -> Result<()> {
        let mut active = Instant::now();
        while !done(self)? {
            if self.worker.progress() > 0 {
                active = Instant::now();
            } else if active.elapsed() > PATIENCE {
                return Err(Error::new(Status::TimedOut, "the other rank has gone quiet"));
            } else {
                std::thread::yield_now();
            }
        }
        Ok(())
    }

    fn word(&self, offset: usize) -> Result<u64> {
        Ok(self.region.atomic_u64(offset)?.load(Acquire))
    }

    fn is_writer(&self) -> bool {
        self.job.rank() == 0
    }
}
