//! One thread's messages in flight, and their buffers.

use std::collections::VecDeque;
use std::os::fd::AsFd;

use anyhow::{Context, Result, anyhow, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rucx_ucp::{Deadline, Endpoint, Mode, Request, Selector, TagInfo};
use rucx_ucs::mode::Storable;

/// The tag of the control messages that start and end a round. A payload's tag is its sender's number.
const CONTROL: u64 = 1 << 32;
/// A flow's buffers for each direction hold about this much, but there are from 2 to 32 of them.
const WINDOW_BYTES: usize = 4 << 20;
/// Idle calls of `progress` between two checks for a failed peer.
const IDLE_ROUNDS: u32 = 4096;

/// What a thread does when progress has found nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Idle {
    Spin,
    Yield,
    /// Sleeps at once on the worker's descriptor, as an event loop does.
    Sleep,
}

/// Buffers that are free, and the requests that have the others, oldest first.
struct Window<T, M: Mode> {
    free: Vec<Vec<u64>>,
    busy: VecDeque<Request<T, Vec<u64>, M>>,
}

impl<T, M: Mode> Window<T, M> {
    fn new(bytes: usize) -> Result<Self> {
        let buffer = |_| {
            let mut words = Vec::new();
            words
                .try_reserve_exact(bytes / 8)
                .map_err(|_| anyhow!("cannot allocate {bytes} bytes"))?;
            words.resize(bytes / 8, u64::MAX);
            Ok(words)
        };
        let free = (0..(WINDOW_BYTES / bytes).clamp(2, 32)).map(buffer).collect::<Result<_>>()?;
        Ok(Self { free, busy: VecDeque::new() })
    }
}

pub(super) struct Flow<'a, M: Mode> {
    /// Payloads go to the first of these.
    peers: &'a [Endpoint<M>],
    tag: u64,
    idle: Idle,
    outbound: Window<(), M>,
    inbound: Window<TagInfo, M>,
    /// The messages sent so far. Each word of a payload holds this sequence number.
    sent: u64,
    received: Vec<u64>,
}

impl<'a, M: Mode> Flow<'a, M>
where
    Vec<u64>: Storable<M>,
{
    /// The flow of sender `number` out of `senders`.
    pub(super) fn new(
        peers: &'a [Endpoint<M>],
        number: usize,
        senders: usize,
        bytes: usize,
        idle: Idle,
    ) -> Result<Self> {
        let (outbound, inbound) = (Window::new(bytes)?, Window::new(bytes)?);
        let (tag, received) = (number as u64, vec![0; senders]);
        Ok(Self { peers, tag, idle, outbound, inbound, sent: 0, received })
    }

    pub(super) fn transport(&self) -> Result<&'static str> {
        self.peers[0].info()?.transport.context("the endpoint has no transport")
    }

    /// Writes a message and starts it, after waiting for a buffer if none is free.
    #[inline]
    pub(super) fn send(&mut self) -> Result<()> {
        let mut words = match self.outbound.free.pop() {
            Some(words) => words,
            None => self.finish_send()?,
        };
        words.fill(self.sent);
        self.sent += 1;
        self.outbound.busy.push_back(self.peers[0].send(self.tag, words).start());
        Ok(())
    }

    pub(super) fn send_all(&mut self, count: u64) -> Result<()> {
        (0..count).try_for_each(|_| self.send())?;
        self.finish_sends()
    }

    /// Posts a receive, after waiting for the oldest and checking it if no buffer is free.
    #[inline]
    pub(super) fn receive(&mut self) -> Result<()> {
        let words = match self.inbound.free.pop() {
            Some(words) => words,
            None => self.finish_receive()?,
        };
        let payloads = Selector::masked(0, CONTROL);
        self.inbound.busy.push_back(self.peers[0].worker().recv(payloads, words).start());
        Ok(())
    }

    pub(super) fn finish_sends(&mut self) -> Result<()> {
        (0..self.outbound.busy.len())
            .try_for_each(|_| self.finish_send().map(|words| self.outbound.free.push(words)))
    }

    #[inline]
    pub(super) fn finish_receives(&mut self) -> Result<()> {
        (0..self.inbound.busy.len())
            .try_for_each(|_| self.finish_receive().map(|words| self.inbound.free.push(words)))
    }

    #[inline(always)]
    fn finish_send(&mut self) -> Result<Vec<u64>> {
        let oldest = self.outbound.busy.pop_front().context("no send is under way")?;
        Ok(self.finish(oldest)?.1)
    }

    #[inline(always)]
    fn finish_receive(&mut self) -> Result<Vec<u64>> {
        let oldest = self.inbound.busy.pop_front().context("no receive is posted")?;
        let (TagInfo { tag, len, .. }, words) = self.finish(oldest)?;
        let number = self.received.get_mut(tag as usize).context("a tag is wrong")?;
        let differences = words.iter().fold(0, |bits, word| bits | (word ^ *number));
        ensure!(differences == 0 && len == 8 * words.len(), "wrong payload from sender {tag}");
        *number += 1;
        Ok(words)
    }

    /// Ends an [`await_count`](Self::await_count) of each peer.
    pub(super) fn send_count(&self, word: u64) -> Result<()> {
        let tell = |peer: &Endpoint<M>| self.finish(peer.send(CONTROL, vec![word]).start());
        self.peers.iter().try_for_each(|peer| tell(peer).map(drop))
    }

    pub(super) fn await_count(&self) -> Result<u64> {
        Ok(self.finish(self.peers[0].worker().recv(CONTROL, vec![0]).start())?.1[0])
    }

    #[inline(always)]
    fn finish<T>(&self, request: Request<T, Vec<u64>, M>) -> Result<(T, Vec<u64>)> {
        let (worker, mut rounds) = (self.peers[0].worker(), 0_u32);
        while !request.is_done() {
            if worker.progress() == 0 {
                rounds = rounds.wrapping_add(1);
                if self.idle != Idle::Spin || rounds.is_multiple_of(IDLE_ROUNDS) {
                    self.rest(rounds)?;
                }
            }
        }
        let (result, words) = request.wait(Deadline::NEVER);
        Ok((result?, words))
    }

    #[inline(never)]
    fn rest(&self, rounds: u32) -> Result<()> {
        let worker = self.peers[0].worker();
        if self.idle == Idle::Sleep || rounds.is_multiple_of(IDLE_ROUNDS) {
            self.peers.iter().find_map(Endpoint::error).map_or(Ok(()), Err)?;
        }
        if self.idle != Idle::Sleep {
            std::thread::yield_now();
        } else if worker.arm()? {
            // An interrupted sleep only means another round.
            let _ = poll(&mut [PollFd::new(worker.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        }
        Ok(())
    }
}
