"""The indexer, against a plain computation in torch."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import rucx

BATCH, QUERIES, HEADS, KEYS, TOPK, PAGE = 2, 3, 4, 64, 8, 16
E4M3 = torch.float8_e4m3fn


@pytest.fixture
def inputs():
    """Whole numbers and powers of two, so that every sum is exact."""
    generator = torch.Generator().manual_seed(1)

    def draw(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator).float()

    return {
        "q": draw(-3, 4, BATCH, QUERIES, HEADS, 128).to(E4M3),
        "k": draw(-3, 4, BATCH, KEYS, 1, 128).to(E4M3),
        "w": draw(1, 4, BATCH, QUERIES, HEADS),
        "q_descale": 2 ** draw(-1, 2, BATCH, QUERIES, HEADS),
        "k_descale": 2 ** draw(-1, 2, BATCH, KEYS, 1),
    }


def reference(q, k, w, q_descale, k_descale, lengths=(KEYS, KEYS), causal=False):
    dots = torch.einsum("bqhd,bkd->bqhk", q.float(), k.float()[:, :, 0]).relu()
    scores = torch.einsum("bqhk,bqh->bqk", dots, w * q_descale) * k_descale.mT
    seen = torch.tensor(lengths)[:, None] - causal * torch.arange(QUERIES).flip(0)
    scores[torch.arange(KEYS) >= seen[..., None]] = -torch.inf
    values, indices = scores.bfloat16().sort(descending=True, stable=True)
    indices[values == -torch.inf] = -1
    return indices[:, :, None, :TOPK].int(), values[:, :, None, :TOPK]


def assert_same(selection, expected):
    torch.testing.assert_close(tuple(selection), expected, rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 3])
def test_tensors_give_tensors(inputs, threads):
    indexer = rucx.Indexer(topk=TOPK, mask_mode=3, return_value=True, threads=threads)
    selection = indexer.select(**inputs, seqused_k=torch.tensor([KEYS, 6]))
    assert_same(selection, reference(**inputs, lengths=(KEYS, 6), causal=True))


@pytest.mark.parametrize("fp8", [np.uint8, ml_dtypes.float8_e4m3fn])
def test_arrays_give_arrays(inputs, fp8):
    def to_numpy(tensor):
        is_fp8 = tensor.dtype == E4M3
        return tensor.view(torch.uint8).numpy().view(fp8) if is_fp8 else tensor.numpy()

    arrays = {name: to_numpy(tensor) for name, tensor in inputs.items()}
    indices, values = rucx.Indexer(topk=TOPK, return_value=True).select(**arrays)
    expected = reference(**inputs)
    np.testing.assert_array_equal(indices, expected[0].numpy(), strict=True)
    np.testing.assert_array_equal(values, expected[1].float().numpy(), strict=True)
    assert rucx.Indexer(topk=TOPK).select(**arrays).values is None


def test_a_paged_cache_is_read_whole_or_through_views(inputs):
    pages = BATCH * KEYS // PAGE
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(2))
    cache = torch.zeros(pages, PAGE * 132, dtype=torch.uint8)
    k = cache[:, : PAGE * 128].view(E4M3).view(pages, PAGE, 1, 128)
    k_descale = cache[:, PAGE * 128 :].view(torch.float32).view(pages, PAGE, 1)
    k.view(torch.uint8)[table] = inputs["k"].view(torch.uint8).view(k.shape)
    k_descale[table] = inputs["k_descale"].view(k_descale.shape)

    indexer = rucx.Indexer(topk=TOPK, layout_k="PA_BBND", return_value=True)
    strided_table = table.view(BATCH, -1).T.contiguous().T
    paged = inputs | {"block_table": strided_table, "seqused_k": [KEYS, 40]}
    for keys in [
        {"k": k, "k_descale": k_descale},
        {"k": cache.view(pages, PAGE, 132), "k_descale": None},
        {"k": cache.view(pages, PAGE, 1, 132), "k_descale": None},
    ]:
        assert_same(
            indexer.select(**paged | keys), reference(**inputs, lengths=(KEYS, 40))
        )


def test_packed_sequences_and_offsets(inputs):
    packed = {name: tensor.flatten(0, 1) for name, tensor in inputs.items()}
    selection = rucx.Indexer(topk=TOPK, layout_q="TND").select(
        **packed,
        cu_seqlens_q=[0, QUERIES, 2 * QUERIES],
        cu_seqlens_k=np.array([0, KEYS, 2 * KEYS], np.uint16),
        output_idx_offset=np.full((BATCH * QUERIES, 1), 100),
    )
    assert torch.equal(selection.indices, reference(**inputs)[0].flatten(0, 1) + 100)


def test_each_quantisation_takes_its_types():
    """The second of two keys is the first times two."""

    def filled(dtype, shape, values):
        rows = [np.full(shape, value, dtype) for value in values]
        return np.stack(rows)[None]

    one, scale_of_one = np.ones((1, 1, 1), np.float32), 127
    per_key = np.ones((1, 2, 1), np.float16)
    block_scales = (
        filled(np.uint8, (1, 2, 2), [scale_of_one]),
        torch.ones(1, 2, 1, 2, 2).to(torch.float8_e8m0fnu),
    )
    for mode, dtype, width, (single, double), w, scales, best in [
        (2, np.int8, 128, (1, 2), one.astype("f2"), (per_key[:, :1], per_key), 0.25),
        (3, np.uint8, 128, (0x38, 0x40), one, block_scales, 256),
        (4, np.uint8, 128, (0x08, 0x10), one, (one[0, 0], one[0, 0]), 256),
        (5, np.uint8, 64, (0x22, 0x44), one, block_scales, 256),
    ]:
        indices, values = rucx.Indexer(
            topk=2, quant_mode=mode, return_value=True
        ).select(
            q=filled(dtype, (1, width), [single]),
            k=filled(dtype, (1, width), [single, double]),
            w=w,
            q_descale=scales[0],
            k_descale=scales[1],
        )
        assert (*indices.flat, *values.flat) == (1, 0, best, best / 2), mode


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("q", lambda q: q.bfloat16(), "q has dtype torch.bfloat16, expected F8_E4M3"),
        ("q", lambda q: q.view(torch.float8_e5m2), "float8_e5m2, expected F8_E4M3"),
        ("q", lambda q: q[0], "q has shape"),
        ("q", lambda q: q[:0], "q has shape"),
        ("k", lambda k: k[:, ::2], "k is not contiguous"),
        ("w", lambda w: w.half(), "w has dtype F16, expected F32"),
        ("k_descale", lambda _: None, "k_descale is missing"),
        ("seqused_k", lambda _: [KEYS, KEYS + 1], "seqused_k is 65"),
        ("seqused_k", lambda _: [KEYS, 2**32], "seqused_k holds 4294967296"),
    ],
)
def test_a_wrong_input_is_named(inputs, name, change, cause):
    with pytest.raises(rucx.InvalidArgumentError, match=cause):
        rucx.Indexer().select(**inputs | {name: change(inputs.get(name))})


@pytest.mark.parametrize("wrong", [{"topk": 0}, {"mask_mode": 1}, {"layout_q": "BNSD"}])
def test_a_wrong_attribute_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        rucx.Indexer(**wrong)


def test_threads_share_an_indexer(inputs):
    indexer = rucx.Indexer(topk=TOPK, return_value=True, threads=2)
    with ThreadPoolExecutor(4) as threads:
        for selection in threads.map(lambda _: indexer.select(**inputs), range(16)):
            assert_same(selection, reference(**inputs))
