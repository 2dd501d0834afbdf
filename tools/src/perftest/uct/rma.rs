//! `put_lat`, `put_bw`, `get` and `get_bw`.

use std::sync::atomic::Ordering::Acquire;

use anyhow::Result;
use rucx_uct::{Capabilities as Has, Region, RegionSlice, RemoteKey};

use super::link::{self, Link, Window};
use super::{Form, Operation};
use crate::perftest::{Meter, Session, Shape, Workload, pattern};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Put,
    /// Each side polls the last byte of its memory, and then puts to the other's.
    PutAndAnswer,
    Get,
}

pub(super) fn run(session: &mut Session, direction: Direction, outstanding: usize) -> Result<()> {
    let link = Link::connect(session)?;
    let attributes = link.interface.attributes();
    let (name, needs, limits) = match direction {
        Direction::Get => ("get", [Has::GET_SHORT, Has::GET_BCOPY, Has::GET_ZCOPY], attributes.get),
        _ => ("put", [Has::PUT_SHORT, Has::PUT_BCOPY, Has::PUT_ZCOPY], attributes.put),
    };
    let shape = if direction == Direction::PutAndAnswer { Shape::PingPong } else { Shape::Stream };
    for (size, form) in (Operation { name, needs, limits, header: 0 }).plan(session, &link)? {
        let bytes = size.bytes();
        if bytes == 0 && shape == Shape::PingPong {
            misuse!("put_lat needs a byte to poll");
        }
        let local = link.region(bytes)?;
        let (target, key) = link.target(session, bytes)?;
        let outstanding = session.params.outstanding(outstanding);
        let mut test = Rma {
            link: &link,
            direction,
            form,
            copy: vec![0; bytes],
            window: Window::new(link::pieces(&local, &size, 0)?, outstanding),
            whole: local.slice(0, bytes)?,
            _local: local,
            target,
            key,
            done: 0,
        };
        session.measure(link.transport(), bytes, shape, &mut test)?;
    }
    Ok(())
}

struct Rma<'a> {
    link: &'a Link,
    direction: Direction,
    form: Form,
    /// What a short put sends.
    copy: Vec<u8>,
    /// This side's operand, whole and in pieces.
    whole: RegionSlice,
    window: Window<Vec<RegionSlice>>,
    _local: Region,
    /// What the other side reaches.
    target: Region,
    key: RemoteKey,
    done: u64,
}

impl Rma<'_> {
    #[inline(always)]
    fn post(&mut self) -> Result<()> {
        let Self { link, key, whole, window, .. } = self;
        let endpoint = &link.endpoint;
        match (self.direction == Direction::Get, self.form) {
            (false, Form::Short) => link.post(|| endpoint.put_short(&self.copy, key, 0)),
            (false, Form::Bcopy) => link.post(|| endpoint.put_bcopy(&[whole.span()], key, 0)),
            (false, Form::Zcopy) => window.start(link, |pieces| endpoint.put_zcopy(pieces, key, 0)),
            (true, Form::Short) => link.post(|| endpoint.get_short(whole.span_mut(), key, 0)),
            (true, Form::Bcopy) => window.start(link, |pieces| endpoint.get_bcopy(pieces, key, 0)),
            (true, Form::Zcopy) => window.start(link, |pieces| endpoint.get_zcopy(pieces, key, 0)),
        }
    }

    fn ping_pong(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        let (link, end) = (self.link, self.copy.len() - 1);
        let target = RegionSlice::clone(&self.target);
        let word = target.atomic_u64(end / 8 * 8)?;
        for number in self.done..self.done + meter.iterations() {
            // Never zero, and never the same twice in a row.
            let mark = number as u8 | 0x80;
            let has_arrived = || word.load(Acquire).to_ne_bytes()[end % 8] == mark;
            if !link.is_client {
                link.wait(has_arrived)?;
            }
            match self.form {
                Form::Short => self.copy[end] = mark,
                _ => self.whole.write(end, &[mark])?,
            }
            self.post()?;
            if link.sleeps {
                link.endpoint.wake_peer()?;
            }
            meter.tick();
            if link.is_client {
                link.wait(has_arrived)?;
            }
        }
        self.done += meter.iterations();
        self.window.drain(link)?;
        link.flush()
    }
}

impl Workload for Rma<'_> {
    fn prepare(&mut self, seed: u64) -> Result<()> {
        let is_get = self.direction == Direction::Get;
        pattern::fill(&mut self.copy, seed);
        link::fill(&self.whole, (!is_get).then_some(seed))?;
        link::fill(&self.target, is_get.then_some(seed))
    }

    fn run(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        if self.direction == Direction::PutAndAnswer {
            return self.ping_pong(meter);
        }
        if self.link.is_client {
            for number in 0..meter.iterations() {
                self.post()?;
                self.link.pace(number)?;
                meter.tick();
            }
            self.window.drain(self.link)?;
        }
        self.link.end_one_sided()
    }

    fn check(&mut self, seed: u64) -> Result<()> {
        let len = self.copy.len();
        match self.direction {
            Direction::PutAndAnswer => link::check(&self.target, len - 1, seed),
            Direction::Put if self.link.is_server => link::check(&self.target, len, seed),
            Direction::Get if self.link.is_client => link::check(&self.whole, len, seed),
            _ => Ok(()),
        }
    }

    fn progress(&mut self) -> Result<()> {
        self.link.progress()
    }
}
