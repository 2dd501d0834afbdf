//! Memory that operations use and that peers reach: buffers, regions and their keys.

mod accessor;
mod atomic;
mod buffer;
mod cache;
pub(crate) mod copy;
mod cpu;
mod dma_buf;
pub(crate) mod fence;
mod key;
mod mapping;
mod memfd;
mod operand;
mod pins;
mod plain;
mod region;
mod registry;
mod segment;
mod slice;
mod span;

pub use accessor::{Accessor, RegionBound};
pub use atomic::{AtomicOp, AtomicOps, Width};
pub use buffer::Buffer;
pub(crate) use buffer::max_allocation;
pub use cache::PageWatch;
pub(crate) use cache::{Adapter, Cache};
pub(crate) use cpu::Cpu;
pub use dma_buf::DmaBuf;
pub use key::{Access, KeyKind, RegionId, RemoteKey};
pub use mapping::Mapping;
pub use operand::{
    BorrowedPacker, BufferLayout, Operand, Packer, RecvBuffer, SendBuffer, Vectored,
};
pub(crate) use operand::{destinations, sources};
pub(crate) use pins::Pin;
pub use plain::{Plain, Scalar};
pub use region::Region;
pub(crate) use registry::Registry;
pub use registry::{RevocationObserver, Target};
pub(crate) use segment::{MaskedSegment, Segment};
pub use slice::RegionSlice;
pub use span::{HostSpan, MemoryKind, Span, SpanMut};
