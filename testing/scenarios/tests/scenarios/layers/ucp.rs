//! ucp: endpoints made through a listener. Bytes move by a send from the heap or from an
//! allocation, by a get from the heap, or by a put into an allocation.

use rucx_testkit::pattern;
use rucx_ucp::{Access, Context, Endpoint, Listener, Region, RemoteKey, Worker};
use rucx_ucs::{Config, Deadline, Result};

use super::{Connection, METHODS, Node, REUSED_LEN};

pub(super) struct UcpNode {
    worker: Worker,
    address: String,
    listener: Option<Listener>,
}

struct UcpConnection {
    endpoint: Endpoint,
    allocation: Option<Region>,
}

impl UcpNode {
    pub(super) fn open(config: Config, address: &str) -> Result<Self> {
        Ok(Self {
            worker: Context::new(config)?.worker()?,
            address: address.into(),
            listener: None,
        })
    }
}

fn connection(endpoint: Endpoint, deadline: Deadline) -> Result<Box<dyn Connection>> {
    endpoint.connected().wait(deadline)?;
    Ok(Box::new(UcpConnection { endpoint, allocation: None }))
}

impl Node for UcpNode {
    fn listen(&mut self) -> Result<Vec<u8>> {
        let listener =
            self.listener.take().map_or_else(|| self.worker.listen(&*self.address), Ok)?;
        Ok(self.listener.insert(listener).local_addr().to_string().into())
    }

    fn accept(&mut self, deadline: Deadline) -> Result<Box<dyn Connection>> {
        connection(self.listener.as_ref().unwrap().accept().wait(deadline)?, deadline)
    }

    fn connect(&mut self, address: &[u8], deadline: Deadline) -> Result<Box<dyn Connection>> {
        connection(self.worker.dial(str::from_utf8(address).unwrap())?, deadline)
    }

    fn progress(&self) {
        while self.worker.progress() > 0 {}
    }
}

impl UcpConnection {
    fn with_allocation(
        &mut self,
        len: usize,
        action: impl FnOnce(&Self, &Region) -> Result<()>,
    ) -> Result<()> {
        let kept = self.allocation.take().filter(|region| region.len() == len);
        let region =
            kept.map_or_else(|| self.endpoint.worker().context().allocate(len, Access::ALL), Ok)?;
        action(self, &region)?;
        self.allocation = (len <= REUSED_LEN).then_some(region);
        Ok(())
    }

    /// Sends the peer the region's key, and waits until it has used it.
    fn expose_to_peer(&self, region: &Region, tag: u64, deadline: Deadline) -> Result<()> {
        self.endpoint.send(tag, region.key().to_bytes()).wait(deadline)?;
        self.endpoint.recv(tag, &mut [0_u8; 0]).wait(deadline).map(drop)
    }

    fn access_peer(
        &self,
        tag: u64,
        deadline: Deadline,
        access: impl FnOnce(&RemoteKey) -> Result<()>,
    ) -> Result<()> {
        let mut key = [0_u8; 256];
        let len = self.endpoint.recv(tag, &mut key).wait(deadline)?.len;
        access(&RemoteKey::from_bytes(&key[..len])?)?;
        self.endpoint.send(tag, b"").wait(deadline)
    }
}

impl Connection for UcpConnection {
    fn send(&mut self, seed: u64, len: usize, deadline: Deadline) -> Result<()> {
        match seed % METHODS {
            0 => self.endpoint.send(seed, pattern::bytes(seed, len)).wait(deadline),
            1 => self.with_allocation(len, |connection, region| {
                pattern::fill_with(seed, len, |offset, bytes| region.write(offset, bytes))?;
                connection.endpoint.send(seed, region.slice(0, len)?).wait(deadline)
            }),
            2 => {
                let context = self.endpoint.worker().context();
                self.expose_to_peer(
                    &context.expose(pattern::bytes(seed, len), Access::READ)?,
                    seed,
                    deadline,
                )
            }
            _ => self.access_peer(seed, deadline, |key| {
                self.endpoint.put(pattern::bytes(seed, len), key, 0).wait(deadline)?;
                self.endpoint.flush().wait(deadline)
            }),
        }
    }

    fn recv(&mut self, seed: u64, len: usize, deadline: Deadline) -> Result<()> {
        if seed % METHODS == 3 {
            return self.with_allocation(len, |connection, region| {
                connection.expose_to_peer(region, seed, deadline)?;
                pattern::check_with(seed, len, |offset, bytes| region.read(offset, bytes))
            });
        }
        let mut bytes = vec![0_u8; len];
        if seed % METHODS == 2 {
            self.access_peer(seed, deadline, |key| {
                self.endpoint.get(&mut bytes, key, 0).wait(deadline)
            })?;
        } else {
            assert_eq!(self.endpoint.recv(seed, &mut bytes).wait(deadline)?.len, len);
        }
        pattern::check(&bytes, seed);
        Ok(())
    }

    fn shares_memory(&self) -> bool {
        self.endpoint.info().unwrap().transport == Some("shm")
    }

    fn reasons(&self) -> Option<String> {
        Some(self.endpoint.info().unwrap().to_string())
    }
}
