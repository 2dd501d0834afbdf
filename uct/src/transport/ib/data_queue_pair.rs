//! A second queue pair on a connection's path, which sends from and receives into callers' buffers.
//!
//! It has a completion queue of its own, so dropping it takes all its buffers back and leaves
//! nothing behind.

#![allow(unsafe_code)]

use std::ptr;

use rucx_sys as sys;
use rucx_ucs::{Result, Status};

use super::chain::{Chain, MAX_PIECES, Piece, SendFlags, Work};
use super::completion::{Completion, Completions};
use super::error::check;
use super::queue_pair::{QueuePair, RcParams, SendLimits};

#[derive(Debug)]
pub(crate) struct DataQueuePair {
    queue_pair: QueuePair,
    completions: Completions,
    /// As for the connection's own queue pair.
    params: RcParams,
    chain: Chain,
}

impl DataQueuePair {
    /// One with room for this many sends and receives, beside the connected queue pair `main`.
    pub(crate) fn beside(main: &QueuePair, sends: usize, receives: usize) -> Result<Self> {
        let (port, params) = main.port().zip(main.params()).ok_or(Status::NotConnected)?;
        let (queues, completions) = main.queues().dedicated(sends, receives)?;
        let limits = SendLimits { depth: sends, pieces: MAX_PIECES, inline_bytes: 0 };
        let queue_pair = QueuePair::reliable(&queues, port, limits)?;
        Ok(Self { queue_pair, completions, params, chain: Chain::default() })
    }

    pub(crate) fn number(&self) -> u32 {
        self.queue_pair.number()
    }

    /// Both directions start at the packet sequence number `sequence`.
    pub(crate) fn connect(&mut self, peer_number: u32, sequence: u32) -> Result<()> {
        let (send_sequence, receive_sequence) = (sequence, sequence);
        let params = RcParams { peer_number, send_sequence, receive_sequence, ..self.params };
        self.queue_pair.connect(&params)
    }

    /// Sends `piece` into the oldest receive that the peer has posted.
    pub(crate) fn post_send(&mut self, piece: Piece) -> Result<()> {
        self.chain.push(0, Work::Send, SendFlags::SIGNALLED, &[piece]);
        // SAFETY: a send has no address handle, and writes to no piece.
        unsafe { self.queue_pair.post(&mut self.chain) }
    }

    /// It may be called before [`connect`](Self::connect).
    ///
    /// # Safety
    ///
    /// Nothing looks at the pieces until the receive has completed or `self` is dropped.
    pub(crate) unsafe fn post_receive(&mut self, pieces: &[Piece]) -> Result<()> {
        let mut request = sys::ibv_recv_wr {
            wr_id: 0,
            next: ptr::null_mut(),
            // A piece is a transparent `ibv_sge`, and the provider only reads the list.
            sg_list: pieces.as_ptr().cast_mut().cast(),
            num_sge: pieces.len() as i32,
        };
        let queue_pair = self.queue_pair.raw().as_ptr();
        // SAFETY: the queue pair is live, and the caller vouches for the pieces.
        let code = unsafe { sys::ibv_post_recv(queue_pair, &mut request, &mut ptr::null_mut()) };
        check(code, "post a receive")
    }

    /// The end of the oldest request, or the error that has stopped the queue pair.
    pub(crate) fn next_completion(&mut self) -> Result<Option<&Completion>> {
        let next = self.completions.next()?;
        next.and_then(Completion::failure).map_or(Ok(next), |failure| Err(failure.error()))
    }

    /// Asks for an event at the next completion. False if there is work already.
    pub(crate) fn arm(&mut self) -> bool {
        // After an error, polling reports it or makes up for the event.
        self.completions.arm().unwrap_or(false)
    }
}
