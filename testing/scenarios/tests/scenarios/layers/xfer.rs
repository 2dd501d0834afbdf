//! xfer: engines that connect to each other. Bytes are read from or written to a peer's heap or
//! allocation.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use rucx_ucs::{Config, Deadline, Result, Status};
use rucx_xfer::{
    ConnectionState, Engine, EngineOptions, Memory, MemoryOptions, Notification, Piece, Storage,
};

use super::{KEPT, Line, Node, WAYS, check, fill};

#[derive(Clone)]
pub(super) struct Xfer {
    engine: Engine,
    /// Notifications that came while another peer's was awaited.
    unread: Rc<RefCell<Vec<Notification>>>,
}

struct Talk {
    node: Xfer,
    peer: String,
    allocation: Option<(Memory, String)>,
}

impl Xfer {
    pub(super) fn open(config: Config, address: &str) -> Result<Self> {
        let engine = Engine::with_options(address, &EngineOptions::new().config(config))?;
        Ok(Self { engine, unread: Rc::default() })
    }

    fn call(&self, peer: &str, deadline: Deadline) -> Result<Talk> {
        self.engine.connect(peer, deadline)?;
        Ok(Talk { node: self.clone(), peer: peer.into(), allocation: None })
    }
}

impl Node for Xfer {
    fn invite(&mut self) -> Result<Vec<u8>> {
        Ok(self.engine.name().into())
    }

    fn accept(&mut self, deadline: Deadline) -> Result<Box<dyn Line>> {
        Ok(Box::new(self.call(&self.engine.wait_notification(deadline)?.from, deadline)?))
    }

    fn join(&mut self, invitation: &[u8], deadline: Deadline) -> Result<Box<dyn Line>> {
        let talk = self.call(str::from_utf8(invitation).unwrap(), deadline)?;
        self.engine.notify(&talk.peer, "call me").wait(deadline)?;
        Ok(Box::new(talk))
    }
}

impl Talk {
    fn next_word(&self, deadline: Deadline) -> Result<String> {
        let (engine, mut unread) = (&self.node.engine, self.node.unread.borrow_mut());
        loop {
            // In this order, since the peer's last word may come just before its end.
            let state = engine.connection(&self.peer);
            unread.extend(engine.take_notifications());
            if let Some(index) = unread.iter().position(|word| word.from == self.peer) {
                return Ok(String::from_utf8(unread.remove(index).bytes).unwrap());
            }
            match state {
                ConnectionState::Failed(error) => return Err(error),
                _ if deadline.has_passed() => return Err(Status::TimedOut.into()),
                _ => unread.extend(engine.wait_notification(Duration::from_millis(20))),
            }
        }
    }

    /// Moves the bytes, as the side that has them if `is_source`. In the first two ways that side
    /// lends its memory to be read, and in the others the other side lends its to be written.
    fn transfer(
        &mut self,
        seed: u64,
        len: usize,
        is_source: bool,
        deadline: Deadline,
    ) -> Result<()> {
        let engine = self.node.engine.clone();
        let lends = is_source == (seed % WAYS < 2);
        let is_allocated = lends && seed % 2 == 1;
        let (memory, name) =
            match self.allocation.take_if(|kept| is_allocated && kept.0.len() == len) {
                Some(kept) => kept,
                None => {
                    let storage: Storage = if is_allocated {
                        engine.allocate(len)?.into()
                    } else {
                        vec![0_u8; len].into()
                    };
                    let name = format!("{} {seed}", self.peer);
                    let options =
                        if lends { MemoryOptions::named(&name) } else { MemoryOptions::private() };
                    (engine.register(storage, options)?, name)
                }
            };
        if is_source {
            fill(seed, len, |offset, bytes| memory.write(offset, bytes))?;
        }
        if lends {
            engine.notify(&self.peer, &*name).wait(deadline)?;
            assert_eq!(self.next_word(deadline)?, "done");
        } else {
            let remote = engine.find_memory(&self.peer, &self.next_word(deadline)?, deadline)?;
            let whole = [Piece::new(memory.at(0), remote.at(0), len)];
            let transfer = if is_source {
                engine.write(&self.peer, whole)
            } else {
                engine.read(&self.peer, whole)
            };
            transfer.timeout(rucx_testkit::patience()).notify("done").wait(deadline)?;
        }
        if !is_source {
            check(seed, len, |offset, bytes| memory.read(offset, bytes))?;
        }
        if is_allocated && len <= KEPT {
            self.allocation = Some((memory, name));
        }
        Ok(())
    }
}

impl Line for Talk {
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
