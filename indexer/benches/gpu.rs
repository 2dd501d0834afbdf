//! Times the indexer on GPU 0, at the shapes of `rucx perftest -t indexer_decode` and `_prefill`.
//!
//! A step runs eight layers, each with tensors of its own, and then waits. `median_us` is a
//! layer's share of the median step. `bench/peers/indexer_peer.py` times PyTorch in the same way.
#![allow(unsafe_code)]

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;
use std::{env, ptr};

use rucx_indexer::{Gpu, GpuPointers, HEAD_DIM, Indexer, Inputs, Mask, Tensor, bf16};
use rucx_sys::cuda::{self, Context};
use rucx_testkit::Rng;
use zerocopy::IntoBytes;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const CASES: [(&str, usize, usize); 2] = [("decode", 1, 131_072), ("prefill", 256, 8192)];
const HEADS: usize = 64;
const TOPK: usize = 2048;
const LAYERS: usize = 8;
const STEPS: usize = 201;

fn main() -> ExitCode {
    let wanted: Vec<_> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    for (case, queries, keys) in CASES {
        if !wanted.is_empty() && !wanted.iter().any(|word| word == case) {
            continue;
        }
        match median_us(queries, keys) {
            Ok(median) => println!(
                r#"{{"case": "{case}", "queries": {queries}, "keys": {keys}, "median_us": {median:.1}}}"#
            ),
            Err(error) => {
                eprintln!("{error}");
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}

fn median_us(queries: usize, keys: usize) -> Result<f64> {
    let (mut gpu, context) = (Gpu::open(0)?, Context::retain(0)?);
    let mut rng = Rng::with_seed(0);
    let [q, k] = [queries * HEADS, keys].map(|heads| {
        Vec::from_iter((0..heads * HEAD_DIM).map(|_| rng.u8(..0x7F) | rng.u8(..) & 0x80))
    });
    let [w, q_descale, k_descale] = [queries * HEADS, queries * HEADS, keys]
        .map(|len| Vec::from_iter((0..len).map(|_| rng.f32())));
    let inputs = Inputs::new()
        .q(Tensor::e4m3(&[1, queries, HEADS, HEAD_DIM], &q))
        .k(Tensor::e4m3(&[1, keys, 1, HEAD_DIM], &k))
        .w(Tensor::f32(&[1, queries, HEADS], &w))
        .q_descale(Tensor::f32(&[1, queries, HEADS], &q_descale))
        .k_descale(Tensor::f32(&[1, keys, 1], &k_descale));
    let indexer = Indexer::new().topk(TOPK).mask(Mask::Causal).return_value(true);

    let (indices, mut values) = (vec![0i32; queries * TOPK], vec![0u16; queries * TOPK]);
    let (indices_at, values_at) =
        (upload(&context, indices.as_bytes())?, upload(&context, values.as_bytes())?);
    let layer = |_| -> Result<_> {
        Ok(GpuPointers::new()
            .q(upload(&context, &q)?)
            .k(upload(&context, &k)?)
            .w(upload(&context, w.as_bytes())?)
            .q_descale(upload(&context, q_descale.as_bytes())?)
            .k_descale(upload(&context, k_descale.as_bytes())?)
            .sparse_indices(indices_at)
            .sparse_values(values_at))
    };
    let layers = (0..LAYERS).map(layer).collect::<Result<Vec<_>>>()?;

    let (stream, mut times) = (ptr::null_mut(), Vec::new());
    // SAFETY: all is on the default stream, which each step waits for. Every layer has the planned
    // shapes, and `values` is as long as its copy on the GPU.
    unsafe {
        gpu.plan_raw(&indexer, &inputs, stream)?;
        for _ in 0..STEPS {
            let start = Instant::now();
            layers.iter().try_for_each(|layer| gpu.run_raw(layer, stream))?;
            context.enter(|| cuda::cuStreamSynchronize(stream))?;
            times.push(start.elapsed());
        }
        let to = values.as_mut_ptr().expose_provenance() as u64;
        context.enter(|| cuda::cuMemcpy(to, values_at, 2 * values.len()))?;
    }

    // The scores are positive, so a rounding moves their bits by one.
    let expected = indexer.threads(8).select(&inputs)?.values.unwrap_or_default();
    let is_close = |(bits, score): (&u16, &bf16)| bits.abs_diff(score.to_bits()) <= 1;
    if !values.iter().zip(&expected).all(is_close) {
        return Err("the GPU's scores differ from the CPU's".into());
    }
    times.sort();
    Ok(times[STEPS / 2].as_secs_f64() * 1e6 / LAYERS as f64)
}

/// The address of a copy on the GPU, which lasts as long as the context.
fn upload(context: &Context, bytes: &[u8]) -> Result<u64> {
    let (mut address, from) = (0, bytes.as_ptr().expose_provenance() as u64);
    // SAFETY: both sides have that many bytes, and the copy ends before this returns.
    context.enter(|| unsafe {
        cuda::cuMemAlloc_v2(&mut address, bytes.len())?;
        cuda::cuMemcpy(address, from, bytes.len())?;
        cuda::cuCtxSynchronize()
    })?;
    Ok(address)
}
