//! Queue pairs, reliable and datagram, and their state transitions with `ibv_modify_qp`.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::Arc;

use nix::errno::Errno;
use rucx_sys as sys;
use rucx_ucs::Result;

use super::address_handle::QUEUE_KEY;
use super::chain::Chain;
use super::completion::ENTRY_BYTES;
use super::device::Atomics;
use super::error::{check, pinned};
use super::memory::Permissions;
use super::path::{LocalPort, Path};
use super::queues::Queues;
use super::receive::Receiver;
use super::receive_queue::{OwnQueue, ReceiveQueue, Ring};

/// Queue pair numbers and packet sequence numbers have 24 bits.
pub(crate) const LOW_24_BITS: u32 = 0xff_ffff;
/// 7 would mean "for ever" to Soft-RoCE, and a dead peer would go unnoticed.
pub(crate) const RETRIES: u8 = 6;
/// The RNR retry count. A receiver that has no buffer is alive, so senders retry for ever, every
/// 0.64 ms.
const NOT_READY_RETRIES: u8 = 7;
const NOT_READY_DELAY: u8 = 12;
/// The inline sizes to fall back to. Broadcom and Intel take 96 bytes, and EFA takes 32.
const INLINE_FALLBACKS: [usize; 4] = [96, 64, 32, 0];

/// What a send queue holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SendLimits {
    pub(crate) depth: usize,
    /// Per request.
    pub(crate) pieces: usize,
    pub(crate) inline_bytes: usize,
}

/// What the two ends of a reliable connection have agreed on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RcParams {
    pub(crate) path: Path,
    pub(crate) peer_number: u32,
    /// The first packet sequence numbers, of 24 bits.
    pub(crate) send_sequence: u32,
    pub(crate) receive_sequence: u32,
    /// How many reads and atomics each end may have in flight.
    pub(crate) reads_in_flight: u8,
    /// A packet is sent again after 4.096 µs times two to this power.
    pub(crate) timeout_exponent: u8,
}

#[derive(Debug)]
pub(crate) struct QueuePair {
    raw: NonNull<sys::ibv_qp>,
    number: u32,
    limits: SendLimits,
    queues: Queues,
    ring: Option<Arc<Ring>>,
    /// Those of a reliable queue pair, once it has them.
    port: Option<LocalPort>,
    params: Option<RcParams>,
}

// SAFETY: libibverbs lets any thread use a queue pair.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// A reliable queue pair that waits for [`connect`](Self::connect).
    pub(crate) fn reliable(queues: &Queues, port: LocalPort, wanted: SendLimits) -> Result<Self> {
        let mut pair = Self::create(queues, sys::IBV_QPT_RC, wanted)?;
        let mut permissions = Permissions::REMOTE_READ | Permissions::REMOTE_WRITE;
        if queues.device.atomics() != Atomics::None {
            permissions |= Permissions::REMOTE_ATOMIC;
        }
        let qp_access_flags = permissions.bits();
        pair.enter(
            sys::IBV_QPS_INIT,
            sys::ibv_qp_attr { qp_access_flags, ..bound_to(port) },
            sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS,
        )?;
        pair.port = Some(port);
        pair.ring.iter().try_for_each(|ring| ring.fill())?;
        Ok(pair)
    }

    /// A datagram queue pair that is ready to send and receive.
    pub(crate) fn datagram(
        queues: &Queues,
        receiver: &mut Receiver,
        port: LocalPort,
        wanted: SendLimits,
    ) -> Result<Self> {
        let mut pair = Self::create(queues, sys::IBV_QPT_UD, wanted)?;
        pair.start_datagram(receiver, port).map(|()| pair)
    }

    /// Makes a datagram queue pair that has failed ready again. It keeps its number, and its
    /// outstanding requests end without a completion.
    pub(crate) fn restart_datagram(
        &mut self,
        receiver: &mut Receiver,
        port: LocalPort,
    ) -> Result<()> {
        self.enter(sys::IBV_QPS_RESET, Default::default(), 0)?;
        self.start_datagram(receiver, port)
    }

    fn start_datagram(&mut self, receiver: &mut Receiver, port: LocalPort) -> Result<()> {
        self.enter(
            sys::IBV_QPS_INIT,
            sys::ibv_qp_attr { qkey: QUEUE_KEY, ..bound_to(port) },
            sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_QKEY,
        )?;
        receiver.refill()?;
        self.enter(sys::IBV_QPS_RTR, Default::default(), 0)?;
        self.enter(sys::IBV_QPS_RTS, Default::default(), sys::IBV_QP_SQ_PSN)
    }

    fn create(queues: &Queues, kind: sys::ibv_qp_type, wanted: SendLimits) -> Result<Self> {
        let device = queues.device.limits();
        let mut limits = SendLimits {
            depth: wanted.depth.min(device.max_qp_wr as usize).min(queues.send_entries()),
            pieces: wanted.pieces.min(device.max_sge as usize),
            inline_bytes: wanted.inline_bytes,
        };
        let (mut srq, mut ring) = (ptr::null_mut(), None);
        let receives = match &queues.receive_queue {
            ReceiveQueue::Shared(queue) => {
                srq = queue.raw();
                0
            }
            ReceiveQueue::Single(_, depth) | ReceiveQueue::Dedicated(depth) => *depth,
            ReceiveQueue::Rings(rings) => ring.insert(rings.add()?).depth(),
        };
        loop {
            let mut request = sys::ibv_qp_init_attr {
                send_cq: queues.sends.raw(),
                recv_cq: queues.receives.raw(),
                srq,
                sq_sig_all: queues.device.is_efa().into(),
                qp_type: kind,
                ..Default::default()
            };
            request.cap.max_send_wr = limits.depth as u32;
            request.cap.max_send_sge = limits.pieces as u32;
            request.cap.max_inline_data = limits.inline_bytes as u32;
            request.cap.max_recv_wr = receives as u32;
            request.cap.max_recv_sge = match queues.receive_queue {
                ReceiveQueue::Dedicated(_) => limits.pieces as u32,
                _ => (receives > 0).into(),
            };
            // Broadcom's provider refuses what is beyond its limits without setting `errno`.
            Errno::EINVAL.set();
            // SAFETY: the domain and the queues are live.
            let raw =
                unsafe { sys::ibv_create_qp(queues.device.protection_domain(), &mut request) };
            let errno = Errno::last();
            if raw.is_null() && errno == Errno::ENOMEM && crate::memory::Cache::evict_idle() {
                continue;
            }
            errno.set();
            // No verb reports a device's inline limit, so retry with less.
            if raw.is_null()
                && let Some(fewer) =
                    INLINE_FALLBACKS.into_iter().find(|&it| it < limits.inline_bytes)
            {
                limits.inline_bytes = fewer;
                continue;
            }
            let ring_bytes = limits.depth * (ENTRY_BYTES + limits.inline_bytes).next_power_of_two();
            let raw = pinned(raw, ring_bytes, "make a queue pair")?;
            limits.inline_bytes = limits.inline_bytes.min(request.cap.max_inline_data as usize);
            // SAFETY: the queue pair was just made.
            let number = unsafe { raw.as_ref() }.qp_num;
            let pair = Self {
                raw,
                number,
                limits,
                queues: queues.clone(),
                ring,
                port: None,
                params: None,
            };
            // SAFETY: dropping the pair detaches the queue.
            pair.own_queue().inspect(|queue| unsafe { queue.attach(raw) });
            return Ok(pair);
        }
    }

    fn own_queue(&self) -> Option<&OwnQueue> {
        match &self.queues.receive_queue {
            ReceiveQueue::Single(queue, _) => Some(queue),
            _ => self.ring.as_ref().map(|ring| &ring.queue),
        }
    }

    /// Makes a reliable queue pair ready to receive and to send.
    pub(crate) fn connect(&mut self, params: &RcParams) -> Result<()> {
        let receiving = sys::ibv_qp_attr {
            ah_attr: params.path.attributes(),
            path_mtu: params.path.mtu_code(),
            dest_qp_num: params.peer_number,
            rq_psn: params.receive_sequence,
            max_dest_rd_atomic: params.reads_in_flight,
            min_rnr_timer: NOT_READY_DELAY,
            ..Default::default()
        };
        let fields = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        self.enter(sys::IBV_QPS_RTR, receiving, fields).map_err(|error| {
            Path::as_unreachable(error.context(format_args!("on the way to {}", params.path)))
        })?;

        let sending = sys::ibv_qp_attr {
            sq_psn: params.send_sequence,
            max_rd_atomic: params.reads_in_flight,
            retry_cnt: RETRIES,
            rnr_retry: NOT_READY_RETRIES,
            timeout: params.timeout_exponent,
            ..Default::default()
        };
        let fields = sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_TIMEOUT;
        self.params = Some(*params);
        self.enter(sys::IBV_QPS_RTS, sending, fields)
    }

    /// Stops all traffic. Every outstanding send request then gets a completion.
    pub(crate) fn fail(&mut self) -> Result<()> {
        self.enter(sys::IBV_QPS_ERR, Default::default(), 0)
    }

    fn enter(&mut self, state: u32, mut attributes: sys::ibv_qp_attr, fields: u32) -> Result<()> {
        attributes.qp_state = state;
        let fields = (fields | sys::IBV_QP_STATE) as i32;
        // SAFETY: the queue pair is live.
        let code = unsafe { sys::ibv_modify_qp(self.raw.as_ptr(), &mut attributes, fields) };
        let name = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][state as usize];
        check(code, format_args!("move a queue pair to {name}"))
    }

    pub(super) fn raw(&self) -> NonNull<sys::ibv_qp> {
        self.raw
    }

    pub(super) fn queues(&self) -> &Queues {
        &self.queues
    }

    pub(super) fn port(&self) -> Option<LocalPort> {
        self.port
    }

    pub(super) fn params(&self) -> Option<RcParams> {
        self.params
    }

    #[inline]
    pub(crate) fn number(&self) -> u32 {
        self.number
    }

    /// What was asked for, cut down to what the device granted.
    #[inline]
    pub(crate) fn limits(&self) -> SendLimits {
        self.limits
    }

    /// Posts all that is staged with one call, and empties the chain. After an error, some of the
    /// requests may be running and the rest never complete: give up the queue pair.
    ///
    /// # Safety
    ///
    /// Until a request has completed, or the queue pair is dropped, its address handle lives and
    /// nothing looks at the pieces that it writes to.
    #[inline(always)]
    pub(crate) unsafe fn post(&mut self, chain: &mut Chain) -> Result<()> {
        if chain.is_empty() {
            return Ok(());
        }
        // SAFETY: the queue pair is live, the chain is linked, and the caller vouches for the rest.
        let code =
            unsafe { sys::ibv_post_send(self.raw.as_ptr(), chain.link(), &mut ptr::null_mut()) };
        chain.clear();
        check(code, "post to a queue pair")
    }
}

fn bound_to(LocalPort { number, partition_index }: LocalPort) -> sys::ibv_qp_attr {
    sys::ibv_qp_attr { port_num: number, pkey_index: partition_index, ..Default::default() }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.own_queue().inspect(|queue| queue.detach());
        // SAFETY: `self` owns the queue pair.
        self.queues
            .device
            .destroy("queue pair", || unsafe { sys::ibv_destroy_qp(self.raw.as_ptr()) });
    }
}
