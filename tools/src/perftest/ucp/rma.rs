//! ucp's put, get and atomics.

use anyhow::Result;
use rucx_ucp::{RemoteKey, Width};

use super::link::{Link, Window};
use crate::perftest::Session;
use crate::perftest::one_sided::{self, Kind, Memory, Operations};
use crate::perftest::pieces::Pieces;

pub(super) fn run(session: &mut Session, kind: Kind, outstanding: usize) -> Result<()> {
    if session.params.on_gpu()?.contains(&true) && !matches!(kind, Kind::Put | Kind::Get) {
        misuse!("atomics and ucp_put_lat take only host memory; leave out -m cuda");
    }
    let link = &Link::connect(session)?;
    let outstanding = session.params.outstanding(outstanding);
    for size in session.params.sizes() {
        let bytes = size.bytes();
        let width = if kind.is_atomic() { one_sided::width(bytes)? } else { Width::U64 };
        let [(local, local_start), (target, start)] = link.regions(bytes)?;
        let (key, offset) = session.exchange((target.key().to_bytes(), start as u64))?;
        let memory = Memory {
            local: local.slice(local_start, bytes)?,
            target: target.slice(start, bytes.next_multiple_of(8))?,
        };
        let (buffer, pieces) = link.buffer(&memory.local, &size, kind != Kind::Get)?;
        let operations = Rma {
            link,
            kind,
            width,
            key: RemoteKey::from_bytes(&key)?,
            offset,
            copies: Window::new(buffer, outstanding),
            pieces,
            updates: Window::new((), outstanding),
            fetches: Window::new((), outstanding),
        };
        one_sided::measure(session, link, kind, memory, operations)?;
    }
    Ok(())
}

struct Rma<'a> {
    link: &'a Link,
    kind: Kind,
    width: Width,
    key: RemoteKey,
    offset: u64,
    copies: Window<()>,
    pieces: Pieces,
    updates: Window<(), ()>,
    fetches: Window<u64, ()>,
}

impl Operations for Rma<'_> {
    #[inline(always)]
    fn post(&mut self, earlier: u64) -> Result<()> {
        let Self { link, kind, width, ref key, offset, .. } = *self;
        let (endpoint, op) = (&link.endpoint, kind.raise(earlier));
        match kind {
            Kind::Put | Kind::PutAndAnswer => self.copies.start(
                link,
                #[inline(always)]
                |buffer| endpoint.put(buffer, key, offset).start(),
            ),
            Kind::Get => self.copies.start(
                link,
                #[inline(always)]
                |buffer| endpoint.get(buffer, key, offset).start(),
            ),
            Kind::Add | Kind::AddAndAnswer => self.updates.start(
                link,
                #[inline(always)]
                |()| endpoint.update(op, key, offset).width(width).start(),
            ),
            _ => self.fetches.start(
                link,
                #[inline(always)]
                |()| endpoint.fetch(op, key, offset).width(width).start(),
            ),
        }
    }

    fn drain(&mut self) -> Result<u64> {
        self.copies.drain(self.link)?;
        self.updates.drain(self.link)?;
        Ok(self.fetches.drain(self.link)?.copied().unwrap_or(0))
    }

    #[inline(always)]
    fn refresh(&mut self, offset: usize) -> Result<()> {
        self.pieces.scatter(offset)
    }

    fn collect(&mut self) -> Result<()> {
        self.pieces.gather()
    }
}
