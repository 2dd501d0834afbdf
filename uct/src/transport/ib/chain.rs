//! Work requests that are staged one by one and posted together, with one doorbell.

use rucx_sys as sys;

use super::address_handle::{AddressHandle, QUEUE_KEY};
use super::window::Binding;

/// Registered local memory, as a work request names it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Piece(pub(super) sys::ibv_sge);

impl Piece {
    #[inline]
    pub(crate) fn new(start: *const u8, len: u32, local_key: u32) -> Self {
        Self(sys::ibv_sge { addr: start.expose_provenance() as u64, length: len, lkey: local_key })
    }

    pub(crate) fn first_byte(self) -> Self {
        Self(sys::ibv_sge { length: 1, ..self.0 })
    }
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Remote {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

/// What a work request does. Atomics take an 8-byte piece for the old value.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Work<'a> {
    Send,
    /// A datagram. The handle must live until the request completes.
    SendTo {
        port: &'a AddressHandle,
        queue_pair: u32,
    },
    Write(Remote),
    WriteWithImmediate(Remote, u32),
    Read(Remote),
    FetchAdd(Remote, u64),
    CompareSwap {
        at: Remote,
        expected: u64,
        new: u64,
    },
    /// The window and its region must live until the request completes.
    Bind(&'a Binding),
    /// Closes the window with this key.
    Invalidate(u32),
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct SendFlags: u32 {
        /// Gives a completion on success too, which also frees the slots of all earlier requests.
        const SIGNALLED = sys::IBV_SEND_SIGNALED;
        /// Starts only after earlier reads and atomics have completed.
        const FENCE = sys::IBV_SEND_FENCE;
    }
}

/// Staged requests. Its storage is kept between posts, so a steady load allocates nothing.
#[derive(Default)]
pub(crate) struct Chain {
    requests: Vec<sys::ibv_send_wr>,
    pieces: Vec<sys::ibv_sge>,
    inline: Vec<u8>,
}

// SAFETY: the pointers between requests are set anew for each post, and an address handle may be
// used from any thread.
#[allow(unsafe_code)]
unsafe impl Send for Chain {}

impl Chain {
    /// Stages a request on registered memory. `id` comes back in its completion.
    #[inline]
    pub(crate) fn push(&mut self, id: u64, work: Work<'_>, flags: SendFlags, pieces: &[Piece]) {
        // Some adapters read a length of zero as 2 GiB.
        let before = self.pieces.len();
        self.pieces.extend(pieces.iter().map(|piece| piece.0).filter(|piece| piece.length > 0));
        self.requests.push(request(id, work, flags.bits(), self.pieces.len() - before));
    }

    /// Stages a send or write whose `len` bytes travel in the request, and returns them to fill in.
    /// `len` is at most the queue pair's inline limit.
    #[inline(always)]
    pub(crate) fn push_inline(
        &mut self,
        id: u64,
        work: Work<'_>,
        flags: SendFlags,
        len: usize,
    ) -> &mut [u8] {
        if len == 0 {
            self.push(id, work, flags, &[]);
            return &mut [];
        }
        let offset = self.inline.len();
        self.pieces.push(sys::ibv_sge { addr: offset as u64, length: len as u32, lkey: 0 });
        self.requests.push(request(id, work, flags.bits() | sys::IBV_SEND_INLINE, 1));
        self.inline.resize(offset + len, 0);
        &mut self.inline[offset..]
    }

    /// Makes the newest request signalled.
    #[inline]
    pub(crate) fn signal_last(&mut self) {
        if let Some(request) = self.requests.last_mut() {
            request.send_flags |= sys::IBV_SEND_SIGNALED;
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.requests.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.requests.clear();
        self.pieces.clear();
        self.inline.clear();
    }

    /// Ties the requests to each other and to their pieces, and returns the first. The chain must
    /// be cleared afterwards.
    #[inline]
    pub(super) fn link(&mut self) -> *mut sys::ibv_send_wr {
        let inline = self.inline.as_ptr().expose_provenance() as u64;
        let mut pieces = self.pieces.as_mut_slice();
        let (first, count) = (self.requests.as_mut_ptr(), self.requests.len());
        for (index, request) in self.requests.iter_mut().enumerate() {
            let (own, rest) = pieces.split_at_mut(request.num_sge as usize);
            if request.send_flags & sys::IBV_SEND_INLINE != 0 {
                own[0].addr += inline;
            }
            request.sg_list = own.as_mut_ptr();
            if index + 1 < count {
                request.next = first.wrapping_add(index + 1);
            }
            pieces = rest;
        }
        first
    }
}

impl std::fmt::Debug for Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Chain of {}", self.len())
    }
}

#[inline(always)]
fn request(id: u64, work: Work<'_>, flags: u32, pieces: usize) -> sys::ibv_send_wr {
    let mut request = sys::ibv_send_wr {
        wr_id: id,
        num_sge: pieces as i32,
        send_flags: flags,
        ..Default::default()
    };
    let rdma = |at: Remote| sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 {
        remote_addr: at.address,
        rkey: at.key,
    };
    let atomic = |at: Remote, compare_add, swap| sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
        remote_addr: at.address,
        compare_add,
        swap,
        rkey: at.key,
    };
    request.opcode = match work {
        Work::Send => sys::IBV_WR_SEND,
        Work::SendTo { port, queue_pair } => {
            request.wr.ud = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_3 {
                ah: port.raw(),
                remote_qpn: queue_pair,
                remote_qkey: QUEUE_KEY,
            };
            sys::IBV_WR_SEND
        }
        Work::Write(at) => {
            request.wr.rdma = rdma(at);
            sys::IBV_WR_RDMA_WRITE
        }
        Work::WriteWithImmediate(at, immediate) => {
            request.wr.rdma = rdma(at);
            request.__bindgen_anon_1.imm_data = immediate.to_be();
            sys::IBV_WR_RDMA_WRITE_WITH_IMM
        }
        Work::Read(at) => {
            request.wr.rdma = rdma(at);
            sys::IBV_WR_RDMA_READ
        }
        Work::FetchAdd(at, addend) => {
            request.wr.atomic = atomic(at, addend, 0);
            sys::IBV_WR_ATOMIC_FETCH_AND_ADD
        }
        Work::CompareSwap { at, expected, new } => {
            request.wr.atomic = atomic(at, expected, new);
            sys::IBV_WR_ATOMIC_CMP_AND_SWP
        }
        Work::Bind(binding) => {
            request.__bindgen_anon_2.bind_mw = binding.0;
            sys::IBV_WR_BIND_MW
        }
        Work::Invalidate(key) => {
            request.__bindgen_anon_1.invalidate_rkey = key;
            sys::IBV_WR_LOCAL_INV
        }
    };
    request
}
