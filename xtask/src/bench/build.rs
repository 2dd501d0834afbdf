//! Builds the benchmarks' programs before any is measured.

use anyhow::Result;

use super::programs::{contenders, mpi_scale, on_mpi};
use super::rows::Part;
use crate::install::Peer;
use crate::shell::{build_python_extension, build_release};

/// Builds what the rows of `parts` run, so that no compiler disturbs them.
pub(super) fn run(parts: &[Part]) -> Result<()> {
    let own = parts.iter().filter_map(|part| match part {
        Part::Messages => Some("rucx-turns"),
        Part::Others => Some("rucx"),
        Part::Scale => None,
    });
    build_release(&Vec::from_iter(own.chain(["rucx-probe"])))?;
    if parts.contains(&Part::Others) {
        build_python_extension()?;
    }
    for peer in [Peer::Ompi, Peer::Mpich].into_iter().filter(|peer| peer.find().is_some()) {
        on_mpi(peer)?;
    }
    Peer::Ompi.find().map_or(Ok(()), |_| contenders().and(mpi_scale()).map(drop))
}
