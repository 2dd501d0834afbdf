//! The queues that all the queue pairs of one interface share.

use std::sync::Arc;

use rucx_ucs::{Error, Result, Status};

use super::completion::{CompletionChannel, CompletionQueue, Completions};
use super::device::Device;
use super::pool::PoolShape;
use super::receive::Receiver;
use super::receive_queue::{ReceiveQueue, Rings, SharedQueue};

/// The entries of the completion queue of receives, where each queue pair has its own buffers.
const RING_ENTRIES: usize = (16 << 10) - 1;

/// What a queue pair is attached to. The async thread may hold it to make queue pairs.
#[derive(Clone, Debug)]
pub(crate) struct Queues {
    pub(super) device: Arc<Device>,
    pub(super) sends: Arc<CompletionQueue>,
    pub(super) receives: Arc<CompletionQueue>,
    pub(super) receive_queue: ReceiveQueue,
    channel: Arc<CompletionChannel>,
    send_entries: usize,
    /// The CPU whose interrupt vector the completion queues use.
    cpu: usize,
}

impl Queues {
    /// Makes the queues for reliable queue pairs, no larger than the device allows, and the
    /// worker's ends of them: the completions of sends, and the receiver. Without a shared receive
    /// queue, each queue pair gets one step of `buffers`. Interrupts go to the vector of the first
    /// of `cpus`.
    pub(crate) fn reliable(
        device: &Arc<Device>,
        send_entries: usize,
        mut buffers: PoolShape,
        cpus: &[usize],
    ) -> Result<(Self, Completions, Receiver)> {
        let limits = device.limits();
        let queue = if limits.max_srq > 0 && limits.max_srq_wr as usize >= buffers.step {
            buffers.limit = buffers.limit.min(limits.max_srq_wr.min(limits.max_cqe) as usize);
            ReceiveQueue::Shared(Arc::new(SharedQueue::new(device, buffers.limit)?))
        } else {
            buffers.limit = RING_ENTRIES.min(limits.max_cqe as usize);
            ReceiveQueue::Rings(Arc::new(Rings::new(device, buffers, buffers.limit)))
        };
        Self::open(device, send_entries, queue, buffers, cpus)
    }

    /// As [`reliable`](Self::reliable), for one datagram queue pair.
    pub(crate) fn datagram(
        device: &Arc<Device>,
        send_entries: usize,
        mut buffers: PoolShape,
        cpus: &[usize],
    ) -> Result<(Self, Completions, Receiver)> {
        let limits = device.limits();
        buffers.limit = buffers.limit.min(limits.max_qp_wr.min(limits.max_cqe) as usize);
        let queue = ReceiveQueue::Single(Arc::default(), buffers.limit);
        Self::open(device, send_entries, queue, buffers, cpus)
    }

    fn open(
        device: &Arc<Device>,
        send_entries: usize,
        receive_queue: ReceiveQueue,
        buffers: PoolShape,
        cpus: &[usize],
    ) -> Result<(Self, Completions, Receiver)> {
        if buffers.limit < buffers.step {
            let cause =
                format!("the queues of {} hold under {} receives", device.name(), buffers.step);
            return Err(Error::new(Status::Unsupported, cause));
        }
        let send_entries = send_entries.min(device.limits().max_cqe as usize);
        let channel = Arc::new(CompletionChannel::new(device)?);
        let cpu = cpus.first().copied().unwrap_or(0);
        let queues = Self {
            device: device.clone(),
            sends: Arc::new(CompletionQueue::new(&channel, send_entries, cpu)?),
            // With an entry for every buffer that there can ever be, it cannot overrun.
            receives: Arc::new(CompletionQueue::new(&channel, buffers.limit, cpu)?),
            receive_queue,
            channel,
            send_entries,
            cpu,
        };
        let sent = Completions::new(&queues.sends);
        let arrivals = Completions::new(&queues.receives);
        let receiver = Receiver::new(device, &queues.receive_queue, arrivals, buffers)?;
        Ok((queues, sent, receiver))
    }

    /// Queues for one further queue pair, whose sends and receives share a completion queue on this
    /// interface's channel.
    pub(super) fn dedicated(&self, sends: usize, receives: usize) -> Result<(Self, Completions)> {
        let queue = Arc::new(CompletionQueue::new(&self.channel, sends + receives, self.cpu)?);
        let queues = Self {
            sends: queue.clone(),
            receives: queue.clone(),
            receive_queue: ReceiveQueue::Dedicated(receives),
            send_entries: sends,
            ..self.clone()
        };
        Ok((queues, Completions::new(&queue)))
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
    pub(crate) fn channel(&self) -> &CompletionChannel {
        &self.channel
    }

    /// The addresses by which the device's events name these queues.
    pub(super) fn addresses(&self) -> [usize; 3] {
        let shared = match &self.receive_queue {
            ReceiveQueue::Shared(queue) => queue.raw().addr(),
            ReceiveQueue::Single(..) | ReceiveQueue::Rings(_) | ReceiveQueue::Dedicated(_) => 0,
        };
        [self.sends.raw().addr(), self.receives.raw().addr(), shared]
    }
}
