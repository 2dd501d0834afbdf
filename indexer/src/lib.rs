//! The quantised lightning indexer of DeepSeek-style sparse attention, on the CPU or a GPU.
//!
//! For each query token it scores the keys that the token may see and returns the positions of the
//! best `topk`. The contract is that of CANN's `QuantLightningIndexerV2`. On the CPU, scoring and
//! selection are fused, so no score matrix exists, and the result does not depend on the number of
//! threads. With the default feature `cuda`, a `Gpu` runs the FP8 mode on tensor cores.
//!
//! ```
//! use rucx_indexer::{Indexer, Inputs, Tensor, Workspace};
//!
//! // One query of one head, all ones, and three keys: all 1, all 4 and all 2.
//! let q = [0x38; 128];
//! let k = [[0x38; 128], [0x48; 128], [0x40; 128]];
//! let inputs = Inputs::new()
//!     .q(Tensor::e4m3(&[1, 1, 1, 128], &q))
//!     .k(Tensor::e4m3(&[1, 3, 1, 128], k.as_flattened()))
//!     .w(Tensor::f32(&[1, 1, 1], &[1.0]))
//!     .q_descale(Tensor::f32(&[1, 1, 1], &[1.0]))
//!     .k_descale(Tensor::f32(&[1, 3, 1], &[1.0; 3]));
//! let indexer = Indexer::new().topk(2);
//!
//! // In one call:
//! assert_eq!(indexer.select(&inputs)?.indices, [1, 2]);
//!
//! // Or planned once, and then run any number of times without allocating:
//! let plan = indexer.threads(2).plan(&inputs)?;
//! let mut workspace = Workspace::new(&plan)?;
//! let mut indices = [0; 2];
//! plan.run(&inputs, &mut workspace, &mut indices, None)?;
//! assert_eq!(indices, [1, 2]);
//! # Ok::<(), rucx_indexer::Error>(())
//! ```

mod attributes;
mod calls;
mod error;
mod formats;
#[cfg(feature = "cuda")]
mod gpu;
mod indexer;
mod inputs;
mod kernel;
mod keys;
mod lengths;
mod plan;
mod pool;
mod problem;
mod run;
mod select;
mod simd;
mod spelling;
mod tensor;
mod workspace;

#[cfg(test)]
mod tests;

pub use attributes::{Layout, Mask, QuantMode};
pub use calls::Selection;
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "cuda")]
pub use gpu::{Gpu, GpuPointers};
pub use half::{bf16, f16};
pub use indexer::Indexer;
pub use inputs::Inputs;
pub use kernel::Kernel;
pub use lengths::Sizes;
pub use plan::Plan;
pub use tensor::{DType, Tensor};
pub use workspace::Workspace;

/// Elements in a head, of a query and of a key.
pub const HEAD_DIM: usize = 128;

/// The most heads that a query may have.
const MAX_HEADS: usize = 64;
