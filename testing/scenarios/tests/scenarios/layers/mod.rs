//! Each layer behind one small interface: connect to a peer, and move checked bytes to it.

mod bootstrap;
mod ucc;
mod ucp;
mod uct;
mod xfer;

use rucx_testkit::{patience, rdma};
use rucx_ucs::{Config, Deadline, Result};

/// A layer moves bytes by up to this many methods. The seed of a transfer, modulo this, picks one.
pub(crate) const METHODS: u64 = 4;
/// Memory of up to this length is kept and used again, so that damage to it would show.
const REUSED_LEN: usize = 1 << 20;

/// A worker, an engine, or whatever else of a layer outlives its connections.
pub(crate) trait Node {
    /// Listens, and returns the address for the next client to connect to.
    fn listen(&mut self) -> Result<Vec<u8>>;
    fn accept(&mut self, deadline: Deadline) -> Result<Box<dyn Connection>>;
    fn connect(&mut self, address: &[u8], deadline: Deadline) -> Result<Box<dyn Connection>>;
    /// Does what a program does between calls.
    fn progress(&self) {}
}

/// A connection, or a group of two. One side sends while the other receives.
pub(crate) trait Connection {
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
        "uct" => Box::new(uct::UctNode::open(config, transport(case), port(case, side))?),
        "ucp" => Box::new(ucp::UcpNode::open(config, address)?),
        "ucc" => Box::new(ucc::UccNode::open(config)?),
        "xfer" => Box::new(xfer::XferNode::open(config, address)?),
        "bootstrap" => Box::new(bootstrap::BootstrapNode { config, id: None }),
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
    rucx_ucs::config::TransportInfo::find(transport(case)).is_some_and(|it| it.needs_rdma())
}

fn port(case: &str, side: usize) -> Option<&'static str> {
    needs_rdma(case).then(|| rdma::ports().unwrap()[side])
}
