//! The lightning indexer. rucx always starts from quantised keys, whatever PyTorch is handed.

use std::cell::Cell;
use std::process::Command;
use std::rc::Rc;

use anyhow::{Context, Result};
use serde_json::json;

use crate::bench::row::Role::{self, Limit, Ours};
use crate::bench::row::Target::Times;
use crate::bench::row::{OURS, Runs, Unit};
use crate::bench::runner::{Runner, field};
use crate::install::Peer;
use crate::{isolated, paths};

const MILLIS: Unit = Unit { scale: 1e-3, ..Unit::cost("ms", "median_us") };
const GFLOPS: Unit = Unit::rate("GFLOP/s", "gflops");
const WORKSPACE: Unit = Unit::cost("bytes", "workspace_bytes");

pub(super) fn rows() -> Vec<Runs> {
    let over_widened = Times(if has_bf16_instructions() { 1.5 } else { 1.1 });
    let mut rows = vec![pytorch(timed("decode", "from_fp8", ""), "decode fp8").target(Times(3.0))];
    for case in ["decode", "prefill"] {
        rows.extend([
            pytorch(timed(case, "widened", ""), &format!("{case} widened")).target(over_widened),
            rucx(timed(case, "2_threads", "-T 2"), ("one thread", Limit), case, "")
                .target(Times(1.8)),
            timed(case, "2_threads_limit", "-T 2")
                .contender(("two processes", Limit, None), move |runner| {
                    two_processes(runner, case)
                }),
        ]);
        let modes = (1..).zip(["fp8", "int8", "mxfp8", "hifloat8", "mxfp4"]);
        rows.extend(modes.map(|(number, mode)| arithmetic(case, mode, number)));
    }
    let more_keys = (Runs::of("indexer/decode/10x_keys", MILLIS).target(Times(1.0 / 11.0)))
        .and("indexer/decode/10x_keys_workspace", WORKSPACE)
        .target(Times(1.0));
    let more_keys = rucx(more_keys, (OURS, Ours), "decode", "--keys 1310720");
    rows.push(rucx(more_keys, ("1x keys", Limit), "decode", ""));
    // A run takes seconds, and its figure is already a median.
    rows.into_iter().map(Runs::seldom).collect()
}

fn has_bf16_instructions() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn perftest(runner: &Runner, case: &str, flags: &str) -> Command {
    runner.perftest(1, &format!("-t indexer_{case} {flags}"))
}

fn rucx(row: Runs, who: (&'static str, Role), case: &'static str, flags: &'static str) -> Runs {
    row.command((who.0, who.1, None), move |runner| Ok(perftest(runner, case, flags)))
}

fn timed(case: &'static str, name: &str, flags: &'static str) -> Runs {
    rucx(Runs::of(format!("indexer/{case}/{name}"), MILLIS), (OURS, Ours), case, flags)
}

fn pytorch(row: Runs, arguments: &str) -> Runs {
    let arguments = arguments.to_owned();
    row.command(("PyTorch", Role::Peer, Some(Peer::Torch)), move |_| {
        let mut python = isolated::command(Peer::Torch.prefix()?.join("bin/python"));
        python.arg(paths::root().join("bench/peers/indexer_peer.py")).args(arguments.split(' '));
        Ok(python)
    })
}

/// What two threads could reach on these cores, which may share one: the time for each run when
/// two processes that share nothing run at once.
fn two_processes(runner: &Runner, case: &str) -> Result<String> {
    let mut runs_per_us = 0.0;
    for running in runner.cpus.map(|_| runner.start(&mut perftest(runner, case, ""))) {
        runs_per_us += 1.0 / field(&running?.finish()?, MILLIS.field)?;
    }
    Ok(json!({ MILLIS.field: 1.0 / runs_per_us }).to_string())
}

/// The rate of useful arithmetic, beside the peak that the same process probes between its runs.
fn arithmetic(case: &'static str, mode: &str, number: u8) -> Runs {
    let probed = Rc::new(Cell::new(None));
    let peak = Rc::clone(&probed);
    Runs::of(format!("indexer/{case}/arithmetic/{mode}"), GFLOPS)
        .contender((OURS, Ours, None), move |runner| {
            let output =
                runner.output(&mut perftest(runner, case, &format!("--quant-mode {number}")))?;
            probed.set(Some(field(&output, "core_peak_gflops")?));
            Ok(output)
        })
        .contender(("peak", Limit, None), move |_| {
            Ok(json!({ GFLOPS.field: peak.take().context("rucx did not run")? }).to_string())
        })
        .target(Times(0.7))
}
