//! Sparse attention over another process's KV cache.
//!
//! One process holds the cache. The other holds only the indexer's keys: at each decoding step it
//! picks the best rows, and reads just those in one transfer.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use rucx_examples::{Options, PATIENCE, check, run_pair, swap};
use rucx_indexer::{HEAD_DIM, Indexer, Inputs, Tensor};
use rucx_ucs::bootstrap::Bootstrap;
use rucx_xfer::{Access, Engine, EngineOptions, Error, MemoryOptions, Piece, Result, Status};

const ROWS: usize = 131_072;
const ROW: usize = 656;
const HEADS: usize = 64;
const TOPK: usize = 2048;
const STEPS: u32 = 8;

fn main() -> ExitCode {
    run_pair(|options, job| match &options.transport {
        Some(transport) => run(options, job, transport),
        None => ["shm", "tcp"].into_iter().try_for_each(|transport| run(options, job, transport)),
    })
}

fn run(options: &Options, job: &mut Bootstrap, transport: &str) -> Result<()> {
    check(job.size() == 2, "this example needs a transport between two processes")?;
    let settings = EngineOptions::new().config(options.config()?.with("TLS", transport)?);
    let engine = Engine::with_options("127.0.0.1:0", &settings)?;
    let peer = String::from_utf8_lossy(&swap(job, engine.name().as_bytes())?).into_owned();
    if job.rank() == 0 {
        return decode(&engine, &peer, transport).and(job.barrier(PATIENCE));
    }
    let rows: Vec<_> = (0..ROWS).map(row).collect();
    let _cache = engine
        .register(rows.into_flattened(), MemoryOptions::named("cache").access(Access::READ))?;
    // The engine's thread serves the reads; this one only waits for the decoder to finish.
    job.barrier(10 * PATIENCE)
}

fn decode(engine: &Engine, peer: &str, transport: &str) -> Result<()> {
    engine.connect(peer, PATIENCE)?;
    let cache = engine.find_memory(peer, "cache", PATIENCE)?;
    let local = engine.register(vec![0; ROWS * ROW], MemoryOptions::private())?;

    // The second fetch is timed, since the first also faults the pages in.
    let fetch_all =
        || engine.read(peer, [Piece::new(local.at(0), cache.at(0), ROWS * ROW)]).wait(PATIENCE);
    let whole = fetch_all().and_then(|()| timed(fetch_all))?.1;

    let (keys, scales) = (noise(0, ROWS * HEAD_DIM), vec![1.0; ROWS]);
    let (mut scoring, mut fetching) = (Duration::ZERO, Duration::ZERO);
    for step in 1..=STEPS {
        let query = noise(step.into(), HEADS * HEAD_DIM);
        let inputs = Inputs::new()
            .q(Tensor::e4m3(&[1, 1, HEADS, HEAD_DIM], &query))
            .k(Tensor::e4m3(&[1, ROWS, 1, HEAD_DIM], &keys))
            .w(Tensor::f32(&[1, 1, HEADS], &[0.01; HEADS]))
            .q_descale(Tensor::f32(&[1, 1, HEADS], &[1.0; HEADS]))
            .k_descale(Tensor::f32(&[1, ROWS, 1], &scales));
        let select = || {
            Indexer::new()
                .topk(TOPK)
                .select(&inputs)
                .map_err(|error| Error::new(Status::InvalidParam, error.to_string()))
        };
        let (selection, time) = timed(select)?;
        scoring += time;

        let chosen = || selection.indices.iter().map(|&index| index as usize).enumerate();
        let pieces = chosen().map(|(slot, index)| {
            Piece::new(local.at(slot * ROW), cache.at((index * ROW) as u64), ROW)
        });
        fetching += timed(|| engine.read(peer, pieces).wait(PATIENCE))?.1;

        let mut fetched = [0; ROW];
        for (slot, index) in chosen() {
            local.read(slot * ROW, &mut fetched)?;
            check(fetched == row(index), "a row is not the one that was asked for")?;
        }
    }
    println!(
        "{transport}: a step reads {} bytes in {:.2?}, after {:.2?} of scoring; the whole cache is {} bytes in {whole:.2?}",
        TOPK * ROW,
        fetching / STEPS,
        scoring / STEPS,
        ROWS * ROW,
    );
    Ok(())
}

/// The cache's row `index`, which no other row equals.
fn row(index: usize) -> [u8; ROW] {
    let mut bytes = [(index % 251) as u8; ROW];
    bytes[..8].copy_from_slice(&(index as u64).to_le_bytes());
    bytes
}

/// Finite FP8 values of either sign.
fn noise(seed: u64, len: usize) -> Vec<u8> {
    let word = |index: u64| {
        let mixed = (seed << 32 | index).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) & 0xBFBF_BFBF_BFBF_BFBF)
            .to_le_bytes()
    };
    (0..len as u64 / 8).map(word).collect::<Vec<_>>().into_flattened()
}

fn timed<T>(action: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
    let start = Instant::now();
    action().map(|value| (value, start.elapsed()))
}
