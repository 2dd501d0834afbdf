//! The traffic tests of `rucx perftest`, which check every word that arrives.

use crate::{Outcome, RUCX, rucx};

#[test]
fn each_traffic_test_reports_every_size_once() {
    for transport in ["shm", "tcp"] {
        for (ranks, test, iterations) in [
            (2, "lat", 5),
            (2, "wakeup", 5),
            (2, "duplex", 5),
            (4, "bw", 3 * 5),
            (3, "bw -T 2", 2 * 2 * 5),
        ] {
            let arguments =
                format!("perftest --json -x {transport} -s 8 -s 1M -n 5 -t traffic_{test}");
            let mut command = rucx(&format!("run -n {ranks}"));
            let output = Outcome::of(command.arg(RUCX).args(arguments.split(' '))).success();
            let results = output.lines().map(|line| {
                let result: serde_json::Value = serde_json::from_str(line).unwrap();
                assert_eq!(result["transport"], transport);
                ["bytes", "iterations"].map(|field| result[field].as_u64().unwrap())
            });
            assert_eq!(Vec::from_iter(results), [[8, iterations], [1 << 20, iterations]], "{test}");
        }
    }
}
