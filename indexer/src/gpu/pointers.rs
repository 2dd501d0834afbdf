//! The addresses of one run's tensors on a GPU.

use crate::error::require;
use crate::{Indexer, Result};

macro_rules! pointers {
    ($($(#[$doc:meta])* $name:ident: $alignment:literal,)*) => {
        /// Where the tensors of one [run](crate::Gpu::run_raw) are, as a `CUdeviceptr` or PyTorch's
        /// `data_ptr()` gives it. Each is aligned to its elements, and `q` and `k` to 16 bytes.
        #[derive(Clone, Copy, Debug, Default)]
        #[repr(C)]
        pub struct GpuPointers {
            $($name: u64,)*
        }

        impl GpuPointers {
            $(
                $(#[$doc])*
                #[must_use]
                pub fn $name(self, address: u64) -> Self {
                    Self { $name: address, ..self }
                }
            )*

            pub(crate) fn check(&self, indexer: &Indexer) -> Result<()> {
                $(check(stringify!($name), self.$name, $alignment)?;)*
                indexer.check_values_given(self.sparse_values != 0)
            }
        }
    };
}

// In the order of the kernels' `Arguments`.
pointers! {
    /// The queries.
    q: 16,
    /// The keys. In vLLM's cache, its start.
    k: 16,
    /// The weights.
    w: 4,
    /// The queries' scales.
    q_descale: 4,
    /// The keys' scales. In vLLM's cache, 128 bytes for each key of a page after its start.
    k_descale: 4,
    /// The output of `i32` positions.
    sparse_indices: 4,
    /// The output of bf16 scores. Exactly when [`Indexer::return_value`] is set.
    sparse_values: 2,
}

impl GpuPointers {
    /// No addresses yet.
    pub fn new() -> Self {
        Self::default()
    }
}

fn check(name: &str, address: u64, alignment: u64) -> Result<()> {
    require!(address != 0 || name == "sparse_values", Missing, name, "has no address on the GPU");
    let is_aligned = address.is_multiple_of(alignment);
    require!(is_aligned, Value, name, "is at {address:#x}, expected a multiple of {alignment}");
    Ok(())
}
