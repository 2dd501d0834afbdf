//! Collectives among the ranks of one host, straight through shared memory.
//!
//! Each begins with a signature exchange, in which every member publishes its signature and reads everyone
//! else's. A small input travels with it. A large one is read where it lies if rucx allocated it on
//! every member (`direct`), and passes through staging memory otherwise (`staged`).
//! GPUs read each other's memory likewise (`ipc`).
//!
//! The ranks of the host are its members. They are numbered from 0 in the order of their ranks,
//! and a call's root is such a number.

mod direct;
mod ipc;
mod staged;
mod stores;

use std::future::poll_fn;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::task::{Poll, ready};

use rucx_ucp::{Region, RegionSlice, RemoteKey, Span};
use rucx_ucs::wire::Reader;
use rucx_ucs::{Error, Result, Status};

pub(crate) use self::ipc::check_ipc;
use self::stores::StorePolicy;
use crate::call::{Call, Header, agree};
use crate::error::lost;
use crate::local::{KeySlot, LocalRank, MAX_PAYLOAD, Neighbour, NeighbourWait};
use crate::memory::{Part, WritableSpan, pieces};
use crate::reduce::Reducer;
use crate::worker::allocate;

/// The most bytes that are copied or reduced between checks for a deadline or an abort.
const BURST: usize = 1 << 20;

/// The buffers that a member has exported for a large collective. It is the signature exchange's payload.
#[derive(Clone, Copy)]
enum Exported {
    Nothing,
    Host,
    Device,
    /// A bounce buffer on its device, in place of buffers that have no handle.
    Bounce,
}

pub(crate) struct Host<'a> {
    local: &'a LocalRank,
    members: Vec<Neighbour>,
    me: usize,
    /// The longest input that travels with the signature exchange, where every member reads all of them.
    small: usize,
    exchanges: u64,
    steps: u64,
    rounds: u64,
    staging: Option<Region>,
    /// Every member's staging memory, once it has been needed.
    stages: Vec<RegionSlice>,
    stores: StorePolicy,
}

impl<'a> Host<'a> {
    /// A host with no other rank.
    pub(crate) fn alone(local: &'a LocalRank) -> Self {
        Self {
            local,
            members: vec![Neighbour {
                rank: local.rank,
                control: local.control.clone(),
                is_same_user: true,
            }],
            me: 0,
            small: MAX_PAYLOAD,
            exchanges: 0,
            steps: 0,
            rounds: 0,
            staging: None,
            stages: Vec::new(),
            stores: StorePolicy::default(),
        }
    }

    /// Joins `members`. Each has so far run the same collectives as a host of its own, so the counters agree.
    pub(crate) fn join(&mut self, members: Vec<Neighbour>) {
        self.me = members.partition_point(|member| member.rank < self.local.rank);
        self.small = (4 * MAX_PAYLOAD / members.len()).clamp(256, MAX_PAYLOAD);
        self.members = members;
    }

    pub(crate) fn members(&self) -> &[Neighbour] {
        &self.members
    }

    /// Runs `call`. A reduction comes with its `reducer`.
    #[inline]
    pub(crate) async fn run(&mut self, call: &Call<'_>, reducer: Option<&Reducer>) -> Result<()> {
        let input_len = call.signature.input_len(self.members.len());
        if self.members.len() == 1 {
            self.run_alone(*call, reducer).await;
        } else if input_len <= self.small {
            self.exchange_signatures(call.signature.header(), call.input).await?;
            let size = self.members.len();
            deliver(call, self.me, size, |member| self.payload(member, input_len), reducer);
            self.confirm_payloads().await;
        } else {
            self.allocate_staging()?;
            let exported =
                [if self.export_host_buffers(*call)? { Exported::Host } else { Exported::Nothing }
                    as u8];
            self.exchange_signatures(call.signature.header(), Span::from(&exported)).await?;
            if self.have_all_exported(Exported::Host) {
                self.run_direct(*call, reducer).await?;
            } else {
                self.run_staged(*call, reducer).await?;
            }
        }
        Ok(())
    }

    /// Publishes `header` and `payload` now. The future waits for those of all members, and checks
    /// their headers.
    #[inline(always)]
    pub(crate) fn exchange_signatures<'s>(
        &'s mut self,
        header: Header,
        payload: Span<'_>,
    ) -> impl Future<Output = Result<()>> + use<'s> {
        self.exchanges += 1;
        let (local, members, number) = (self.local, &self.members[..], self.exchanges);
        local.control.publish(number, header, payload);
        self.wake_others();
        let mut missing = NeighbourWait::new(members);
        poll_fn(move |_| {
            ready!(missing.poll(local, |control| control.has_published(number)));
            local.control.prepare(number + 1);
            for member in members {
                let theirs = member.control.header(number);
                if let Err(mismatch) = agree(member.rank, theirs, local.rank, header) {
                    ready!(confirm_payloads(local, members));
                    return Poll::Ready(Err(mismatch));
                }
            }
            Poll::Ready(Ok(()))
        })
    }

    /// The `len` bytes that `member` sent with the last signature exchange.
    #[inline(always)]
    pub(crate) fn payload(&self, member: usize, len: usize) -> Span<'_> {
        self.members[member].control.payload(self.exchanges, len)
    }

    /// Checks that the payloads just read were valid. If a member had freed its control block this
    /// never ends, and that member's notice or departure fails the communicator.
    #[inline]
    pub(crate) fn confirm_payloads(&self) -> impl Future<Output = ()> {
        poll_fn(|_| confirm_payloads(self.local, &self.members))
    }

    pub(crate) fn allocate_staging(&mut self) -> Result<()> {
        if self.staging.is_none() && self.members.len() > 1 {
            let staging = allocate(&self.local.context, staged::memory_len(self.members.len()))?;
            if !staging.key().is_mappable() {
                let cause = "cannot allocate the shared memory that a large collective needs; raise \
                             the limit on descriptors (`ulimit -Hn`) or on file sizes (`ulimit -f`)";
                return Err(Error::new(Status::ExceedsLimit, cause));
            }
            self.local.control.write_key(KeySlot::Staging, &describe(&staging.key(), 0))?;
            self.staging = Some(staging);
        }
        Ok(())
    }

    /// All members do this together, after a signature exchange.
    pub(crate) fn free_staging(&mut self) {
        self.stages.clear();
        self.staging = None;
    }

    async fn run_alone(&self, call: Call<'_>, reducer: Option<&Reducer>) {
        let size = call.signature.data_type.bytes();
        for range in pieces(call.signature.count, BURST / size) {
            let input = call.input.elements(&range, size);
            match reducer {
                Some(reducer) => {
                    reducer.convert(input, call.output.elements(&range, reducer.result_size()))
                }
                None => call.output.elements(&range, size).write(input),
            }
            self.local.yield_after(input.len(), BURST).await;
        }
    }

    fn has_exported(&self, member: usize, wanted: Exported) -> bool {
        let mut exported = [0];
        WritableSpan::from(&mut exported[..]).write(self.payload(member, 1));
        exported == [wanted as u8]
    }

    fn have_all_exported(&self, wanted: Exported) -> bool {
        (0..self.members.len()).all(|member| self.has_exported(member, wanted))
    }

    /// Maps the `len` bytes that `member` has named in `slot`.
    async fn map(&self, member: usize, slot: KeySlot, len: usize) -> Result<RegionSlice> {
        let Neighbour { rank, control, .. } = &self.members[member];
        let mapped = async {
            let bytes = control.read_key(slot)?;
            let mut reader = Reader::new(&bytes, "key of a buffer");
            let offset = reader.u64()? as usize;
            self.local.map(*rank, &RemoteKey::from_bytes(reader.rest())?).await?.slice(offset, len)
        };
        let mapped = mapped.await;
        if mapped.is_err() {
            self.confirm_buffers().await;
        }
        mapped.map_err(|error| lost(*rank, error))
    }

    /// As [`confirm_payloads`](Self::confirm_payloads), for the members' other memory.
    async fn confirm_buffers(&self) {
        self.local.wait_for(&self.members, |control| !control.is_abandoned()).await;
    }

    /// Tells the others that this member has done its part of the next step.
    fn take_step(&mut self) {
        self.steps += 1;
        self.local.control.set_steps(self.steps);
        self.wake_others();
    }

    /// Waits until all have taken as many steps as this member.
    async fn await_step(&self) {
        self.local.wait_for(&self.members, |control| control.steps() >= self.steps).await;
    }

    async fn step_together(&mut self) {
        self.take_step();
        self.await_step().await;
    }

    #[inline]
    fn wake_others(&self) {
        fence(SeqCst);
        for member in self.members.iter().filter(|member| member.control.is_sleeping()) {
            self.local.p2p().wake(member.rank);
        }
    }

    /// Starts behind this member, so that not all turn to the same one at once.
    #[inline]
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.me + 1..self.members.len()).chain(0..self.me)
    }
}

#[inline(always)]
fn confirm_payloads(local: &LocalRank, members: &[Neighbour]) -> Poll<()> {
    let gone = || members.iter().filter(|member| member.control.is_gone());
    if gone().next().is_none() {
        return Poll::Ready(());
    }
    local.report(gone().map(|member| member.rank));
    Poll::Pending
}

/// Makes the output of `call` on member `me` of `size`, given the input of each sender.
#[inline]
pub(crate) fn deliver<'a>(
    call: &Call<'_>,
    me: usize,
    size: usize,
    input_of: impl Fn(usize) -> Span<'a>,
    reducer: Option<&Reducer>,
) {
    let signature = &call.signature;
    let len = signature.block_len();
    let start = if signature.collective.scatters() { me * len } else { 0 };
    let block_of = |sender| input_of(sender).part(start..start + len);
    match reducer {
        _ if !signature.receives(me) => {}
        Some(reducer) => reducer.fold(size, block_of, call.output, None),
        None => signature.senders(size).for_each(|sender| {
            // Its own block comes straight from the input, so that in place nothing is written.
            let input = if sender == me { call.input } else { input_of(sender) };
            call.place_of(sender).write(input.part(start..start + len))
        }),
    }
}

fn describe(key: &RemoteKey, offset: usize) -> Vec<u8> {
    [&(offset as u64).to_le_bytes()[..], &key.to_bytes()].concat()
}
