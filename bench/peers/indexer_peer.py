"""Times the FP8 lightning indexer, scores and top-k, in PyTorch on the CPU.

PyTorch is given the faster of bf16 and f32 matmul, and the fastest of three key tile sizes.
Prints one line of JSON, in which `median_us` is the median of 7 runs.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial

import torch

HEADS, HEAD_DIM, TOPK = 64, 128, 2048
QUERIES_AT_ONCE = 16
KEY_TILES = (512, 2048, 8192)
SHAPES = {"decode": (1, 131072), "prefill": (256, 8192)}


def select(
    q: torch.Tensor,
    k: torch.Tensor,
    w: torch.Tensor,
    q_descale: torch.Tensor,
    k_descale: torch.Tensor,
    dtype: torch.dtype,
    tile: int,
) -> object:
    """Under the causal mask. `k` is FP8, or already `dtype`."""
    queries, keys = len(q), len(k)
    q, weights = q.to(dtype), (w * q_descale).to(dtype).unsqueeze(1)
    scores = torch.empty(queries, keys)
    for key in range(0, keys, tile):
        widened = k[key : key + tile].to(dtype).T
        for query in range(0, queries, QUERIES_AT_ONCE):
            rows = slice(query, query + QUERIES_AT_ONCE)
            rectified = (q[rows] @ widened).relu_()
            scores[rows, key : key + tile] = (weights[rows] @ rectified)[:, 0]
    scores *= k_descale
    hidden = torch.ones(queries, queries, dtype=torch.bool).triu(1)
    scores[:, keys - queries :].masked_fill_(hidden, -torch.inf)
    return scores.bfloat16().topk(TOPK)


def sorted_seconds(call: Callable[[], object], runs: int) -> list[float]:
    call()
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return sorted(seconds)


def matmul_seconds(dtype: torch.dtype) -> float:
    a, b = (torch.randn(1024, HEAD_DIM).to(dtype) for _ in range(2))
    return sorted_seconds(lambda: a @ b.T, 5)[0]


def random_fp8(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, HEAD_DIM).mul(64).to(torch.float8_e4m3fn)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=SHAPES)
    parser.add_argument("keys_from", choices=("fp8", "widened"))
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    dtype = min(torch.float32, torch.bfloat16, key=matmul_seconds)
    queries, keys = SHAPES[args.case]
    q, k = random_fp8(queries, HEADS), random_fp8(keys)
    if args.keys_from == "widened":
        k = k.to(dtype)
    w = torch.randn(queries, HEADS)
    q_descale, k_descale = torch.rand(queries, HEADS) / 64, torch.rand(keys) / 64

    def seconds(tile: int, runs: int) -> list[float]:
        call = partial(select, q, k, w, q_descale, k_descale, dtype, tile)
        return sorted_seconds(call, runs)

    trials = 1 if queries > 1 else 3
    tile = min(KEY_TILES, key=lambda tile: seconds(tile, trials)[0])
    result = {
        "peer": f"PyTorch {torch.__version__}",
        "matmul": str(dtype),
        "tile": tile,
        "median_us": round(1e6 * seconds(tile, 7)[3]),
    }
    print(json.dumps(vars(args) | result))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
