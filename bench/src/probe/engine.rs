//! The transfer engine's limit, and how soon it notices a dead target.

use std::hint::black_box;
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rucx_bench::PATIENCE;
use rucx_ucs::Config;
use rucx_xfer::{Engine, EngineOptions, MemoryOptions, Piece};

const KILLS: usize = 10;
const TARGET_BYTES: usize = 16 << 20;
/// A transfer covers the target's memory this often, which takes far longer than killing it.
const PASSES: usize = 4096;

/// `count` pieces of `bytes`, drawn afresh for each batch from lists of these lengths.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Pieces {
    bytes: usize,
    count: usize,
    source_items: usize,
    destination_items: usize,
}

/// The median nanoseconds in which one core copies a batch, chosen as `rucx perftest` chooses it.
pub(crate) fn memcpy_pieces(time: Duration, pieces: Pieces) -> Result<f64> {
    let Pieces { bytes, count, source_items, destination_items } = pieces;
    ensure!((1..=source_items.min(destination_items)).contains(&count), "the lists are too short");
    let source = on_a_page(bytes * source_items);
    source.chunks_mut(bytes).zip((1..=251).cycle()).for_each(|(item, byte)| item.fill(byte));
    let destination = on_a_page(bytes * destination_items);
    let mut lists = [source_items, destination_items].map(|items| {
        (0..items).step_by(if items == 2 * count { 2 } else { 1 }).collect::<Vec<_>>()
    });
    let mut rng = fastrand::Rng::with_seed(2);
    let ns = crate::median_ns(time, || {
        for (list, items) in lists.iter_mut().zip([source_items, destination_items]) {
            for place in (0..count).filter(|_| items > count) {
                let other = rng.usize(place..list.len());
                list.swap(place, other);
            }
        }
        let start = Instant::now();
        for (from, to) in lists[0].iter().zip(&lists[1]).take(count) {
            black_box(&mut destination[to * bytes..][..bytes])
                .copy_from_slice(&source[from * bytes..][..bytes]);
        }
        Ok(start.elapsed())
    })?;
    let is_there = |(from, to): (&usize, &usize)| {
        destination[to * bytes..][..bytes] == source[from * bytes..][..bytes]
    };
    ensure!(lists[0].iter().zip(&lists[1]).take(count).all(is_there), "the copy is damaged");
    Ok(ns)
}

/// Zeroes that last as long as the process. They start on a page, because some CPUs copy ten times
/// slower between buffers that start a few bytes apart within theirs.
fn on_a_page(bytes: usize) -> &'static mut [u8] {
    const PAGE: usize = 4096;
    let memory = vec![0; bytes + PAGE].leak();
    let start = memory.as_ptr().align_offset(PAGE);
    &mut memory[start..start + bytes]
}

fn engine(name: &str, transport: &str) -> Result<Engine> {
    let config = Config::default().with("TLS", transport)?;
    Ok(Engine::with_options(name, &EngineOptions::new().config(config))?)
}

/// The time from SIGKILL in mid-transfer to that transfer's failure, in ascending order, for each of
/// several targets that replace one another at one address.
pub(crate) fn killed_target(transport: &str) -> Result<Vec<Duration>> {
    let engine = engine("127.0.0.1:0", transport)?;
    let local = engine.register(vec![1; TARGET_BYTES], MemoryOptions::private())?;
    let (mut peer, mut times) = ("127.0.0.1:0".to_owned(), Vec::new());
    for _ in 0..KILLS {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["target", transport, &peer]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut target = command.spawn()?;
        let output = BufReader::new(target.stdout.take().context("no pipe")?);
        peer = output.lines().next().context("the target did not start")??;
        engine.connect(&peer, PATIENCE)?;
        let remote = engine.find_memory(&peer, "cache", PATIENCE)?;
        let whole = Piece::new(local.at(0), remote.at(0), TARGET_BYTES);
        let transfer = engine.write(&peer, [whole; PASSES]).start()?;
        engine.write(&peer, [whole]).wait(PATIENCE)?;
        let killed = Instant::now();
        target.kill()?;
        let outcome = transfer.wait(PATIENCE);
        times.push(killed.elapsed());
        target.wait()?;
        let is_death = outcome.as_ref().is_err_and(|error| error.status().is_peer_failure());
        ensure!(is_death, "the death was reported as {outcome:?}");
    }
    times.sort();
    Ok(times)
}

/// Prints its engine's name, and serves until it is killed or its standard input ends.
pub(crate) fn target(transport: &str, name: &str) -> Result<()> {
    let engine = engine(name, transport)?;
    let _cache = engine.register(vec![0; TARGET_BYTES], MemoryOptions::named("cache"))?;
    println!("{}", engine.name());
    Ok(std::io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}
