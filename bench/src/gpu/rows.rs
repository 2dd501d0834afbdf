//! What is measured, and the targets.

use serde::{Deserialize, Serialize};

use crate::memory::Place::{self, Allocated, Gpu, Heap, Pinned};
use crate::shape::Shape;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Row {
    pub(crate) name: String,
    pub(crate) call: Call,
    /// The origin's memory, and the target's.
    pub(crate) places: [Place; 2],
    pub(crate) shape: Shape,
    /// The least speed, as a multiple of the reference's.
    pub(crate) target_ratio: Option<f64>,
    pub(crate) is_tcp: bool,
    pub(crate) is_quick: bool,
}

/// What the origin calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Call {
    /// The engine's write of a batch.
    Write,
    /// The engine's read of a batch.
    Read,
    /// A tagged send, until the receiver has acknowledged it.
    Send,
    /// A tagged send that is sent back. Half of the time counts.
    PingPong,
    /// A put for each piece, and one flush.
    Put,
    /// A get for each piece, and one flush.
    Get,
    /// `Device::kind_of` on host memory, with no second process.
    KindOf,
}

impl Row {
    pub(crate) fn is_read(&self) -> bool {
        matches!(self.call, Call::Read | Call::Get)
    }

    pub(crate) fn has_bandwidth(&self) -> bool {
        !matches!(self.call, Call::PingPong | Call::KindOf)
    }
}

/// Every row. Those whose target never touches CUDA are together, so that they share a process.
pub(crate) fn all(is_quick: bool) -> Vec<Row> {
    use Call::*;
    let scale = if is_quick { 64 } else { 1 };
    let one = |item| Shape { item, batch: 1, items: [1, 1] };
    let bulk = one((256 << 20) / scale);
    let blocks = Shape { item: 16 << 10, batch: 512 / scale, items: [1024 / scale; 2] };
    let table = Shape { item: 656, batch: 2048 / scale, items: [2048 / scale, 131_072 / scale] };
    let rows = [
        ("gpu_to_allocated_xfer_write", Write, [Gpu, Allocated], bulk, Some(0.8)),
        ("gpu_to_allocated_ucp_put", Put, [Gpu, Allocated], bulk, Some(0.8)),
        ("gpu_to_allocated_ucp_send", Send, [Gpu, Allocated], bulk, Some(0.8)),
        ("gpu_to_heap_xfer_write", Write, [Gpu, Heap], bulk, Some(0.8)),
        ("gpu_to_heap_ucp_put", Put, [Gpu, Heap], bulk, Some(0.8)),
        ("gpu_to_pinned_xfer_write", Write, [Gpu, Pinned], bulk, Some(0.8)),
        ("gpu_to_pinned_ucp_put", Put, [Gpu, Pinned], bulk, Some(0.8)),
        ("allocated_to_gpu_xfer_write", Write, [Allocated, Gpu], bulk, None),
        ("allocated_to_gpu_ucp_put", Put, [Allocated, Gpu], bulk, None),
        ("bulk_xfer_write", Write, [Gpu, Gpu], bulk, Some(0.9)),
        ("bulk_xfer_read", Read, [Gpu, Gpu], bulk, Some(0.9)),
        ("bulk_ucp_send", Send, [Gpu, Gpu], bulk, Some(0.9)),
        ("bulk_ucp_put", Put, [Gpu, Gpu], bulk, Some(0.9)),
        ("bulk_ucp_get", Get, [Gpu, Gpu], bulk, Some(0.9)),
        ("xfer_blocks", Write, [Gpu, Gpu], blocks, Some(3.0)),
        ("xfer_rows", Read, [Gpu, Gpu], table, Some(3.0)),
        ("blocks_ucp_puts", Put, [Gpu, Gpu], blocks, None),
        ("blocks_ucp_gets", Get, [Gpu, Gpu], blocks, None),
        ("tcp_xfer_write", Write, [Gpu, Gpu], bulk, None),
        ("tcp_ucp_send", Send, [Gpu, Gpu], bulk, None),
        ("latency_8", PingPong, [Gpu, Gpu], one(8), None),
        ("latency_64k", PingPong, [Gpu, Gpu], one(64 << 10), None),
        ("kind_of_host_pointer", KindOf, [Gpu, Gpu], one(8), None),
    ];
    let row = |(name, call, places, shape, target_ratio): (&str, _, _, _, _)| {
        let is_tcp = name.starts_with("tcp_");
        Row { name: name.into(), call, places, shape, target_ratio, is_tcp, is_quick }
    };
    rows.into_iter().map(row).collect()
}
