//! A collective and a transfer. They have other threads, which callgrind leaves uncounted.

use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use rucx_bench::PATIENCE;
use rucx_ucc::{Builder, Communicator, Context, ReduceOp};
use rucx_xfer::{Engine, MemoryOptions, Piece};

use crate::counter::Counter;

/// Long enough for another thread to do what it can, and fall asleep.
const SETTLING: Duration = Duration::from_millis(100);

pub(crate) fn paths(counter: &Counter) -> Result<()> {
    all_reduce(counter)?;
    transfer(counter)
}

/// The rank that comes last is counted, because it never waits.
fn all_reduce(counter: &Counter) -> Result<()> {
    let mut ranks = Builder::new(&Context::from_env()?).all_in_process(2, PATIENCE)?;
    let (first, last) = ranks.pop().zip(ranks.pop()).context("there are two ranks")?;
    let sum = |rank: &Communicator, number: u64| {
        let (ours, mut total) = ([number as f32; 2], [0.0; 2]);
        rank.all_reduce(&ours, &mut total, ReduceOp::Sum).wait(PATIENCE).map(|()| total)
    };
    let (turns, numbers) = mpsc::sync_channel(0);
    let other = std::thread::spawn(move || {
        numbers.into_iter().try_for_each(|number| sum(&first, number).map(drop))
    });
    counter.path("ucc/shm/8", ["allreduce"], [1, 1], |[step], number| {
        turns.send(number)?;
        std::thread::sleep(SETTLING);
        ensure!(step.run(|| sum(&last, number))? == [2.0 * number as f32; 2], "wrong sum");
        Ok(())
    })?;
    drop(turns);
    Ok(other.join().ok().context("the other rank panicked")??)
}

/// Rows from an allocation, which the caller copies by itself.
fn transfer(counter: &Counter) -> Result<()> {
    const ROW: usize = 656;
    const ROWS: usize = 1024;
    let (target, engine) = (Engine::new("127.0.0.1:0")?, Engine::new("127.0.0.1:0")?);
    let cache = target.register(target.allocate(2 * ROWS * ROW)?, MemoryOptions::named("rows"))?;
    let local = engine.register(engine.allocate(ROWS * ROW)?, MemoryOptions::private())?;
    engine.connect(target.name(), PATIENCE)?;
    let remote = engine.find_memory(target.name(), "rows", PATIENCE)?;
    counter.path("xfer/shm/allocated/656", ["read_piece"], [1, ROWS], |[step], number| {
        cache.write(0, &vec![number as u8; cache.len()])?;
        std::thread::sleep(SETTLING);
        let piece = |row| Piece::new(local.at(row * ROW), remote.at((2 * row * ROW) as u64), ROW);
        step.run(|| engine.read(target.name(), (0..ROWS).map(piece)).wait(PATIENCE))?;
        ensure!(local.to_vec()? == vec![number as u8; local.len()], "wrong payload");
        Ok(())
    })
}
