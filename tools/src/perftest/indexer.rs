//! The lightning indexer's tests: 64 heads, the top 2,048, under the causal mask.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rucx_indexer::{
    DType, HEAD_DIM, Indexer, Inputs, Kernel, Mask, QuantMode, Tensor, Workspace, bf16, f16,
};

use super::{Measurement, Session, Sides, Test};

pub(super) const TESTS: &[Test] = &[
    Test {
        name: "indexer_decode",
        about: "Lightning indexer: 1 query, 131,072 keys",
        sides: Sides::Own,
        run: |session| measure(session, 1, 131_072),
    },
    Test {
        name: "indexer_prefill",
        about: "Lightning indexer: 256 queries, 8,192 keys",
        sides: Sides::Own,
        run: |session| measure(session, 256, 8192),
    },
];

const HEADS: usize = 64;
const TOPK: usize = 2048;
const DEFAULT_TIME: Duration = Duration::from_secs(1);
const FEWEST_RUNS: usize = 3;
/// How long the core's peak is measured after each run, so that both see the same clock speed.
const PEAK_TIME: Duration = Duration::from_millis(3);

fn measure(session: &mut Session, queries: u32, keys: u32) -> Result<()> {
    let (params, own) = (&session.params, &session.params.indexer);
    let [queries, keys] =
        [own.queries.unwrap_or(queries), own.keys.unwrap_or(keys)].map(|count| count as usize);
    let mode = QuantMode::from_number(own.quant_mode).context("there is no such --quant-mode")?;
    let kernel = own.kernel.as_deref().map_or(Ok(Kernel::best()), str::parse)?;
    let threads = params.threads.map_or(1, usize::from);

    let data = Data::random(mode, queries, keys);
    let inputs = data.inputs(0);
    let indexer = Indexer::new().quant_mode(mode).topk(TOPK).mask(Mask::Causal).return_value(true);
    let plan = indexer.kernel(kernel).threads(threads).plan(&inputs)?;
    let mut workspace = Workspace::new(&plan)?;
    let (mut indices, mut values) = (vec![0; queries * TOPK], vec![bf16::ZERO; queries * TOPK]);
    if params.warmup > 0 {
        plan.run(&inputs, &mut workspace, &mut indices, Some(&mut values))?;
    }

    let (mut times, mut peaks, began) = (Vec::new(), Vec::new(), Instant::now());
    while !params.is_enough(times.len(), began, FEWEST_RUNS, DEFAULT_TIME) {
        indices.fill(0);
        let start = Instant::now();
        plan.run(&inputs, &mut workspace, &mut indices, Some(&mut values))?;
        times.push(start.elapsed());
        peaks.push(kernel.measure_peak(mode, PEAK_TIME)?);
    }
    let last_row = (queries - 1) * TOPK;
    check(indexer, &data.inputs(queries - 1), &indices[last_row..], &values[last_row..])?;

    let result = Measurement::from_times(kernel.name(), data.k.len(), &times);
    let scores: usize = (0..queries).map(|later| keys.saturating_sub(later)).sum();
    let gflops = (2 * scores * HEADS * HEAD_DIM) as f64 / result.median_us / 1e3;
    peaks.sort_by(f64::total_cmp);
    let tenths = |figure: f64| (figure * 10.0).round() / 10.0;
    let result = result
        .with("queries", queries)
        .with("keys", keys)
        .with("quant_mode", own.quant_mode)
        .with("threads", threads)
        .with("workspace_bytes", plan.workspace_bytes())
        .with("gflops", tenths(gflops))
        .with("core_peak_gflops", tenths(peaks[peaks.len() / 2] / 1e9));
    session.report(&result);
    Ok(())
}

/// Compares a row with what the portable kernel selects for that `query` alone, on one thread.
fn check(indexer: Indexer, query: &Inputs<'_>, indices: &[i32], values: &[bf16]) -> Result<()> {
    // More than was asked for, because rounding decides between keys at the edge.
    let expected = indexer.kernel(Kernel::Portable).topk(2 * TOPK).select(query)?;
    let scores = expected.values.context("values were asked for")?;
    let mut score_of: HashMap<_, _> = expected.indices.iter().zip(&scores).collect();
    let tolerance = scores[0].to_f32().abs() / 64.0;
    let is_close = |a: &bf16, b: &bf16| a == b || (a.to_f32() - b.to_f32()).abs() <= tolerance;
    for (rank, (index, value)) in indices.iter().zip(values).enumerate() {
        let score = if *index < 0 { Some(&bf16::NEG_INFINITY) } else { score_of.remove(index) };
        ensure!(
            score.is_some_and(|score| is_close(score, value)) && is_close(&scores[rank], value),
            "wrong result: place {rank} has key {index} with score {value}, expected key {} with {}",
            expected.indices[rank],
            scores[rank]
        );
    }
    Ok(())
}

/// One sequence of random, finite tokens.
struct Data {
    mode: QuantMode,
    queries: usize,
    keys: usize,
    q: Vec<u8>,
    k: Vec<u8>,
    w: Vec<u8>,
    q_descale: Vec<u8>,
    k_descale: Vec<u8>,
}

impl Data {
    fn random(mode: QuantMode, queries: usize, keys: usize) -> Self {
        let mut rng = Rng::with_seed(0);
        let mut elements = |heads: usize| {
            let mut bytes = vec![0; heads * mode.head_bytes()];
            rng.fill(&mut bytes);
            // Every NaN and infinity of E4M3 and HiFloat8 is among these.
            let is_special = |byte: &&mut u8| matches!(**byte, 0x6F | 0x7F | 0x80 | 0xEF | 0xFF);
            bytes.iter_mut().filter(is_special).for_each(|byte| *byte = 1);
            bytes
        };
        let (q, k) = (elements(queries * HEADS), elements(keys));
        let mut numbers = |dtype, count| {
            let mut bytes = Vec::new();
            for _ in 0..count {
                match dtype {
                    DType::F32 => bytes.extend(rng.f32().to_le_bytes()),
                    DType::F16 => bytes.extend(f16::from_f32(rng.f32()).to_le_bytes()),
                    _ => bytes.extend([(); 4].map(|()| rng.u8(120..128))),
                }
            }
            bytes
        };
        let w = numbers(mode.weight_dtype(), queries * HEADS);
        let scales = if mode == QuantMode::HiFloat8 { [1, 1] } else { [queries * HEADS, keys] };
        let [q_descale, k_descale] = scales.map(|count| numbers(mode.scale_dtype(), count));
        Self { mode, queries, keys, q, k, w, q_descale, k_descale }
    }

    /// All keys, and the queries from number `first` on.
    fn inputs(&self, first: usize) -> Inputs<'_> {
        let (mode, queries, keys) = (self.mode, self.queries - first, self.keys);
        let start = |bytes: &[u8]| bytes.len() / self.queries * first;
        let scales = |tokens, heads, bytes, start| {
            let (shape, bytes): (&[usize], &[u8]) = match mode {
                QuantMode::HiFloat8 => return Tensor::new(mode.scale_dtype(), &[1], bytes),
                QuantMode::MxFp8 | QuantMode::MxFp4 => (&[1, tokens, heads, 2, 2], bytes),
                _ => (&[1, tokens, heads], bytes),
            };
            Tensor::new(mode.scale_dtype(), shape, &bytes[start..])
        };
        let (dtype, head) = (mode.element_dtype(), mode.head_bytes());
        Inputs::new()
            .q(Tensor::new(dtype, &[1, queries, HEADS, head], &self.q[start(&self.q)..]))
            .k(Tensor::new(dtype, &[1, keys, 1, head], &self.k))
            .w(Tensor::new(mode.weight_dtype(), &[1, queries, HEADS], &self.w[start(&self.w)..]))
            .q_descale(scales(queries, HEADS, &self.q_descale, start(&self.q_descale)))
            .k_descale(scales(keys, 1, &self.k_descale, 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_or_repeated_key_fails_the_check() {
        let data = Data::random(QuantMode::Fp8, 1, 3000);
        let (indexer, inputs) = (Indexer::new().return_value(true), data.inputs(0));
        let selection = indexer.select(&inputs).unwrap();
        let (right, values) = (selection.indices, selection.values.unwrap());
        check(indexer, &inputs, &right, &values).unwrap();
        for key in [right[TOPK - 1], right[4], -1] {
            let mut wrong = right.clone();
            wrong[5] = key;
            assert!(check(indexer, &inputs, &wrong, &values).is_err(), "{key}");
        }
    }
}
