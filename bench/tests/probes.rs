//! Each probe runs, passes its own check of the bytes, and prints its figure.

use std::process::Command;

#[test]
fn every_probe_gives_its_figure() {
    for (arguments, field) in [
        ("memcpy-pieces 656 4 16 4", "median_us"),
        ("idle-progress 3", "ns"),
        ("matching posted 100", "ns"),
        ("matching unexpected 100", "ns"),
        ("killed-peer shm", "worst_ms"),
    ] {
        let mut probe = Command::new(env!("CARGO_BIN_EXE_rucx-probe"));
        let output = probe.arg("--time=1ms").args(arguments.split(' ')).output().unwrap();
        assert!(output.status.success(), "{arguments}: {output:?}");
        let figures: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(figures[field].as_f64().unwrap() > 0.0, "{arguments}: {figures}");
    }
}
