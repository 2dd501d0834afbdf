//! uct's put, get and atomics.

use anyhow::{Result, ensure};
use rucx_uct::{Capabilities as Has, Failed, RegionSlice, RemoteKey, Vectored, Width};

use super::link::{Link, Window};
use super::{Form, Operation};
use crate::perftest::Session;
use crate::perftest::one_sided::{self, Kind, Memory, Operations};
use crate::perftest::pieces::Pieces;

pub(super) fn run(session: &mut Session, kind: Kind, outstanding: usize) -> Result<()> {
    let link = &Link::connect(session)?;
    let attributes = link.interface.attributes();
    let (name, needs, limits) = match kind {
        Kind::Get => ("get", [Has::GET_SHORT, Has::GET_BCOPY, Has::GET_ZCOPY], attributes.get),
        _ => ("put", [Has::PUT_SHORT, Has::PUT_BCOPY, Has::PUT_ZCOPY], attributes.put),
    };
    let plan = match kind.is_atomic() {
        true => session.params.sizes().into_iter().map(|size| (size, Form::Short)).collect(),
        false => Operation { name, needs, limits, header: 0 }.plan(session, link)?,
    };
    let outstanding = session.params.outstanding(outstanding);
    for (size, form) in plan {
        let bytes = size.bytes();
        let (local, target) = (link.region(bytes)?, link.region(bytes)?);
        let key = RemoteKey::from_bytes(&session.exchange(target.key().to_bytes())?)?;
        let memory = Memory { local: local.slice(0, bytes)?, target: RegionSlice::clone(&target) };
        if kind.is_atomic() {
            let width = one_sided::width(bytes)?;
            ensure!(
                attributes.atomics(width).contains(kind.raise(0).kind()),
                "{} lacks this atomic at {bytes} bytes; `rucx info -d` shows what it has",
                link.interface.resource(),
            );
            let atomics = Atomics { link, kind, width, key, window: Window::new(0, outstanding) };
            one_sided::measure(session, link, kind, memory, atomics)?;
        } else {
            let is_get = kind == Kind::Get;
            let copy = vec![0; if form == Form::Short && !is_get { bytes } else { 0 }];
            let pieces = Pieces::new(&size, &local, 0)?;
            let pieces = pieces.with_stride(session.params.stride, |len| link.region(len))?;
            let window = Window::new(Vectored(pieces.slices()), outstanding);
            let whole = memory.local.clone();
            let copies = Copies { link, is_get, form, key, copy, whole, pieces, window };
            one_sided::measure(session, link, kind, memory, copies)?;
        }
    }
    Ok(())
}

struct Copies<'a> {
    link: &'a Link,
    is_get: bool,
    form: Form,
    key: RemoteKey,
    /// What a short put sends.
    copy: Vec<u8>,
    /// This side's operand, whole and in pieces.
    whole: RegionSlice,
    pieces: Pieces,
    window: Window<Vectored<RegionSlice>>,
}

impl Operations for Copies<'_> {
    #[inline(always)]
    fn post(&mut self, earlier: u64) -> Result<()> {
        let Self { link, key, whole, window, .. } = self;
        let endpoint = &link.endpoint;
        match (self.is_get, self.form) {
            (false, Form::Short) => link.post(|| endpoint.put_short(&self.copy, key, 0)),
            (false, Form::Bcopy) => link.post(|| endpoint.put_bcopy(&[whole.span()], key, 0)),
            (false, Form::Zcopy) => window.start(link, |pieces| endpoint.put_zcopy(pieces, key, 0)),
            (true, Form::Short) => link.post(|| endpoint.get_short(whole.span_mut(), key, 0)),
            (true, Form::Bcopy) => window.start(link, |pieces| endpoint.get_bcopy(pieces, key, 0)),
            (true, Form::Zcopy) => window.start(link, |pieces| endpoint.get_zcopy(pieces, key, 0)),
        }?;
        link.pace(earlier)
    }

    fn drain(&mut self) -> Result<u64> {
        self.window.drain(self.link).map(|_| 0)
    }

    #[inline(always)]
    fn refresh(&mut self, offset: usize) -> Result<()> {
        self.pieces.scatter(offset)?;
        Ok(self.copy.get_mut(offset..).map_or(Ok(()), |copy| self.whole.read(offset, copy))?)
    }

    fn collect(&mut self) -> Result<()> {
        self.pieces.gather()
    }
}

struct Atomics<'a> {
    link: &'a Link,
    kind: Kind,
    width: Width,
    key: RemoteKey,
    /// The values that the latest operations fetched.
    window: Window<u64>,
}

impl Operations for Atomics<'_> {
    #[inline(always)]
    fn post(&mut self, earlier: u64) -> Result<()> {
        let Self { link, kind, width, ref key, .. } = *self;
        let op = kind.raise(earlier);
        if kind.fetches() {
            self.window.start(link, |spare| {
                link.endpoint.atomic_fetch(op, width, key, 0).map_err(|it| Failed::new(it, spare))
            })?;
        } else {
            link.post(|| link.endpoint.atomic_post(op, width, key, 0))?;
        }
        link.pace(earlier)
    }

    fn drain(&mut self) -> Result<u64> {
        Ok(self.window.drain(self.link)?.last().copied().unwrap_or(0))
    }
}
