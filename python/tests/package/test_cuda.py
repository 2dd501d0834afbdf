"""GPU memory by DLPack, on the stand-in for the CUDA driver.

The stand-in's memory faults on the CPU, and its queued work runs only when it is waited for.
"""

import subprocess
from pathlib import Path

import pytest
from support import run_script

PROGRAM = """
import ctypes as C, sys, rucx

cuda = C.CDLL("libcuda.so.1")

def call(name, *arguments):
    assert getattr(cuda, name)(*arguments) == 0, name

context = C.c_void_p()
call("cuInit", 0)
call("cuDevicePrimaryCtxRetain", C.byref(context), 0)
call("cuCtxSetCurrent", context)

class Managed(C.Structure):
    _fields_ = [
        ("data", C.c_uint64), ("device", C.c_int32 * 2), ("rank", C.c_int32),
        ("dtype", C.c_uint8 * 4), ("shape", C.POINTER(C.c_int64)), ("rest", C.c_uint64 * 4),
    ]

class GpuArray:
    "Bytes on the GPU. Like a real library's, its work is queued, and not waited for."

    def __init__(self, content):
        self.address, self.size = C.c_uint64(), len(content)
        call("cuMemAlloc_v2", C.byref(self.address), C.c_size_t(self.size))
        call("cuMemcpyHtoD_v2", self.address, content, C.c_size_t(self.size))
        call("cuCtxSynchronize")
        shape = C.pointer(C.c_int64(self.size))
        self.managed = Managed(self.address, (2, 0), 1, (1, 8, 1, 0), shape)
        arrays.append(self)

    def fill(self, byte):
        source = GpuArray(bytes([byte]) * self.size)
        call("cuMemcpyAsync", self.address, source.address, C.c_size_t(self.size), None)

    def read(self):
        content = C.create_string_buffer(self.size)
        call("cuMemcpyDtoH_v2", content, self.address, C.c_size_t(self.size))
        return content.raw

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        assert stream == 1
        return new_capsule(C.addressof(self.managed), NAME, None)

arrays, NAME, SIZE = [], b"dltensor", 100_000
new_capsule = C.PYFUNCTYPE(C.py_object, C.c_void_p, C.c_char_p, C.c_void_p)(
    ("PyCapsule_New", C.pythonapi)
)
source, destination = GpuArray(bytes(SIZE)), GpuArray(bytes(SIZE))

worker, far = rucx.Worker(settings={"TLS": sys.argv[1]}), rucx.Worker(progress_thread=True)
endpoint, receive = worker.connect(far.address), far.recv(1, destination)
source.fill(1)
endpoint.send(1, source).wait()
receive.wait()
assert destination.read() == bytes([1]) * SIZE

with far.expose(destination) as region:
    source.fill(2)
    endpoint.put(source, region.key).wait()
assert destination.read() == bytes([2]) * SIZE

engine, peer = (rucx.Engine("127.0.0.1:0", protocols=sys.argv[1]) for _ in range(2))
with engine, peer, engine.register(source) as local, peer.register(destination, "cache"):
    engine.connect(peer.name)
    remote = engine.find_memory(peer.name, "cache").wait()
    source.fill(3)
    engine.write(local, 0, remote, 1, SIZE - 1).wait()
assert destination.read() == bytes([2]) + bytes([3]) * (SIZE - 1)

try:
    rucx.Indexer().select(q=source, k=source, w=source, q_descale=source)
except rucx.UnsupportedError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def stand_in():
    script = Path(__file__).parents[3] / "testing/cuda-stand-in/folder.sh"
    return subprocess.check_output([script], text=True).strip()


def test_gpu_memory_moves_after_the_work_that_was_queued(
    stand_in, transport, monkeypatch
):
    monkeypatch.setenv("LD_LIBRARY_PATH", stand_in)
    monkeypatch.setenv("CUDA_STAND_IN", "abort")
    assert run_script(PROGRAM, transport).startswith("q is on a GPU")
