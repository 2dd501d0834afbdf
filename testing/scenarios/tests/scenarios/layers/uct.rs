//! uct: one interface. Bytes move as copied messages.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use rucx_testkit::pattern;
use rucx_ucs::{Config, Deadline, Error, Result};
use rucx_uct::{Address, Context, Endpoint, Interface, InterfaceOptions};

use super::{Line, Node};

pub(super) struct Uct {
    interface: Interface,
    heard: Rc<RefCell<Heard>>,
}

#[derive(Default)]
struct Heard {
    callers: VecDeque<Endpoint>,
    messages: VecDeque<Vec<u8>>,
    /// By pairing key.
    ends: HashMap<u128, Error>,
}

struct Talk {
    endpoint: Endpoint,
    key: u128,
    interface: Interface,
    heard: Rc<RefCell<Heard>>,
}

impl Uct {
    pub(super) fn open(config: Config, transport: &str, port: Option<&str>) -> Result<Self> {
        let options =
            port.into_iter().fold(InterfaceOptions::new(transport), |all, port| all.device(port));
        let interface = Context::new(config)?.worker()?.open_interface(options)?;
        let heard = Rc::<RefCell<Heard>>::default();
        let [accepted, arrived, ended] = [(); 3].map(|()| heard.clone());
        interface
            .on_accept(move |endpoint| accepted.borrow_mut().callers.push_back(endpoint.clone()));
        interface.set_handler(0, move |it| {
            arrived.borrow_mut().messages.push_back(it.to_vec().unwrap())
        });
        interface.on_disconnect(move |endpoint, error| {
            ended
                .borrow_mut()
                .ends
                .extend(endpoint.peer().map(|peer| (peer.pairing_key, error.clone())));
        });
        Ok(Self { interface, heard })
    }

    fn talk(&self, endpoint: Endpoint) -> Box<dyn Line> {
        let key = endpoint.peer().unwrap().pairing_key;
        Box::new(Talk {
            endpoint,
            key,
            interface: self.interface.clone(),
            heard: self.heard.clone(),
        })
    }
}

impl Node for Uct {
    fn invite(&mut self) -> Result<Vec<u8>> {
        Ok(self.interface.address().to_bytes())
    }

    fn accept(&mut self, deadline: Deadline) -> Result<Box<dyn Line>> {
        self.interface.worker().wait_until(deadline, || !self.heard.borrow().callers.is_empty())?;
        let endpoint = self.heard.borrow_mut().callers.pop_front().unwrap();
        Ok(self.talk(endpoint))
    }

    fn join(&mut self, invitation: &[u8], deadline: Deadline) -> Result<Box<dyn Line>> {
        let endpoint = self.interface.connect(&Address::from_bytes(invitation)?)?;
        endpoint.wait_connected(deadline)?;
        Ok(self.talk(endpoint))
    }

    fn progress(&self) {
        while self.interface.worker().progress() > 0 {}
    }
}

impl Line for Talk {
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
                let heard = self.heard.borrow();
                !heard.messages.is_empty() || heard.ends.contains_key(&self.key)
            })?;
            let mut heard = self.heard.borrow_mut();
            let piece = heard.messages.pop_front().ok_or_else(|| heard.ends[&self.key].clone())?;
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

impl Drop for Talk {
    fn drop(&mut self) {
        self.heard.borrow_mut().ends.clear();
    }
}
