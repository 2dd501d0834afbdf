//! The collective tests of `rucx perftest`, which check their own results.

use crate::{Outcome, RUCX, rucx};

#[test]
fn each_collective_reports_once_for_all_its_ranks() {
    for test in ["allreduce", "allgather", "reduce_scatter", "alltoall", "broadcast"] {
        for memory in ["", "--allocated"] {
            let arguments = format!("perftest -t {test} -s 64K -n 3 --json {memory}");
            let mut command = rucx("run -n 3");
            let output =
                Outcome::of(command.arg(RUCX).args(arguments.split_whitespace())).success();
            let result: serde_json::Value = serde_json::from_str(&output).unwrap();
            assert_eq!([&result["bytes"], &result["iterations"], &result["ranks"]], [65_536, 3, 3]);
        }
    }
}
