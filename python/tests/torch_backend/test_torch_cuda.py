"""Collectives on device memory keep the order of streams, on the stand-in CUDA driver.

torch's CUDA runtime does not run on the stand-in, so its tensors and streams are
replaced by small classes over the driver's API. All from the group's method down is real.
The stand-in finishes work as late as it may, so a missing wait reads stale data.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import pytest
import ranks
import torch
import torch.distributed as dist

from rucx.torch import _staging

NON_BLOCKING = 1
driver = None


def call(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


def create(name, *arguments):
    call(name, byref(handle := c_void_p()), *arguments)
    return handle


class Event:
    def __init__(self, stream):
        self.handle = create("cuEventCreate", 0)
        call("cuEventRecord", self.handle, stream.handle)

    def synchronize(self):
        call("cuEventSynchronize", self.handle)


class Stream:
    def __init__(self, device, priority=0):
        self.device, self.handle = device, create("cuStreamCreate", NON_BLOCKING)
        self.cuda_stream = self.handle.value

    def record_event(self):
        return Event(self)

    def wait_stream(self, other):
        call("cuStreamWaitEvent", self.handle, Event(other).handle, 0)


class DeviceBytes:
    dtype, layout, is_cuda = torch.uint8, torch.strided, True
    is_cpu = is_sparse = False

    def __init__(self, device, count):
        self.device, self.nbytes = device, count
        self.address = create("cuMemAlloc_v2", c_size_t(count)).value
        call("cuMemsetD8_v2", c_uint64(self.address), 0, c_size_t(count))

    def fill_in(self, stream, value):
        count = c_size_t(self.nbytes)
        call("cuMemsetD8Async", c_uint64(self.address), value, count, stream.handle)

    def values(self):
        host = ctypes.create_string_buffer(self.nbytes)
        call("cuMemcpyDtoH_v2", host, c_uint64(self.address), c_size_t(self.nbytes))
        return set(host.raw)

    def data_ptr(self):
        return self.address

    def get_device(self):
        return self.device.index

    def numel(self):
        return self.nbytes

    def untyped_storage(self):
        return SimpleNamespace(data_ptr=self.data_ptr, nbytes=self.numel)

    def is_contiguous(self):
        return True

    def is_conj(self):
        return False

    is_neg = is_conj


def in_stream_order(rank, size, library):
    global driver
    driver = ctypes.CDLL(library)
    call("cuInit", 0)
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", rank))
    device = torch.device("cuda", rank)
    current = Stream(device)
    torch.cuda.Stream, torch.cuda.current_stream = Stream, lambda _: current
    torch.cuda.device = lambda _: contextlib.nullcontext()
    _staging._PLAIN_CLASSES += (DeviceBytes,)
    ranks.join(rank, size)
    world = dist.group.WORLD

    for count in (8, 1 << 20):
        for is_async in (False, True):
            data, whole = DeviceBytes(device, count), DeviceBytes(device, size * count)
            opts = dist.AllreduceOptions()
            with contextlib.suppress(AttributeError):
                opts.asyncOp = is_async
            data.fill_in(current, rank + 1)
            world.allreduce([data], opts).wait()
            assert data.values() == {3}
            data.fill_in(current, rank + 7)
            world._allgather_base(whole, data).wait()
            assert whole.values() == {7, 8}

    with pytest.raises(ValueError, match="cannot share a group"):
        dist.new_group(backend="cpu:rucx,cuda:gloo").allreduce([data])
    dist.barrier()
    if rank == 1:
        return world.abort()
    with pytest.raises(dist.DistBackendError, match="rank 1 aborted"):
        world.allreduce([data]).wait()


def test_a_collective_follows_the_current_stream_and_reports_a_failure():
    script = Path(__file__).parents[3] / "testing/cuda-stand-in/folder.sh"
    if not (script.exists() and shutil.which("cargo")):
        pytest.skip(
            "building the stand-in CUDA driver needs cargo and rucx's repository"
        )
    folder = subprocess.check_output([script], text=True).strip()
    ranks.run(2, in_stream_order, os.path.join(folder, "libcuda.so.1"), joins=False)
