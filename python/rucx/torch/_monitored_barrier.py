"""A barrier in which every rank reports to rank 0, which so knows who is missing.

The messages begin as Gloo's do, since programs match them.
"""

import time

import torch
import torch.distributed as dist

from rucx import _native, errors

FIRST_TAG = 1 << 32
"""The tags from here on are not the users'."""
_ARRIVAL, _RELEASE = FIRST_TAG, FIRST_TAG + 1


def monitor(
    communicator: _native.Communicator, size: int, timeout: float, names_all: bool
) -> None:
    """Rank 0's part. Its error names the first late rank, or all of them."""
    deadline, nothing = time.monotonic() + timeout, torch.empty(0)
    if timeout <= 0:
        raise dist.DistBackendError("Rank 0 timed out in monitoredBarrier after 0 ms")
    arrivals = {
        peer: communicator.recv(nothing, peer, _ARRIVAL) for peer in range(1, size)
    }
    late, cause = [], ""
    for peer, arrival in arrivals.items():
        try:
            if arrival.wait(deadline - time.monotonic()):
                arrival.finish()
            else:
                late.append(peer)
        except errors.Error as error:
            late, cause = getattr(error, "ranks", None) or [peer], f": {error}"
            break
    if late:
        who = f"Ranks {', '.join(map(str, late))}" if names_all else f"Rank {late[0]}"
        raise dist.DistBackendError(
            f"{who} failed to pass monitoredBarrier in {1000 * timeout:.0f} ms{cause}"
        )
    for release in [communicator.send(nothing, peer, _RELEASE) for peer in arrivals]:
        release.wait(timeout)
        release.finish()


def report(communicator: _native.Communicator, rank: int, timeout: float) -> None:
    """The part of every other rank."""
    nothing = torch.empty(0)
    try:
        communicator.send(nothing, 0, _ARRIVAL)
        release = communicator.recv(nothing, 0, _RELEASE)
        release.wait(timeout)
        release.finish()
    except errors.Error as error:
        raise dist.DistBackendError(
            f"Rank {rank} successfully reached monitoredBarrier, but received errors while waiting "
            f"for send/recv from rank 0: {error}"
        ) from error
