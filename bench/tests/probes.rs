//! Each probe runs, passes its own check of the bytes, and prints its figure.

use std::process::Command;

#[test]
fn every_probe_gives_its_figure() {
    if rucx_ucs::cpus::allowed().unwrap().len() < 2 {
        rucx_testkit::skip!(hardware: "there is one CPU", "two CPUs");
    }
    for (arguments, field) in [
        ("placement", "line_ns"),
        ("memcpy 100K", "gb_per_s"),
        ("stream 1100K", "gb_per_s"),
        ("latency 100", "mean_us"),
        ("tcp-stream 100", "million_per_s"),
        ("tcp-latency 1M", "mean_us"),
        ("tcp-stream 1M", "gb_per_s"),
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
