//! Models of rucx's kernels: what each does to memory, in Rust. A model shows that a kernel is
//! launched correctly, and says nothing about the kernel's own code.

mod copy;
mod jobs;

use crate::backing::Bytes;
use crate::memory::{Memory, Owner};

pub(crate) type Model = fn(&Launch, &Gpu<'_>) -> Result<(), Fault>;

/// A name that ends in `*` stands for all that begin so.
const MODELS: &[(&str, Model)] =
    &[("rucx_copy", copy::run), ("rucx_run", jobs::run), ("rucx_serve", jobs::serve)];

pub(crate) fn find(kernel: &str) -> Option<Model> {
    let matches = |name: &str| match name.strip_suffix('*') {
        Some(prefix) => kernel.starts_with(prefix),
        None => kernel == name,
    };
    MODELS.iter().find(|(name, _)| matches(name)).map(|&(_, model)| model)
}

/// Why a kernel stopped. Its context then fails every call.
#[derive(Debug)]
pub(crate) struct Fault(pub(crate) String);

#[derive(Debug)]
pub(crate) struct Launch {
    pub(crate) name: String,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    /// Each as long as the PTX declares it.
    pub(crate) arguments: Vec<Vec<u8>>,
}

impl Launch {
    /// An argument's bytes, for `from_ne_bytes`.
    pub(crate) fn argument<const N: usize>(&self, index: usize) -> Result<[u8; N], Fault> {
        let bytes = self.arguments.get(index).and_then(|bytes| bytes.as_slice().try_into().ok());
        bytes.ok_or_else(|| Fault(format!("the PTX has no parameter {index} of {N} bytes")))
    }
}

/// The memory that a kernel of one context can reach.
#[derive(Debug)]
pub(crate) struct Gpu<'a> {
    memory: &'a Memory,
    owner: Owner,
}

impl<'a> Gpu<'a> {
    pub(crate) fn new(memory: &'a Memory, owner: Owner) -> Self {
        Self { memory, owner }
    }

    /// A range within one allocation, for the model to use before it returns.
    #[allow(unsafe_code)]
    pub(crate) fn bytes(&self, address: u64, len: u64) -> Result<Bytes, Fault> {
        let found = self.memory.find(address).filter(|found| found.is_reachable_from(self.owner));
        // SAFETY: a model keeps nothing, and no allocation is removed while it runs.
        let bytes = found.and_then(|found| unsafe { found.bytes(address, len) });
        bytes.ok_or_else(|| {
            Fault(format!("GPU {} cannot reach {len} bytes at {address:#x}", self.owner.device))
        })
    }
}
