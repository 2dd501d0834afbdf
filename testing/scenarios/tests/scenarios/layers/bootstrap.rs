//! The bootstrap: a job of two ranks, whose root is the side that listens.

use rucx_testkit::pattern;
use rucx_ucs::bootstrap::{Bootstrap, UniqueId};
use rucx_ucs::{Config, Deadline, Result};

use super::{Connection, Node};

pub(super) struct BootstrapNode {
    pub(super) config: Config,
    pub(super) id: Option<UniqueId>,
}

impl Node for BootstrapNode {
    fn listen(&mut self) -> Result<Vec<u8>> {
        Ok(self.id.insert(UniqueId::create(&self.config)?).to_bytes().into())
    }

    fn accept(&mut self, deadline: Deadline) -> Result<Box<dyn Connection>> {
        Ok(Box::new(Bootstrap::join(&self.id.take().unwrap(), 0, 2, &self.config, deadline)?))
    }

    fn connect(&mut self, address: &[u8], deadline: Deadline) -> Result<Box<dyn Connection>> {
        let id = UniqueId::from_bytes(address)?;
        Ok(Box::new(Bootstrap::join(&id, 1, 2, &self.config, deadline)?))
    }
}

impl Connection for Bootstrap {
    fn send(&mut self, seed: u64, len: usize, deadline: Deadline) -> Result<()> {
        Bootstrap::send(self, 1 - self.rank(), seed, &pattern::bytes(seed, len), deadline)?;
        // The root relays only while its process lives, which the send alone does not ensure.
        if self.rank() == 0 { Bootstrap::recv(self, 1, seed, deadline).map(drop) } else { Ok(()) }
    }

    fn recv(&mut self, seed: u64, len: usize, deadline: Deadline) -> Result<()> {
        let bytes = Bootstrap::recv(self, 1 - self.rank(), seed, deadline)?;
        assert_eq!(bytes.len(), len);
        pattern::check(&bytes, seed);
        if self.rank() == 1 {
            // The root may leave as soon as it has this.
            let _ = Bootstrap::send(self, 0, seed, &[], deadline);
        }
        Ok(())
    }

    fn shares_memory(&self) -> bool {
        false
    }
}
