"""Forming a communicator through torch's store.

A store outlives its groups: a restarted worker, or a second `init_process_group`, finds the keys of
the first. So each rank draws a ticket, and takes only an id that rank 0 has published since.
"""

import time
from collections.abc import Sequence

import torch.distributed as dist

from rucx import _native, errors

_TICKETS = "rucx/tickets"
_ID = "rucx/id"
_TICKET_BYTES = 8
_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.1


def join(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: float,
    siblings: Sequence[_native.Communicator],
) -> _native.Communicator:
    """Meets the other ranks. The communicator shares the connections of `siblings`."""
    unique_id = None if rank == 0 else _fetch_id(store, timeout)
    attempt = _native.Join(unique_id, rank, size, timeout, siblings)
    served, pause = None, _FIRST_PAUSE_SECONDS
    while (communicator := attempt.wait(pause if rank == 0 else None)) is None:
        tickets = store.add(_TICKETS, 0)
        if tickets != served:
            store.set(_ID, tickets.to_bytes(_TICKET_BYTES, "little") + attempt.id)
        served, pause = tickets, min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
    # No rank may draw its next ticket while rank 0 still publishes this id.
    if barrier := communicator.barrier(True):
        barrier.wait(timeout)
        barrier.finish()
    return communicator


def _fetch_id(store: dist.Store, timeout: float) -> bytes:
    ticket = store.add(_TICKETS, 1)
    deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE_SECONDS
    while time.monotonic() < deadline:
        # The store's own waits do not end on Ctrl-C.
        record = store.get(_ID) if store.check([_ID]) else b""
        if int.from_bytes(record[:_TICKET_BYTES], "little") >= ticket:
            return bytes(record[_TICKET_BYTES:])
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
    raise errors.TimeoutError(
        "timed out waiting for rank 0 to start the group", "TimedOut"
    )
