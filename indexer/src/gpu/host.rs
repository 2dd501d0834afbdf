//! Selecting on a GPU from tensors in the host's memory.
#![allow(unsafe_code)]

use std::borrow::Cow;

use rucx_sys::cuda::CU_STREAM_LEGACY;
use zerocopy::IntoBytes;

use super::{Buffer, Gpu, GpuPointers, check};
use crate::keys::{Paging, Strided};
use crate::{Indexer, Inputs, Result, Selection};

impl Indexer {
    /// Checks `inputs`, [opens](Gpu::open) the GPU with this ordinal, and [selects](Gpu::select).
    pub fn select_on_gpu(&self, ordinal: u16, inputs: &Inputs<'_>) -> Result<Selection> {
        check(self, inputs)?;
        Gpu::open(ordinal)?.select(self, inputs)
    }
}

impl Gpu {
    /// [`Indexer::select`] on this GPU: copies the inputs to it, plans, runs on the default stream,
    /// and waits for the outputs. The plan replaces any earlier one.
    pub fn select(&mut self, indexer: &Indexer, inputs: &Inputs<'_>) -> Result<Selection> {
        let mut problem = check(indexer, inputs)?;
        let mut selection = Selection::zeroed(indexer, &problem)?;
        let (context, queries, keys) = (&self.context, problem.query(0), &mut problem.keys);
        let q = Buffer::copy_of(context, queries.elements)?;
        let w = Buffer::copy_of(context, queries.weights)?;
        let q_descale = Buffer::copy_of(context, queries.scales)?;
        let k = Buffer::copy_of(context, &close_gaps(&mut keys.elements, keys.paging))?;
        let k_descale = Buffer::copy_of(context, &close_gaps(&mut keys.scales, keys.paging))?;
        let indices = Buffer::new(context, selection.indices.as_bytes().len())?;
        let values = selection.values.as_ref().map(|values| Buffer::new(context, 2 * values.len()));
        let values = values.transpose()?;
        let pointers = GpuPointers::new()
            .q(q.address)
            .k(k.address)
            .w(w.address)
            .q_descale(q_descale.address)
            .k_descale(k_descale.address)
            .sparse_indices(indices.address)
            .sparse_values(values.as_ref().map_or(0, |values| values.address));
        // SAFETY: the buffers have the sizes that `check` found. Reading one waits for the stream,
        // which is done before any is dropped, also if a launch failed.
        let ran = unsafe {
            (self.plan_checked(indexer, &problem, CU_STREAM_LEGACY))
                .and_then(|()| self.run_raw(&pointers, CU_STREAM_LEGACY))
        };
        ran.and(indices.read(selection.indices.as_mut_bytes()))?;
        if let Some((buffer, values)) = values.zip(selection.values.as_mut()) {
            buffer.read(values.as_mut_bytes())?;
        }
        Ok(selection)
    }
}

/// Packs the pages without gaps, which aligns them, and changes the tensor's stride to match.
fn close_gaps<'a>(tensor: &mut Strided<'a>, paging: Option<Paging<'_>>) -> Cow<'a, [u8]> {
    let Some(paging) = paging else { return tensor.bytes.into() };
    let page_bytes = paging.page_size * tensor.key_step;
    let stride = std::mem::replace(&mut tensor.page_stride, page_bytes);
    if stride == page_bytes {
        return tensor.bytes[..paging.pages * page_bytes].into();
    }
    let pages = tensor.bytes.chunks(stride).take(paging.pages);
    Vec::from_iter(pages.map(|page| &page[..page_bytes])).concat().into()
}
