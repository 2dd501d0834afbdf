//! The same `ucx_perftest` binary on both libraries. Its buffers are allocated by the library.

use crate::bench::row::Role::Limit;
use crate::bench::row::Target::{Near, Times};
use crate::bench::row::{Heat, OURS, Unit, size_name};
use crate::bench::ucx;

pub(super) fn heats() -> Vec<Heat> {
    let row = |transport: &str, test: &str, bytes, unit| {
        let settings = ucx::with_libucp(OURS, transport, test);
        let name = format!("libucp/{transport}/{test}/{}", size_name(bytes));
        let (label, probe) = super::limit(transport, bytes > 8, unit == Unit::MICROS);
        Heat::of(name, unit).ucx_perftest(&settings, &format!("-t {test}"), bytes).probe(
            label,
            Limit,
            format!("{probe} {bytes}"),
        )
    };
    vec![
        row("shm", "tag_lat", 8, Unit::MICROS).target(Times(1.0, "UCX")),
        row("shm", "tag_bw", 8, Unit::MILLION_PER_S).target(Times(1.5, "UCX")),
        row("shm", "tag_bw", 1 << 20, Unit::GB_PER_S)
            .target(Near(Times(1.7, "UCX default").into())),
        row("tcp", "tag_lat", 8, Unit::MICROS),
        row("tcp", "tag_bw", 8, Unit::MILLION_PER_S).target(Times(3.0, "UCX")),
        row("tcp", "tag_bw", 1 << 20, Unit::GB_PER_S),
    ]
}
