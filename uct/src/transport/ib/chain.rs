//! Work requests that are staged one by one and posted together, with one doorbell.

use rucx_sys as sys;

use super::address_handle::{AddressHandle, QUEUE_KEY};
use super::window::Binding;

/// The most pieces, and the most inline bytes, of one request.
pub(crate) const MAX_PIECES: usize = 8;
pub(crate) const MAX_INLINE: usize = MAX_PIECES * size_of::<sys::ibv_sge>();

/// Registered local memory, as a work request names it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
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

/// A request and what it points to.
#[derive(Default)]
struct Staged {
    request: sys::ibv_send_wr,
    /// An inline request has one piece, and its bytes lie in the place of the others.
    pieces: [sys::ibv_sge; 1 + MAX_PIECES],
}

/// Staged requests. Its storage is kept between posts, so a steady load allocates nothing.
#[derive(Default)]
pub(crate) struct Chain {
    storage: Vec<Staged>,
    len: usize,
}

// SAFETY: the pointers between requests are set anew for each post, and an address handle may be
// used from any thread.
#[allow(unsafe_code)]
unsafe impl Send for Chain {}

impl Chain {
    /// Stages a request on registered memory. `id` comes back in its completion.
    #[inline(always)]
    pub(crate) fn push(&mut self, id: u64, work: Work<'_>, flags: SendFlags, pieces: &[Piece]) {
        let (staged, mut count) = (self.next(id, work, flags.bits()), 0);
        // Some adapters read a length of zero as 2 GiB.
        for piece in pieces.iter().filter(|piece| piece.0.length > 0) {
            staged.pieces[count] = piece.0;
            count += 1;
        }
        staged.request.num_sge = count as i32;
    }

    /// Stages a send or write whose `len` bytes travel in the request, and returns them to fill in.
    /// `len` is at most the queue pair's inline limit.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) fn push_inline(
        &mut self,
        id: u64,
        work: Work<'_>,
        flags: SendFlags,
        len: usize,
    ) -> &mut [u8] {
        let inline = if len > 0 { sys::IBV_SEND_INLINE } else { 0 };
        let Staged { request, pieces: [piece, rest @ ..] } =
            self.next(id, work, flags.bits() | inline);
        (request.num_sge, piece.length, piece.lkey) = ((len > 0).into(), len as u32, 0);
        // SAFETY: the pieces are as long as the array, and are integers with no padding.
        let bytes = unsafe { &mut *rest.as_mut_ptr().cast::<[u8; MAX_INLINE]>() };
        &mut bytes[..len]
    }

    #[inline(always)]
    fn next(&mut self, id: u64, work: Work<'_>, flags: u32) -> &mut Staged {
        while self.len >= self.storage.len() {
            self.grow();
        }
        let staged = &mut self.storage[self.len];
        self.len += 1;
        // Providers refuse stale values even in fields that the opcode does not use.
        staged.request = sys::ibv_send_wr { wr_id: id, send_flags: flags, ..Default::default() };
        describe(&mut staged.request, work);
        staged
    }

    #[cold]
    fn grow(&mut self) {
        self.storage.push(Staged::default());
    }

    /// Makes the newest request signalled.
    #[inline]
    pub(crate) fn signal_last(&mut self) {
        if let Some(staged) = self.storage[..self.len].last_mut() {
            staged.request.send_flags |= sys::IBV_SEND_SIGNALED;
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.len = 0;
    }

    /// Ties the requests to each other and to their pieces, and returns the first. The chain must
    /// be cleared afterwards.
    #[inline(always)]
    pub(super) fn link(&mut self) -> *mut sys::ibv_send_wr {
        let mut next = std::ptr::null_mut();
        for Staged { request, pieces } in self.storage[..self.len].iter_mut().rev() {
            if request.send_flags & sys::IBV_SEND_INLINE != 0 {
                pieces[0].addr = pieces[1..].as_ptr().expose_provenance() as u64;
            }
            (request.sg_list, request.next) = (pieces.as_mut_ptr(), next);
            next = request;
        }
        next
    }
}

impl std::fmt::Debug for Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Chain of {}", self.len())
    }
}

#[inline(always)]
fn describe(request: &mut sys::ibv_send_wr, work: Work<'_>) {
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
}
