"""Workers and engines on loopback, over each transport that needs no adapter."""

import pytest
from support import PATIENCE, Pair

import rucx


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    monkeypatch.setenv("RUCX_NET_DEVICES", "lo")
    # Engines would otherwise make a key file in the home directory.
    monkeypatch.setenv("RUCX_SECRET", "the secret of the Python tests")


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
def pair(transport):
    """Only a wait drives the near worker. The far one has a progress thread."""
    near = rucx.Worker(settings={"TLS": transport})
    far = rucx.Worker(settings={"TLS": transport}, progress_thread=True)
    pair = Pair(near, far, near.connect(far.address), far.connect(near.address))
    pair.to_far.connected().wait(PATIENCE)
    assert pair.to_far.transport == transport
    return pair


@pytest.fixture
def worker():
    return rucx.Worker()


@pytest.fixture
def loopback(worker):
    """An endpoint from `worker` to itself."""
    return worker.connect(worker.address)
