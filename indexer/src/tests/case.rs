//! Batches of random tokens, and their tensors in any layout.

use std::collections::BTreeMap;

use half::{bf16, f16};
use rucx_testkit::Rng;

use super::reference;
use crate::kernel::Routines;
use crate::{DType, Indexer, Inputs, Layout, Mask, QuantMode, Tensor, Workspace};

/// One head of a query, or a key.
#[derive(Clone)]
pub(super) struct Head {
    pub(super) elements: Vec<u8>,
    /// Unused in HiFloat8.
    pub(super) scales: Vec<u8>,
    /// Unused in a key.
    pub(super) weight: Vec<u8>,
}

/// The bytes of a weight or scale that is not E8M0.
pub(super) fn number(mode: QuantMode, value: f32) -> Vec<u8> {
    match mode {
        QuantMode::Int8 => f16::from_f32(value).to_le_bytes().into(),
        _ => value.to_le_bytes().into(),
    }
}

impl Head {
    pub(super) fn random(mode: QuantMode, rng: &mut Rng) -> Self {
        let is_finite = |byte: &u8| reference::elements(mode, &[*byte])[0].is_finite();
        // In some heads, small numbers are not lost beside large ones.
        let mask = [0xFF, 0xFF, 0x8F, 0x87][rng.usize(..4)];
        let bytes = std::iter::repeat_with(|| rng.u8(..) & mask).filter(is_finite);
        let elements = bytes.take(mode.head_bytes()).collect();
        let scales = match mode {
            QuantMode::MxFp8 => (0..4).map(|_| rng.u8(117..=137)).collect(),
            // So close that dot products are exact in f32, and round to bf16 in one way.
            QuantMode::MxFp4 => (0..4).map(|_| rng.u8(125..=129)).collect(),
            _ => number(mode, rng.f32() * 3.0 - 1.0),
        };
        Self { elements, scales, weight: number(mode, rng.f32() * 2.0 - 1.0) }
    }

    /// What unused room holds: NaN wherever the format has one.
    fn junk(mode: QuantMode) -> Self {
        let element = if mode == QuantMode::HiFloat8 { 0x80 } else { 0xFF };
        let weight = number(mode, f32::NAN);
        Self {
            elements: vec![element; mode.head_bytes()],
            scales: vec![0xFF; weight.len()],
            weight,
        }
    }
}

#[derive(Clone)]
pub(super) struct Sequence {
    pub(super) queries: Vec<Vec<Head>>,
    pub(super) keys: Vec<Head>,
    pub(super) residual: usize,
}

/// A batch, apart from any layout.
#[derive(Clone)]
pub(super) struct Case {
    pub(super) indexer: Indexer,
    pub(super) heads: usize,
    pub(super) sequences: Vec<Sequence>,
    /// HiFloat8's scale for all queries, and for all keys.
    pub(super) shared_scales: [f32; 2],
}

/// A query's selected keys: their positions and the bits of their scores.
pub(super) type Row = Vec<(i32, u16)>;

impl Case {
    /// Sequences of so many queries and keys, all of which are selected.
    pub(super) fn random(
        mode: QuantMode,
        heads: usize,
        lengths: &[(usize, usize)],
        rng: &mut Rng,
    ) -> Self {
        let mut tokens = |count| (0..count).map(|_| Head::random(mode, rng)).collect::<Vec<_>>();
        let sequence = |&(queries, keys): &(usize, usize)| Sequence {
            queries: (0..queries).map(|_| tokens(heads)).collect(),
            keys: tokens(keys),
            residual: 0,
        };
        let sequences = lengths.iter().map(sequence).collect();
        let longest = lengths.iter().map(|(_, keys)| *keys).max().unwrap();
        let indexer = Indexer::new().quant_mode(mode).topk(longest + 1).return_value(true);
        Self { indexer, heads, sequences, shared_scales: [0.7, -1.3] }
    }

    pub(super) fn causal(mut self, cmp_ratio: usize, rng: &mut Rng) -> Self {
        self.indexer = self.indexer.mask(Mask::Causal).cmp_ratio(cmp_ratio);
        self.sequences.iter_mut().for_each(|sequence| sequence.residual = rng.usize(..cmp_ratio));
        self
    }

    /// Lays the batch out with spare room, full of junk, after each sequence.
    pub(super) fn lay_out(&self, layout_q: Layout, layout_k: Layout, rng: &mut Rng) -> Call {
        let indexer = self.indexer.layouts(layout_q, layout_k);
        let mut call = Call { indexer, tensors: BTreeMap::new(), rows: Vec::new() };
        let (mode, batch) = (indexer.quant_mode, self.sequences.len());
        let junk = Head::junk(mode);

        let lengths: Vec<_> = self.sequences.iter().map(|each| each.queries.len()).collect();
        let (axes, slots) = call.place(layout_q, &lengths, ["seqused_q", "cu_seqlens_q"], rng);
        let mut heads = vec![&junk; axes.iter().product::<usize>() * self.heads];
        let queries = self.sequences.iter().flat_map(|sequence| &sequence.queries);
        for (query, slot) in queries.zip(&slots) {
            heads.splice(slot * self.heads..(slot + 1) * self.heads, query);
        }
        let axes = [&axes[..], &[self.heads]].concat();
        call.put_heads(["q", "q_descale"], &axes, &heads, self.shared_scales[0]);
        let weights = heads.iter().flat_map(|head| head.weight.clone()).collect();
        call.put("w", mode.weight_dtype(), &axes, weights);
        call.rows = slots;

        let lengths: Vec<_> = self.sequences.iter().map(|each| each.keys.len()).collect();
        let (axes, slots) = call.place(layout_k, &lengths, ["seqused_k", "cu_seqlens_k"], rng);
        let mut heads = vec![&junk; axes.iter().product()];
        for (key, slot) in self.sequences.iter().flat_map(|sequence| &sequence.keys).zip(slots) {
            heads[slot] = key;
        }
        let axes = [&axes[..], &[1]].concat();
        call.put_heads(["k", "k_descale"], &axes, &heads, self.shared_scales[1]);

        let residuals = self.sequences.iter().map(|sequence| sequence.residual as i32);
        call.put_i32("cmp_residual_k", &[batch], residuals);
        call
    }

    pub(super) fn padded(&self) -> Call {
        self.lay_out(Layout::Padded, Layout::Padded, &mut rucx_testkit::rng())
    }
}

pub(super) const LAYOUTS: [(Layout, Layout); 4] = [
    (Layout::Padded, Layout::Padded),
    (Layout::Packed, Layout::Packed),
    (Layout::Padded, Layout::Paged),
    (Layout::Packed, Layout::Paged),
];

#[derive(Clone)]
pub(super) struct Owned {
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    pub(super) bytes: Vec<u8>,
}

/// The attributes and tensors of one call.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) indexer: Indexer,
    pub(super) tensors: BTreeMap<&'static str, Owned>,
    /// The row of each query that is used.
    pub(super) rows: Vec<usize>,
}

impl Call {
    pub(super) fn put(
        &mut self,
        name: &'static str,
        dtype: DType,
        shape: &[usize],
        bytes: Vec<u8>,
    ) {
        self.tensors.insert(name, Owned { dtype, shape: shape.into(), bytes });
    }

    pub(super) fn put_i32(
        &mut self,
        name: &'static str,
        shape: &[usize],
        values: impl IntoIterator<Item = i32>,
    ) {
        self.put(name, DType::I32, shape, values.into_iter().flat_map(i32::to_le_bytes).collect());
    }

    /// Gives the rows these offsets, over and over.
    pub(super) fn put_offsets(&mut self, offsets: &[i32]) {
        let mut shape = self.tensors["w"].shape.clone();
        *shape.last_mut().unwrap() = 1;
        let offsets = offsets.iter().copied().cycle().take(shape.iter().product());
        self.put_i32("output_idx_offset", &shape, offsets);
    }

    fn put_heads(
        &mut self,
        names: [&'static str; 2],
        axes: &[usize],
        heads: &[&Head],
        shared: f32,
    ) {
        let mode = self.indexer.quant_mode;
        let elements = heads.iter().flat_map(|head| head.elements.iter().copied()).collect();
        self.put(names[0], mode.element_dtype(), &[axes, &[mode.head_bytes()]].concat(), elements);
        let scales = heads.iter().flat_map(|head| head.scales.iter().copied()).collect();
        let (shape, scales) = match mode {
            QuantMode::HiFloat8 => (vec![1], number(mode, shared)),
            QuantMode::MxFp8 | QuantMode::MxFp4 => ([axes, &[2, 2]].concat(), scales),
            QuantMode::Fp8 | QuantMode::Int8 => (axes.into(), scales),
        };
        self.put(names[1], mode.scale_dtype(), &shape, scales);
    }

    /// Adds one side's length tensors, and returns its leading axes and the slot of each token.
    fn place(
        &mut self,
        layout: Layout,
        lengths: &[usize],
        [used, cumulative]: [&'static str; 2],
        rng: &mut Rng,
    ) -> (Vec<usize>, Vec<usize>) {
        let (batch, room) = (lengths.len(), lengths.iter().max().unwrap() + rng.usize(1..3));
        self.put_i32(used, &[batch], lengths.iter().map(|length| *length as i32));
        let tokens = (0..batch).flat_map(|number| (0..lengths[number]).map(move |at| (number, at)));
        match layout {
            Layout::Padded => {
                (vec![batch, room], tokens.map(|(number, at)| number * room + at).collect())
            }
            Layout::Packed => {
                let mut starts = vec![0];
                for (number, length) in lengths.iter().enumerate() {
                    starts.push(starts[number] + length + rng.usize(usize::from(number == 0)..3));
                }
                self.put_i32(cumulative, &[batch + 1], starts.iter().map(|start| *start as i32));
                (vec![starts[batch]], tokens.map(|(number, at)| starts[number] + at).collect())
            }
            Layout::Paged => {
                let size = [16, 32, 48, 64, 1024][rng.usize(..5)];
                let entries = room.div_ceil(size);
                let mut pages: Vec<_> = (0..batch * entries).collect();
                rng.shuffle(&mut pages);
                let is_used = |entry: usize| entry % entries * size < lengths[entry / entries];
                let table =
                    (0..pages.len()).map(|at| if is_used(at) { pages[at] as i32 } else { -7 });
                self.put_i32("block_table", &[batch, entries], table);
                let slot = |(number, at)| pages[number * entries + at / size] * size + at % size;
                (vec![pages.len(), size], tokens.map(slot).collect())
            }
        }
    }

    pub(super) fn inputs(&self) -> Inputs<'_> {
        let mut inputs = Inputs::new();
        for (name, Owned { dtype, shape, bytes }) in &self.tensors {
            inputs.set(name, Tensor::new(*dtype, shape, bytes)).unwrap();
        }
        inputs
    }

    pub(super) fn select(&self) -> Vec<Row> {
        self.select_with(self.indexer.kernel.routines(self.indexer.quant_mode).unwrap())
    }

    pub(super) fn select_with(&self, routines: Routines) -> Vec<Row> {
        let mut plan = self.indexer.plan(&self.inputs()).unwrap();
        plan.routines = routines;
        let (topk, axes) = (self.indexer.topk, self.tensors["w"].shape.split_last().unwrap().1);
        let len = axes.iter().product::<usize>() * topk;
        let (mut indices, mut values) = (vec![-2; len], vec![bf16::ONE; len]);
        let workspace = &mut Workspace::new(&plan).unwrap();
        plan.run(&self.inputs(), workspace, &mut indices, Some(&mut values)).unwrap();
        self.used_rows(indices, values)
    }

    /// The rows of the used queries in these outputs, having checked that all else is filled in.
    pub(super) fn used_rows(&self, indices: Vec<i32>, values: Vec<bf16>) -> Vec<Row> {
        let topk = self.indexer.topk;
        let pairs: Row = indices.into_iter().zip(values.into_iter().map(bf16::to_bits)).collect();
        let mut rows: Vec<Row> = pairs.chunks(topk).map(Vec::from).collect();
        for row in &mut rows {
            while row.pop_if(|pair| *pair == (-1, 0xFF80)).is_some() {}
        }
        let used = self.rows.iter().map(|row| std::mem::take(&mut rows[*row])).collect();
        assert!(rows.iter().all(Vec::is_empty), "an unused row is not filled in");
        used
    }
}
