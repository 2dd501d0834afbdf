//! xfer: engines that connect to each other. Bytes are read from or written to a peer's heap or
//! allocation.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use rucx_testkit::pattern;
use rucx_ucs::{Config, Deadline, Result, Status};
use rucx_xfer::{
    ConnectionState, Engine, EngineOptions, Memory, MemoryOptions, Notification, Piece, Storage,
};

use super::{Connection, METHODS, Node, REUSED_LEN};

#[derive(Clone)]
pub(super) struct XferNode {
    engine: Engine,
    /// Notifications that came while another peer's was awaited.
    unread: Rc<RefCell<Vec<Notification>>>,
}

struct XferConnection {
    node: XferNode,
    peer: String,
    allocation: Option<(Memory, String)>,
}

impl XferNode {
    pub(super) fn open(config: Config, address: &str) -> Result<Self> {
        let engine = Engine::with_options(address, &EngineOptions::new().config(config))?;
        Ok(Self { engine, unread: Rc::default() })
    }

    fn dial(&self, peer: &str, deadline: Deadline) -> Result<XferConnection> {
        self.engine.connect(peer, deadline)?;
        Ok(XferConnection { node: self.clone(), peer: peer.into(), allocation: None })
    }
}

impl Node for XferNode {
    fn listen(&mut self) -> Result<Vec<u8>> {
        Ok(self.engine.name().into())
    }

    fn accept(&mut self, deadline: Deadline) -> Result<Box<dyn Connection>> {
        Ok(Box::new(self.dial(&self.engine.wait_notification(deadline)?.from, deadline)?))
    }

    fn connect(&mut self, address: &[u8], deadline: Deadline) -> Result<Box<dyn Connection>> {
        let connection = self.dial(str::from_utf8(address).unwrap(), deadline)?;
        self.engine.notify(&connection.peer, "connect back").wait(deadline)?;
        Ok(Box::new(connection))
    }
}

impl XferConnection {
    fn next_notification(&self, deadline: Deadline) -> Result<String> {
        let (engine, mut unread) = (&self.node.engine, self.node.unread.borrow_mut());
        loop {
            // The state is read first, since the peer's last notification may arrive just before
            // the connection ends.
            let state = engine.connection(&self.peer);
            unread.extend(engine.take_notifications());
            if let Some(index) =
                unread.iter().position(|notification| notification.from == self.peer)
            {
                return Ok(String::from_utf8(unread.remove(index).bytes).unwrap());
            }
            match state {
                ConnectionState::Failed(error) => return Err(error),
                _ if deadline.has_passed() => return Err(Status::TimedOut.into()),
                _ => unread.extend(engine.wait_notification(Duration::from_millis(20))),
            }
        }
    }

    /// Moves the bytes, as their source if `is_source`. In methods 0 and 1 the destination reads
    /// them, and in 2 and 3 the source writes them.
    fn transfer(
        &mut self,
        seed: u64,
        len: usize,
        is_source: bool,
        deadline: Deadline,
    ) -> Result<()> {
        let engine = self.node.engine.clone();
        let is_target = is_source == (seed % METHODS < 2);
        let is_allocated = is_target && seed % 2 == 1;
        let (memory, name) = match self
            .allocation
            .take_if(|kept| is_allocated && kept.0.len() == len)
        {
            Some(kept) => kept,
            None => {
                let storage: Storage = if is_allocated {
                    engine.allocate(len)?.into()
                } else {
                    vec![0_u8; len].into()
                };
                let name = format!("{} {seed}", self.peer);
                let options =
                    if is_target { MemoryOptions::named(&name) } else { MemoryOptions::private() };
                (engine.register(storage, options)?, name)
            }
        };
        if is_source {
            pattern::fill_with(seed, len, |offset, bytes| memory.write(offset, bytes))?;
        }
        if is_target {
            engine.notify(&self.peer, &*name).wait(deadline)?;
            assert_eq!(self.next_notification(deadline)?, "done");
        } else {
            let remote =
                engine.find_memory(&self.peer, &self.next_notification(deadline)?, deadline)?;
            let whole = [Piece::new(memory.at(0), remote.at(0), len)];
            let transfer = if is_source {
                engine.write(&self.peer, whole)
            } else {
                engine.read(&self.peer, whole)
            };
            transfer.timeout(rucx_testkit::patience()).notify("done").wait(deadline)?;
        }
        if !is_source {
            pattern::check_with(seed, len, |offset, bytes| memory.read(offset, bytes))?;
        }
        if is_allocated && len <= REUSED_LEN {
            self.allocation = Some((memory, name));
        }
        Ok(())
    }
}

impl Connection for XferConnection {
    fn send(&mut self, seed: u64, len: usize, deadline: Deadline) -> Result<()> {
        self.transfer(seed, len, true, deadline)
    }

    fn recv(&mut self, seed: u64, len: usize, deadline: Deadline) -> Result<()> {
        self.transfer(seed, len, false, deadline)
    }

    fn shares_memory(&self) -> bool {
        self.node.engine.statistics(&self.peer).unwrap().transport == Some("shm")
    }
}
