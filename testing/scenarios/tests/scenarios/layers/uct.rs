//! uct: one interface. Bytes move as copied messages.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use rucx_testkit::pattern;
use rucx_ucs::{Config, Deadline, Error, Result};
use rucx_uct::{Address, Context, Endpoint, Interface, InterfaceOptions};

use super::{Connection, Node};

pub(super) struct UctNode {
    interface: Interface,
    events: Rc<RefCell<Events>>,
}

#[derive(Default)]
struct Events {
    accepted_endpoints: VecDeque<Endpoint>,
    messages: VecDeque<Vec<u8>>,
    /// By pairing key.
    disconnects: HashMap<u128, Error>,
}

struct UctConnection {
    endpoint: Endpoint,
    key: u128,
    interface: Interface,
    events: Rc<RefCell<Events>>,
}

impl UctNode {
    pub(super) fn open(config: Config, transport: &str, port: Option<&str>) -> Result<Self> {
        let options =
            port.into_iter().fold(InterfaceOptions::new(transport), |all, port| all.device(port));
        let interface = Context::new(config)?.worker()?.open_interface(options)?;
        let events = Rc::<RefCell<Events>>::default();
        let [accepted, arrived, ended] = [(); 3].map(|()| events.clone());
        interface.on_accept(move |endpoint| {
            accepted.borrow_mut().accepted_endpoints.push_back(endpoint.clone())
        });
        interface.set_handler(0, move |it| {
            arrived.borrow_mut().messages.push_back(it.to_vec().unwrap())
        });
        interface.on_disconnect(move |endpoint, error| {
            ended
                .borrow_mut()
                .disconnects
                .extend(endpoint.peer().map(|peer| (peer.pairing_key, error.clone())));
        });
        Ok(Self { interface, events })
    }

    fn connection(&self, endpoint: Endpoint) -> Box<dyn Connection> {
        let key = endpoint.peer().unwrap().pairing_key;
        Box::new(UctConnection {
            endpoint,
            key,
            interface: self.interface.clone(),
            events: self.events.clone(),
        })
    }
}

impl Node for UctNode {
    fn listen(&mut self) -> Result<Vec<u8>> {
        Ok(self.interface.address().to_bytes())
    }

    fn accept(&mut self, deadline: Deadline) -> Result<Box<dyn Connection>> {
        self.interface
            .worker()
            .wait_until(deadline, || !self.events.borrow().accepted_endpoints.is_empty())?;
        let endpoint = self.events.borrow_mut().accepted_endpoints.pop_front().unwrap();
        Ok(self.connection(endpoint))
    }

    fn connect(&mut self, address: &[u8], deadline: Deadline) -> Result<Box<dyn Connection>> {
        let endpoint = self.interface.connect(&Address::from_bytes(address)?)?;
        endpoint.wait_connected(deadline)?;
        Ok(self.connection(endpoint))
    }

    fn progress(&self) {
        while self.interface.worker().progress() > 0 {}
    }
}

impl Connection for UctConnection {
    fn send(&mut self, seed: u64, len: usize, deadline: Deadline) -> Result<()> {
        let bytes = pattern::bytes(seed, len);
        for piece in bytes.chunks(self.interface.attributes().am.max_bcopy).chain([&[][..]]) {
            self.interface
                .worker()
                .retry(deadline, || self.endpoint.am_bcopy(0, seed, &[piece.into()]))?;
        }
        self.endpoint.flush(deadline)
    }

    fn recv(&mut self, seed: u64, len: usize, deadline: Deadline) -> Result<()> {
        let mut offset = 0;
        loop {
            self.interface.worker().wait_until(deadline, || {
                let events = self.events.borrow();
                !events.messages.is_empty() || events.disconnects.contains_key(&self.key)
            })?;
            let mut events = self.events.borrow_mut();
            let piece =
                events.messages.pop_front().ok_or_else(|| events.disconnects[&self.key].clone())?;
            pattern::check_at(&piece, seed, offset);
            offset += piece.len();
            if piece.is_empty() {
                assert_eq!(offset, len);
                return Ok(());
            }
        }
    }

    fn shares_memory(&self) -> bool {
        self.interface.resource().transport == "shm"
    }
}

impl Drop for UctConnection {
    fn drop(&mut self) {
        self.events.borrow_mut().disconnects.clear();
    }
}
