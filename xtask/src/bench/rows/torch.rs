//! `torch.distributed` on rucx and on Gloo, which take turns in one pair of processes.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::Context;
use serde_json::Value;

use crate::bench::programs;
use crate::bench::row::Target::Times;
use crate::bench::row::{OURS, Role, Runs, Unit};
use crate::install::Peer;
use crate::{isolated, paths};

/// A row, its field in the output of `torch_peers.py`, and its targets on shm and over tcp.
const TESTS: [(&str, &str, [f64; 2]); 4] = [
    ("all_reduce/8", "all_reduce_8", [15.0, 8.0]),
    ("all_reduce/1M", "all_reduce_1M", [8.0, 2.0]),
    ("all_reduce/25M", "all_reduce_25M", [4.0, 1.5]),
    ("ddp_step", "ddp_step", [1.25, 1.0]),
];

pub(super) fn rows() -> Vec<Runs> {
    ["shm", "tcp"].into_iter().enumerate().map(|(index, it)| on(it, index)).collect()
}

fn on(transport: &'static str, index: usize) -> Runs {
    let mut runs: Option<Runs> = None;
    for (row, field, targets) in TESTS {
        let (name, unit) = (format!("torch/{transport}/{row}"), Unit::cost("µs", field));
        let with_row = match runs {
            Some(runs) => runs.and(name, unit),
            None => Runs::of(name, unit),
        };
        runs = Some(with_row.target(Times(targets[index])));
    }
    let measured = Rc::new(Cell::new(None));
    let of_gloo = Rc::clone(&measured);
    // It takes seconds to start, and a figure is already a median of turns.
    (runs.expect("there are tests").seldom())
        .contender((OURS, Role::Ours, Some(Peer::Torch)), move |runner| {
            let mut python = isolated::command(Peer::Torch.prefix()?.join("bin/python"));
            python.arg(paths::root().join("bench/peers/torch_peers.py")).arg(transport);
            python.arg(format!("--seconds={}", runner.millis() as f64 / 1e3));
            python.arg("--cpus").args(runner.cpus.map(|cpu| cpu.to_string()));
            python.env("PYTHONPATH", programs::python_package()?);
            // Gloo reports its connections on standard output.
            let output = runner.output(&mut python)?;
            let line = output.lines().rfind(|line| line.starts_with('{')).context("no figures")?;
            let figures: Value = serde_json::from_str(line)?;
            measured.set(Some(figures["gloo"].to_string()));
            Ok(figures["rucx"].to_string())
        })
        .contender(("Gloo", Role::Peer, Some(Peer::Torch)), move |_| {
            of_gloo.take().context("rucx did not run")
        })
}
