//! `am_lat` and `am_bw`. Each message's header is its number, which the handler checks. As in
//! `ucx_perftest`, the handler leaves the payload where it is, except for that of the last message.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use anyhow::{Result, ensure};
use rucx_uct::{Capabilities, Error, Message, Region, RegionSlice, Request, Vectored};

use super::link::{Link, Window};
use super::{Form, Operation};
use crate::perftest::one_sided::Connection;
use crate::perftest::pieces::Pieces;
use crate::perftest::{Meter, Session, Shape, Workload, pattern};

const DATA: u8 = 1;
const ACKNOWLEDGEMENT: u8 = 2;
const HEADER: usize = size_of::<u64>();

pub(super) fn run(session: &mut Session, shape: Shape) -> Result<()> {
    let link = Link::connect(session)?;
    let needs = [Capabilities::AM_SHORT, Capabilities::AM_BCOPY, Capabilities::AM_ZCOPY];
    let limits = link.interface.attributes().am;
    for (size, form) in
        (Operation { name: "am", needs, limits, header: HEADER }).plan(session, &link)?
    {
        let (bytes, header) = (size.bytes(), session.params.header.unwrap_or(HEADER));
        if !(HEADER..=bytes).contains(&header) {
            misuse!("-H must be from {HEADER} to the message's size, {bytes}");
        }
        let (source, target) = (link.region(bytes - HEADER)?, link.region(bytes - HEADER)?);
        let zero_copy = source.slice(header - HEADER, bytes - header)?;
        let pieces = Pieces::new(&size, &zero_copy, header)?;
        let pieces = pieces.with_stride(session.params.stride, |len| link.region(len))?;
        let outstanding = session.params.outstanding(1);
        let inbox = Inbox::install(&link, target.slice(0, bytes - HEADER)?);
        let mut test = Messages {
            link: &link,
            shape,
            form,
            payload: vec![0; bytes - HEADER],
            prefix_len: header - HEADER,
            zero_copy: Window::new(Vectored(pieces.slices()), outstanding),
            pieces,
            source,
            window: session.params.window.into(),
            done: 0,
            inbox,
        };
        session.measure(link.transport(), bytes, shape, &mut test)?;
        link.interface.remove_handler(DATA);
        link.interface.remove_handler(ACKNOWLEDGEMENT);
    }
    Ok(())
}

/// What the handlers have received.
struct Inbox {
    received: Cell<u64>,
    acknowledged: Cell<u64>,
    /// The number of the message whose payload is kept for the check.
    last: Cell<u64>,
    target: RegionSlice,
    /// The rest of a long message, which is still on its way.
    arriving: RefCell<Option<Request<RegionSlice>>>,
    problem: RefCell<Option<String>>,
}

impl Inbox {
    fn install(link: &Link, target: RegionSlice) -> Rc<Self> {
        let (received, acknowledged, last, arriving, problem) = Default::default();
        let inbox = Rc::new(Self { received, acknowledged, last, target, arriving, problem });
        let (for_data, for_acks) = (inbox.clone(), inbox.clone());
        link.interface.set_handler(DATA, move |message| for_data.take(message));
        link.interface
            .set_handler(ACKNOWLEDGEMENT, move |it| for_acks.acknowledged.set(it.header()));
        inbox
    }

    #[inline(always)]
    fn take(&self, message: &mut Message<'_>) {
        let number = self.received.get() + 1;
        self.received.set(number);
        let is_ordinary = message.header() == number && message.resident_len() == self.target.len();
        if !is_ordinary || number == self.last.get() {
            self.read(message, number);
        }
    }

    #[inline(never)]
    fn read(&self, message: &mut Message<'_>, number: u64) {
        let (header, len) = (message.header(), message.len());
        let problem = if (header, len) != (number, self.target.len()) {
            format!("message {number} came with the number {header} and {len} bytes")
        } else {
            match message.receive_into(0, self.target.clone()) {
                Ok(request) => return drop(self.arriving.replace(Some(request))),
                Err(failed) => Error::from(failed).to_string(),
            }
        };
        self.problem.borrow_mut().get_or_insert(problem);
    }

    /// Whether the first `count` messages have arrived in full.
    #[inline(always)]
    fn has(&self, count: u64) -> bool {
        let is_whole = || self.arriving.borrow().as_ref().is_none_or(Request::is_done);
        self.received.get() > count || (self.received.get() == count && is_whole())
    }
}

struct Messages<'a> {
    link: &'a Link,
    shape: Shape,
    form: Form,
    /// The payload, for the forms that copy it.
    payload: Vec<u8>,
    prefix_len: usize,
    source: Region,
    pieces: Pieces,
    zero_copy: Window<Vectored<RegionSlice>>,
    window: u64,
    /// The messages of earlier runs.
    done: u64,
    inbox: Rc<Inbox>,
}

impl Messages<'_> {
    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        let Self { link, payload, .. } = self;
        let endpoint = &link.endpoint;
        match self.form {
            Form::Short => link.post(
                #[inline(always)]
                || endpoint.am_short(DATA, number, payload),
            ),
            Form::Bcopy => link.post(|| endpoint.am_bcopy(DATA, number, &[(&*payload).into()])),
            Form::Zcopy => self.zero_copy.start(link, |pieces| {
                endpoint.am_zcopy(DATA, number, &payload[..self.prefix_len], pieces)
            }),
        }
    }

    #[inline(never)]
    fn ping_pong(&mut self, last: u64, meter: &mut Meter<'_>) -> Result<()> {
        let (link, inbox) = (self.link, self.inbox.clone());
        for number in self.done + 1..last + 1 {
            if !link.is_client {
                link.wait(|| inbox.has(number))?;
            }
            self.send(number)?;
            meter.tick();
            if link.is_client {
                link.wait(|| inbox.has(number))?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn send_stream(&mut self, last: u64, meter: &mut Meter<'_>) -> Result<()> {
        let (link, inbox, window) = (self.link, self.inbox.clone(), self.window);
        let arrived = if link.is_server { &inbox.received } else { &inbox.acknowledged };
        for number in self.done + 1..last + 1 {
            link.wait(|| number <= arrived.get() + window)?;
            self.send(number)?;
            link.pace(number)?;
            meter.tick();
        }
        link.wait(|| arrived.get() == last && (!link.is_server || inbox.has(last)))
    }

    /// Acknowledges every half window.
    #[inline(never)]
    fn receive_stream(&mut self, last: u64) -> Result<()> {
        let (link, inbox) = (self.link, &self.inbox);
        let mut acknowledged = self.done;
        while acknowledged < last {
            link.wait(|| inbox.has((acknowledged + self.window / 2 + 1).min(last)))?;
            acknowledged = inbox.received.get();
            if acknowledged == last {
                link.wait(|| inbox.has(last))?;
            }
            link.post(|| link.endpoint.am_short(ACKNOWLEDGEMENT, acknowledged, &[]))?;
        }
        Ok(())
    }
}

impl Workload for Messages<'_> {
    fn prepare(&mut self, seed: u64) -> Result<()> {
        pattern::fill(&mut self.payload, 0, seed);
        pattern::fill_region(&self.source, Some(seed))?;
        self.pieces.scatter(0)?;
        pattern::fill_region(&self.inbox.target, None)
    }

    fn run(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        let last = self.done + meter.iterations();
        self.inbox.last.set(last);
        self.inbox.arriving.take();
        match self.shape {
            Shape::PingPong => self.ping_pong(last, meter)?,
            Shape::Stream if self.link.is_client => self.send_stream(last, meter)?,
            Shape::Stream => self.receive_stream(last)?,
        }
        self.done = last;
        self.zero_copy.drain(self.link)?;
        self.link.flush()
    }

    fn check(&mut self, seed: u64) -> Result<()> {
        let problem = self.inbox.problem.take().unwrap_or_default();
        ensure!(problem.is_empty(), problem);
        let has_received = self.link.is_server || self.shape == Shape::PingPong;
        pattern::check_region(
            &self.inbox.target,
            if has_received { self.payload.len() } else { 0 },
            seed,
        )
    }

    fn progress(&mut self) -> Result<()> {
        self.link.progress()
    }
}
