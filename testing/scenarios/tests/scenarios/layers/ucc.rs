//! ucc: a communicator of two ranks. Bytes move by a broadcast, a send, or a sum with zeros.

use rucx_testkit::pattern;
use rucx_ucc::{Builder, Communicator, Context, InPlace, ReduceOp, UniqueId};
use rucx_ucs::{Config, Deadline, Result};

use super::{Connection, METHODS, Node};

pub(super) struct UccNode {
    context: Context,
    id: Option<UniqueId>,
}

impl UccNode {
    pub(super) fn open(config: Config) -> Result<Self> {
        Ok(Self { context: Context::new(config)?, id: None })
    }
}

impl Node for UccNode {
    fn listen(&mut self) -> Result<Vec<u8>> {
        Ok(self.id.insert(UniqueId::create(self.context.config())?).to_bytes().into())
    }

    fn accept(&mut self, deadline: Deadline) -> Result<Box<dyn Connection>> {
        Ok(Box::new(Builder::new(&self.context).join(&self.id.take().unwrap(), 0, 2, deadline)?))
    }

    fn connect(&mut self, address: &[u8], deadline: Deadline) -> Result<Box<dyn Connection>> {
        let id = UniqueId::from_bytes(address)?;
        Ok(Box::new(Builder::new(&self.context).join(&id, 1, 2, deadline)?))
    }
}

/// Gives every rank the bytes of `root`, where the others pass zeros.
fn distribute(
    ranks: &Communicator,
    mut bytes: Vec<u8>,
    root: usize,
    seed: u64,
    end: Deadline,
) -> Result<Vec<u8>> {
    match seed % METHODS {
        0 => ranks.broadcast(InPlace, &mut bytes, root).wait(end)?,
        1 if root == ranks.rank() => ranks.send(&bytes, 1 - root).wait(end)?,
        1 => ranks.recv(&mut bytes, root).wait(end)?,
        2 => ranks.all_reduce(InPlace, &mut bytes, ReduceOp::Sum).wait(end)?,
        _ => {
            let (outcome, bytes) = ranks.broadcast(InPlace, bytes, root).start().wait(end);
            return outcome.map(|()| bytes);
        }
    }
    Ok(bytes)
}

impl Connection for Communicator {
    fn send(&mut self, seed: u64, len: usize, deadline: Deadline) -> Result<()> {
        distribute(self, pattern::bytes(seed, len), self.rank(), seed, deadline).map(drop)
    }

    fn recv(&mut self, seed: u64, len: usize, deadline: Deadline) -> Result<()> {
        pattern::check(&distribute(self, vec![0; len], 1 - self.rank(), seed, deadline)?, seed);
        Ok(())
    }

    fn shares_memory(&self) -> bool {
        self.local_ranks().len() == 2
    }
}
