//! One call's inputs, checked so that a run can index them without failing.

use crate::error::require;
use crate::inputs::{exactly_when, required};
use crate::kernel::RawQuery;
use crate::keys::{Keys, Paging, Strided};
use crate::lengths::{Lengths, check_batch, check_heads};
use crate::tensor::{Integers, Shape};
use crate::{Indexer, Inputs, Layout, QuantMode, Result, Tensor};

const ALWAYS: &str = "in every call";

/// Checked inputs. Making one allocates nothing.
pub(crate) struct Problem<'a> {
    mode: QuantMode,
    pub(crate) heads: usize,
    /// The leading axes of the queries, and so of the outputs.
    pub(crate) query_axes: Shape,
    pub(crate) lengths: Lengths<'a>,
    pub(crate) keys: Keys<'a>,
    q: &'a [u8],
    w: &'a [u8],
    q_descale: &'a [u8],
    offsets: Option<Integers<'a>>,
}

impl<'a> Problem<'a> {
    pub(crate) fn check(indexer: &Indexer, inputs: &Inputs<'a>) -> Result<Self> {
        let mode = indexer.quant_mode;
        let q = required(inputs.q, "q", ALWAYS)?;
        let k = required(inputs.k, "k", ALWAYS)?;
        let w = required(inputs.w, "w", ALWAYS)?;
        let q_descale = required(inputs.q_descale, "q_descale", ALWAYS)?;
        let k_descale = required(inputs.k_descale, "k_descale", ALWAYS)?;

        let (query_axes, heads) = leading_axes(&q, "q", indexer.layout_q)?;
        check_heads("q", heads)?;
        let batch = count_sequences(indexer, inputs, query_axes)?;
        let per_head = |last: &[usize]| Shape::join(&q.shape()[..=query_axes.len()], last);
        let q_bytes =
            q.dense("q", mode.element_dtype(), per_head(&[mode.head_bytes()]).as_slice())?;
        let w = w.dense("w", mode.weight_dtype(), per_head(&[]).as_slice())?;
        let scale_shape = scale_shape(mode, per_head(&[]).as_slice());
        let q_descale = q_descale.dense("q_descale", mode.scale_dtype(), scale_shape.as_slice())?;
        let offset_shape = Shape::join(query_axes, &[1]);
        let offsets = (inputs.output_idx_offset)
            .map(|tensor| tensor.integers("output_idx_offset", offset_shape.as_slice()))
            .transpose()?;

        let (keys, key_tokens) = check_keys(indexer, inputs, batch, k, k_descale)?;
        let query_tokens = query_axes.last().copied();
        let lengths = Lengths::check(indexer, inputs, batch, query_tokens, Some(key_tokens))?;
        if let Some(paging) = keys.paging {
            paging.check_used_pages(&lengths)?;
        }
        let query_axes = Shape::join(query_axes, &[]);
        let problem =
            Self { mode, heads, query_axes, lengths, keys, q: q_bytes, w, q_descale, offsets };
        problem.check_offsets(indexer)?;
        Ok(problem)
    }

    /// The query tokens in all sequences, used or not.
    pub(crate) fn rows(&self) -> usize {
        self.query_axes.as_slice().iter().product()
    }

    pub(crate) fn offset(&self, row: usize) -> i32 {
        self.offsets.map_or(0, |offsets| offsets.get(row))
    }

    pub(crate) fn query(&self, row: usize) -> RawQuery<'a> {
        let first = row * self.heads;
        RawQuery {
            heads: self.heads,
            elements: &self.q[first * self.mode.head_bytes()..],
            weights: &self.w[first * self.mode.weight_dtype().bytes()..],
            scales: &self.q_descale[first * self.mode.scale_step()..],
        }
    }

    fn check_offsets(&self, indexer: &Indexer) -> Result<()> {
        const POSITIONS: usize = 1 << 31;
        for (number, sequence) in self.lengths.sequences().enumerate() {
            let keys = sequence.keys;
            require!(
                keys <= POSITIONS,
                Shape,
                "k",
                "has {keys} keys in a row, expected at most 2^31"
            );
            let Some(offsets) = self.offsets else { continue };
            for query in 0..sequence.queries {
                let offset = offsets.get(self.lengths.queries.start(number) + query);
                let most = POSITIONS - sequence.visible(indexer, query).max(1);
                require!(
                    (0..=most as i32).contains(&offset),
                    Value,
                    "output_idx_offset",
                    "is {offset} for query {query} of sequence {number}, expected 0 to {most}"
                );
            }
        }
        Ok(())
    }
}

/// The leading axes of `q` or `k`, and its number of heads.
fn leading_axes<'t>(
    tensor: &'t Tensor<'_>,
    name: &str,
    layout: Layout,
) -> Result<(&'t [usize], usize)> {
    let axes: &[&str] = match layout {
        Layout::Padded => &["batch", "tokens", "heads", "head size"],
        Layout::Packed => &["tokens", "heads", "head size"],
        Layout::Paged => &["pages", "page size", "heads", "head size"],
    };
    let (leading, head) = tensor.sizes(name, axes)?.split_at(axes.len() - 2);
    Ok((leading, head[0]))
}

fn count_sequences(indexer: &Indexer, inputs: &Inputs<'_>, query_axes: &[usize]) -> Result<usize> {
    let (name, batch) = if indexer.layout_q == Layout::Packed {
        let name = "cu_seqlens_q";
        let starts = required(inputs.cu_seqlens_q, name, "when layout_q is TND")?;
        (name, starts.sizes(name, &["batch + 1"])?[0] - 1)
    } else {
        ("q", query_axes[0])
    };
    check_batch(name, batch)?;
    Ok(batch)
}

/// The shape of the scales of a tensor that has one head for each element of `per_head`.
fn scale_shape(mode: QuantMode, per_head: &[usize]) -> Shape {
    match mode {
        QuantMode::Fp8 | QuantMode::Int8 => Shape::join(per_head, &[]),
        QuantMode::MxFp8 | QuantMode::MxFp4 => Shape::join(per_head, &[2, 2]),
        QuantMode::HiFloat8 => Shape::join(&[1], &[]),
    }
}

/// The keys, and how many there is room for: in all sequences if packed, and otherwise in each.
fn check_keys<'a>(
    indexer: &Indexer,
    inputs: &Inputs<'a>,
    batch: usize,
    k: Tensor<'a>,
    k_descale: Tensor<'a>,
) -> Result<(Keys<'a>, usize)> {
    let (mode, layout) = (indexer.quant_mode, indexer.layout_k);
    let (leading, _) = leading_axes(&k, "k", layout)?;
    let tokens = leading[leading.len() - 1];
    let per_key = match layout {
        Layout::Padded => Shape::join(&[batch, tokens], &[1]),
        Layout::Packed | Layout::Paged => Shape::join(leading, &[1]),
    };
    let strided = |tensor: Tensor<'a>, name, dtype, shape: Shape, key_step| {
        let (bytes, page_stride) = if layout == Layout::Paged && key_step > 0 {
            tensor.paged(name, dtype, shape.as_slice())?
        } else {
            (tensor.dense(name, dtype, shape.as_slice())?, 0)
        };
        Ok(Strided { bytes, page_stride, key_step })
    };
    let shape = Shape::join(per_key.as_slice(), &[mode.head_bytes()]);
    let elements = strided(k, "k", mode.element_dtype(), shape, mode.head_bytes())?;

    let table = inputs.block_table;
    let table = exactly_when(layout == Layout::Paged, table, "block_table", "when keys are paged")?;
    let paging = table.map(|table| Paging::check(table, batch, leading[0], tokens)).transpose()?;

    let shape = scale_shape(mode, per_key.as_slice());
    let scales = strided(k_descale, "k_descale", mode.scale_dtype(), shape, mode.scale_step())?;
    Ok((Keys { elements, scales, paging }, paging.map_or(tokens, |paging| paging.room())))
}
