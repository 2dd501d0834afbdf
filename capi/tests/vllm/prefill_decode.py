"""Has one vLLM engine prefill a prompt, and another decode from its KV cache, read by NIXL.

Usage: prefill_decode.py MODEL. The text must be that of the first engine alone.
"""

import multiprocessing
import os
import sys
from multiprocessing.connection import Connection

PROMPT = " ".join(f"The square of {n} is {n * n}." for n in range(1, 31))
NEW_TOKENS = 12


def engine(side_channel_port: int):
    os.environ.update(
        VLLM_NIXL_SIDE_CHANNEL_PORT=str(side_channel_port),
        VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_DO_NOT_TRACK="1",
        # One process and one thread for each engine.
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        OMP_NUM_THREADS="1",
    )
    # After conda-forge's torch, this import crashes, on UCX too.
    import nixl_cu12._api  # noqa: F401
    from vllm import LLM
    from vllm.config import KVTransferConfig

    transfer = KVTransferConfig(
        kv_connector="NixlConnector", kv_role="kv_both", kv_buffer_device="cpu"
    )
    return LLM(
        sys.argv[1],
        dtype="float32",
        max_model_len=1024,
        kv_cache_memory_bytes=128 << 20,
        enforce_eager=True,
        enable_prefix_caching=False,
        kv_transfer_config=transfer,
    )


def generate(llm, tokens: int, transfer: dict | None = None):
    from vllm import SamplingParams

    extra = {"kv_transfer_params": transfer} if transfer else None
    sampling = SamplingParams(temperature=0, max_tokens=tokens, extra_args=extra)
    return llm.generate(PROMPT, sampling, use_tqdm=False)[0]


def prefill(link: Connection) -> None:
    llm = engine(5601)
    alone = generate(llm, NEW_TOKENS).outputs[0].text
    # The blocks are kept for a limited time, so they are made once the decoder is up.
    link.recv()
    link.send((alone, generate(llm, 1, {"do_remote_decode": True}).kv_transfer_params))
    link.recv()
    llm.llm_engine.engine_core.shutdown()


def main() -> None:
    processes = multiprocessing.get_context("spawn")
    link, theirs = processes.Pipe()
    other = processes.Process(target=prefill, args=(theirs,), daemon=True)
    other.start()
    theirs.close()

    llm = engine(5602)
    link.send("ready")
    alone, blocks = link.recv()
    # With this, the result would count the other engine's cached tokens instead.
    blocks.pop("remote_prefill_cached_tokens", None)
    result = generate(llm, NEW_TOKENS, blocks)
    text, fetched = result.outputs[0].text, result.num_cached_tokens
    print(f"decoded {text!r} from {fetched} fetched tokens", flush=True)
    assert fetched >= len(result.prompt_token_ids) - 1, "the decoder prefilled itself"
    assert text and text == alone, f"one engine gives {alone!r}"
    llm.llm_engine.engine_core.shutdown()
    link.send("done")
    other.join()
    assert other.exitcode == 0, f"the prefill engine ended with {other.exitcode}"


if __name__ == "__main__":
    main()
