"""torch's own CUDA tensors, between two processes that share GPU 0."""

import pytest
from support import PATIENCE, run_script, running_script

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize(
        "allocator", ["", "expandable_segments:True", "backend:cudaMallocAsync"]
    ),
]

COMMON = f"""
import sys, torch, rucx

PATIENCE, BLOCKS, SIZE = {PATIENCE}, 256, 16 << 10
numbers = torch.arange(BLOCKS * SIZE // 4, dtype=torch.int32).view(BLOCKS, -1)
"""

SERVER = """
cache = numbers.cuda()
engine = rucx.Engine("127.0.0.1:0")
with engine, engine.register(cache, "cache"), rucx.Worker().listen("127.0.0.1:0") as listener:
    print(engine.name, listener.address, flush=True)
    client = listener.accept().wait(PATIENCE)
    assert engine.next_notification().wait(PATIENCE).data == b"written"
    assert torch.equal(cache.cpu(), -numbers)
    for rows in (1, BLOCKS):
        client.recv(1, cache[:rows]).wait(PATIENCE)
        client.send(2, cache[:rows] + 1).wait(PATIENCE)
    input()
"""

CLIENT = """
name, address = sys.argv[1:]
endpoint = rucx.Worker().dial(address)
endpoint.connected().wait(PATIENCE)
order = torch.randperm(BLOCKS)
here, there = torch.arange(BLOCKS) * SIZE, order * SIZE

with torch.cuda.stream(torch.cuda.Stream()), rucx.Engine("127.0.0.1:0") as engine:
    ours = torch.zeros_like(numbers, device="cuda")
    local = engine.register(ours)
    engine.connect(name).wait(PATIENCE)
    remote = engine.find_memory(name, "cache").wait(PATIENCE)
    engine.read(local, here, remote, there, SIZE).wait(PATIENCE)
    assert torch.equal(ours.cpu(), numbers[order])

    # Each operation starts while the kernel that writes its source has not run.
    torch.cuda._sleep(50_000_000)
    ours.neg_()
    engine.write(local, here, remote, there, SIZE, notify=b"written").wait(PATIENCE)
    for rows in (1, BLOCKS):
        torch.cuda._sleep(50_000_000)
        ours.fill_(rows)
        endpoint.send(1, ours[:rows]).wait(PATIENCE)
        endpoint.recv(2, ours[:rows]).wait(PATIENCE)
        assert ours[:rows].unique().tolist() == [rows + 1]
print("done")
"""


def test_a_cache_and_messages_move_after_the_kernels_that_write_them(
    transport, allocator, monkeypatch
):
    monkeypatch.setenv("RUCX_TLS", transport)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    # Memory with no IPC handle is staged, with a warning.
    monkeypatch.setenv("RUCX_LOG_LEVEL", "error" if allocator else "warn")
    with running_script(COMMON + SERVER) as server:
        addresses = server.stdout.readline().split()
        assert run_script(COMMON + CLIENT, *addresses) == "done\n"
