//! The contenders in Rust run every test, pass the checks of their bytes, and are timed.

use std::process::Command;

use serde_json::Value;

fn assert_timed(test: &str, flags: &str, sizes: &[u64], contenders: &[&str]) {
    let mut turns = Command::new(env!("CARGO_BIN_EXE_rucx-turns"));
    turns.arg(test).args(contenders).args(flags.split(' ')).arg("--time=1ms");
    let output = turns.args(sizes.iter().map(|size| format!("-s{size}"))).output().unwrap();
    assert!(output.status.success(), "{test} {flags}: {output:?}");
    let rounds = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let rounds: Vec<_> = rounds.map(Result::unwrap).collect();
    for &size in sizes {
        let round = rounds.iter().find(|round| round["bytes"] == size).unwrap();
        let times =
            |name: &str| Vec::from_iter(round[name].as_array()?.iter().map(Value::as_f64)).into();
        let [ns, line_ns] = ["ns", "line_ns"].map(times).map(Option::unwrap);
        assert!(ns.len() == contenders.len() && ns.iter().all(|&ns| ns > Some(0.0)), "{round}");
        assert!(Some(0.0) < line_ns[0] && line_ns[0] <= line_ns[1], "{round}");
    }
}

#[test]
fn every_test_gives_a_round_for_each_size() {
    if rucx_ucs::cpus::allowed().unwrap().len() < 2 {
        rucx_testkit::skip!(hardware: "there is one CPU", "two CPUs");
    }
    for test in ["tag_lat", "tag_bw", "am_lat", "am_bw", "put_heap", "get_heap"] {
        assert_timed(test, "-x shm", &[8, 128 << 10], &["ucp", "bare"]);
    }
    for test in ["fadd_heap", "put_allocated", "get_allocated", "fadd_allocated"] {
        assert_timed(test, "-x shm", &[8], &["ucp", "bare"]);
    }
    assert_timed("am_stream", "-x tcp", &[8], &["uct", "bare"]);
    assert_timed("am_lat", "-x tcp --busy", &[8], &["uct", "ucp", "bare"]);
}
