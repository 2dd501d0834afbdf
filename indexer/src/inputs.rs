//! The operator's input tensors, by name.

use crate::error::{fault, require};
use crate::{DType, HEAD_DIM, Result, Tensor, spelling};

macro_rules! inputs {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// The tensors of one call.
        ///
        /// In the shapes, `Q` and `K` stand for the leading axes of queries and keys (see
        /// [`Layout`](crate::Layout)), `H` for the heads of a query and `B` for the sequences.
        #[derive(Clone, Copy, Debug, Default)]
        pub struct Inputs<'a> {
            $(pub(crate) $name: Option<Tensor<'a>>,)*
        }

        impl<'a> Inputs<'a> {
            $(
                $(#[$doc])*
                #[must_use]
                pub fn $name(self, tensor: Tensor<'a>) -> Self {
                    Self { $name: Some(tensor), ..self }
                }
            )*

            /// Sets the input that is called `name`, for callers that read names from a file.
            pub fn set(&mut self, name: &str, tensor: Tensor<'a>) -> Result<()> {
                match name {
                    $(stringify!($name) => self.$name = Some(tensor),)*
                    _ => {
                        let known = [$(stringify!($name)),*];
                        return Err(match spelling::meant_input(name, &known) {
                            Some(meant) => fault!(Unexpected, name, "is not an input; rename it to {meant}"),
                            None => fault!(Unexpected, name, "is not an input; those are {}", known.join(", ")),
                        });
                    }
                }
                Ok(())
            }
        }
    };
}

inputs! {
    /// The queries, `[Q, H, 128]`; in MXFP4, `[Q, H, 64]`. Required.
    q,
    /// The keys, `[K, 1, 128]`; in MXFP4, `[K, 1, 64]`. Required.
    k,
    /// The weight of each head, `[Q, H]`. Required.
    w,
    /// The queries' scales: `[Q, H]`; in the MX modes `[Q, H, 2, 2]`; in HiFloat8 `[1]`. Required.
    q_descale,
    /// The keys' scales: `[K, 1]`; in the MX modes `[K, 1, 2, 2]`; in HiFloat8 `[1]`. Required.
    k_descale,
    /// Where each sequence's queries start, and the last one's end: `[B + 1]`. Exactly when packed.
    cu_seqlens_q,
    /// Where each sequence's keys start, and the last one's end: `[B + 1]`. Exactly when packed.
    cu_seqlens_k,
    /// How many queries each sequence uses, `[B]`. By default, all that it has room for.
    seqused_q,
    /// How many keys each sequence uses, `[B]`. Required when paged.
    seqused_k,
    /// The tokens after each sequence's last compressed key, `[B]`. Required under the causal mask
    /// when `cmp_ratio` is above 1.
    cmp_residual_k,
    /// The page numbers of each sequence, `[B, M]`. Exactly when paged.
    block_table,
    /// A number to add to each row's indices, `[Q, 1]`.
    output_idx_offset,
}

impl<'a> Inputs<'a> {
    /// No tensors yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets `k` and `k_descale` to the FP8 cache of DeepGEMM and vLLM, which is read in place. Each
    /// of its pages is `page_size` keys followed by as many f32 scales.
    pub fn fp8_cache(self, cache: &'a [u8], page_size: usize) -> Result<Self> {
        let stride = page_size.saturating_mul(HEAD_DIM + DType::F32.bytes());
        require!(
            !cache.is_empty() && cache.len().is_multiple_of(stride),
            Shape,
            "k",
            "holds {} bytes, expected whole pages of {page_size} keys and scales ({stride} bytes)",
            cache.len()
        );
        let pages = cache.len() / stride;
        let keys = Tensor::e4m3(&[pages, page_size, 1, HEAD_DIM], cache);
        let scales =
            Tensor::new(DType::F32, &[pages, page_size, 1], &cache[page_size * HEAD_DIM..]);
        Ok(self.k(keys.page_stride(stride)).k_descale(scales.page_stride(stride)))
    }
}

/// A tensor that is needed `when`, such as `"when layout_q is TND"`.
pub(crate) fn required<'a>(
    tensor: Option<Tensor<'a>>,
    name: &str,
    when: &str,
) -> Result<Tensor<'a>> {
    tensor.ok_or_else(|| fault!(Missing, name, "is missing, and is required {when}"))
}

/// A tensor that is required if `is_wanted`, and refused otherwise. `when` states that condition.
pub(crate) fn exactly_when<'a>(
    is_wanted: bool,
    tensor: Option<Tensor<'a>>,
    name: &str,
    when: &str,
) -> Result<Option<Tensor<'a>>> {
    if is_wanted {
        return required(tensor, name, when).map(Some);
    }
    require!(tensor.is_none(), Unexpected, name, "is given, but is expected only {when}");
    Ok(None)
}
