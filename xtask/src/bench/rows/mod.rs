//! The rows of the table. A layer is one module, and one entry in [`all`].

mod indexer;
mod libucp;
mod sweeps;
mod traffic;
mod ucc;
mod ucp;
mod uct;
mod xfer;

use super::row::Heat;

/// The names of the sweeps' rows start with this. They stand in a grid and in plots.
pub(super) const SWEEP: &str = "sweep/";

pub(super) fn all() -> Vec<Heat> {
    let layers = [uct::heats, ucp::heats, libucp::heats, traffic::heats];
    let rest = [ucc::heats, xfer::heats, indexer::heats, sweeps::heats];
    layers.into_iter().chain(rest).flat_map(|heats| heats()).collect()
}

/// The label and the probe of the limit for messages. From an allocation, one copy is enough.
fn limit(transport: &str, is_allocated: bool, is_latency: bool) -> (&'static str, &'static str) {
    match (transport, is_latency) {
        ("tcp", true) => ("bare socket", "tcp-latency"),
        ("tcp", false) => ("bare socket", "tcp-stream"),
        (_, true) => ("bare ring", "latency"),
        _ if is_allocated => ("memcpy", "memcpy"),
        _ => ("bare ring", "stream"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_two_rows_have_one_name() {
        let mut names = std::collections::BTreeSet::new();
        for row in super::all().into_iter().flat_map(|heat| heat.rows) {
            assert!(names.insert(row.name.clone()), "{}", row.name);
        }
    }
}
