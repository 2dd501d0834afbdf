//! The resources that a rank allocates before wire-up, and the address that it sends to the others.

use std::sync::Arc;

use rucx_ucp::{Address, Region, RemoteKey};
use rucx_ucs::Result;
use rucx_ucs::net::HostId;
use rucx_ucs::wire::{Reader, put_block};

use crate::local::ControlBlock;
use crate::worker::{Client, CommunicatorId, Worker};

pub(crate) struct Resources {
    pub(super) client: Client,
    /// The memory that has the control block, and where.
    pub(super) control: (Arc<Region>, usize),
}

/// A rank's address. It needs no version: a rank has passed the handshake before it sees another's.
pub(super) struct RankAddress {
    pub(super) worker: Address,
    pub(super) id: CommunicatorId,
    pub(super) control: (RemoteKey, usize),
    /// The rank's `RUCX_UNEXPECTED_LIMIT`.
    pub(super) unexpected_limit: u64,
    pub(super) host: HostId,
    /// Whether its settings let it share memory.
    pub(super) allows_shm: bool,
}

impl Resources {
    pub(crate) fn new(worker: &Arc<Worker>) -> Result<Self> {
        Ok(Self { control: worker.allocate_block(ControlBlock::LEN)?, client: worker.add_client() })
    }

    pub(crate) fn address(&self) -> Vec<u8> {
        let (worker, (slab, offset)) = (self.client.worker(), &self.control);
        let config = worker.context().config();
        let numbers = [self.client.id().0, *offset as u64, config.unexpected_limit() as u64];
        let mut bytes = numbers.map(u64::to_le_bytes).concat();
        bytes.extend(HostId::current().to_bytes());
        bytes.push(config.allows_transport("shm").into());
        put_block(&mut bytes, &worker.address().to_bytes());
        put_block(&mut bytes, &slab.key().to_bytes());
        bytes
    }
}

impl RankAddress {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "address of a rank");
        let (id, offset) = (CommunicatorId(reader.u64()?), reader.u64()? as usize);
        Ok(Self {
            id,
            unexpected_limit: reader.u64()?,
            host: HostId::from_bytes(reader.array()?),
            allows_shm: reader.u8()? != 0,
            worker: Address::from_bytes(reader.block()?)?,
            control: (RemoteKey::from_bytes(reader.block()?)?, offset),
        })
    }

    /// The host, if this rank can share memory at all. Ranks with the same one must try to map each other.
    pub(super) fn place(&self) -> Option<[u8; 16]> {
        (self.allows_shm && self.control.0.is_mappable()).then(|| self.host.to_bytes())
    }

    /// Whether `other` is this rank, or one that may share memory with it.
    pub(super) fn is_near(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.place().is_some() && self.place() == other.place()
    }
}
