//! Workers and engines on loopback, with settings that allow for a large load.

use rucx_testkit::{patience, until};
use rucx_ucp::{Config, Context, Endpoint, Worker};
use rucx_xfer::{Engine, EngineOptions};

use crate::layers;
use crate::peer::ANY_PORT;

pub(crate) fn config(transport: &str) -> Config {
    let case = format!("ucp {transport} NET_DEVICES=lo UNEXPECTED_LIMIT=2G CONNECT_TIMEOUT=5m");
    layers::config(&case, 0)
}

pub(crate) fn worker(transport: &str) -> Worker {
    Context::new(config(transport)).unwrap().worker().unwrap()
}

pub(crate) fn engine(transport: &str) -> Engine {
    let options = EngineOptions::new().config(config(transport)).timeout(10 * patience());
    Engine::with_options(ANY_PORT, &options).unwrap()
}

/// An endpoint of a worker to itself, which costs no descriptor.
pub(crate) fn self_endpoint(worker: &Worker) -> Endpoint {
    worker.connect(&worker.address()).unwrap()
}

/// An endpoint that is up, to a worker that makes progress only when the test says so.
pub(crate) fn connect(worker: &Worker, peer: &Worker) -> Endpoint {
    let endpoint = worker.connect(&peer.address()).unwrap();
    until("the connection", || {
        worker.progress();
        endpoint.connected().now().unwrap().is_some()
    });
    endpoint
}
