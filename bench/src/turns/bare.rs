//! The tests with no library in the way: on a polled ring, a polled socket, or shared memory itself.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::hint::black_box;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt::TcpCongestion};

use crate::pair::{Pair, shared_memory};
use crate::ring::{Ring, copy};
use crate::work::{Contender, IN_FLIGHT_BYTES, Test, Work, check, stamp};

/// Small messages share their system calls, up to this many bytes.
const COALESCED_BYTES: usize = 64 << 10;

/// What the ranks must inherit: for each size a ring from each rank, and a socket for each rank.
pub(crate) struct Links {
    rings: HashMap<usize, [Ring; 2]>,
    sockets: [&'static TcpStream; 2],
    exposed: *mut u8,
}

impl Links {
    pub(crate) fn new(sizes: &[usize]) -> Result<Self> {
        let rings = |&size: &usize| Ok((size, [Ring::new(size)?, Ring::new(size)?]));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let sockets = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
        for socket in &sockets {
            socket.set_nodelay(true)?;
            // The cheapest congestion control, which rucx also picks on loopback where it may.
            let _ = setsockopt(socket, TcpCongestion, &"reno".into());
            socket.set_nonblocking(true)?;
        }
        Ok(Self {
            rings: sizes.iter().map(rings).collect::<Result<_>>()?,
            sockets: Box::leak(Box::new(sockets)).each_ref(),
            exposed: shared_memory(IN_FLIGHT_BYTES)?,
        })
    }

    pub(crate) fn open(mut self, test: Test, transport: &str, pair: &Pair) -> Box<dyn Contender> {
        self.rings.values_mut().for_each(|rings| rings.rotate_left(pair.rank));
        let socket = (transport == "tcp").then(|| Socket {
            writer: BufWriter::with_capacity(COALESCED_BYTES, Polled(self.sockets[pair.rank])),
            reader: BufReader::with_capacity(COALESCED_BYTES, Polled(self.sockets[pair.rank])),
        });
        let side = Side { test, is_origin: pair.rank == 0, exposed: self.exposed };
        Box::new(Bare { side, rings: self.rings, socket })
    }
}

trait Channel {
    fn send(&mut self, message: &[u8]) -> io::Result<()>;
    /// Sends what has been held back.
    fn flush(&mut self) -> io::Result<()>;
    fn receive(&mut self, message: &mut [u8]) -> io::Result<()>;
}

/// The ring to the other rank, and the ring from it.
impl Channel for [Ring; 2] {
    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self[0].send(message);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self, message: &mut [u8]) -> io::Result<()> {
        self[1].receive(message);
        Ok(())
    }
}

struct Socket {
    writer: BufWriter<Polled>,
    reader: BufReader<Polled>,
}

impl Channel for Socket {
    fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self.writer.write_all(message)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }

    fn receive(&mut self, message: &mut [u8]) -> io::Result<()> {
        self.reader.read_exact(message)
    }
}

/// A socket on which a call is repeated until it does something.
struct Polled(&'static TcpStream);

fn polling<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
    }
}

impl Read for Polled {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        polling(|| self.0.read(bytes))
    }
}

impl Write for Polled {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        polling(|| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Bare {
    side: Side,
    rings: HashMap<usize, [Ring; 2]>,
    socket: Option<Socket>,
}

impl Contender for Bare {
    fn run(&mut self, work: Work, outbox: &mut [u8], inbox: &mut [u8]) -> Result<()> {
        match (&mut self.socket, self.rings.get_mut(&work.size)) {
            (Some(socket), _) => self.side.by_messages(socket, work, outbox, inbox),
            (None, _) if self.side.test.is_allocated() => self.side.mapped(work, outbox, inbox),
            (None, rings) => {
                self.side.by_messages(rings.expect("each size has rings"), work, outbox, inbox)
            }
        }
    }

    fn progress(&mut self) {}

    fn exposed(&self) -> Option<*mut u8> {
        Some(self.side.exposed)
    }
}

#[derive(Clone, Copy)]
struct Side {
    test: Test,
    is_origin: bool,
    exposed: *mut u8,
}

impl Side {
    fn memory(self) -> &'static mut [u8] {
        // SAFETY: this many bytes stay mapped. In a run only one rank touches them, through one call
        // of this or through `counter`, and barriers separate the runs.
        unsafe { std::slice::from_raw_parts_mut(self.exposed, IN_FLIGHT_BYTES) }
    }

    fn counter(self) -> &'static AtomicU64 {
        // SAFETY: as in `memory`, and the word is aligned.
        unsafe { AtomicU64::from_ptr(self.exposed.cast()) }
    }

    /// The origin works on the target's memory by itself.
    fn mapped(self, work: Work, outbox: &mut [u8], inbox: &mut [u8]) -> Result<()> {
        for number in work.numbers().filter(|_| self.is_origin) {
            if self.test.is_put() {
                let slots = work.slots(outbox).zip(work.slots(black_box(self.memory())));
                slots.for_each(|(from, to)| copy(stamp(from, number), to));
            } else if self.test.is_get() {
                let slots = work.slots(black_box(self.memory())).zip(work.slots(inbox));
                slots.for_each(|(from, to)| copy(from, to));
            } else {
                ensure!(self.counter().fetch_add(1, SeqCst) == number, "wrong sum");
            }
        }
        Ok(())
    }

    /// Each window is a request from the origin and a reply from the target.
    fn by_messages(
        self,
        channel: &mut impl Channel,
        work: Work,
        outbox: &mut [u8],
        inbox: &mut [u8],
    ) -> Result<()> {
        let (test, mut word) = (self.test, [0; 8]);
        for number in work.numbers() {
            match (self.is_origin, test.is_get() || test.is_fetch_add()) {
                (true, true) => channel.send(&word)?,
                (false, true) => channel.receive(&mut word)?,
                (true, false) => {
                    work.slots(outbox).try_for_each(|slot| channel.send(stamp(slot, number)))?;
                }
                (false, false) => {
                    for slot in work.slots(if test.is_put() { self.memory() } else { inbox }) {
                        channel.receive(slot)?;
                        check(slot, number)?;
                    }
                }
            }
            if test == Test::AmStream {
                continue;
            }
            if self.is_origin {
                channel.flush()?;
                if test.is_get() {
                    work.slots(inbox).try_for_each(|slot| channel.receive(slot))?;
                } else {
                    let answer = &mut inbox[..if test.is_round_trip() { work.size } else { 8 }];
                    channel.receive(answer)?;
                    check(answer, number)?;
                }
            } else {
                if test.is_get() {
                    work.slots(self.memory()).try_for_each(|slot| channel.send(slot))?;
                } else if test.is_fetch_add() {
                    channel.send(&self.counter().fetch_add(1, SeqCst).to_ne_bytes())?;
                } else {
                    let answer = &mut outbox[..if test.is_round_trip() { work.size } else { 8 }];
                    channel.send(stamp(answer, number))?;
                }
                channel.flush()?;
            }
        }
        Ok(channel.flush()?)
    }
}
