//! shm's part of the handshake, and the requests by which peers map allocations. It runs on the
//! async context.
//!
//! The dialler makes the segment and the doorbell, and the two sides swap their wake pages. Two
//! processes of one user swap their pools too.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rucx_ucs::descriptors::{duplicate, move_high};
use rucx_ucs::wire::{Reader, printable};
use rucx_ucs::{Error, Result, Status};

use super::layout::{POOL_BYTES, SEGMENT_BYTES};
use super::wake_page::WAKE_PAGE_BYTES;
use crate::link::{Negotiator, Opaque, Packet, Reaction};
use crate::memory::fence::has_heavy_fence;
use crate::memory::{Registry, Segment};
use crate::{ConnectOptions, RegionId, RegionSlice};

const MARK: u8 = b'M';
/// Covers the layout of the segment, its records, the wake page and the pool.
const VERSION: u8 = 3;

const MAP: u8 = 1;
const MAPPED: u8 = 2;
const NOT_MAPPED: u8 = 3;

pub(super) struct Wireup {
    pub(super) wake_page: OwnedFd,
    pub(super) pool: OwnedFd,
    pub(super) regions: Arc<Registry>,
    /// The outstanding mapping requests. Other answers are refused, which bounds the mailbox.
    pub(super) pending: Mutex<Vec<MapRequest>>,
}

/// A connection, ready for the worker.
pub(super) struct Session {
    pub(super) segment: Segment,
    pub(super) peer_wake_page: Segment,
    pub(super) peer_pool: Option<Segment>,
    /// A socket, since a send on one can neither block nor raise a signal, whatever the peer does.
    pub(super) doorbell: OwnedFd,
    pub(super) dialled: bool,
    pub(super) may_drop_fence: bool,
}

/// A request for an allocation. The number tells apart those of two connections to one peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct MapRequest {
    pub(super) id: RegionId,
    number: u64,
}

/// The answer to a request for an allocation.
pub(super) struct Mapped(pub(super) RegionId, pub(super) Result<RegionSlice>);

impl Wireup {
    /// A new request to map an allocation, and its packet.
    pub(super) fn request_mapping(&self, id: RegionId) -> (MapRequest, Packet) {
        static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);
        let request = MapRequest { id, number: LAST_NUMBER.fetch_add(1, Ordering::Relaxed) };
        self.pending().push(request);
        (request, about(MAP, request))
    }

    /// Removes an outstanding request, and returns whether there was one.
    pub(super) fn forget_request(&self, request: MapRequest) -> bool {
        let mut pending = self.pending();
        pending
            .iter()
            .position(|&other| other == request)
            .map(|index| pending.swap_remove(index))
            .is_some()
    }

    fn pending(&self) -> MutexGuard<'_, Vec<MapRequest>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn greeting(&self, mut fds: Vec<OwnedFd>) -> Result<Packet> {
        fds.push(
            duplicate(&self.wake_page).map_err(|error| Error::os("pass a shared page", error))?,
        );
        Ok(Packet { bytes: vec![MARK, VERSION, has_heavy_fence().into()], fds })
    }

    fn hand_out(&self, request: MapRequest) -> Packet {
        match self.regions.share(request.id) {
            Ok(fd) => Packet { fds: vec![fd], ..about(MAPPED, request) },
            Err(error) => {
                let mut packet = about(NOT_MAPPED, request);
                packet.bytes.push(error.status().code() as u8);
                packet.bytes.extend(error.cause().bytes());
                packet
            }
        }
    }
}

impl Negotiator for Wireup {
    fn offer(&self, _: &ConnectOptions) -> Result<(Opaque, Packet)> {
        let (segment, fd) = Segment::create(c"rucx-rings", SEGMENT_BYTES)?;
        let (own, theirs) =
            UnixStream::pair().map_err(|error| Error::os("make a doorbell", error))?;
        Ok((
            Box::new((segment, move_high(own.into()))),
            self.greeting(vec![fd, move_high(theirs.into())])?,
        ))
    }

    fn answer(&self, offer: Packet) -> Result<(Opaque, Packet)> {
        let (may_drop_fence, [segment, doorbell, wake_page], peer_pool) = read_greeting(offer)?;
        let (segment, peer_wake_page) = (
            Segment::attach(segment.as_fd(), SEGMENT_BYTES)?,
            Segment::attach(wake_page.as_fd(), WAKE_PAGE_BYTES)?,
        );
        Ok((
            Box::new(Session {
                segment,
                peer_wake_page,
                peer_pool,
                doorbell,
                dialled: false,
                may_drop_fence,
            }),
            self.greeting(Vec::new())?,
        ))
    }

    fn finish(&self, state: Opaque, answer: Packet) -> Result<Opaque> {
        let (segment, doorbell) = *state.downcast::<(Segment, OwnedFd)>().expect("`offer` made it");
        let (may_drop_fence, [wake_page], peer_pool) = read_greeting(answer)?;
        let peer_wake_page = Segment::attach(wake_page.as_fd(), WAKE_PAGE_BYTES)?;
        Ok(Box::new(Session {
            segment,
            peer_wake_page,
            peer_pool,
            doorbell,
            dialled: true,
            may_drop_fence,
        }))
    }

    /// Only for the same user: whoever maps the pool can read the payloads for all other peers.
    fn same_user_fd(&self) -> Option<&OwnedFd> {
        Some(&self.pool)
    }

    /// A dialler that cannot map the wake page tries its next transport, and so must this side.
    fn needs_confirmation(&self) -> bool {
        true
    }

    fn control(&self, packet: Packet) -> Result<Reaction> {
        let mut reader = Reader::new(&packet.bytes, "shm control packet");
        let kind = reader.u8()?;
        let request =
            MapRequest { id: RegionId::from_bytes(reader.array()?), number: reader.u64()? };
        let outcome = match (kind, packet.fds.as_slice()) {
            (MAP, []) => {
                return Ok(Reaction { reply: Some(self.hand_out(request)), notice: None });
            }
            (MAPPED, [fd]) if self.forget_request(request) => RegionSlice::attach(fd.as_fd()),
            (NOT_MAPPED, []) if self.forget_request(request) => {
                let status = Status::from_code(reader.u8()? as i8)
                    .filter(|&status| status.is_error() && status != Status::NoResource);
                let cause =
                    format!("the peer did not share its memory: {}", printable(reader.rest()));
                Err(Error::new(status.unwrap_or(Status::IoError), cause))
            }
            _ => return Err(reader.malformed("was not expected")),
        };
        Ok(Reaction { reply: None, notice: Some(Box::new(Mapped(request.id, outcome))) })
    }
}

fn about(kind: u8, MapRequest { id, number }: MapRequest) -> Packet {
    Packet { bytes: [&[kind][..], &id.to_bytes(), &number.to_le_bytes()].concat(), fds: Vec::new() }
}

/// Whether both sides have heavy fences, the peer's descriptors, and its pool if it has passed that.
fn read_greeting<const N: usize>(
    mut packet: Packet,
) -> Result<(bool, [OwnedFd; N], Option<Segment>)> {
    let mut reader = Reader::new(&packet.bytes, "shm greeting");
    reader.expect_format(MARK, VERSION)?;
    let may_drop_fence = reader.u8()? != 0 && has_heavy_fence();
    let pool = if packet.fds.len() > N { packet.fds.pop() } else { None };
    Ok((
        may_drop_fence,
        packet
            .fds
            .try_into()
            .map_err(|_| reader.malformed("has the wrong number of descriptors"))?,
        pool.map(|pool| Segment::attach(pool.as_fd(), POOL_BYTES)).transpose()?,
    ))
}
