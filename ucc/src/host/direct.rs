//! Large collectives on memory that rucx allocated, which the members map and read where it lies.
//!
//! Nobody writes to another's buffer, and a last step keeps each member until all have read its own.

use std::ops::Range;

use rucx_ucp::{RegionSlice, Span};
use rucx_ucs::Result;

use super::{BURST, Host, KeySlot, describe};
use crate::call::{Call, Collective};
use crate::memory::{Part, WritableSpan, pieces, share};
use crate::reduce::Reducer;

impl Host<'_> {
    /// Publishes the keys of the buffers that others would read, and says whether all have one.
    pub(super) fn export_host_buffers(&self, call: Call<'_>) -> Result<bool> {
        // A key opens the whole allocation, for writing too, so another user must not get it.
        if !self.members.iter().all(|member| member.is_same_user) {
            return Ok(false);
        }
        let output =
            (call.signature.collective == Collective::AllReduce).then_some(call.output.span());
        for (slot, buffer) in [(KeySlot::Input, Some(call.input)), (KeySlot::Output, output)] {
            let Some(buffer) = buffer.filter(|buffer| !buffer.is_empty()) else { continue };
            let found = self.local.context.uct().find_allocation(buffer.as_ptr(), buffer.len());
            let Some((_, key, offset)) = found else { return Ok(false) };
            self.local.control.write_key(slot, &describe(&key, offset))?;
        }
        Ok(true)
    }

    pub(super) async fn run_direct(
        &mut self,
        call: Call<'_>,
        reducer: Option<&Reducer>,
    ) -> Result<()> {
        let (signature, me, size) = (call.signature, self.me, self.members.len());
        if signature.receives(me) {
            let senders = signature.senders(size);
            let inputs =
                self.map_all(senders.clone(), KeySlot::Input, signature.input_len(size)).await?;
            let block_of = |member: usize| {
                signature
                    .meant_for(inputs[member].as_ref().map_or(call.input, RegionSlice::span), me)
            };
            match reducer {
                Some(reducer) if signature.collective == Collective::AllReduce => {
                    self.all_reduce_direct(call, reducer, block_of).await?;
                }
                Some(reducer) => {
                    self.reduce_range(call, reducer, 0..signature.count, block_of).await
                }
                None => {
                    for sender in [me]
                        .into_iter()
                        .chain(self.others())
                        .filter(|member| senders.contains(member))
                    {
                        self.copy(call.place_of(sender), block_of(sender), call.output.len()).await;
                    }
                }
            }
            self.confirm_buffers().await;
        }
        self.step_together().await;
        Ok(())
    }

    /// Each member reduces a share into its own output, from where the others then copy it.
    async fn all_reduce_direct<'a>(
        &mut self,
        call: Call<'_>,
        reducer: &Reducer,
        input_of: impl Fn(usize) -> Span<'a>,
    ) -> Result<()> {
        let size = self.members.len();
        let share_of = |member| share(&(0..call.signature.count), member, size);
        let outputs = self.map_all(0..size, KeySlot::Output, call.output.len()).await?;
        self.reduce_range(call, reducer, share_of(self.me), input_of).await;
        self.step_together().await;
        for member in self.others() {
            let Some(output) = &outputs[member] else { continue };
            let (range, element) = (share_of(member), reducer.result_size());
            let (place, result) =
                (call.output.elements(&range, element), output.span().elements(&range, element));
            self.copy(place, result, call.output.len()).await;
        }
        Ok(())
    }

    async fn reduce_range<'a>(
        &self,
        call: Call<'_>,
        reducer: &Reducer,
        range: Range<usize>,
        block_of: impl Fn(usize) -> Span<'a>,
    ) {
        let (size, burst) = (self.members.len(), BURST / reducer.result_size());
        for piece in pieces(range.len(), burst) {
            let piece = range.start + piece.start..range.start + piece.end;
            let source = |member| block_of(member).elements(&piece, reducer.source_size());
            reducer.fold(size, source, call.output.elements(&piece, reducer.result_size()), None);
            self.local.yield_after(piece.len(), burst).await;
        }
    }

    async fn copy(&self, place: WritableSpan<'_>, source: Span<'_>, total: usize) {
        for range in pieces(source.len(), BURST) {
            place.part(range.clone()).write_piece(source.part(range.clone()), total);
            self.local.yield_after(range.len(), BURST).await;
        }
    }

    /// By member: the buffer of each of `owners` but this one.
    async fn map_all(
        &self,
        owners: Range<usize>,
        slot: KeySlot,
        len: usize,
    ) -> Result<Vec<Option<RegionSlice>>> {
        let mut buffers = vec![None; self.members.len()];
        for owner in owners.filter(|&owner| owner != self.me) {
            buffers[owner] = Some(self.map(owner, slot, len).await?);
        }
        Ok(buffers)
    }
}
