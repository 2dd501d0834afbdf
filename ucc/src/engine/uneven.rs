//! The collectives whose blocks differ in length: all-to-all-v, all-gather-v and reduce-scatter-v.
//!
//! The last two are made of the even collectives, so they take the same paths on a GPU and give the
//! same bits. Short blocks are padded to one length, and long ones get a broadcast or a reduce each.

use std::ops::Range;

use rucx_ucp::Span;
use rucx_ucs::Result;
use rucx_ucs::heap::zeroed;

use super::serve::Protocols;
use crate::call::{Call, Collective, Layout, Signature};
use crate::local::{download, store};
use crate::memory::{Part, WritableSpan};

/// Padding a block up to this length costs less than a collective of its own.
const MAX_PADDED: usize = 32 << 10;

impl Protocols<'_> {
    pub(super) async fn run_uneven(&mut self, call: Call<'_>, layout: &Layout) -> Result<()> {
        self.run(&call.without_buffers()).await?;
        let (even, rooted, blocks) = match call.signature.collective {
            Collective::AllGatherV => {
                (Collective::AllGather, Collective::Broadcast, &layout.output)
            }
            Collective::ReduceScatterV => {
                (Collective::ReduceScatter, Collective::Reduce, &layout.input)
            }
            _ => return self.all_to_all_v(call, layout).await,
        };
        let signature = |collective, root, len: usize| {
            let count = len / call.signature.data_type.bytes();
            Signature { collective, root, count, ..call.signature }
        };
        let longest = blocks.iter().map(Range::len).max().unwrap_or(0);
        if blocks.iter().all(|block| block.len() == longest) {
            return self
                .run_in_any_memory(Call { signature: signature(even, 0, longest), ..call })
                .await;
        }
        if longest <= MAX_PADDED {
            return self.run_padded(call, signature(even, 0, longest), blocks).await;
        }
        for (root, block) in blocks.iter().enumerate().filter(|(_, block)| !block.is_empty()) {
            let own = if root == self.local.rank { call } else { call.without_buffers() };
            let (input, output) = match rooted {
                Collective::Broadcast => (own.input, call.output.part(block.clone())),
                _ => (call.input.part(block.clone()), own.output),
            };
            let signature = signature(rooted, root, block.len());
            self.run_in_any_memory(Call { signature, input, output }).await?;
        }
        Ok(())
    }

    async fn run_in_any_memory(&mut self, call: Call<'_>) -> Result<()> {
        if call.is_on_host() { self.run(&call).await } else { self.run_on_device(call).await }
    }

    /// Runs the `even` collective on host copies of the buffers of `call`.
    async fn run_padded(
        &mut self,
        call: Call<'_>,
        even: Signature,
        blocks: &[Range<usize>],
    ) -> Result<()> {
        let (local, len) = (self.local, even.block_len());
        let (mut one, mut all) = (zeroed(len)?, zeroed(len * blocks.len())?);
        let (input, output) =
            if even.collective.gathers() { (&mut one, &mut all) } else { (&mut all, &mut one) };
        local.accelerator.prepare(&local.context, &call)?;
        download(local, call.input, &mut input[..call.input.len()]).await?;
        if even.collective.scatters() {
            // From the last on, so that no block is overwritten before it has moved.
            for (rank, block) in blocks.iter().enumerate().rev() {
                input.copy_within(block.clone(), rank * len);
            }
        }
        let padded = Call {
            signature: even,
            input: Span::from(&*input),
            output: WritableSpan::from(&mut output[..]),
        };
        self.run(&padded).await?;
        if even.collective.gathers() {
            for (rank, block) in blocks.iter().enumerate() {
                output.copy_within(rank * len..rank * len + block.len(), block.start);
            }
        }
        // In place, this rank's own block is not written.
        let (own, end) = (blocks[local.rank].clone(), call.output.len());
        let is_in_place = even.collective.gathers()
            && call.input.as_ptr() == call.output.part(own.clone()).span().as_ptr();
        let kept = if is_in_place { own } else { end..end };
        for range in [0..kept.start, kept.end..end] {
            store(local, &output[range.clone()], call.output.part(range)).await?;
        }
        Ok(())
    }

    async fn all_to_all_v(&self, call: Call<'_>, layout: &Layout) -> Result<()> {
        if !self.local.accelerator.is_in_session() {
            return self.network.all_to_all_v(call, layout).await;
        }
        // In a session ucp must not copy device memory.
        let (mut sent, mut received) = (zeroed(call.input.len())?, zeroed(call.output.len())?);
        download(self.local, call.input, &mut sent).await?;
        let (input, output) = (Span::from(&sent), WritableSpan::from(&mut received[..]));
        self.network.all_to_all_v(Call { input, output, ..call }, layout).await?;
        for range in &layout.output {
            store(self.local, &received[range.clone()], call.output.part(range.clone())).await?;
        }
        Ok(())
    }
}
