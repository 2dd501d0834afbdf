//! From a list of pieces to a few vectored accesses: checked, grouped by memory, neighbours merged.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucp::raw::Data;
use rucx_ucp::{Access, EndpointId, Error, Extent, MemoryKind, Result, Span, Status};
use rustc_hash::FxHashMap;

use crate::registration::{AccessGuard, Registration};
use crate::remote::Published;
use crate::{EngineId, LocalPlace, RemotePlace};

/// The most pieces in a transfer.
pub(crate) const MAX_PIECES: usize = 1 << 24;
/// The most bytes in one access. It bounds how long a direct copy blocks the engine's other work,
/// and is large enough for stores that bypass the cache.
const CHUNK_BYTES: usize = 16 << 20;
/// A copy between devices is about this many times faster than one on the host, so its chunks are that much larger.
const DEVICE_SPEEDUP: usize = 16;
/// The most ranges in one access.
const CHUNK_RANGES: usize = 16 << 10;

/// `len` bytes to move between a local and a remote place.
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    local: LocalPlace<'a>,
    remote: RemotePlace<'a>,
    len: usize,
}

impl<'a> Piece<'a> {
    /// A piece. It is checked when a transfer takes it.
    #[inline]
    pub fn new(local: LocalPlace<'a>, remote: RemotePlace<'a>, len: usize) -> Self {
        Self { local, remote, len }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// One vectored access.
#[derive(Debug)]
pub(crate) struct Chunk {
    pub(crate) remote: Arc<Published>,
    pub(crate) extents: Vec<Extent>,
    pub(crate) data: Data,
    /// Its share of the transfer's window: the length of a host copy that takes as long.
    pub(crate) weight: usize,
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) direction: Direction,
    /// The connection that the remote memory was found on, if there is a piece.
    pub(crate) connection: Option<EndpointId>,
    /// What has not been issued yet.
    pub(crate) chunks: std::vec::IntoIter<Chunk>,
    pub(crate) pieces: usize,
    pub(crate) ranges: usize,
    pub(crate) bytes: usize,
    /// Keeps the local memory of every chunk registered, and free of slices.
    _memories: Vec<AccessGuard>,
}

/// A chunk that is being filled.
struct ChunkBuilder<'a> {
    remote: &'a Arc<Published>,
    extents: Vec<Extent>,
    spans: Vec<Span<'a>>,
    /// The local range that follows `spans`, and may still grow.
    last: Option<(&'a Registration, Range<usize>)>,
    bytes: usize,
    speedup: usize,
}

struct Planner<'a, 'p> {
    engine: EngineId,
    peer: &'p str,
    rights: Access,
    builders: Vec<ChunkBuilder<'a>>,
    /// The builder that takes the pieces of each remote memory and kind of local memory.
    open: FxHashMap<(*const Published, MemoryKind), usize>,
    memories: FxHashMap<*const Registration, &'a Arc<Registration>>,
    /// The memories of the last piece, and its builder. Most pieces have the same.
    last: (*const Registration, *const Published, usize),
    expected: usize,
}

impl Plan {
    pub(crate) fn new<'a>(
        engine: EngineId,
        peer: &str,
        direction: Direction,
        pieces: impl Iterator<Item = Piece<'a>>,
    ) -> Result<Self> {
        let mut planner = Planner {
            engine,
            peer,
            rights: if direction == Direction::Read { Access::READ } else { Access::WRITE },
            builders: Vec::new(),
            open: FxHashMap::default(),
            memories: FxHashMap::default(),
            last: (std::ptr::null(), std::ptr::null(), 0),
            expected: pieces.size_hint().0.min(CHUNK_RANGES),
        };
        let mut count = 0;
        for piece in pieces {
            if count == MAX_PIECES {
                return Err(Error::new(
                    Status::ExceedsLimit,
                    format!("a transfer has at most {MAX_PIECES} pieces"),
                ));
            }
            planner.add(piece).map_err(|error| error.context(format_args!("piece {count}")))?;
            count += 1;
        }
        let Planner { mut builders, memories, .. } = planner;
        builders.iter_mut().try_for_each(ChunkBuilder::close_span)?;
        let connection = builders.first().map(|builder| builder.remote.connection);
        let ranges = builders.iter().map(|builder| builder.extents.len()).sum();
        let bytes = builders.iter().map(|builder| builder.bytes).sum();
        let chunks: Vec<_> = (builders.into_iter().filter(|builder| builder.bytes > 0))
            .map(|builder| Chunk {
                remote: builder.remote.clone(),
                weight: builder.bytes / builder.speedup,
                extents: builder.extents,
                data: Data::vectored(builder.spans),
            })
            .collect();
        let _memories = memories.into_values().map(AccessGuard::new).collect::<Result<_>>()?;
        Ok(Self {
            direction,
            connection,
            chunks: chunks.into_iter(),
            pieces: count,
            ranges,
            bytes,
            _memories,
        })
    }
}

impl<'a> Planner<'a, '_> {
    #[inline]
    fn add(&mut self, Piece { local, remote, len }: Piece<'a>) -> Result<()> {
        let (memory, published) = (local.memory, &remote.memory.0);
        if (Arc::as_ptr(memory), Arc::as_ptr(published)) != (self.last.0, self.last.1) {
            self.switch_to(memory, published)?;
        }
        let whole = memory.region.span();
        whole.slice(local.offset, len).map_err(|error| error.context("in the local memory"))?;
        published
            .key
            .check(remote.offset, len, self.rights)
            .map_err(|error| error.context("in the remote memory"))?;
        let mut done = 0;
        while done < len {
            let builder = &mut self.builders[self.last.2];
            let room = CHUNK_BYTES * builder.speedup - builder.bytes;
            if room == 0 || builder.extents.len().max(builder.spans.len()) == CHUNK_RANGES {
                self.start_chunk(published, whole.kind());
                continue;
            }
            let part = (len - done).min(room);
            builder.push(
                memory,
                local.offset + done,
                Extent { offset: remote.offset + done as u64, len: part },
            )?;
            done += part;
        }
        Ok(())
    }

    fn switch_to(
        &mut self,
        memory: &'a Arc<Registration>,
        published: &'a Arc<Published>,
    ) -> Result<()> {
        check_owner(self.engine, self.peer, memory, published)?;
        if self
            .builders
            .first()
            .is_some_and(|builder| builder.remote.connection != published.connection)
        {
            return Err(Error::new(
                Status::InvalidAddr,
                "its remote memory is of another connection than piece 0's",
            ));
        }
        self.memories.insert(Arc::as_ptr(memory), memory);
        (self.last.0, self.last.1) = (Arc::as_ptr(memory), Arc::as_ptr(published));
        let kind = memory.region.span().kind();
        match self.open.get(&(Arc::as_ptr(published), kind)) {
            Some(&index) => self.last.2 = index,
            None => self.start_chunk(published, kind),
        }
        Ok(())
    }

    fn start_chunk(&mut self, remote: &'a Arc<Published>, kind: MemoryKind) {
        let room = std::mem::take(&mut self.expected);
        self.last.2 = self.builders.len();
        self.open.insert((Arc::as_ptr(remote), kind), self.builders.len());
        let speedup = if remote.has_ipc && kind != MemoryKind::Host { DEVICE_SPEEDUP } else { 1 };
        let (extents, spans) = (Vec::with_capacity(room), Vec::with_capacity(room));
        self.builders.push(ChunkBuilder { remote, extents, spans, last: None, bytes: 0, speedup });
    }
}

impl<'a> ChunkBuilder<'a> {
    /// Appends a range. Adjacent local ranges are merged, and so, independently, are adjacent remote ones.
    #[inline]
    fn push(&mut self, memory: &'a Registration, offset: usize, extent: Extent) -> Result<()> {
        self.bytes += extent.len;
        match self.extents.last_mut() {
            Some(last) if last.offset + last.len as u64 == extent.offset => last.len += extent.len,
            _ => self.extents.push(extent),
        }
        match &mut self.last {
            Some((last, range)) if std::ptr::eq(*last, memory) && range.end == offset => {
                range.end += extent.len;
            }
            _ => {
                self.close_span()?;
                self.last = Some((memory, offset..offset + extent.len));
            }
        }
        Ok(())
    }

    #[inline]
    fn close_span(&mut self) -> Result<()> {
        if let Some((memory, range)) = self.last.take() {
            self.spans.push(memory.region.span().slice(range.start, range.len())?);
        }
        Ok(())
    }
}

/// Checks that the local memory is this engine's, and that it found the remote memory at `peer`.
fn check_owner(
    engine: EngineId,
    peer: &str,
    memory: &Registration,
    published: &Published,
) -> Result<()> {
    let (status, cause) = if memory.engine != engine || published.engine != engine {
        (Status::InvalidParam, "its memory is another engine's".into())
    } else if *published.peer != *peer {
        (Status::InvalidParam, format!("its remote memory is at {}, not at {peer}", published.peer))
    } else if published.is_withdrawn.load(Relaxed) {
        (Status::InvalidAddr, format!("{peer} has deregistered its remote memory"))
    } else {
        return Ok(());
    };
    Err(Error::new(status, cause))
}
