"""Regions, puts, gets and atomics."""

import gc

import numpy as np
import pytest
from support import PATIENCE, random_bytes

import rucx


@pytest.fixture(params=["exposed", "allocated"])
def target(request, pair):
    """A region of the far worker, and its memory as words."""
    if request.param == "exposed":
        words = np.zeros(1 << 16, np.uint64)
        return pair.far.expose(words), words
    region = pair.far.allocate(8 << 16)
    return region, np.frombuffer(region.view(), np.uint64)


def test_a_put_is_there_when_it_ends_and_a_get_reads_it(pair, target):
    (region, words), data = target, random_bytes(300_000)
    assert region.nbytes == words.nbytes
    pair.to_far.put(data, region.key, 24).wait(PATIENCE)
    assert words.tobytes()[16:300_025] == bytes(8) + data.tobytes() + bytes(1)
    back = np.zeros(299_990, np.uint8)
    pair.to_far.get(back, bytearray(region.key), 34).wait(PATIENCE)
    assert np.array_equal(back, data[10:])


def test_a_flush_covers_puts_that_were_not_acknowledged(pair, target):
    region, words = target
    for flush in [pair.to_far.flush, pair.near.flush]:
        words[:] = 0
        for value in [1, 2]:
            pair.to_far.put(np.uint64(value), region.key, acknowledged=False)
            pair.to_far.fence()
        flush().wait(PATIENCE)
        assert words[0] == 2


def test_atomics_give_the_old_value(pair, target):
    region, words = target
    steps = [
        ("add", 13),
        ("add", -1),
        ("and", 10),
        ("or", 3),
        ("xor", 1),
        ("swap", 2**63),
    ]
    old = [pair.to_far.atomic(*step, region.key, 8).wait(PATIENCE) for step in steps]
    assert old == [0, 13, 12, 8, 11, 10]
    assert pair.to_far.compare_swap(1, 5, region.key, 8).wait(PATIENCE) == 2**63
    assert pair.to_far.compare_swap(2**63, 6, region.key, 8).wait(PATIENCE) == 2**63
    assert list(words[:3]) == [0, 6, 0]
    with pytest.raises(ValueError, match="xor"):
        pair.to_far.atomic("mul", 1, region.key)


def test_an_access_beyond_the_key_is_refused(pair):
    region, buffer = pair.far.expose(b"read only", access="r"), bytearray(9)
    pair.to_far.get(buffer, region.key).wait(PATIENCE)
    assert buffer == b"read only"
    with pytest.raises(PermissionError):
        pair.to_far.put(b"x", region.key).wait(PATIENCE)
    with pytest.raises(ValueError):
        pair.to_far.get(buffer, region.key, 1).wait(PATIENCE)
    with pytest.raises(ValueError, match="key"):
        pair.to_far.get(buffer, b"no key")
    with pytest.raises(ValueError, match="read-only"):
        pair.far.expose(b"read only")


def test_closing_revokes_the_key_and_leaves_the_memory_valid(pair, target):
    region, words = target
    with region:
        pair.to_far.put(np.uint64(7), region.key).wait(PATIENCE)
    gc.collect()
    with pytest.raises(rucx.InvalidArgumentError, match="revoked"):
        pair.to_far.put(np.uint64(8), region.key, 8).wait(PATIENCE)
    assert words[0] == 7
    with pytest.raises(ValueError, match="closed"):
        region.view()


def test_a_view_outlives_its_worker():
    view = rucx.Worker().allocate(1 << 20).view()
    gc.collect()
    view[-1] = 5
    assert bytes(view[-2:]) == b"\0\5"
    assert len(rucx.Worker().allocate(0).view()) == 0
