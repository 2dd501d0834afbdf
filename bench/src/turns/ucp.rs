//! The tests through ucp's safe API, step for step as `bench/peers/ucp_contender.c` runs them.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use rucx_bench::PATIENCE;
use rucx_ucp::{
    Access, Address, AtomicOp, Config, Context, Deadline, Endpoint, Message, Region, RemoteKey,
    Request, Worker,
};
use smallvec::SmallVec;

use crate::pair::Pair;
use crate::work::{Contender, IN_FLIGHT_BYTES, Test, WINDOW, Work, check, is_stamped, stamp};

const DATA: u64 = 1;
const ACKNOWLEDGEMENT: u64 = 2;
const HANDLER: u16 = 0;
const NEVER: Deadline = Deadline::NEVER;

pub(crate) struct Ucp {
    test: Test,
    is_origin: bool,
    worker: Worker,
    endpoint: Endpoint,
    region: Region,
    key: RemoteKey,
    arrivals: Rc<RefCell<Arrivals>>,
}

/// The active messages of the present window.
#[derive(Default)]
struct Arrivals {
    size: usize,
    number: u64,
    count: usize,
    is_damaged: bool,
    /// The receives of messages whose data came by rendezvous.
    fetching: Vec<Request<usize, Vec<u8>>>,
    /// Requests own their buffers, which wait here between two.
    buffers: Vec<Vec<u8>>,
}

impl Arrivals {
    #[inline(always)]
    fn buffer(&mut self) -> Vec<u8> {
        self.buffers.pop().unwrap_or_else(|| vec![1; self.size])
    }

    #[inline(always)]
    fn take(&mut self, message: &Message) {
        self.count += 1;
        if message.has_data() {
            // As in C, the stamps are read where the message arrived.
            let (mut first, mut last) = ([0; 8], [0; 8]);
            self.is_damaged |= message.data_len() != self.size
                || message.read(0, &mut first).is_err()
                || message.read(self.size - 8, &mut last).is_err()
                || [first, last] != [self.number.to_ne_bytes(); 2];
        } else {
            let buffer = self.buffer();
            self.fetching.push(message.recv(buffer).start());
        }
    }
}

/// Starts an operation for each item in one scope, and then waits for each.
macro_rules! window {
    ($worker:expr, $items:expr, |$item:pat_param| $operation:expr) => {
        $worker.scope(NEVER, |scope| {
            let mut requests = SmallVec::<[_; WINDOW]>::new();
            for $item in $items {
                requests.push($operation.start_in(scope));
            }
            requests.drain(..).try_for_each(|request| request.wait(NEVER).0.map(drop))
        })
    };
}

/// The same for sends and puts. They yield nothing, so the scope does the waiting.
macro_rules! send_window {
    ($worker:expr, $items:expr, |$item:pat_param| $operation:expr) => {
        $worker.scope(NEVER, |scope| {
            for $item in $items {
                $operation.start_in(scope);
            }
            Ok(())
        })
    };
}

impl Ucp {
    pub(crate) fn open(test: Test, transport: &str, pair: &Pair) -> Result<Self> {
        let config = Config::default().with("TLS", transport)?.with("NET_DEVICES", "lo")?;
        let context = Context::new(config)?;
        let region = if test.is_allocated() {
            context.allocate(IN_FLIGHT_BYTES, Access::ALL)?
        } else {
            context.expose(vec![1_u8; IN_FLIGHT_BYTES], Access::ALL)?
        };
        let key = RemoteKey::from_bytes(&pair.exchange(&region.key().to_bytes()))?;
        let (worker, arrivals) = (context.worker()?, Rc::<RefCell<Arrivals>>::default());
        let for_handler = arrivals.clone();
        worker.set_handler(HANDLER, move |message| for_handler.borrow_mut().take(&message));
        let peer = Address::from_bytes(&pair.exchange(&worker.address().to_bytes()))?;
        let endpoint = worker.connect(&peer)?;
        endpoint.connected().wait(PATIENCE)?;
        Ok(Self { test, is_origin: pair.rank == 0, worker, endpoint, region, key, arrivals })
    }

    fn tag_lat(&self, work: Work, outbox: &mut [u8]) -> Result<()> {
        let mut buffer = self.arrivals.borrow_mut().buffer();
        let outbox = &mut outbox[..work.size];
        for number in work.numbers() {
            let mut send = || self.endpoint.send(DATA, stamp(outbox, number)).wait(NEVER);
            let receive = self.worker.recv(DATA, buffer).start();
            if self.is_origin {
                send()?;
            }
            let (outcome, received) = receive.wait(NEVER);
            outcome?;
            check(&received, number)?;
            if !self.is_origin {
                send()?;
            }
            buffer = received;
        }
        self.arrivals.borrow_mut().buffers.push(buffer);
        Ok(())
    }

    fn tag_bw(&self, work: Work, outbox: &mut [u8], inbox: &mut [u8]) -> Result<()> {
        let Self { worker, endpoint, .. } = self;
        for number in work.numbers() {
            if self.is_origin {
                send_window!(worker, work.slots(outbox), |slot| endpoint
                    .send(DATA, stamp(slot, number)))?;
            } else {
                window!(worker, work.slots(inbox), |slot| worker.recv(DATA, slot))?;
                work.slots(inbox).try_for_each(|slot| check(slot, number))?;
            }
            self.acknowledge()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn acknowledge(&self) -> rucx_ucp::Result<()> {
        if self.is_origin {
            self.worker.recv(ACKNOWLEDGEMENT, &mut [0_u64]).wait(NEVER).map(drop)
        } else {
            self.endpoint.send(ACKNOWLEDGEMENT, &[0_u64]).wait(NEVER)
        }
    }

    /// Waits for a window of active messages, with their data.
    #[inline(always)]
    fn await_messages(&self, window: usize) -> Result<()> {
        self.worker.wait_until(NEVER, || self.arrivals.borrow().count >= window)?;
        // No other message comes until this rank has answered, so the handler does not run.
        let arrivals = &mut *self.arrivals.borrow_mut();
        while let Some(request) = arrivals.fetching.pop() {
            let (outcome, buffer) = request.wait(NEVER);
            arrivals.is_damaged |=
                outcome? != buffer.len() || !is_stamped(&buffer, arrivals.number);
            arrivals.buffers.push(buffer);
        }
        ensure!(!arrivals.is_damaged, "message {} has the wrong bytes", arrivals.number);
        (arrivals.count, arrivals.number) = (0, arrivals.number + 1);
        Ok(())
    }

    fn am_lat(&self, work: Work, outbox: &mut [u8]) -> Result<()> {
        for number in work.numbers() {
            if !self.is_origin {
                self.await_messages(1)?;
            }
            let message = stamp(&mut outbox[..work.size], number);
            self.endpoint.send_message(HANDLER, &[], message).wait(NEVER)?;
            if self.is_origin {
                self.await_messages(1)?;
            }
        }
        Ok(())
    }

    fn am_bw(&self, work: Work, outbox: &mut [u8]) -> Result<()> {
        for number in work.numbers() {
            if self.is_origin {
                let messages = work.slots(outbox).map(|slot| stamp(slot, number));
                send_window!(self.worker, messages, |it| self.endpoint.send_message(
                    HANDLER,
                    &[],
                    it
                ))?;
            } else {
                self.await_messages(work.window)?;
            }
            self.acknowledge()?;
        }
        Ok(())
    }

    fn access(&self, work: Work, outbox: &mut [u8], inbox: &mut [u8]) -> Result<()> {
        let Self { test, worker, endpoint, key, .. } = self;
        for number in work.numbers().filter(|_| self.is_origin) {
            let offsets = work.offsets().map(|offset| offset as u64);
            if test.is_put() {
                let slots = work.slots(outbox).map(|slot| stamp(slot, number)).zip(offsets);
                send_window!(worker, slots, |(slot, offset)| endpoint.put(slot, key, offset))?;
                endpoint.flush().wait(NEVER)?;
            } else if test.is_get() {
                let slots = work.slots(inbox).zip(offsets);
                window!(worker, slots, |(slot, offset)| endpoint.get(slot, key, offset))?;
            } else {
                let old = endpoint.fetch(AtomicOp::Add(1), key, 0).wait(NEVER)?;
                ensure!(old == number, "wrong sum");
            }
        }
        Ok(())
    }
}

impl Contender for Ucp {
    fn run(&mut self, work: Work, outbox: &mut [u8], inbox: &mut [u8]) -> Result<()> {
        let mut arrivals = self.arrivals.borrow_mut();
        if arrivals.size != work.size {
            arrivals.buffers.clear();
        }
        (arrivals.size, arrivals.number) = (work.size, work.first);
        drop(arrivals);
        match self.test {
            Test::TagLat => self.tag_lat(work, outbox),
            Test::TagBw => self.tag_bw(work, outbox, inbox),
            Test::AmLat => self.am_lat(work, outbox),
            Test::AmBw => self.am_bw(work, outbox),
            Test::AmStream => bail!("am_stream is a test of uct"),
            _ => self.access(work, outbox, inbox),
        }
    }

    fn progress(&mut self) {
        self.worker.progress();
    }

    fn exposed(&self) -> Option<*mut u8> {
        Some(self.region.as_ptr())
    }
}
