//! Collectives on device memory that run on copies in pinned host memory, a chunk at a time.
//!
//! A chunk is the same range of every block, and a whole number of the protocol's own rounds. So the
//! other ranks need not know of it, and sums keep their order. While the protocol works on one
//! chunk, the device fetches the next and stores the one before.
#![allow(unsafe_code)]

use std::ops::Range;

use rucx_ucp::device::Direction::{self, ToDevice, ToHost};
use rucx_ucp::{MemoryKind, Span};
use rucx_ucs::Result;

use super::LocalRank;
use crate::call::{Call, Signature};
use crate::device::SLOT;
use crate::memory::{Part, WritableSpan, is_on_host, pieces};

/// Long enough to hide the cost of starting a copy.
const CHUNK: usize = 1 << 20;

/// Runs `call`, which has a buffer on a device, by giving `run` host copies of its chunks.
/// Their counts are multiples of `round`, but for the last.
pub(crate) async fn run_in_chunks(
    local: &LocalRank,
    call: Call<'_>,
    round: usize,
    mut run: impl AsyncFnMut(&Call<'_>) -> Result<()>,
) -> Result<()> {
    let Signature { count, data_type, .. } = call.signature;
    let (round, block_len) = (round.min(count), call.signature.block_len());
    let round_len = call.input.len().max(call.output.len()) / count * round;
    let chunks = pieces(block_len, (CHUNK / round_len).max(1) * round * data_type.bytes());
    let signature_of = |chunk: &Range<usize>| Signature {
        count: chunk.len() / data_type.bytes(),
        ..call.signature
    };
    if round_len > SLOT {
        for chunk in chunks {
            run_on_heap(local, call, signature_of(&chunk), chunk, &mut run).await?;
        }
        return Ok(());
    }

    let (input, output) = (call.input, call.output.span());
    let inputs = Slots::new(local, [input, output], block_len, ToHost)?;
    let outputs = Slots::new(local, [output, input], block_len, ToDevice)?;
    let outputs = Slots { skipped: call.block_in_place(local.rank), ..outputs };
    let mut chunks = chunks.enumerate().peekable();
    chunks.peek().map_or(Ok(()), |first| inputs.start(first))?;
    let mut finished = None;
    while let Some(chunk) = chunks.next() {
        local.wait_for_device().await?;
        chunks.peek().map_or(Ok(()), |next| inputs.start(next))?;
        finished.map_or(Ok(()), |finished| outputs.start(&finished))?;
        local.accelerator.poll()?;
        let (input, output) = (inputs.slot(&chunk).span(), outputs.slot(&chunk));
        run(&Call { signature: signature_of(&chunk.1), input, output }).await?;
        finished = Some(chunk);
    }
    finished.map_or(Ok(()), |finished| outputs.start(&finished))?;
    local.wait_for_device().await
}

/// A chunk's number, and its bytes within each block.
type Chunk = (usize, Range<usize>);

/// The two slots that the chunks of one buffer use in turn.
struct Slots<'a> {
    local: &'a LocalRank,
    buffer: Span<'a>,
    block_len: usize,
    direction: Direction,
    memory: WritableSpan<'a>,
    /// A block that is not copied.
    skipped: Option<usize>,
}

impl<'a> Slots<'a> {
    /// A `buffer` in host memory is packed likewise, into the staging memory of the `other`.
    fn new(
        local: &'a LocalRank,
        [buffer, other]: [Span<'a>; 2],
        block_len: usize,
        direction: Direction,
    ) -> Result<Self> {
        let memory = match (buffer.kind(), other.kind()) {
            (MemoryKind::Device(ordinal), _) | (_, MemoryKind::Device(ordinal))
                if !buffer.is_empty() =>
            {
                local.accelerator.staging(&local.context, direction, ordinal)?
            }
            _ => WritableSpan::empty(),
        };
        Ok(Self { local, buffer, block_len, direction, memory, skipped: None })
    }

    fn slot(&self, (number, range): &Chunk) -> WritableSpan<'a> {
        match self.buffer.len() / self.block_len {
            0 => WritableSpan::empty(),
            blocks => self.memory.block(number % 2, SLOT).part(0..blocks * range.len()),
        }
    }

    fn start(&self, (number, range): &Chunk) -> Result<()> {
        for block in (0..self.buffer.len() / self.block_len).filter(|&it| Some(it) != self.skipped)
        {
            let piece = self.buffer.block(block, self.block_len).part(range.clone());
            let offset = number % 2 * SLOT + block * range.len();
            let staged = self.memory.part(offset..offset + piece.len());
            // SAFETY: the buffer is a task's, and it is its output if the copy goes to the device.
            unsafe {
                match self.direction {
                    _ if !is_on_host(piece) => {
                        let LocalRank { accelerator, context, .. } = self.local;
                        accelerator.copy(context, offset, piece, self.direction)?;
                    }
                    ToHost => staged.write(piece),
                    _ => WritableSpan::from_span(piece).write(staged.span()),
                }
            }
        }
        Ok(())
    }
}

/// Runs one chunk that is too long for a slot.
async fn run_on_heap(
    local: &LocalRank,
    call: Call<'_>,
    signature: Signature,
    chunk: Range<usize>,
    run: &mut impl AsyncFnMut(&Call<'_>) -> Result<()>,
) -> Result<()> {
    let (block_len, len) = (call.signature.block_len(), chunk.len());
    let mut input = rucx_ucs::heap::zeroed(call.input.len() / block_len * len)?;
    let mut output = rucx_ucs::heap::zeroed(call.output.len() / block_len * len)?;
    for (block, copy) in input.chunks_mut(len).enumerate() {
        download(local, call.input.block(block, block_len).part(chunk.clone()), copy).await?;
    }
    run(&Call {
        signature,
        input: Span::from(&input),
        output: WritableSpan::from(&mut output[..]),
    })
    .await?;
    let skipped = call.block_in_place(local.rank);
    for (block, copy) in output.chunks(len).enumerate().filter(|it| Some(it.0) != skipped) {
        store(local, copy, call.output.block(block, block_len).part(chunk.clone())).await?;
    }
    Ok(())
}

/// Copies a task's memory, of any kind, to the heap.
pub(crate) async fn download(local: &LocalRank, source: Span<'_>, copy: &mut [u8]) -> Result<()> {
    let (copy, LocalRank { accelerator, context, .. }) = (WritableSpan::from(copy), local);
    let MemoryKind::Device(ordinal) = source.kind() else {
        copy.write(source);
        return Ok(());
    };
    for range in pieces(source.len(), SLOT) {
        let staged = accelerator.staging(context, ToHost, ordinal)?.part(0..range.len());
        // SAFETY: it is a task's device memory.
        unsafe { accelerator.copy(context, 0, source.part(range.clone()), ToHost) }?;
        local.wait_for_device().await?;
        copy.part(range).write(staged.span());
    }
    Ok(())
}

/// Copies from the heap to a task's memory of any kind.
pub(crate) async fn store(local: &LocalRank, copy: &[u8], sink: WritableSpan<'_>) -> Result<()> {
    let LocalRank { accelerator, context, .. } = local;
    let MemoryKind::Device(ordinal) = sink.span().kind() else {
        sink.write(copy.into());
        return Ok(());
    };
    for range in pieces(sink.len(), SLOT) {
        accelerator.staging(context, ToDevice, ordinal)?.write(Span::from(&copy[range.clone()]));
        // SAFETY: it is a task's device memory, and writable.
        unsafe { accelerator.copy(context, 0, sink.part(range).span(), ToDevice) }?;
        local.wait_for_device().await?;
    }
    Ok(())
}
