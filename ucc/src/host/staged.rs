//! Large collectives on ordinary memory, a piece at a time through each member's staging memory.
//!
//! That has two halves, each with a slot for every member. Rounds use the halves in turn, and each
//! has a step that all wait for. So whoever fills a slot knows that all have finished reading it.

use std::ops::Range;
use std::time::Instant;

use rucx_ucs::Result;

use super::stores::Stores;
use super::{Host, KeySlot};
use crate::call::{Call, Collective, Signature};
use crate::memory::{Part, WritableSpan, pieces, share};
use crate::reduce::Reducer;

/// Small enough that a round stays in the second-level cache, large enough to hide its steps.
const SLOT: usize = 128 << 10;
/// Slots shrink when a half would be larger than this.
const HALF: usize = 512 << 10;

/// From one member to the only other. The receiver idles during the first piece, and the sender
/// during the last.
const ONE_WAY_PIECE: usize = SLOT / 2;

fn slot_len(members: usize) -> usize {
    // `share` rounds up to 64 elements, and 64 of the largest type take 1,024 bytes.
    (HALF / members / 1024 * 1024).clamp(1024, SLOT)
}

pub(super) fn memory_len(members: usize) -> usize {
    2 * members * slot_len(members)
}

/// Whether a sender stages a piece for each receiver. Otherwise all read one copy.
fn is_pairwise(signature: &Signature, members: usize) -> bool {
    signature.collective.scatters() || signature.senders(members).len() == 2
}

/// The bytes of each block in one round of a collective that does not reduce.
fn piece_len(signature: &Signature, members: usize) -> usize {
    match (members, signature.senders(members).len()) {
        (2, 1) => ONE_WAY_PIECE,
        _ if is_pairwise(signature, members) => slot_len(members),
        _ => 2 * slot_len(members),
    }
}

impl Host<'_> {
    /// The elements of each block in one round. A member may run a collective in several parts, if
    /// it cuts them at multiples of this.
    pub(super) fn round(&self, signature: &Signature, reducer: Option<&Reducer>) -> usize {
        let (size, element) = (self.members.len(), signature.data_type.bytes());
        match reducer {
            None => piece_len(signature, size) / element,
            Some(_) if signature.collective == Collective::ReduceScatter => {
                slot_len(size) / element
            }
            Some(reducer) => size * (slot_len(size) / reducer.result_size()),
        }
    }

    pub(super) async fn run_staged(
        &mut self,
        call: Call<'_>,
        reducer: Option<&Reducer>,
    ) -> Result<()> {
        let size = self.members.len();
        while self.stages.len() < size {
            let stage = match &self.staging {
                Some(own) if self.stages.len() == self.me => own.slice(0, own.len())?,
                _ => self.map(self.stages.len(), KeySlot::Staging, memory_len(size)).await?,
            };
            self.stages.push(stage);
        }
        match reducer {
            None => self.move_blocks(call).await,
            Some(reducer) if call.signature.collective == Collective::ReduceScatter => {
                self.reduce_blocks(call, reducer).await;
            }
            Some(reducer) => self.reduce_shares(call, reducer).await,
        }
        if self.stages.iter().any(|stage| stage.is_revoked()) {
            self.confirm_buffers().await;
            self.local.wait_for(&self.members, |_| false).await;
        }
        Ok(())
    }

    /// The first `len` bytes from slot `index` on, in this round's half of `member`.
    fn slot(&self, member: usize, index: usize, len: usize) -> WritableSpan<'_> {
        let size = self.members.len();
        let start = (self.rounds as usize % 2 * size + index) * slot_len(size);
        WritableSpan::from(&self.stages[member]).part(start..start + len)
    }

    /// Where this round's piece from one member to another goes. Two members swap their slots in
    /// each round, so that each writes to the lines that it has just read, and has in its cache.
    fn pair_slot(&self, from: usize, to: usize, len: usize) -> WritableSpan<'_> {
        let (owner, index) = if self.rounds.is_multiple_of(2) { (from, to) } else { (to, from) };
        WritableSpan::from(&self.stages[owner])
            .block(index, slot_len(self.members.len()))
            .part(0..len)
    }

    /// Puts `range` of the block for each other member into that member's slot.
    fn stage_blocks(&self, call: Call<'_>, range: &Range<usize>) {
        for member in self.others() {
            let piece = call.signature.meant_for(call.input, member).part(range.clone());
            self.pair_slot(self.me, member, range.len()).write(piece);
        }
    }

    /// Broadcast, gather, scatter, all-gather and all-to-all.
    async fn move_blocks(&mut self, call: Call<'_>) {
        let (signature, me, size) = (call.signature, self.me, self.members.len());
        let (senders, total) = (signature.senders(size), call.output.len());
        let (sends, receives) = (senders.contains(&me), signature.receives(me));
        let (is_pairwise, piece_len) = (is_pairwise(&signature, size), piece_len(&signature, size));
        let is_root = sends && signature.collective == Collective::Broadcast;
        let stores = if is_root { self.stores.choose(signature.block_len()) } else { None };
        let timed = stores.map(|stores| (stores, Instant::now()));
        for range in pieces(signature.block_len(), piece_len) {
            self.rounds += 1;
            if sends && is_pairwise {
                self.stage_blocks(call, &range);
            } else if sends && self.others().any(|member| signature.receives(member)) {
                let (slot, piece) = (self.slot(me, 0, range.len()), call.input.part(range.clone()));
                match stores {
                    Some(Stores::NonTemporal) => slot.write_past_cache(piece),
                    _ => slot.write(piece),
                }
            }
            self.take_step();
            if sends && receives {
                let own = signature.meant_for(call.input, me).part(range.clone());
                call.place_of(me).part(range.clone()).write_piece(own, total);
            }
            self.await_step().await;
            for sender in self.others().filter(|sender| receives && senders.contains(sender)) {
                let slot = if is_pairwise {
                    self.pair_slot(sender, me, range.len())
                } else {
                    self.slot(sender, 0, range.len())
                };
                call.place_of(sender).part(range.clone()).write_piece(slot.span(), total);
            }
            self.local.yield_now().await;
        }
        if let Some((stores, start)) = timed {
            self.stores.record(stores, signature.block_len(), start.elapsed());
        }
    }

    /// Reduce-scatter.
    async fn reduce_blocks(&mut self, call: Call<'_>, reducer: &Reducer) {
        let (me, size) = (self.me, self.members.len());
        for range in pieces(call.signature.block_len(), slot_len(size)) {
            self.rounds += 1;
            self.stage_blocks(call, &range);
            self.step_together().await;
            let own = call.signature.meant_for(call.input, me).part(range.clone());
            let source = |member| {
                if member == me { own } else { self.pair_slot(member, me, own.len()).span() }
            };
            reducer.fold(size, source, call.output.part(range), None);
            self.local.yield_now().await;
        }
    }

    /// Reduce and all-reduce: each member reduces a share of each round, and receivers collect them.
    async fn reduce_shares(&mut self, call: Call<'_>, reducer: &Reducer) {
        let (signature, me, size) = (call.signature, self.me, self.members.len());
        let (source_size, result_size) = (reducer.source_size(), reducer.result_size());
        // A result overwrites the next member's contribution. The reducer has just fetched those
        // lines, and they go back to the core that fills them next, which saves a trip each way.
        let result_holder = |member| {
            if source_size == result_size { (member + 1) % size } else { member }
        };
        for round in pieces(signature.count, self.round(&signature, Some(reducer))) {
            self.rounds += 1;
            let share_of = |member| share(&round, member, size);
            for member in self.others() {
                let piece = call.input.elements(&share_of(member), source_size);
                self.slot(me, member, piece.len()).write(piece);
            }
            self.step_together().await;

            let mine = share_of(me);
            let own = call.input.elements(&mine, source_size);
            let source =
                |member| if member == me { own } else { self.slot(member, me, own.len()).span() };
            let result = self.slot(result_holder(me), me, mine.len() * result_size);
            let output = signature.receives(me).then(|| call.output.elements(&mine, result_size));
            reducer.fold(size, source, result, output);
            self.step_together().await;

            for member in self.others().filter(|_| signature.receives(me)) {
                let place = call.output.elements(&share_of(member), result_size);
                place.write_piece(
                    self.slot(result_holder(member), member, place.len()).span(),
                    call.output.len(),
                );
            }
            self.local.yield_now().await;
        }
    }
}
