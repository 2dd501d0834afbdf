//! `rucx-paths`: runs each hot path for callgrind to count. See `cargo xtask bench instructions`.
//!
//! Both ends of a path are on one thread, so that it never waits and its count does not vary.

mod counter;
mod ucp;
mod uct;
mod upper;

use anyhow::Result;

fn main() -> Result<()> {
    let counter = counter::Counter::new(std::env::args().skip(1).collect());
    [uct::paths, ucp::paths, upper::paths].into_iter().try_for_each(|paths| paths(&counter))
}
