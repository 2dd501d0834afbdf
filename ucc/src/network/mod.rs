//! Collectives across hosts: the [schedules](crate::schedule), run over tagged messages.
//!
//! Broadcast, reduce and all-reduce have two levels: shared memory within each host, and a schedule
//! among one leader per host. All-gather and reduce-scatter take a ring that enters each host once.
//! In the rest every block has one source and one destination, and goes straight there.

mod signature_exchange;
mod topology;

use std::ops::Range;

use rucx_ucp::Span;
use rucx_ucs::Result;

use self::signature_exchange::{ExchangeBuffers, inline_len};
use self::topology::Team;
pub(crate) use self::topology::Topology;
use crate::call::{Call, Collective, Layout, Signature};
use crate::host::Host;
use crate::local::{LocalRank, TagClass, run_in_chunks};
use crate::memory::{Part, Scratch, WritableSpan, is_on_host, pieces, share};
use crate::reduce::{Form, Reducer};
use crate::schedule::{Schedule, pairwise};

/// Up to here latency counts, and whole buffers move in log n steps. Beyond it, rings move a
/// constant amount per rank.
const RINGS_FROM: usize = 64 << 10;
/// The bytes of partial results that are in the works at a time, which bounds the scratch memory.
const SEGMENT: usize = 4 << 20;
/// The peers that an all-to-all has messages in flight with.
const WINDOW: usize = 16;

pub(crate) struct Network<'a> {
    local: &'a LocalRank,
    pub(crate) topology: Topology,
    buffers: Box<ExchangeBuffers>,
    partial: Scratch,
    incoming: Scratch,
}

impl<'a> Network<'a> {
    pub(crate) fn new(local: &'a LocalRank, topology: Topology) -> Self {
        Self {
            local,
            topology,
            buffers: Box::default(),
            partial: Scratch::default(),
            incoming: Scratch::default(),
        }
    }

    pub(crate) fn free_scratch(&mut self) {
        (self.partial, self.incoming) = Default::default();
    }

    /// Runs `call`. A reduction comes with its `reducer`.
    pub(crate) async fn run(
        &mut self,
        host: &mut Host<'_>,
        call: Call<'_>,
        reducer: Option<&Reducer>,
    ) -> Result<()> {
        if self.exchange_signatures(host, call, reducer).await? {
            return Ok(());
        }
        self.run_after_exchange(host, call, reducer).await
    }

    /// [`run`](Self::run), for a call with a buffer on a device.
    pub(crate) async fn run_on_device(
        &mut self,
        host: &mut Host<'_>,
        call: Call<'_>,
        reducer: Option<&Reducer>,
    ) -> Result<()> {
        let (local, signature) = (self.local, call.signature);
        if inline_len(&signature, local.size).is_some() {
            let run = async |chunk: &Call<'_>| self.run(host, *chunk, reducer).await;
            return run_in_chunks(local, call, signature.count, run).await;
        }
        self.exchange_signatures(host, call.without_buffers(), reducer).await?;
        let round = match signature.collective {
            Collective::Broadcast => SEGMENT / signature.data_type.bytes(),
            collective if collective.reduces() => segment(&signature, local.size),
            _ if local.accelerator.is_in_session() => signature.count,
            // These only send and receive, and ucp moves device memory itself.
            _ => return self.run_after_exchange(host, call, reducer).await,
        };
        let run = async |chunk: &Call<'_>| self.run_after_exchange(host, *chunk, reducer).await;
        run_in_chunks(local, call, round, run).await
    }

    async fn run_after_exchange(
        &mut self,
        host: &mut Host<'_>,
        call: Call<'_>,
        reducer: Option<&Reducer>,
    ) -> Result<()> {
        let (signature, rank, size) = (call.signature, self.local.rank, self.local.size);
        match (signature.collective, reducer) {
            (Collective::ReduceScatter, Some(reducer)) => self.reduce_scatter(call, reducer).await,
            (_, Some(reducer)) => self.reduce(host, call, reducer).await,
            (Collective::Broadcast, _) => self.broadcast(host, call).await,
            (Collective::AllGather, _) => {
                let own = call.place_of(rank);
                if is_on_host(own.span()) && is_on_host(call.input) {
                    own.write(call.input);
                } else if own.span().as_ptr() != call.input.as_ptr() {
                    let (send, receive) = ([(rank, call.input)], [(rank, own)]);
                    self.local.exchange(TagClass::Collective, send, receive).await?;
                }
                let team = Team::Ring(&self.topology);
                let locate = |blocks: Range<usize>| call.place_of(team.rank_of(blocks.start));
                run_schedule(self.local, &[Schedule::RingAllGather], team, locate, None).await
            }
            _ => {
                let is_in_place = call.block_in_place(rank).is_some();
                let goes = |from, to| {
                    signature.senders(size).contains(&from)
                        && signature.receives(to)
                        && !(is_in_place && from == to)
                };
                let sent_to = |to| goes(rank, to).then(|| signature.meant_for(call.input, to));
                self.exchange_with_all(sent_to, |from| {
                    goes(from, rank).then(|| call.place_of(from))
                })
                .await
            }
        }
    }

    /// The messages of an all-to-all-v, after its signature exchange. Empty ones are sent too, so
    /// that a rank which expects more notices.
    pub(crate) async fn all_to_all_v(&self, call: Call<'_>, layout: &Layout) -> Result<()> {
        let sent_to = |to: usize| Some(call.input.part(layout.input[to].clone()));
        self.exchange_with_all(sent_to, |from| Some(call.output.part(layout.output[from].clone())))
            .await
    }

    async fn exchange_with_all<'b>(
        &self,
        sent_to: impl Fn(usize) -> Option<Span<'b>>,
        place_of: impl Fn(usize) -> Option<WritableSpan<'b>>,
    ) -> Result<()> {
        let (rank, size) = (self.local.rank, self.local.size);
        for window in pieces(size, WINDOW) {
            let peers = window.map(|index| pairwise(rank, size, index));
            let sends = peers.clone().filter_map(|(to, _)| Some((to, sent_to(to)?)));
            let receives = peers.filter_map(|(_, from)| Some((from, place_of(from)?)));
            self.local.exchange(TagClass::Collective, sends, receives).await?;
        }
        Ok(())
    }

    async fn broadcast(&mut self, host: &mut Host<'_>, call: Call<'_>) -> Result<()> {
        let (root, team) =
            (call.signature.root, Team::Leaders(&self.topology, call.signature.root));
        let leader = self.topology.leader(self.local.rank, root);
        for range in pieces(call.output.len(), SEGMENT) {
            let output = call.output.part(range.clone());
            if self.local.rank == root {
                output.write(call.input.part(range));
            }
            let phases: &[_] = if output.len() < RINGS_FROM || team.len() == 2 {
                &[Schedule::TreeBroadcast]
            } else {
                &[Schedule::TreeScatter, Schedule::RingBroadcast]
            };
            run_schedule(self.local, phases, team, shares(output, 1, team.len()), None).await?;
            broadcast_on_host(host, leader, self.local.rank, output).await?;
        }
        Ok(())
    }

    /// Reduce and all-reduce.
    async fn reduce(
        &mut self,
        host: &mut Host<'_>,
        call: Call<'_>,
        reducer: &Reducer,
    ) -> Result<()> {
        let (signature, local) = (call.signature, self.local);
        let team = Team::Leaders(&self.topology, signature.root);
        let leader = self.topology.leader(local.rank, signature.root);
        let (leads, receives) =
            (team.member_of(local.rank).is_some(), signature.receives(local.rank));
        let widen = reducer.between(Form::Element, Form::Partial);
        let (element_size, partial_size) = (widen.source_size(), widen.result_size());
        for range in pieces(signature.count, segment(&signature, local.size)) {
            let output = if receives {
                call.output.elements(&range, element_size)
            } else {
                WritableSpan::empty()
            };
            let partial = match leads {
                true if receives && partial_size == element_size => output,
                true => self.partial.take(range.len() * partial_size)?,
                false => WritableSpan::empty(),
            };
            let to_leader = Signature {
                collective: Collective::Reduce,
                root: leader,
                count: range.len(),
                ..signature
            };
            let input = call.input.elements(&range, element_size);
            host.run(&Call { signature: to_leader, input, output: partial }, Some(&widen)).await?;

            let is_small = partial.len() < RINGS_FROM;
            let phases: &[_] = match signature.collective {
                Collective::AllReduce if is_small => &[Schedule::Doubling],
                Collective::AllReduce => &[Schedule::RingReduceScatter, Schedule::RingAllGather],
                _ if is_small || team.len() == 2 => &[Schedule::TreeReduce],
                _ => &[Schedule::RingReduceScatter, Schedule::TreeGather],
            };
            let locate = shares(partial, partial_size, team.len());
            run_schedule(local, phases, team, locate, Some((reducer, &mut self.incoming))).await?;
            if leads && receives {
                reducer.between(Form::Partial, Form::Element).convert(partial.span(), output);
            }
            if signature.collective == Collective::AllReduce {
                broadcast_on_host(host, leader, local.rank, output).await?;
            }
        }
        Ok(())
    }

    async fn reduce_scatter(&mut self, call: Call<'_>, reducer: &Reducer) -> Result<()> {
        let (signature, local, team) = (call.signature, self.local, Team::Ring(&self.topology));
        let widen = reducer.between(Form::Element, Form::Partial);
        let (element_size, partial_size) = (widen.source_size(), widen.result_size());
        for range in pieces(signature.count, segment(&signature, local.size)) {
            let block_len = range.len() * partial_size;
            let partial = self.partial.take(local.size * block_len)?;
            let block_of = |rank| partial.block(rank, block_len);
            for rank in 0..local.size {
                widen.convert(
                    signature.meant_for(call.input, rank).elements(&range, element_size),
                    block_of(rank),
                );
            }
            let locate = |blocks: Range<usize>| block_of(team.rank_of(blocks.start));
            run_schedule(
                local,
                &[Schedule::RingReduceScatter],
                team,
                locate,
                Some((reducer, &mut self.incoming)),
            )
            .await?;
            let output = call.output.elements(&range, element_size);
            reducer
                .between(Form::Partial, Form::Element)
                .convert(block_of(local.rank).span(), output);
        }
        Ok(())
    }
}

/// The elements of each block that a reduction among `size` ranks works on at a time.
fn segment(signature: &Signature, size: usize) -> usize {
    let len =
        if signature.collective.scatters() { (SEGMENT / size).max(RINGS_FROM) } else { SEGMENT };
    len / signature.data_type.partial().bytes()
}

/// Broadcasts `buffer` within the host, from its member `leader`.
async fn broadcast_on_host(
    host: &mut Host<'_>,
    leader: usize,
    rank: usize,
    buffer: WritableSpan<'_>,
) -> Result<()> {
    let signature =
        Signature { root: leader, count: buffer.len(), ..Signature::of(Collective::Broadcast) };
    let input = if host.members()[leader].rank == rank { buffer } else { WritableSpan::empty() };
    host.run(&Call { signature, input: input.span(), output: buffer }, None).await
}

/// Finds runs of blocks in `buffer`, which is cut into `blocks` at multiples of `element_size`.
fn shares<'a>(
    buffer: WritableSpan<'a>,
    element_size: usize,
    blocks: usize,
) -> impl Fn(Range<usize>) -> WritableSpan<'a> {
    let whole = 0..buffer.len() / element_size;
    move |run| {
        let range = share(&whole, run.start, blocks).start..share(&whole, run.end - 1, blocks).end;
        buffer.elements(&range, element_size)
    }
}

/// Takes this rank's steps of `phases`, if it is in `team`.
async fn run_schedule<'a>(
    local: &LocalRank,
    phases: &[Schedule],
    team: Team<'_>,
    locate: impl Fn(Range<usize>) -> WritableSpan<'a>,
    mut reduction: Option<(&Reducer, &mut Scratch)>,
) -> Result<()> {
    let Some(me) = team.member_of(local.rank) else { return Ok(()) };
    for step in phases.iter().flat_map(|phase| phase.steps(me, team.len())) {
        let send = step.send.map(|to| (team.rank_of(to.peer), locate(to.blocks).span()));
        match (step.receive, &mut reduction) {
            (Some(from), Some((reducer, scratch))) if step.combines => {
                let place = locate(from.blocks);
                let incoming = scratch.take(place.len())?;
                local
                    .exchange(TagClass::Collective, send, [(team.rank_of(from.peer), incoming)])
                    .await?;
                combine(reducer, place, incoming.span(), me < from.peer);
            }
            (from, _) => {
                let receive = from.map(|from| (team.rank_of(from.peer), locate(from.blocks)));
                local.exchange(TagClass::Collective, send, receive).await?;
            }
        }
    }
    Ok(())
}

/// Reduces two partial results into the first.
fn combine(reducer: &Reducer, ours: WritableSpan<'_>, theirs: Span<'_>, ours_is_left: bool) {
    let operands = if ours_is_left { [ours.span(), theirs] } else { [theirs, ours.span()] };
    reducer.between(Form::Partial, Form::Partial).fold(2, |index| operands[index], ours, None);
}
