//! One rank's call of a collective: what all ranks must agree on, and which bytes go where.

use std::ops::Range;

use rucx_ucp::Span;
use rucx_ucs::{Error, Result};

use crate::error::disagreement;
use crate::memory::{Part, WritableSpan, is_on_host};
use crate::{DataType, ReduceOp};

macro_rules! collectives {
    ($($variant:ident = $name:literal),* $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Collective {
            $($variant),*
        }

        const NAMES: &[&str] = &[$($name),*];
    };
}

collectives! {
    Barrier = "barrier",
    Broadcast = "broadcast",
    Reduce = "reduce",
    AllReduce = "all-reduce",
    ReduceScatter = "reduce-scatter",
    Gather = "gather",
    Scatter = "scatter",
    AllGather = "all-gather",
    AllToAll = "all-to-all",
    AllToAllV = "all-to-all-v",
    AllGatherV = "all-gather-v",
    ReduceScatterV = "reduce-scatter-v",
    Suspend = "suspend",
    Resume = "resume",
}

impl Collective {
    pub(crate) fn name(self) -> &'static str {
        NAMES[self as usize]
    }

    #[inline]
    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::Reduce | Self::AllReduce | Self::ReduceScatter)
    }

    /// Whether a sender has a block for each rank, not one for all.
    #[inline]
    pub(crate) fn scatters(self) -> bool {
        matches!(self, Self::Scatter | Self::ReduceScatter | Self::AllToAll)
    }

    /// Whether a receiver keeps a block from each rank, not just one.
    #[inline]
    pub(crate) fn gathers(self) -> bool {
        matches!(self, Self::Gather | Self::AllGather | Self::AllToAll)
    }
}

/// What every rank must pass alike. It travels at the head of a collective's first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    pub(crate) collective: Collective,
    pub(crate) data_type: DataType,
    pub(crate) op: ReduceOp,
    /// For all-gather-v and reduce-scatter-v, which have no root, a 32-bit checksum of the counts.
    pub(crate) root: usize,
    /// The elements in one block.
    pub(crate) count: usize,
}

/// A signature as it travels.
pub(crate) type Header = [u64; 2];

impl Signature {
    #[inline]
    pub(crate) fn of(collective: Collective) -> Self {
        Self { collective, data_type: DataType::U8, op: ReduceOp::Sum, root: 0, count: 0 }
    }

    #[inline]
    pub(crate) fn header(&self) -> Header {
        let kinds = self.collective as u64 | (self.data_type as u64) << 8 | (self.op as u64) << 16;
        [kinds | (self.root as u64) << 32, self.count as u64]
    }

    #[inline]
    pub(crate) fn block_len(&self) -> usize {
        self.count * self.data_type.bytes()
    }

    /// The bytes that each sender has, among `size` ranks.
    #[inline]
    pub(crate) fn input_len(&self, size: usize) -> usize {
        self.block_len() * if self.collective.scatters() { size } else { 1 }
    }

    #[inline]
    pub(crate) fn senders(&self, size: usize) -> Range<usize> {
        let is_rooted = matches!(self.collective, Collective::Broadcast | Collective::Scatter);
        if is_rooted { self.root..self.root + 1 } else { 0..size }
    }

    #[inline]
    pub(crate) fn receives(&self, rank: usize) -> bool {
        !matches!(self.collective, Collective::Reduce | Collective::Gather) || rank == self.root
    }

    /// The part of a sender's `input` that is meant for `receiver`.
    #[inline(always)]
    pub(crate) fn meant_for<'a>(&self, input: Span<'a>, receiver: usize) -> Span<'a> {
        input.block(if self.collective.scatters() { receiver } else { 0 }, self.block_len())
    }
}

/// Says in which respect the header of `peer` differs from that of `rank`.
#[cold]
pub(crate) fn mismatch(peer: usize, theirs: Header, rank: usize, ours: Header) -> Error {
    const UNEVEN: [u8; 2] = [Collective::AllGatherV as u8, Collective::ReduceScatterV as u8];
    fn named(names: &[impl ToString], code: u8) -> String {
        names.get(usize::from(code)).map_or_else(|| format!("number {code}"), ToString::to_string)
    }
    let respects = |[kinds, count]: Header| {
        [
            format!("called {}", named(NAMES, kinds as u8)),
            format!("passed type {}", named(DataType::ALL, (kinds >> 8) as u8)),
            format!("passed operation {}", named(ReduceOp::ALL, (kinds >> 16) as u8)),
            match UNEVEN.contains(&(kinds as u8)) {
                true => format!("passed counts with checksum {:#x}", kinds >> 32),
                false => format!("passed root {}", kinds >> 32),
            },
            format!("passed count {count}"),
            format!("sent header {kinds:#x}"),
        ]
    };
    let mut pairs = respects(theirs).into_iter().zip(respects(ours));
    let (theirs, ours) = pairs.find(|(theirs, ours)| theirs != ours).unwrap_or_default();
    disagreement(peer, &theirs, rank, &ours)
}

/// The byte ranges of an uneven collective, by peer. A buffer with a single block has none.
#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) input: Vec<Range<usize>>,
    pub(crate) output: Vec<Range<usize>>,
}

/// A signature with this rank's buffers, which have exactly the lengths that it implies. A buffer
/// that this rank does not use is empty.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call<'a> {
    pub(crate) signature: Signature,
    pub(crate) input: Span<'a>,
    pub(crate) output: WritableSpan<'a>,
}

impl<'a> Call<'a> {
    /// For a signature exchange that carries no data.
    pub(crate) fn without_buffers(self) -> Self {
        Self { input: WritableSpan::empty().span(), output: WritableSpan::empty(), ..self }
    }

    #[inline]
    pub(crate) fn is_on_host(&self) -> bool {
        is_on_host(self.input) && is_on_host(self.output.span())
    }

    /// The index of the output's block that is the input of `rank` itself, in a call that only moves
    /// data. That block must not be written: it may be read-only, or in use by the program.
    pub(crate) fn block_in_place(&self, rank: usize) -> Option<usize> {
        let signature = &self.signature;
        let has_both = !self.input.is_empty() && self.output.len() > 0;
        let is_in_place = has_both
            && !signature.collective.reduces()
            && signature.meant_for(self.input, rank).as_ptr()
                == self.place_of(rank).span().as_ptr();
        is_in_place.then_some(if signature.collective.gathers() { rank } else { 0 })
    }

    /// Where the block from `sender` goes.
    #[inline]
    pub(crate) fn place_of(&self, sender: usize) -> WritableSpan<'a> {
        let index = if self.signature.collective.gathers() { sender } else { 0 };
        self.output.block(index, self.signature.block_len())
    }
}

/// A send or a receive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Message<'a> {
    pub(crate) peer: usize,
    pub(crate) data_type: DataType,
    pub(crate) buffer: Buffer<'a>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Buffer<'a> {
    Send(Span<'a>),
    Receive(WritableSpan<'a>),
}

impl<'a> Buffer<'a> {
    #[inline]
    pub(crate) fn span(self) -> Span<'a> {
        match self {
            Self::Send(span) => span,
            Self::Receive(sink) => sink.span(),
        }
    }
}

/// Checks that `peer` passed the same as `rank`.
#[inline]
pub(crate) fn agree(peer: usize, theirs: Header, rank: usize, ours: Header) -> Result<()> {
    if theirs == ours { Ok(()) } else { Err(mismatch(peer, theirs, rank, ours)) }
}
