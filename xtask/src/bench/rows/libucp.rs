//! The same `ucx_perftest` binary on both libraries, each with its defaults.

use crate::bench::row::Target::{Near, Times};
use crate::bench::row::{OURS, Row, Unit, size_name};
use crate::bench::ucx::{SHM_DEFAULT, TCP_DEFAULT};

pub(super) fn rows() -> Vec<Row> {
    let row = |transport: &str, test: &str, bytes, unit| {
        let theirs = if transport == "shm" { SHM_DEFAULT } else { TCP_DEFAULT };
        let name = format!("libucp/{transport}/{test}/{}", size_name(bytes));
        Row::new(name, unit).ucx(&[(OURS, theirs.1), theirs], &format!("-t {test}"), bytes)
    };
    vec![
        row("shm", "tag_lat", 8, Unit::MICROS).target(Times(1.0, "UCX")),
        row("shm", "tag_bw", 8, Unit::MILLION_PER_S).target(Times(1.5, "UCX")),
        row("shm", "tag_bw", 1 << 20, Unit::GB_PER_S).target(Near(Times(1.7, "UCX").into())),
        row("tcp", "tag_lat", 8, Unit::MICROS),
        row("tcp", "tag_bw", 8, Unit::MILLION_PER_S).target(Times(3.0, "UCX")),
        row("tcp", "tag_bw", 1 << 20, Unit::GB_PER_S),
    ]
}
