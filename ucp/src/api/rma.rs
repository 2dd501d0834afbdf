//! Remote memory access: puts, gets and atomics on a peer's region, named by its key.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_ucs::mode::Mode;
use rucx_uct::{AtomicOp, RegionSlice, RemoteKey, Width};
use rucx_uct::{RecvBuffer, SendBuffer};

use super::condition::{Condition, ConditionArguments};
use super::endpoint::Endpoint;
use super::operation::{Operation, kind};
use super::worker::Worker;
use crate::Extent;
use crate::raw::{Atomic, Place, PutOptions};

kind! {
    /// See [`Endpoint::put`].
    Put<'a> { endpoint: &'a Endpoint<M>, key: &'a RemoteKey, place: Place<'a>, options: PutOptions<'a> }
        on endpoint.worker;
    post(this, core, data) => core.put(this.endpoint.id, data, this.key, this.place, this.options)
}

kind! {
    /// See [`Endpoint::get`].
    Get<'a> { endpoint: &'a Endpoint<M>, key: &'a RemoteKey, place: Place<'a> } on endpoint.worker;
    post(this, core, data) => core.get(this.endpoint.id, data, this.key, this.place)
}

kind! {
    /// See [`Endpoint::fetch`].
    Fetch<'a> { endpoint: &'a Endpoint<M>, atomic: Atomic<'a> } on endpoint.worker;
    post(this, core) => core.atomic(this.endpoint.id, this.atomic, true);
    output (old, _) -> u64 => old
}

kind! {
    /// See [`Endpoint::update`].
    Update<'a> { endpoint: &'a Endpoint<M>, atomic: Atomic<'a> } on endpoint.worker;
    post(this, core) => core.atomic(this.endpoint.id, this.atomic, false)
}

kind! {
    /// See [`Endpoint::flush`].
    Flush<'a> { endpoint: &'a Endpoint<M> } on endpoint.worker;
    post(this, core) => core.flush(this.endpoint.id)
}

kind! {
    /// See [`Worker::flush`].
    FlushAll<'a> { worker: &'a Worker<M> } on worker;
    post(_this, core) => core.flush_all()
}

impl<M: Mode> Endpoint<M> {
    /// Writes `buffer` at `offset` of a peer's region.
    ///
    /// Completion means only that the buffer may be reused. A [`flush`](Self::flush) says when the
    /// bytes are there, and so does a put that is [`acknowledged`](Operation::acknowledged).
    ///
    /// [Allocated](crate::Context::allocate) memory on this host, and any region behind an RDMA
    /// adapter, need nothing from the target. Otherwise its worker must be making progress.
    #[inline]
    pub fn put<'a, B: SendBuffer>(
        &'a self,
        buffer: B,
        key: &'a RemoteKey,
        offset: u64,
    ) -> Operation<Put<'a, M>, B> {
        Operation::reading(
            Put { endpoint: self, key, place: Place::At(offset), options: PutOptions::default() },
            buffer,
        )
    }

    /// As [`put`](Self::put), spreading `buffer` over `extents`. Small ones are packed into few
    /// messages. All are checked before a byte moves, and an error names the one at fault.
    pub fn put_vectored<'a, B: SendBuffer>(
        &'a self,
        buffer: B,
        key: &'a RemoteKey,
        extents: &'a [Extent],
    ) -> Operation<Put<'a, M>, B> {
        Operation::reading(
            Put {
                endpoint: self,
                key,
                place: Place::Extents(extents),
                options: PutOptions::default(),
            },
            buffer,
        )
    }

    /// Fills `buffer` from `offset` of a peer's region.
    #[inline]
    pub fn get<'a, B: RecvBuffer>(
        &'a self,
        buffer: B,
        key: &'a RemoteKey,
        offset: u64,
    ) -> Operation<Get<'a, M>, B> {
        Operation::writing(Get { endpoint: self, key, place: Place::At(offset) }, buffer)
    }

    /// As [`get`](Self::get), gathering `extents` into `buffer`.
    pub fn get_vectored<'a, B: RecvBuffer>(
        &'a self,
        buffer: B,
        key: &'a RemoteKey,
        extents: &'a [Extent],
    ) -> Operation<Get<'a, M>, B> {
        Operation::writing(Get { endpoint: self, key, place: Place::Extents(extents) }, buffer)
    }

    /// Applies `op` to the aligned 64-bit word at `offset`, and yields its old value.
    ///
    /// It is atomic against the target's CPU and against every peer, whatever their transports.
    #[inline]
    pub fn fetch<'a>(
        &'a self,
        op: AtomicOp,
        key: &'a RemoteKey,
        offset: u64,
    ) -> Operation<Fetch<'a, M>> {
        Operation::bare(Fetch {
            endpoint: self,
            atomic: Atomic { key, offset, op, width: Width::U64 },
        })
    }

    /// As [`fetch`](Self::fetch), without waiting for the old value. It completes like a put.
    #[inline]
    pub fn update<'a>(
        &'a self,
        op: AtomicOp,
        key: &'a RemoteKey,
        offset: u64,
    ) -> Operation<Update<'a, M>> {
        Operation::bare(Update {
            endpoint: self,
            atomic: Atomic { key, offset, op, width: Width::U64 },
        })
    }

    /// Makes the earlier puts, gets and atomics take effect before the later ones, and before later
    /// messages arrive. It does not wait.
    pub fn fence(&self) -> Result<()> {
        self.worker.change(|state| state.core.fence(self.id))
    }

    /// Completes once the earlier puts and atomics are in the target's memory, the earlier gets are
    /// done, and the peer's host has the earlier messages, or the RTS of each that goes by
    /// rendezvous. Fails if the target refused any. It does not wait for sends that lack credit
    /// because the receiver is at `RUCX_UNEXPECTED_LIMIT`.
    pub fn flush(&self) -> Operation<Flush<'_, M>> {
        Operation::bare(Flush { endpoint: self })
    }

    /// Maps a peer's [allocation](crate::Context::allocate) into this process. Fails with
    /// [`Unsupported`](crate::Status::Unsupported) unless the peer is reached through shared memory.
    pub fn map<'a>(&'a self, key: &'a RemoteKey) -> Condition<'a, RegionSlice, M> {
        Condition::new(
            &self.worker,
            ConditionArguments {
                endpoint: self.id,
                key: Some(key),
                ..ConditionArguments::default()
            },
            |_, state, subject| state.core.map(subject.endpoint, subject.key?).transpose(),
        )
    }

    /// Ends the peer's sleep in [`Worker::wait_until`], after a store through a mapping.
    #[inline]
    pub fn wake_peer(&self) -> Result<()> {
        self.worker.lock().core.wake_peer(self.id)
    }
}

impl<M: Mode> Worker<M> {
    /// A [fence](Endpoint::fence) on every endpoint.
    pub fn fence(&self) {
        self.change(|state| state.core.fence_all());
    }

    /// A [flush](Endpoint::flush) of every endpoint.
    pub fn flush(&self) -> Operation<FlushAll<'_, M>> {
        Operation::bare(FlushAll { worker: self })
    }
}

impl<'a, M: Mode, B> Operation<Put<'a, M>, B> {
    /// Completes only when the bytes are in the target's memory, and fails if the target refuses.
    pub fn acknowledged(mut self) -> Self {
        self.kind.options.acknowledged = true;
        self
    }

    /// Once the bytes are there, and never if they are refused, applies `op` to the 64-bit word at
    /// `offset` and ends the target's sleep in [`Worker::wait_until`].
    pub fn signal(mut self, op: AtomicOp, key: &'a RemoteKey, offset: u64) -> Self {
        self.kind.options.signal = Some(Atomic { key, offset, op, width: Width::U64 });
        self
    }
}

impl<M: Mode> Operation<Fetch<'_, M>> {
    /// Makes the word this wide. A 32-bit operation uses the low half of its operands.
    pub fn width(mut self, width: Width) -> Self {
        self.kind.atomic.width = width;
        self
    }
}

impl<M: Mode> Operation<Update<'_, M>> {
    /// Makes the word this wide. A 32-bit operation uses the low half of its operands.
    pub fn width(mut self, width: Width) -> Self {
        self.kind.atomic.width = width;
        self
    }
}
