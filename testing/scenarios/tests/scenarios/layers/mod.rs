//! Each layer behind one small interface: meet a peer, and move checked bytes to it.

mod bootstrap;
mod ucc;
mod ucp;
mod uct;
mod xfer;

use rucx_testkit::{patience, pattern, rdma};
use rucx_ucs::{Config, Deadline, Result};

/// A layer moves bytes in up to this many ways. The seed of a transfer, modulo this, picks one.
pub(crate) const WAYS: u64 = 4;
/// Memory of up to this length is kept and used again, so that damage to it would show.
const KEPT: usize = 1 << 20;

/// A worker, an engine, or whatever else of a layer outlives its connections.
pub(crate) trait Node {
    /// What the next guest needs to join.
    fn invite(&mut self) -> Result<Vec<u8>>;
    fn accept(&mut self, deadline: Deadline) -> Result<Box<dyn Line>>;
    fn join(&mut self, invitation: &[u8], deadline: Deadline) -> Result<Box<dyn Line>>;
    /// Does what a program does between calls.
    fn progress(&self) {}
}

/// A connection, or a group of two. One side sends while the other receives.
pub(crate) trait Line {
    fn send(&mut self, seed: u64, len: usize, deadline: Deadline) -> Result<()>;
    /// Panics if the bytes are wrong.
    fn recv(&mut self, seed: u64, len: usize, deadline: Deadline) -> Result<()>;
    fn shares_memory(&self) -> bool;
    /// Why the other transports are not in use, if the layer tells.
    fn reasons(&self) -> Option<String> {
        None
    }
}

/// Opens a node that listens at `address`, where the layer listens at all. On RDMA it takes the
/// port numbered `side`.
pub(crate) fn open(case: &str, side: usize, address: &str) -> Result<Box<dyn Node>> {
    let config = config(case, side);
    Ok(match layer(case) {
        "uct" => Box::new(uct::Uct::open(config, transport(case), port(case, side))?),
        "ucp" => Box::new(ucp::Ucp::open(config, address)?),
        "ucc" => Box::new(ucc::Ucc::open(config)?),
        "xfer" => Box::new(xfer::Xfer::open(config, address)?),
        "bootstrap" => Box::new(bootstrap::Root { config, id: None }),
        other => panic!("there is no layer {other}"),
    })
}

pub(crate) fn config(case: &str, side: usize) -> Config {
    let timeout = format!("{}s", patience().as_secs());
    let mut config = Config::default().with("CONNECT_TIMEOUT", timeout).unwrap();
    config.set("TLS", transport(case)).unwrap();
    if let Some(port) = port(case, side) {
        config.set("NET_DEVICES", format!("{port},lo")).unwrap();
    }
    for (name, value) in case.split(' ').filter_map(|word| word.split_once('=')) {
        config.set(name, value).unwrap();
    }
    config
}

pub(crate) fn layer(case: &str) -> &str {
    case.split(' ').next().unwrap()
}

pub(crate) fn transport(case: &str) -> &str {
    case.split(' ').nth(1).unwrap()
}

pub(crate) fn needs_rdma(case: &str) -> bool {
    matches!(transport(case), "rc" | "ud")
}

fn port(case: &str, side: usize) -> Option<&'static str> {
    needs_rdma(case).then(|| rdma::ports().unwrap()[side])
}

/// Fills memory that offers no slice, without a second copy of it.
fn fill(seed: u64, len: usize, mut write: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
    let mut chunk = vec![0; len.min(KEPT)];
    (0..len).step_by(KEPT).try_for_each(|offset| {
        let chunk = &mut chunk[..KEPT.min(len - offset)];
        pattern::fill_at(chunk, seed, offset);
        write(offset, chunk)
    })
}

/// Checks what `fill` would have written.
fn check(
    seed: u64,
    len: usize,
    mut read: impl FnMut(usize, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let mut chunk = vec![0; len.min(KEPT)];
    (0..len).step_by(KEPT).try_for_each(|offset| {
        let chunk = &mut chunk[..KEPT.min(len - offset)];
        read(offset, chunk).map(|()| pattern::check_at(chunk, seed, offset))
    })
}
