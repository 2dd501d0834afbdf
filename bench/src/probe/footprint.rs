//! The memory that an idle endpoint keeps resident.

use anyhow::{Context, Result};
use rucx_bench::protocol::Workers;

const CONNECTIONS: usize = 256;

/// KiB for each end of a connection on which one message has gone each way. Shared pages count in
/// full at each end, as they do when the ends are in two processes.
pub(crate) fn idle_endpoint(transport: &str) -> Result<f64> {
    rucx_bench::allow_many_descriptors();
    let workers = Workers::open(transport)?;
    // What a worker sets up for its first peer is not the endpoint's.
    let mut connections = vec![workers.connect()?];
    let before = resident_kib()?;
    for _ in 0..CONNECTIONS {
        connections.push(workers.connect()?);
    }
    Ok((resident_kib()? - before) / (2 * CONNECTIONS) as f64)
}

fn resident_kib() -> Result<f64> {
    let summary = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let line = summary.lines().find_map(|line| line.strip_prefix("Rss:")).context("no Rss")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}
