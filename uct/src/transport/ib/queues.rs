//! The queues that all the queue pairs of one interface share.

use std::sync::Arc;

use rucx_ucs::{Error, Result, Status};

use super::completion::{Channel, CompletionQueue, Completions};
use super::device::Device;
use super::pool::{BufferPool, PoolShape};
use super::receive::{Receiver, SharedReceiveQueue};

/// What a queue pair is attached to. The async thread may hold it to make queue pairs.
#[derive(Clone, Debug)]
pub(crate) struct Queues {
    pub(super) device: Arc<Device>,
    pub(super) sends: Arc<CompletionQueue>,
    pub(super) receives: Arc<CompletionQueue>,
    pub(super) shared: Arc<SharedReceiveQueue>,
    channel: Arc<Channel>,
    send_entries: usize,
}

impl Queues {
    /// Makes the queues, no larger than the device allows, and the worker's ends of them: the
    /// completions of sends, and the receiver with its first buffers posted. Interrupts go to
    /// the vector of the first of `cpus`.
    pub(crate) fn open(
        device: &Arc<Device>,
        send_entries: usize,
        mut buffers: PoolShape,
        cpus: &[usize],
    ) -> Result<(Self, Completions, Receiver)> {
        let limits = device.limits();
        buffers.limit = buffers.limit.min(limits.max_srq_wr.min(limits.max_cqe) as usize);
        if limits.max_srq == 0 || buffers.limit < buffers.step {
            let cause = format!("{} has no shared receive queues", device.name());
            return Err(Error::new(Status::Unsupported, cause));
        }
        let send_entries = send_entries.min(limits.max_cqe as usize);
        let pool = BufferPool::new(device, buffers)?;
        let channel = Arc::new(Channel::new(device)?);
        let cpu = cpus.first().copied().unwrap_or(0);
        let queues = Self {
            device: device.clone(),
            sends: Arc::new(CompletionQueue::new(&channel, send_entries, cpu)?),
            // With an entry for every buffer that there can ever be, it cannot overrun.
            receives: Arc::new(CompletionQueue::new(&channel, buffers.limit, cpu)?),
            shared: Arc::new(SharedReceiveQueue::new(device, buffers.limit)?),
            channel,
            send_entries,
        };
        let sent = Completions::new(&queues.sends);
        let arrivals = Completions::new(&queues.receives);
        let receiver = Receiver::new(&queues.shared, arrivals, pool, buffers)?;
        Ok((queues, sent, receiver))
    }

    /// How many send requests may be outstanding on all queue pairs together. Unsignalled ones
    /// count, because a failure gives each of them a completion.
    pub(crate) fn send_entries(&self) -> usize {
        self.send_entries
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Readable once an armed queue has a completion.
    pub(crate) fn channel(&self) -> &Channel {
        &self.channel
    }

    /// The addresses by which the device's events name these queues.
    pub(super) fn addresses(&self) -> [usize; 3] {
        [self.sends.raw().addr(), self.receives.raw().addr(), self.shared.raw().addr()]
    }
}
