//! The lightning indexer. rucx always starts from quantised keys, whatever PyTorch is handed.

use std::cell::Cell;
use std::process::Command;
use std::rc::Rc;

use anyhow::{Context, Result};

use crate::bench::lab::{Lab, field};
use crate::bench::row::Target::{Costs, Times};
use crate::bench::row::{OURS, Row, Unit};
use crate::install::Peer;
use crate::paths;

const MILLIS: Unit = Unit::cost("ms", "median_us");
const GFLOPS: Unit = Unit::rate("GFLOP/s", "gflops");
const WORKSPACE: Unit = Unit::cost("bytes", "workspace_bytes");
const TEN_TIMES_THE_KEYS: &str = "--keys 1310720";

pub(super) fn rows() -> Vec<Row> {
    let over_widened = Times(if has_bf16_instructions() { 1.5 } else { 1.1 }, "PyTorch");
    let mut rows =
        vec![pytorch(timed("decode", "from_fp8", ""), "decode fp8").target(Times(3.0, "PyTorch"))];
    for case in ["decode", "prefill"] {
        rows.extend([
            pytorch(timed(case, "widened", ""), &format!("{case} widened"))
                .target(over_widened.clone()),
            timed(case, "2_threads", "-T 2")
                .contender("one thread", None, move |lab| millis(lab, perftest(lab, case, "")))
                .target(Times(1.8, "one thread")),
            timed(case, "2_threads_limit", "-T 2")
                .contender("two processes", None, move |lab| two_processes(lab, case)),
        ]);
        let modes = (1..).zip(["fp8", "int8", "mxfp8", "hifloat8", "mxfp4"]);
        rows.extend(modes.map(|(number, mode)| arithmetic(case, mode, number)));
    }
    let workspace = |flags| {
        move |lab: &Lab| field(&lab.output(&mut perftest(lab, "decode", flags))?, WORKSPACE.field)
    };
    rows.extend([
        timed("decode", "10x_keys", TEN_TIMES_THE_KEYS)
            .contender("1x keys", None, |lab| millis(lab, perftest(lab, "decode", "")))
            .target(Costs(11.0, "1x keys")),
        Row::new("indexer/decode/10x_keys_workspace", WORKSPACE)
            .contender(OURS, None, workspace(TEN_TIMES_THE_KEYS))
            .contender("1x keys", None, workspace(""))
            .target(Costs(1.0, "1x keys"))
            .rounds(1),
    ]);
    rows.into_iter().map(Row::anywhere).collect()
}

fn has_bf16_instructions() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn perftest(lab: &Lab, case: &str, flags: &str) -> Command {
    let mut command = lab.program("rucx");
    command.args(["perftest", "--json", "-t", &format!("indexer_{case}")]);
    command.args(lab.cpus_and_time()).args(flags.split_whitespace());
    command
}

fn millis(lab: &Lab, mut command: Command) -> Result<f64> {
    Ok(field(&lab.output(&mut command)?, MILLIS.field)? / 1e3)
}

fn timed(case: &'static str, name: &str, flags: &'static str) -> Row {
    Row::new(format!("indexer/{case}/{name}"), MILLIS)
        .contender(OURS, None, move |lab| millis(lab, perftest(lab, case, flags)))
}

fn pytorch(row: Row, arguments: &str) -> Row {
    let arguments = arguments.to_owned();
    row.contender("PyTorch", Some(Peer::Torch), move |lab| {
        let prefix = Peer::Torch.find().context("PyTorch is not installed")?;
        let mut python = lab.command(prefix.join("bin/python"));
        python.arg(paths::root().join("bench/peers/indexer_peer.py")).args(arguments.split(' '));
        millis(lab, python)
    })
}

/// What two threads could reach on these cores, which may share one: the time for each run when
/// two processes that share nothing run at once.
fn two_processes(lab: &Lab, case: &str) -> Result<f64> {
    let mut runs_per_us = 0.0;
    for running in lab.cpus.map(|_| lab.start(&mut perftest(lab, case, ""))) {
        runs_per_us += 1.0 / field(&running?.finish()?, MILLIS.field)?;
    }
    Ok(1e-3 / runs_per_us)
}

/// The rate of useful arithmetic, beside the peak that the same process probes between its runs.
fn arithmetic(case: &'static str, mode: &str, number: u8) -> Row {
    let probed = Rc::new(Cell::new(None));
    let peak = Rc::clone(&probed);
    Row::new(format!("indexer/{case}/arithmetic/{mode}"), GFLOPS)
        .contender(OURS, None, move |lab| {
            let output = lab.output(&mut perftest(lab, case, &format!("--quant-mode {number}")))?;
            probed.set(Some(field(&output, "core_peak_gflops")?));
            field(&output, GFLOPS.field)
        })
        .contender("peak", None, move |_| peak.take().context("rucx did not run"))
        .target(Times(0.7, "peak"))
}
