//! Tags, streams and active messages.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::{Result, ensure};
use rucx_ucp::{Deadline, Error, MAX_HEADER, Message, RegionSlice, Request, Selector, TagInfo};

use super::link::{Buffer, Link, Window};
use crate::perftest::one_sided::Connection;
use crate::perftest::pieces::Pieces;
use crate::perftest::{Meter, Session, Shape, Workload, pattern};

const TAG: u64 = 0x1337;
const HANDLER: u16 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    Tag,
    SyncTag,
    Bytes,
    Active,
}

pub(super) fn run(
    session: &mut Session,
    protocol: Protocol,
    shape: Shape,
    outstanding: usize,
) -> Result<()> {
    let link = &Link::connect(session)?;
    let outstanding = session.params.outstanding(outstanding);
    let header = session.params.header.unwrap_or(0);
    if header > MAX_HEADER {
        misuse!("-H is at most {MAX_HEADER}");
    }
    for size in session.params.sizes() {
        let bytes = size.bytes();
        let (is_client, is_server) = (session.is_client(), session.is_server());
        let (sends, receives) = match shape {
            Shape::PingPong => (true, true),
            Shape::Stream => (is_client, is_server),
        };
        let [(source_region, source_start), (target_region, target_start)] = link.regions(bytes)?;
        let source = source_region.slice(source_start, bytes)?;
        let target = target_region.slice(target_start, bytes)?;
        let (outbound, source_pieces) = link.buffer(&source, &size, true)?;
        let (destination, target_pieces) = link.buffer(&target, &size, false)?;
        let inbound = match protocol {
            Protocol::Tag | Protocol::SyncTag => {
                Inbound::Tags(Window::new(destination, outstanding))
            }
            Protocol::Bytes => Inbound::Bytes(Window::new(destination, outstanding)),
            Protocol::Active => {
                Inbound::Active(Inbox::install(link, destination, session.params.copies_messages))
            }
        };
        let mut test = Messages {
            link,
            protocol,
            shape,
            is_client,
            sends,
            receives,
            selector: if session.params.wildcard { Selector::ANY } else { TAG.into() },
            probes: session.params.unexpected,
            header: vec![0; header],
            outbound: Window::new(outbound, outstanding),
            inbound,
            source,
            target,
            source_pieces,
            target_pieces,
        };
        session.measure(link.transport(), bytes, shape, &mut test)?;
        link.worker.remove_handler(HANDLER);
    }
    Ok(())
}

enum Inbound {
    Tags(Window<TagInfo>),
    Bytes(Window<()>),
    Active(Rc<Inbox>),
}

/// What the handler has received. As in `ucx_perftest`, it leaves data that came with the header
/// where it is, except for that of the last message.
struct Inbox {
    destination: Buffer,
    /// `-y`: it copies the data of every message.
    copies: bool,
    expected: Cell<u64>,
    arrived: Cell<u64>,
    /// The number of the last message of the run.
    last: Cell<u64>,
    fetching: RefCell<VecDeque<Request<usize, Buffer>>>,
    failure: RefCell<Option<Error>>,
}

impl Inbox {
    fn install(link: &Link, destination: Buffer, copies: bool) -> Rc<Self> {
        let (expected, arrived, last, fetching, failure) = Default::default();
        let inbox =
            Rc::new(Self { destination, copies, expected, arrived, last, fetching, failure });
        let for_handler = inbox.clone();
        link.worker.set_handler(HANDLER, move |message| for_handler.take(&message));
        inbox
    }

    #[inline(always)]
    fn take(&self, message: &Message) {
        self.arrived.set(self.arrived.get() + 1);
        if !message.has_data() || self.arrived == self.last || self.copies {
            self.fetching.borrow_mut().push_back(message.recv(self.destination.clone()).start());
        }
    }

    /// Whether every expected message has arrived in full.
    #[inline(always)]
    fn is_complete(&self) -> bool {
        let mut fetching = self.fetching.borrow_mut();
        while let Some(request) = fetching.pop_front_if(|request| request.is_done()) {
            if let (Err(error), _) = request.wait(Deadline::NEVER) {
                self.failure.replace(Some(error));
            }
        }
        self.arrived >= self.expected && fetching.is_empty()
    }
}

struct Messages<'a> {
    link: &'a Link,
    protocol: Protocol,
    shape: Shape,
    is_client: bool,
    sends: bool,
    receives: bool,
    selector: Selector,
    probes: bool,
    header: Vec<u8>,
    outbound: Window<()>,
    inbound: Inbound,
    source: RegionSlice,
    target: RegionSlice,
    source_pieces: Pieces,
    target_pieces: Pieces,
}

impl Messages<'_> {
    #[inline(always)]
    fn send(&mut self) -> Result<()> {
        let (link, endpoint, window) = (self.link, &self.link.endpoint, &mut self.outbound);
        match self.protocol {
            Protocol::Tag => window.start(
                link,
                #[inline(always)]
                |buffer| endpoint.send(TAG, buffer).start(),
            ),
            Protocol::SyncTag => {
                window.start(link, |buffer| endpoint.send_sync(TAG, buffer).start())
            }
            Protocol::Bytes => window.start(
                link,
                #[inline(always)]
                |buffer| endpoint.write(buffer).start(),
            ),
            Protocol::Active => window.start(
                link,
                #[inline(always)]
                |buffer| endpoint.send_message(HANDLER, &self.header, buffer).start(),
            ),
        }
    }

    #[inline(always)]
    fn receive(&mut self) -> Result<()> {
        let Self { link, selector, .. } = *self;
        match &mut self.inbound {
            Inbound::Tags(window) => {
                if self.probes {
                    link.wait(|| !matches!(link.worker.probe(selector).now(), Ok(None)))?;
                }
                window.start(
                    link,
                    #[inline(always)]
                    |buffer| link.worker.recv(selector, buffer).start(),
                )
            }
            Inbound::Bytes(window) => {
                window.start(link, |buffer| link.endpoint.read_exact(buffer).start())
            }
            Inbound::Active(inbox) => {
                inbox.expected.set(inbox.expected.get() + 1);
                Ok(())
            }
        }
    }

    #[inline(always)]
    fn finish_receives(&mut self) -> Result<()> {
        match &mut self.inbound {
            Inbound::Tags(window) => {
                let len = window.drain(self.link)?.map_or(0, |info| info.len);
                ensure!(
                    len == self.target.len(),
                    "a message has {len} bytes, not {}",
                    self.target.len()
                );
                Ok(())
            }
            Inbound::Bytes(window) => window.drain(self.link).map(drop),
            Inbound::Active(inbox) => self.link.wait(|| inbox.is_complete()),
        }
    }

    #[inline(never)]
    fn ping_pong(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        for _ in 0..meter.iterations() {
            if !self.is_client {
                self.receive()?;
                self.finish_receives()?;
            }
            self.send()?;
            meter.tick();
            if self.is_client {
                self.receive()?;
                self.finish_receives()?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn stream(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        for _ in 0..meter.iterations() {
            if self.sends {
                self.send()?;
            }
            if self.receives {
                self.receive()?;
            }
            meter.tick();
        }
        if self.receives {
            self.finish_receives()?;
        }
        // The sender's clock stops when the receiver has everything.
        match (self.sends, self.receives) {
            (true, false) => self.link.await_signal(),
            (false, true) => self.link.signal(),
            _ => Ok(()),
        }
    }
}

impl Workload for Messages<'_> {
    fn prepare(&mut self, seed: u64) -> Result<()> {
        if self.sends {
            pattern::fill_region(&self.source, Some(seed))?;
            self.source_pieces.scatter(0)?;
        }
        if self.receives {
            pattern::fill_region(&self.target, None)?;
            self.target_pieces.scatter(0)?;
        }
        Ok(())
    }

    fn run(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        if let Inbound::Active(inbox) = &self.inbound {
            inbox.last.set(inbox.last.get() + meter.iterations());
        }
        match self.shape {
            Shape::PingPong => self.ping_pong(meter)?,
            Shape::Stream => self.stream(meter)?,
        }
        self.outbound.drain(self.link).map(drop)
    }

    fn check(&mut self, seed: u64) -> Result<()> {
        if let Inbound::Active(inbox) = &self.inbound {
            inbox.failure.take().map_or(Ok(()), Err)?;
        }
        self.target_pieces.gather()?;
        pattern::check_region(&self.target, if self.receives { self.target.len() } else { 0 }, seed)
    }

    fn progress(&mut self) -> Result<()> {
        self.link.progress()
    }
}
