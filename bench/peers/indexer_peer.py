"""Times the FP8 lightning indexer, scores and top-k, in PyTorch. Prints one line of JSON.

On the CPU, PyTorch is given the faster of bf16 and f32 matmul, and the fastest of three key tile
sizes. `median_us` is the median of 7 runs.

On a GPU, it is given the fastest of bf16 and FP8 matmul, eager and compiled, each in a CUDA graph.
A step runs 8 layers, each with tensors of its own, and then waits. `median_us` is a layer's share
of the median step.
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
LAYERS, STEPS = 8, 51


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


def select_on_gpu(
    q: torch.Tensor,
    k: torch.Tensor,
    w: torch.Tensor,
    q_descale: torch.Tensor,
    k_descale: torch.Tensor,
    matmul: str,
) -> object:
    """Under the causal mask. Both matmuls round to bf16, which rucx may not."""
    queries, keys, heads = len(q), len(k), q.flatten(0, 1)
    if matmul == "fp8":
        one = torch.ones((), device=q.device)
        dots = torch._scaled_mm(heads, k.T, one, one, out_dtype=torch.bfloat16)
    else:
        dots = heads.bfloat16() @ k.bfloat16().T
    rectified, weights = dots.view(queries, HEADS, keys).relu_(), w * q_descale
    if torch.compiler.is_compiling():  # This form is fused into one pass.
        scores = (weights.unsqueeze(2) * rectified).sum(1)
    else:
        scores = (weights.bfloat16().unsqueeze(1) @ rectified)[:, 0]
    scores = (scores * k_descale).bfloat16()
    if queries > 1:
        positions = torch.arange(keys, device=q.device)
        scores.masked_fill_(positions > positions[-queries:, None], -torch.inf)
    return scores.topk(TOPK)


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


def random_inputs(case: str, widened: torch.dtype | None) -> list[torch.Tensor]:
    """q, k, w, q_descale and k_descale."""
    queries, keys = SHAPES[case]
    q, k = random_fp8(queries, HEADS), random_fp8(keys)
    scales = [torch.rand(queries, HEADS) / 64, torch.rand(keys) / 64]
    return [q, k.to(widened or k.dtype), torch.randn(queries, HEADS), *scales]


def time_on_cpu(case: str, is_widened: bool) -> dict[str, object]:
    dtype = min(torch.float32, torch.bfloat16, key=matmul_seconds)
    q, k, w, q_descale, k_descale = random_inputs(case, dtype if is_widened else None)

    def seconds(tile: int, runs: int) -> list[float]:
        call = partial(select, q, k, w, q_descale, k_descale, dtype, tile)
        return sorted_seconds(call, runs)

    trials = 1 if len(q) > 1 else 3
    tile = min(KEY_TILES, key=lambda tile: seconds(tile, trials)[0])
    median_us = round(1e6 * seconds(tile, 7)[3])
    return {"matmul": str(dtype), "tile": tile, "median_us": median_us}


def time_on_gpu(case: str, is_widened: bool, compiles: bool) -> dict[str, object]:
    with torch.device("cuda"):
        widened = torch.bfloat16 if is_widened else None
        layers = [random_inputs(case, widened) for _ in range(LAYERS)]

    def layer_us(function: Callable[..., object], matmul: str) -> float:
        function(*layers[0], matmul)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for layer in layers:
                function(*layer, matmul)

        def step() -> None:
            graph.replay()
            torch.cuda.synchronize()

        return round(1e6 * sorted_seconds(step, STEPS)[STEPS // 2] / LAYERS, 1)

    functions: dict[str, Callable[..., object]] = {"eager": select_on_gpu}
    if compiles:
        functions["compiled"] = torch.compile(select_on_gpu, dynamic=False)
    medians = {
        f"{name} {matmul}": layer_us(function, matmul)
        for name, function in functions.items()
        for matmul in (["bf16"] if is_widened else ["bf16", "fp8"])
    }
    best = min(medians, key=medians.__getitem__)
    return {
        "gpu": torch.cuda.get_device_name(),
        "formulations": medians,
        "best": best,
        "median_us": medians[best],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=SHAPES)
    parser.add_argument("keys_from", choices=("fp8", "widened"))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--no-compile", action="store_true", help="on a GPU, skip torch.compile"
    )
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    is_widened = args.keys_from == "widened"
    if args.device == "cuda":
        result = time_on_gpu(args.case, is_widened, not args.no_compile)
    else:
        result = time_on_cpu(args.case, is_widened)
    print(json.dumps(vars(args) | {"peer": f"PyTorch {torch.__version__}"} | result))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
