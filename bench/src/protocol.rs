//! Set-ups of ucp with both workers on one thread.

use std::time::Instant;

use rucx_ucp::{Config, Context, Endpoint, Error, Request, Result, Status, TagInfo, Worker};

use crate::PATIENCE;

/// Two workers that reach each other over one transport.
#[derive(Debug)]
pub struct Workers([Worker; 2]);

impl Workers {
    /// Opens both.
    pub fn open(transport: &str) -> Result<Self> {
        let context = Context::new(Config::default().with("TLS", transport)?)?;
        Ok(Self([context.worker()?, context.worker()?]))
    }

    /// A new connection's two ends, once a message has gone each way.
    pub fn connect(&self) -> Result<[Endpoint; 2]> {
        let [first, second] = &self.0;
        let ends = [first.connect(&second.address())?, second.connect(&first.address())?];
        let sends = ends.each_ref().map(|end| end.send(0, vec![1_u8; 8]).start());
        let receives = ends.each_ref().map(|end| end.recv(0, vec![0_u8; 8]).start());
        self.drive(|| sends.iter().all(Request::is_done) && receives.iter().all(Request::is_done))?;
        receives.into_iter().try_for_each(|receive| receive.wait(PATIENCE).0.map(drop))?;
        Ok(ends)
    }

    /// Drives both workers until `condition` holds.
    #[inline]
    pub fn drive(&self, mut condition: impl FnMut() -> bool) -> Result<()> {
        let mut idle_since = None;
        while !condition() {
            if self.0.iter().map(Worker::progress).sum::<usize>() == 0 {
                if idle_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                    return Err(Status::TimedOut.into());
                }
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}

/// Which side of tag matching has a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Queue {
    /// Receives wait for their messages.
    Posted,
    /// Messages wait for their receives.
    Unexpected,
}

/// Tag matching over shm, with a queue of a given depth.
#[derive(Debug)]
pub struct Matching {
    workers: Workers,
    ends: [Endpoint; 2],
    receives: Vec<Request<TagInfo, Box<[u64]>>>,
    buffers: Vec<Box<[u64]>>,
}

impl Matching {
    /// Connects, and makes the buffers.
    pub fn new(depth: usize) -> Result<Self> {
        let workers = Workers::open("shm")?;
        let (ends, buffers) = (workers.connect()?, vec![Box::from([0]); depth]);
        Ok(Self { workers, ends, receives: Vec::with_capacity(depth), buffers })
    }

    /// Fills `queue` with entries of distinct tags, and matches them all, newest first, which is the
    /// worst order for a search.
    pub fn fill_and_match(&mut self, queue: Queue) -> Result<()> {
        let Self { workers, ends: [sender, receiver], receives, buffers } = self;
        let depth = buffers.len() as u64;
        let send = |tag: u64| {
            let payload = [!tag];
            sender.worker().scope(PATIENCE, |scope| {
                let request = sender.send(tag, &payload).start_in(scope);
                workers.drive(|| request.is_done())
            })
        };
        let mut post = |tag: u64| {
            receives
                .extend(buffers.pop().map(|buffer| receiver.worker().recv(tag, buffer).start()));
        };
        if queue == Queue::Posted {
            (0..depth).for_each(&mut post);
            (0..depth).rev().try_for_each(send)?;
        } else {
            (0..depth).try_for_each(send)?;
            let newest = receiver.worker().probe(depth - 1);
            workers.drive(|| !matches!(newest.now(), Ok(None)))?;
            (0..depth).rev().for_each(post);
        }
        for receive in receives.drain(..) {
            workers.drive(|| receive.is_done())?;
            let (info, buffer) = receive.wait(PATIENCE);
            if buffer[0] != !info?.tag {
                return Err(Error::new(Status::IoError, "a receive got another tag's message"));
            }
            buffers.push(buffer);
        }
        Ok(())
    }
}
