//! Checks a call's arguments, and works out its count and its buffers from them.

use std::ops::Range;

use rucx_ucp::{MemoryKind, Span};
use rucx_ucs::Result;

use super::{Communicator, View, ViewMut};
use crate::DataType;
use crate::call::{Buffer, Call, Collective, Layout, Message, Signature};
use crate::error::invalid_argument;
use crate::memory::{Part, WritableSpan};

impl Communicator {
    /// Completes `signature` from the buffers. No `input` means in place.
    #[inline(always)]
    pub(super) fn shape<'a>(
        &self,
        signature: Signature,
        input: Option<View<'a>>,
        output: ViewMut<'a>,
    ) -> Result<Call<'a>> {
        let (collective, rank, size) = (signature.collective, self.rank(), self.size());
        self.check_rank("root", signature.root)?;
        let data_type = self.common_type(input, &output)?;
        check_op(signature, data_type)?;
        let (sends, receives) = (signature.senders(size).contains(&rank), signature.receives(rank));
        let blocks = |has_many| if has_many { size } else { 1 };
        let (input_blocks, output_blocks) =
            (blocks(collective.scatters()), blocks(collective.gathers()));

        let whole = output.sink;
        let (measured, len, measured_blocks) = match input {
            None => ("buffer", whole.len(), input_blocks.max(output_blocks)),
            Some(_) if receives => ("output", whole.len(), output_blocks),
            Some(input) => ("input", input.span.len(), input_blocks),
        };
        let elements = len >> data_type.bytes().ilog2();
        let count = if measured_blocks == 1 { elements } else { elements / measured_blocks };
        if count * measured_blocks != elements {
            return Err(refusal(Some(collective), move || {
                format!(
                    "the {measured} has {elements} elements, which is no multiple of {size} ranks"
                )
            }));
        }
        let signature = Signature { data_type, count, ..signature };
        let own_block =
            |is_one: bool| if is_one { whole.block(rank, signature.block_len()) } else { whole };
        let (input, output) = match input {
            Some(input) => (input.span, whole),
            None if collective == Collective::AllToAll => return Err(overlap(collective)),
            None => (own_block(collective.gathers()).span(), own_block(collective.scatters())),
        };

        // An empty buffer is host memory, wherever it came from.
        let input = if sends && !input.is_empty() { input } else { WritableSpan::empty().span() };
        let output = if receives && count > 0 { output } else { WritableSpan::empty() };
        if sends && input.len() != signature.input_len(size) {
            let (has, needs) = (input.len() / data_type.bytes(), count * input_blocks);
            return Err(refusal(Some(collective), move || {
                format!("the input has {has} elements, but an output of {elements} needs {needs}")
            }));
        }
        let call = Call { signature, input, output };
        if overlaps(input, output.span()) {
            let is_in_place =
                signature.meant_for(input, rank).as_ptr() == call.place_of(rank).span().as_ptr();
            if !is_in_place || collective == Collective::AllToAll {
                return Err(overlap(collective));
            }
        }
        Ok(call)
    }

    /// An all-to-all-v, and its `layout` in bytes instead of elements.
    pub(super) fn shape_varying<'a>(
        &self,
        layout: &Layout,
        input: Option<View<'a>>,
        output: ViewMut<'a>,
    ) -> Result<(Call<'a>, Layout)> {
        let collective = Collective::AllToAllV;
        let data_type = self.common_type(input, &output)?;
        let input = input
            .filter(|input| !overlaps(input.span, output.sink.span()))
            .ok_or_else(|| overlap(collective))?;
        let in_bytes = |side: &str, ranges: &[Range<usize>], len: usize| {
            let (size, elements) = (data_type.bytes(), len / data_type.bytes());
            let problem = match ranges
                .iter()
                .find(|range| range.start > range.end || range.end > elements)
            {
                Some(range) => format!("{range:?} is not within the {side}'s {elements} elements"),
                None if ranges.len() != self.size() => {
                    format!("the {side} has {} ranges for {} ranks", ranges.len(), self.size())
                }
                None => {
                    return Ok(ranges
                        .iter()
                        .map(|range| range.start * size..range.end * size)
                        .collect());
                }
            };
            Err(invalid_argument(problem).context(collective.name()))
        };
        let layout = Layout {
            input: in_bytes("input", &layout.input, input.span.len())?,
            output: in_bytes("output", &layout.output, output.sink.len())?,
        };
        let signature = Signature { data_type, ..Signature::of(collective) };
        Ok((Call { signature, input: input.span, output: output.sink }, layout))
    }

    /// An all-gather-v or a reduce-scatter-v, with the byte ranges of its blocks.
    pub(super) fn shape_uneven<'a>(
        &self,
        signature: Signature,
        counts: &[usize],
        input: Option<View<'a>>,
        output: ViewMut<'a>,
    ) -> Result<(Call<'a>, Layout)> {
        let (collective, rank, size) = (signature.collective, self.rank(), self.size());
        let refuse = |cause| Err(invalid_argument(cause).context(collective.name()));
        let data_type = self.common_type(input, &output)?;
        check_op(signature, data_type)?;
        if counts.len() != size {
            return refuse(format!("there are {} counts for {size} ranks", counts.len()));
        }
        let mut total = 0_usize;
        let blocks = Vec::from_iter(counts.iter().map(|count| {
            let start = total;
            total = total.saturating_add(count.saturating_mul(data_type.bytes()));
            start..total
        }));

        let (gathers, own) = (collective == Collective::AllGatherV, blocks[rank].clone());
        let (input_len, output_len) = if gathers { (own.len(), total) } else { (total, own.len()) };
        let lens = match input {
            Some(input) => {
                [("input", input.span.len(), input_len), ("output", output.sink.len(), output_len)]
            }
            None => [("buffer", output.sink.len(), total); 2],
        };
        if let Some((side, has, needs)) = lens.into_iter().find(|(_, has, needs)| has != needs) {
            let [has, needs] = [has, needs].map(|len| len / data_type.bytes());
            return refuse(format!("the {side} has {has} elements, but the counts need {needs}"));
        }
        let (input, output) = match (input, output.sink) {
            (Some(input), output) => (input.span, output),
            (None, whole) if gathers => (whole.part(own.clone()).span(), whole),
            (None, whole) => (whole.span(), whole.part(own.clone())),
        };
        let (one, all) = if gathers { (input, output.span()) } else { (output.span(), input) };
        if overlaps(one, all) && one.as_ptr() != all.part(own).as_ptr() {
            return Err(overlap(collective));
        }

        // An empty buffer is host memory, wherever it came from.
        let input = if input.is_empty() { WritableSpan::empty().span() } else { input };
        let output = if output.len() == 0 { WritableSpan::empty() } else { output };
        let signature = Signature { data_type, root: checksum(counts) as usize, ..signature };
        let layout = match gathers {
            true => Layout { input: Vec::new(), output: blocks },
            false => Layout { input: blocks, output: Vec::new() },
        };
        Ok((Call { signature, input, output }, layout))
    }

    /// A send of `input` if there is no `output`, and else a receive.
    pub(super) fn shape_message<'a>(
        &self,
        peer: usize,
        input: Option<View<'a>>,
        output: Option<ViewMut<'a>>,
    ) -> Result<Message<'a>> {
        self.check_rank("peer", peer)?;
        let (span, data_type, buffer) = match (input, output) {
            (_, Some(ViewMut { sink, data_type })) => {
                (sink.span(), data_type, Buffer::Receive(sink))
            }
            (Some(View { span, data_type }), _) => (span, data_type, Buffer::Send(span)),
            _ => return Err(invalid_argument("a send cannot be in place".into())),
        };
        self.check_buffer(span, data_type)?;
        Ok(Message { peer, data_type, buffer })
    }

    #[inline]
    pub(super) fn check_rank(&self, role: &str, rank: usize) -> Result<()> {
        if rank < self.size() {
            return Ok(());
        }
        Err(refusal(None, move || format!("{role} {rank} is not among the {} ranks", self.size())))
    }

    #[inline]
    fn common_type(&self, input: Option<View<'_>>, output: &ViewMut<'_>) -> Result<DataType> {
        let data_type = output.data_type;
        if let Some(input) = input {
            if input.data_type != data_type {
                let input = input.data_type;
                let cause = move || format!("the input is {input}, but the output is {data_type}");
                return Err(refusal(None, cause));
            }
            self.check_buffer(input.span, data_type)?;
        }
        self.check_buffer(output.sink.span(), data_type).map(|()| data_type)
    }

    #[inline]
    fn check_buffer(&self, span: Span<'_>, data_type: DataType) -> Result<()> {
        if span.len() & (data_type.bytes() - 1) != 0 {
            let len = span.len();
            let cause = move || format!("{len} bytes are no whole number of {data_type}");
            return Err(refusal(None, cause));
        }
        match span.kind() {
            MemoryKind::Device(ordinal) => self.check_device_buffer(span, ordinal),
            _ => Ok(()),
        }
    }

    #[inline(never)]
    fn check_device_buffer(&self, span: Span<'_>, ordinal: u16) -> Result<()> {
        let device =
            self.context().device().map_err(|error| invalid_argument(error.to_string()))?;
        rucx_ucp::device::check_owner(&**device, span)?;
        match self.device() {
            Some(own) if own != ordinal => Err(invalid_argument(format!(
                "the buffer is on device {ordinal}, but this rank has device {own}"
            ))),
            _ => Ok(()),
        }
    }
}

#[inline]
fn check_op(Signature { collective, op, .. }: Signature, data_type: DataType) -> Result<()> {
    if op.supports(data_type) {
        return Ok(());
    }
    Err(refusal(Some(collective), move || format!("the type {data_type} has no {op}")))
}

/// Formats out of line, so that the checks stay small and their values stay in registers.
#[cold]
#[inline(never)]
fn refusal(collective: Option<Collective>, cause: impl FnOnce() -> String) -> rucx_ucs::Error {
    let error = invalid_argument(cause());
    match collective {
        Some(collective) => error.context(collective.name()),
        None => error,
    }
}

/// The same on every host, which the standard library's hashers do not promise.
fn checksum(counts: &[usize]) -> u32 {
    let mix = |sum: u64, &count: &usize| {
        (sum.rotate_left(29) ^ count as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    };
    (counts.iter().fold(1, mix) >> 32) as u32
}

#[inline]
fn overlaps(a: Span<'_>, b: Span<'_>) -> bool {
    let (a_start, b_start) = (a.as_ptr().addr(), b.as_ptr().addr());
    a_start.max(b_start) < (a_start + a.len()).min(b_start + b.len())
}

#[cold]
fn overlap(collective: Collective) -> rucx_ucs::Error {
    let cause = match collective {
        Collective::AllToAll | Collective::AllToAllV => "it cannot run in place",
        _ => "the input and the output overlap, but not as they do in place",
    };
    invalid_argument(cause.into()).context(collective.name())
}
