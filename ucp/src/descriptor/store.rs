//! A worker's receive descriptors and their memory.

use rucx_ucs::{Error, Result, Status};
use rustc_hash::FxHashMap;

use super::record::{Body, Class, DataState, RecvDescriptor};
use crate::buffer::pool;
use crate::buffer::pool::{Block, Pool};
use crate::collections::owner_index::OwnerIndex;
use crate::collections::slots::Slots;
use crate::credit::balance::{Budget, DESCRIPTOR_COST};
use crate::ids::{EndpointId, MessageId, RequestId};
use crate::options::WorkerOptions;

pub(crate) struct DescriptorStore {
    pub(crate) messages: Slots<RecvDescriptor>,
    /// The messages whose senders wait for the match.
    pub(super) awaiting_by_endpoint: OwnerIndex,
    pub(crate) budget: Budget,
    pub(crate) pool: Pool,
    /// The block of each filler. It is kept here so that a message can be freed while its data is arriving.
    pub(super) filling: FxHashMap<RequestId, Block>,
    headroom: usize,
    alignment: usize,
    /// For an unbounded worker: the size at which it logs a warning.
    pub(crate) warn_at: usize,
}

impl DescriptorStore {
    pub(crate) fn new(limit: usize, options: &WorkerOptions) -> Result<Self> {
        let (headroom, alignment) = (options.headroom, options.alignment.max(pool::ALIGNMENT));
        if !(options.alignment == 0 || options.alignment.is_power_of_two())
            || alignment.max(headroom) > 1 << 20
        {
            let cause =
                "the alignment must be a power of two, and it and the headroom at most 1 MiB";
            return Err(Error::new(Status::InvalidParam, cause));
        }
        let (limit, warn_at) =
            if options.unbounded { (usize::MAX, limit) } else { (limit, usize::MAX) };
        Ok(Self {
            messages: Slots::default(),
            awaiting_by_endpoint: OwnerIndex::default(),
            budget: Budget::new(limit),
            pool: Pool::default(),
            filling: FxHashMap::default(),
            headroom,
            alignment,
            warn_at,
        })
    }

    /// The messages of an endpoint whose senders wait for the match, and that `wanted` accepts.
    pub(crate) fn awaiting_match(
        &mut self,
        endpoint: EndpointId,
        wanted: impl Fn(&RecvDescriptor) -> bool,
    ) -> Vec<MessageId> {
        let all = self.awaiting_by_endpoint.collect(endpoint.index(), |index| {
            self.messages
                .at(index)
                .filter(|(_, descriptor)| descriptor.endpoint == endpoint && descriptor.sender != 0)
        });
        all.into_iter()
            .filter(|(_, descriptor)| wanted(descriptor))
            .map(|(id, _)| MessageId(id))
            .collect()
    }

    /// Moves the block of a filler that has ended to its message, if that is still held.
    pub(crate) fn take_filled(
        &mut self,
        filler: RequestId,
        id: MessageId,
    ) -> Option<&RecvDescriptor> {
        let (block, descriptor) = (self.filling.remove(&filler)?, self.messages.get_mut(id.0)?);
        (descriptor.body, descriptor.data_state) = (Body::Block(block, 0), DataState::Complete);
        Some(descriptor)
    }

    /// Checks that there is memory for one more descriptor, and its entries in the worker's queues.
    #[cold]
    #[inline(never)]
    pub(super) fn admit_slot(&mut self) -> Result<()> {
        self.pool.reserve.grow_tables(DESCRIPTOR_COST)
    }

    /// A block for a message's bytes, and the offset of its data.
    #[inline]
    pub(super) fn make_room(
        &mut self,
        class: Class,
        header_len: u32,
        len: usize,
    ) -> Result<(Block, usize)> {
        let most = self.budget.largest_message();
        // A long piece of a stream is one that a cancelled read has put back.
        if len > most && class != Class::Stream {
            return Err(too_long(len, most));
        }
        if class == Class::Tagged {
            return Ok((self.pool.take(len)?, 0));
        }
        let front = (header_len as usize + self.headroom).next_multiple_of(pool::ALIGNMENT);
        let block = self.pool.take(front + self.alignment - pool::ALIGNMENT + len)?;
        let padding = (block.as_ptr().addr() + front).wrapping_neg() & (self.alignment - 1);
        Ok((block, front + padding))
    }
}

#[cold]
fn too_long(len: usize, most: usize) -> Error {
    let cause =
        format!("the peer sent {len} bytes eagerly, and RUCX_UNEXPECTED_LIMIT allows {most}");
    Error::new(Status::ExceedsLimit, cause)
}
