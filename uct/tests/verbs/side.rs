//! One end of a connection, which records all that happens to it.

use std::cell::RefCell;
use std::collections::HashSet;
use std::process::Command;
use std::rc::Rc;

use rucx_testkit::{patience, until};
use rucx_uct::{
    Access, Address, Config, ConnectOptions, Context, Endpoint, Error, Interface, InterfaceOptions,
    Region, Result, Worker,
};

/// The handler whose messages are recorded.
pub(crate) const RECORDED: u8 = 1;

pub(crate) struct Side {
    pub(crate) context: Context,
    pub(crate) worker: Worker,
    pub(crate) interface: Interface,
    pub(crate) seen: Rc<RefCell<Seen>>,
}

#[derive(Default)]
pub(crate) struct Seen {
    pub(crate) headers: Vec<u64>,
    /// Each ended connection's error, and how many messages had come by then.
    pub(crate) disconnections: Vec<(Error, usize)>,
}

impl Side {
    pub(crate) fn new(transport: &str, port: &str) -> Self {
        Self::open(Config::default(), InterfaceOptions::new(transport).device(port)).unwrap()
    }

    pub(crate) fn open(config: Config, options: InterfaceOptions) -> Result<Self> {
        let context = Context::new(config)?;
        let worker = context.worker()?;
        let interface = worker.open_interface(options)?;
        let seen = Rc::<RefCell<Seen>>::default();
        let (messages, ends) = (seen.clone(), seen.clone());
        interface.set_handler(RECORDED, move |message| {
            messages.borrow_mut().headers.push(message.header())
        });
        interface.on_disconnect(move |_, error| {
            let seen = &mut *ends.borrow_mut();
            seen.disconnections.push((error.clone(), seen.headers.len()));
        });
        Ok(Self { context, worker, interface, seen })
    }

    pub(crate) fn connect(&self, address: &Address) -> Endpoint {
        self.connect_with(address, &ConnectOptions::new())
    }

    pub(crate) fn connect_with(&self, address: &Address, options: &ConnectOptions) -> Endpoint {
        let endpoint = self.interface.connect_with(address, options).unwrap();
        endpoint.wait_connected(patience()).unwrap();
        endpoint
    }

    /// A region with every right, attached to the interface's adapter.
    pub(crate) fn region(&self, bytes: Vec<u8>) -> Region {
        let region = self.context.expose(bytes, Access::ALL).unwrap();
        self.interface.domain().attach(&region).unwrap();
        region
    }

    pub(crate) fn messages(&self) -> usize {
        self.seen.borrow().headers.len()
    }

    /// Sleeps until a connection ends.
    pub(crate) fn next_disconnection(&self) -> (Error, usize) {
        self.worker
            .wait_until(patience(), || !self.seen.borrow().disconnections.is_empty())
            .unwrap();
        self.seen.borrow_mut().disconnections.remove(0)
    }
}

/// The device and number of each queue pair of a type. Those of earlier tests may still be going.
pub(crate) fn queue_pairs(kind: &str) -> HashSet<String> {
    let listing = Command::new("rdma").args(["resource", "show", "qp"]).output();
    let listing = String::from_utf8(listing.unwrap().stdout).unwrap();
    let lines = listing.lines().filter(|line| line.contains(&format!("type {kind}")));
    lines.map(|line| line.split_whitespace().take(4).collect()).collect()
}

/// A side on each of two ports.
pub(crate) fn pair(transport: &str, ports: [&str; 2]) -> [Side; 2] {
    ports.map(|port| Side::new(transport, port))
}

/// Makes progress on all `sides` until `done`.
#[track_caller]
pub(crate) fn drive(sides: &[&Side], what: &str, mut done: impl FnMut() -> bool) {
    until(what, || {
        while sides.iter().map(|side| side.worker.progress()).sum::<usize>() > 0 {}
        done()
    });
}

/// Repeats `operation` until it finds no resource, and counts the successes.
pub(crate) fn fill(mut operation: impl FnMut(u64) -> Result<()>) -> usize {
    let refused = |count| {
        operation(count).inspect_err(|error| assert!(error.is_no_resource(), "{error}")).is_err()
    };
    (0..100_000).position(refused).expect("every queue has a bound")
}

pub(crate) fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}
