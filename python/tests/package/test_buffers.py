"""What can be a buffer, and how long rucx keeps it."""

import array
import ctypes
import gc
import mmap
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from support import LARGE, PATIENCE, random_bytes, until

import rucx


class OnlyDLPack:
    def __init__(self, array):
        self.array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def read_only(array):
    array.flags.writeable = False
    return array


# Each makes a buffer of the 16 bytes that it is given, with no copy.
VIEWS = {
    "memoryview": memoryview,
    "ctypes": lambda raw: (ctypes.c_int32 * 4).from_buffer(raw),
    "ctypes scalar": lambda raw: ctypes.c_longdouble.from_buffer(raw),
    "matrix": lambda raw: np.frombuffer(raw, np.float32).reshape(2, 2),
    "0-d": lambda raw: np.frombuffer(raw, np.complex128).reshape(()),
    "axis of one": lambda raw: np.frombuffer(raw, np.int64)[None, :][::5],
    "records": lambda raw: np.frombuffer(raw, [("Odd", "i4"), ("O", "f4")]),
    "dates": lambda raw: np.frombuffer(raw, "datetime64[s]"),
    "ml_dtypes": lambda raw: np.frombuffer(raw, ml_dtypes.bfloat16),
    "DLPack": lambda raw: OnlyDLPack(np.frombuffer(raw, np.int16)),
    "old DLPack": lambda raw: OldDLPack(np.frombuffer(raw, np.int16)),
    "capsule": lambda raw: np.frombuffer(raw, np.int16).__dlpack__(),
    "tensor": lambda raw: torch.frombuffer(raw, dtype=torch.bfloat16).view(2, 4),
    "FP8 tensor": lambda raw: torch.frombuffer(raw, dtype=torch.float8_e4m3fn),
    "parameter": lambda raw: torch.nn.Parameter(
        torch.frombuffer(raw, dtype=torch.float32)
    ),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_buffer_crosses_in_place(worker, loopback, view):
    sent, received = bytearray(range(16)), bytearray(16)
    loopback.send(1, view(sent)).wait(PATIENCE)
    assert worker.recv(1, view(received)).wait(PATIENCE).nbytes == 16
    assert received == sent


@pytest.mark.parametrize(
    ("buffer", "expected"),
    [
        (array.array("h", [1, 2]), b"\1\0\2\0"),
        (torch.arange(6, dtype=torch.uint8)[2:5], b"\2\3\4"),
        (torch.tensor(True), b"\1"),
        (torch.empty(0, 3).T, b""),
        (read_only(np.ones(2, np.uint8)), b"\1\1"),
    ],
)
def test_a_buffer_is_just_its_elements(worker, loopback, buffer, expected):
    loopback.send(1, buffer).wait(PATIENCE)
    assert worker.recv_bytes(1).wait(PATIENCE).data == expected


@pytest.mark.parametrize(
    ("buffer", "expected", "cause"),
    [
        (b"bytes", ValueError, "read-only"),
        (read_only(np.zeros(2)), ValueError, "read-only"),
        (OnlyDLPack(read_only(np.zeros(2))), ValueError, "read-only"),
        (np.zeros(8)[::2], ValueError, r"not contiguous.*\[4\].*\[16\]"),
        (np.zeros(8)[::-1], ValueError, "not contiguous"),
        (np.zeros((2, 3), order="F"), ValueError, "row-major"),
        (torch.zeros(2, 3).T, ValueError, "not contiguous"),
        (torch.zeros(1).expand(4), ValueError, "not contiguous"),
        (np.array([None]), ValueError, "Python objects"),
        (np.zeros(1, [("a", "i4"), ("b", "O")]), ValueError, "Python objects"),
        (
            np.zeros(1, [("a", "datetime64[s]"), ("b", "O")]),
            ValueError,
            "Python objects",
        ),
        (np.array(["text"], np.dtypes.StringDType()), ValueError, "Python objects"),
        (torch.zeros(2, dtype=torch.complex64).conj(), ValueError, "conjugate"),
        (torch.zeros(2, dtype=torch.complex64).conj().imag, ValueError, "negated"),
        (torch.zeros(2).to_sparse(), ValueError, "cannot borrow"),
        (torch.zeros(2, device="meta"), ValueError, "cannot borrow"),
        ("text", TypeError, "buffer protocol or DLPack.* not str"),
        ([1, 2], TypeError, "not list"),
    ],
    ids=lambda part: type(part).__name__,
)
def test_an_unsuitable_buffer_is_refused_with_the_reason(
    worker, buffer, expected, cause
):
    with pytest.raises(expected, match=cause):
        worker.recv(1, buffer)


def test_a_capsule_is_taken_once(loopback):
    capsule = np.zeros(1).__dlpack__()
    loopback.send(1, capsule).wait(PATIENCE)
    with pytest.raises(ValueError, match="used already"):
        loopback.send(1, capsule)


def test_a_tensor_whose_storage_was_freed_is_refused(loopback):
    tensor = torch.zeros(1024)[8:]
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        loopback.send(1, tensor)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack, OldDLPack, torch.from_numpy])
def test_a_dropped_send_keeps_its_buffer_until_it_ends_and_no_longer(pair, wrap):
    data = random_bytes(LARGE)
    alive = weakref.ref(data)
    pair.to_far.send(1, wrap(data))
    del data
    gc.collect()
    assert alive() is not None

    received = np.zeros(LARGE, np.uint8)
    receive = pair.far.recv(1, received)
    until(lambda: not pair.near.progress() and alive() is None)
    receive.wait(PATIENCE)
    assert np.array_equal(received, random_bytes(LARGE))


def test_a_buffer_that_a_progress_thread_let_go_of_is_released(pair):
    data = random_bytes(LARGE)
    alive = weakref.ref(data)
    pair.to_near.send(1, data)
    del data
    pair.near.recv_bytes(1).wait(PATIENCE)
    until(lambda: pair.near.address and alive() is None)


def test_memory_in_use_cannot_be_resized_or_unmapped(worker):
    growing, mapped, tensor = bytearray(8), mmap.mmap(-1, 8), torch.zeros(8)
    receives = [worker.recv(1, growing), worker.recv(1, tensor)]
    region = worker.expose(mapped)
    with pytest.raises(BufferError):
        growing.extend(bytes(1 << 20))
    with pytest.raises(BufferError):
        mapped.close()
    with pytest.raises(RuntimeError, match="resiz"):
        tensor.resize_(1 << 20)

    assert all(receive.cancel() for receive in receives)
    region.close()
    growing.extend(bytes(1 << 20))
    mapped.close()


def test_a_finalizer_may_use_the_request_that_releases_its_buffer(worker):
    seen = []

    class Reentrant(bytearray):
        def __del__(self):
            seen.append((receive.test(), worker.recv(2, bytearray(1)).cancel()))

    receive = worker.recv(1, Reentrant(1))
    with pytest.raises(rucx.TimeoutError):
        receive.wait(0)
    assert seen == [(True, True)]
