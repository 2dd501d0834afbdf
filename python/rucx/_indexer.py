"""The lightning indexer of DeepSeek-style sparse attention, on NumPy arrays and torch tensors."""

import sys
from typing import Any, Literal, NamedTuple

from rucx._native import IndexerCore


class Selection(NamedTuple):
    """The outputs of an indexer: torch tensors if `q` was one, and otherwise NumPy arrays.

    Both have the shape of `q`, with `[1, topk]` in place of its last two axes.
    """

    indices: Any
    """For each query the positions of its best keys, best first, and then -1. They are int32."""
    values: Any
    """Their scores if `return_value` was set, or None: bfloat16, which NumPy gets as float32."""


class Indexer:
    """Scores the keys that each query may see, and keeps the best `topk`. It runs on the CPU.

    The attributes are those of CANN's QuantLightningIndexerV2:

    - `quant_mode`: 1 FP8, 2 INT8, 3 MXFP8, 4 HiFloat8 or 5 MXFP4.
    - `mask_mode`: 0 for none, or 3 for the causal mask.
    - `cmp_ratio`: the tokens that one key stands for.
    - `layout_q`: "BSND" is padded and "TND" is packed.
    - `layout_k`: the same as `layout_q`, which is the default, or "PA_BBND" for paged keys.
    - `return_value`: whether to return the scores too.

    Each call uses `threads` threads, the caller's among them. Any thread may call an indexer.
    """

    def __init__(
        self,
        *,
        topk: int = 2048,
        quant_mode: int = 1,
        mask_mode: int = 0,
        cmp_ratio: int = 1,
        layout_q: Literal["BSND", "TND"] = "BSND",
        layout_k: Literal["BSND", "TND", "PA_BBND"] | None = None,
        return_value: bool = False,
        threads: int = 1,
    ) -> None:
        attributes = {
            "topk": topk,
            "quant_mode": quant_mode,
            "mask_mode": mask_mode,
            "cmp_ratio": cmp_ratio,
            "layout_q": layout_q,
            "layout_k": layout_k or layout_q,
            "return_value": int(return_value),
        }
        texts = [(name, str(value)) for name, value in attributes.items()]
        self._core = IndexerCore(texts, threads)
        self._topk = int(topk)
        self._returns_values = return_value

    def select(
        self,
        *,
        q: Any,
        k: Any,
        w: Any,
        q_descale: Any,
        k_descale: Any = None,
        cu_seqlens_q: Any = None,
        cu_seqlens_k: Any = None,
        seqused_q: Any = None,
        seqused_k: Any = None,
        cmp_residual_k: Any = None,
        block_table: Any = None,
        output_idx_offset: Any = None,
    ) -> Selection:
        """Selects the best keys. The data is read in place, and other threads run meanwhile.

        FP8 is `float8_e4m3fn` of torch or ml_dtypes, or its bytes as `uint8`. Lengths, offsets
        and the block table may have any integer type. Paged `k` and `k_descale` may have gaps
        between their pages. Without `k_descale`, `k` is the FP8 cache of vLLM and DeepGEMM, of the
        shape `[pages, page_size, 132]`.

        A wrong input raises `InvalidArgumentError`, which names it and says what was expected.
        """
        inputs = {
            "q": q,
            "k": k,
            "w": w,
            "q_descale": q_descale,
            "k_descale": k_descale,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_k": cu_seqlens_k,
            "seqused_q": seqused_q,
            "seqused_k": seqused_k,
            "cmp_residual_k": cmp_residual_k,
            "block_table": block_table,
            "output_idx_offset": output_idx_offset,
        }
        shape = (*getattr(q, "shape", ())[:-2], 1, self._topk)
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(q, torch.Tensor):
            return self._select_tensors(torch, inputs, shape)
        return self._select_arrays(inputs, shape)

    def _select_tensors(
        self, torch: Any, inputs: dict[str, Any], shape: tuple[int, ...]
    ) -> Selection:
        def empty(dtype: Any) -> Any:
            return torch.empty(shape, dtype=dtype, device="cpu")

        indices = empty(torch.int32)
        values = empty(torch.bfloat16) if self._returns_values else None
        self._core.run(inputs, indices, values)
        return Selection(indices, values)

    def _select_arrays(
        self, inputs: dict[str, Any], shape: tuple[int, ...]
    ) -> Selection:
        import numpy as np

        indices = np.empty(shape, np.int32)
        bits = np.empty(shape, np.uint16) if self._returns_values else None
        self._core.run(inputs, indices, bits)
        if bits is None:
            return Selection(indices, None)
        # A bfloat16 is the upper half of the same float32.
        return Selection(indices, (bits.astype(np.uint32) << 16).view(np.float32))
