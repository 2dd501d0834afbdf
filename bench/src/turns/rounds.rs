//! The order and length of the turns, and their timing.
#![allow(unsafe_code)]

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;

use crate::Args;
use crate::pair::Pair;
use crate::work::{Contender, IN_FLIGHT_BYTES, Test, WINDOW, Work, check, stamp};

const TURN: Duration = Duration::from_millis(1);
/// Beside a spinning process a turn must span several time slices, since losing those is the cost.
const BUSY_TURN: Duration = Duration::from_millis(20);
/// Each size's time is spread over this many passes through the sizes, so that it is likely to
/// meet both placements.
const PASSES: u32 = 8;
/// From this size on a window outlasts a turn, so enough rounds take this many times as long.
const LARGE: (usize, u32) = (256 << 10, 3);
/// Untimed rounds, in which memory is touched and the turns grow to their length.
const CALIBRATION_ROUNDS: usize = 3;

struct Rounds<'a> {
    test: Test,
    turn: Duration,
    pair: &'a Pair,
    contenders: Vec<Box<dyn Contender>>,
    outbox: Vec<u8>,
    inbox: Vec<u8>,
    next_number: u64,
    /// Seeded alike in both ranks.
    rng: fastrand::Rng,
}

/// Runs the rounds of every size, and prints them in rank 0.
pub(crate) fn run(args: &Args, pair: &Pair, contenders: Vec<Box<dyn Contender>>) -> Result<()> {
    // For each size, each contender's next turn.
    let turns = |&size: &usize| vec![Work::new(args.test, size); contenders.len()];
    let mut sizes: Vec<_> = args.sizes.iter().map(turns).collect();
    let mut rounds = Rounds {
        test: args.test,
        turn: if args.busy { BUSY_TURN } else { TURN },
        pair,
        contenders,
        outbox: vec![1; IN_FLIGHT_BYTES],
        inbox: vec![1; IN_FLIGHT_BYTES],
        next_number: 1,
        rng: fastrand::Rng::with_seed(1),
    };
    for turns in &mut sizes {
        (0..CALIBRATION_ROUNDS).try_for_each(|_| rounds.round(turns).map(drop))?;
    }
    let mut spent = vec![Duration::ZERO; sizes.len()];
    for pass in 1..=PASSES {
        for (turns, spent) in sizes.iter_mut().zip(&mut spent) {
            // Printing wakes the reader, so it waits until the rounds are over.
            let (mut lines, start) = (Vec::new(), Instant::now());
            let time = args.time * if turns[0].size >= LARGE.0 { LARGE.1 } else { 1 };
            let allowed = (time * pass / PASSES).saturating_sub(*spent);
            let goes_on = |is_first: bool| is_first || start.elapsed() < allowed;
            while pair.broadcast(goes_on(pass == 1 && lines.is_empty()).into()) == 1 {
                writeln!(lines, "{}", rounds.round(turns)?)?;
            }
            *spent += start.elapsed();
            if pair.rank == 0 {
                std::io::stdout().write_all(&lines)?;
            }
        }
    }
    // Closing each connection while the other rank no longer serves it could only wait or warn.
    std::mem::forget(rounds);
    pair.barrier();
    Ok(())
}

impl Rounds<'_> {
    /// Gives each contender a turn, in an order that favours none, and sizes its next one.
    fn round(&mut self, turns: &mut [Work]) -> Result<serde_json::Value> {
        let mut order: Vec<_> = (0..turns.len()).collect();
        self.rng.shuffle(&mut order);
        let (mut ns, first_line) = (vec![0.0; turns.len()], self.pair.line_ns());
        let mut line_ns = [first_line; 2];
        for index in order {
            let work = &mut turns[index];
            // An untimed run brings the contender back into the caches.
            let windows = (work.windows / 4).clamp(1, (WINDOW / work.window) as u64);
            let took =
                self.time(index, Work { windows, ..*work }).and_then(|_| self.time(index, *work));
            let took =
                took.with_context(|| format!("contender {} at {} B", index + 1, work.size))?;
            let line = self.pair.line_ns();
            line_ns = [line_ns[0].min(line), line_ns[1].max(line)];

            let legs = 1 + u64::from(self.test.is_round_trip());
            ns[index] = took.as_nanos() as f64 / (work.windows * work.window as u64 * legs) as f64;
            let growth = self.turn.div_duration_f64(took).clamp(0.5, 64.0);
            work.windows =
                self.pair.broadcast((work.windows as f64 * growth).round().max(1.0) as u64);
        }
        Ok(json!({ "bytes": turns[0].size, "line_ns": line_ns, "ns": ns }))
    }

    /// How long both ranks take for `work`. Preparing and checking remote memory is not timed.
    fn time(&mut self, index: usize, work: Work) -> Result<Duration> {
        let work = Work { first: self.next_number, ..work };
        self.next_number += work.windows;
        let (test, pair, contender) = (self.test, self.pair, &mut *self.contenders[index]);
        let (is_target, last) = (pair.rank == 1, self.next_number - 1);
        if is_target && (test.is_get() || test.is_fetch_add()) {
            let number = if test.is_get() { last } else { work.first };
            work.slots(exposed(contender)?).for_each(|slot| _ = stamp(slot, number));
        }
        pair.barrier();
        let start = Instant::now();
        contender.run(work, &mut self.outbox, &mut self.inbox)?;
        pair.barrier_while(|| contender.progress());
        let took = start.elapsed();
        // Neither rank may start another run while the other still makes progress in this one.
        pair.barrier();
        if test.is_put() && is_target {
            work.slots(exposed(contender)?).try_for_each(|slot| check(slot, last))?;
        } else if test.is_get() && !is_target {
            work.slots(&mut self.inbox).try_for_each(|slot| check(slot, last))?;
        }
        Ok(took)
    }
}

/// Only for use between runs.
fn exposed(contender: &mut dyn Contender) -> Result<&mut [u8]> {
    let start = contender.exposed().context("it has no remote memory")?;
    // SAFETY: the contender keeps this many bytes there. Every access of the other rank completed
    // before the barrier that ended the last run, and the next begins with a barrier.
    Ok(unsafe { std::slice::from_raw_parts_mut(start, IN_FLIGHT_BYTES) })
}
