"""A process group apart from its operations: joining, issuing, errors and leaving."""

import collections
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import _profiler_enabled

from rucx import _exit, _native, errors
from rucx.torch import _callbacks, _cuda, _rendezvous
from rucx.torch._work import Work

# How long `destroy_process_group` waits for a send that no rank may ever receive.
_SEND_LINGER_SECONDS = 10.0

_groups: "weakref.WeakSet[GroupBase]" = weakref.WeakSet()


class GroupBase(dist.ProcessGroup):
    """torch's C++ class keeps its state in a back end. This one is its own back end."""

    supports_splitting = False
    supports_coalescing = False
    supports_shrinking = False

    def __init__(self, options: Any, _backend_options: object = None) -> None:
        """Joins the group. `options` is torch's `_DistributedBackendOptions`."""
        super().__init__(options.group_rank, options.group_size)
        self._rank: int = options.group_rank
        self._size: int = options.group_size
        self._store: dist.Store = options.store
        self._timeout: float = options.timeout.total_seconds()
        self._name: str = options.group_id
        self._description = ""
        self._explain = functools.partial(
            _explain, self._name, list(options.global_ranks_in_group)
        )
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        # Collectives and sends that may be running, with how long `shutdown` waits for each.
        self._issued: collections.deque[tuple[_native.GroupRequest, float]] = (
            collections.deque()
        )
        # Collectives whose outputs have not been copied back yet.
        self._staged: set[Work] = set()
        self._done = Work(None, [], self._timeout, self._explain)
        siblings = [group._communicator for group in list(_groups)]
        try:
            self._communicator: _native.Communicator = _rendezvous.join(
                self._store, self._rank, self._size, self._timeout, siblings
            )
        except errors.Error as error:
            raise self._explain(error, self._timeout) from None
        _groups.add(self)

    def _collective(
        self,
        name: str,
        source: Tensor,
        destination: Tensor | None,
        opts: Any,
        outputs: list[Tensor],
        epilogue: Callable[[], None] | None = None,
        reduction: tuple[str, str] | None = None,
        root: int = 0,
        counts: list[int] | None = None,
        may_block: bool = True,
    ) -> Work:
        """Issues a collective on tensors from `_staging`. It is in place without a `destination`."""
        # Older releases do not say whether the caller is going to wait at once.
        blocks = may_block and not getattr(opts, "asyncOp", True)
        issue, epilogue = self._communicator.collective, epilogue or None
        request = None
        try:
            if source.is_cpu:
                request = issue(
                    name, source, destination, reduction, root, counts, blocks, None
                )
            else:
                arguments = (name, source, destination, reduction, root, counts, blocks)
                request, epilogue = _cuda.issue_in_order(
                    self._stream_on(source.device),
                    functools.partial(issue, *arguments),
                    epilogue,
                )
            return self._work(request, opts, outputs, blocks, epilogue)
        except BaseException as error:  # noqa: BLE001 - `_raise` raises it
            self._raise(error, request if blocks else None)

    def _work(
        self,
        request: _native.GroupRequest | None,
        opts: Any,
        outputs: list[Tensor],
        blocks: bool,
        epilogue: Callable[[], None] | None = None,
    ) -> Work:
        """The handle of a collective, which has ended if `blocks`."""
        if request is None and epilogue is None and not _profiler_enabled():
            return self._done
        timeout = opts.timeout.total_seconds()
        timeout = timeout if timeout >= 0 else self._timeout
        work = Work(request, outputs, timeout, self._explain, epilogue)
        if blocks:
            work.wait()
        elif request is not None:
            self._remember(request, timeout)
            if epilogue is not None:
                self._staged.add(work)
                work.end_in_background(functools.partial(self._staged.discard, work))
        return work

    def _raise(
        self, error: BaseException, awaited: _native.GroupRequest | None
    ) -> NoReturn:
        """After Ctrl-C a blocking call gives no handle, and must free its tensors all the same."""
        if isinstance(error, errors.Error):
            raise self._explain(error, self._timeout) from None
        if awaited is not None and not awaited.test():
            self.abort()
        raise error

    def _wait_or_abort(self, work: Work) -> None:
        """Waits for a collective whose handle the caller does not get."""
        try:
            work.wait()
        except BaseException:
            if not work.is_completed():
                self.abort()
            raise

    def _remember(self, request: _native.GroupRequest, linger: float) -> None:
        # Another thread may empty it meanwhile.
        with contextlib.suppress(IndexError):
            while self._issued[0][0].test():
                self._issued.popleft()
        self._issued.append((request, linger))

    def _remember_send(self, request: _native.GroupRequest) -> None:
        self._remember(request, min(self._timeout, _SEND_LINGER_SECONDS))

    def _stream_on(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._check_serves(device)
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        return self._streams[device]

    def _check_serves(self, device: torch.device) -> None:
        """torch gives a group in Python all devices, whatever the back end's string has said."""
        config = dist.get_backend_config(self)
        if f"{device.type}:rucx" not in config.split(","):
            raise ValueError(
                f"rucx cannot share a group with another back end, as in {config!r}; "
                "make a group for each with new_group(backend=...)"
            )

    def abort(self) -> None:
        """Fails the group on every rank, from any thread. What is pending raises."""
        self._communicator.abort()

    def shutdown(self) -> None:
        """Leaves the group once its operations have ended, or at once during an exception."""
        try:
            while self._issued and sys.exc_info()[1] is None:
                request, linger = self._issued.popleft()
                if not request.wait(linger):
                    break
        except errors.ForkError:
            pass
        finally:
            self._issued.clear()
            self._communicator.close()

    def set_timeout(self, timeout: timedelta) -> None:
        """Sets the timeout of the operations that are issued from now on."""
        self._timeout = timeout.total_seconds()

    def get_group_store(self) -> dist.Store:
        """The store through which the group was formed."""
        return self._store

    def _get_backend(self, _device: torch.device) -> "GroupBase":
        return self

    get_backend = _get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        # While torch sets the group up, devices would make it look for a C++ back end.
        is_set_up = self in dist.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if is_set_up else []

    def getBackendName(self) -> str:
        """The back end's name. C++ calls the methods that are spelled like this."""
        return "rucx"

    name = _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        """The name under which torch has registered the group."""
        return self._name

    def setGroupName(self, name: str) -> None:
        """Sets the name."""
        self._name = name

    def getGroupDesc(self) -> str:
        """The description that the group's creator gave."""
        return self._description

    def setGroupDesc(self, description: str) -> None:
        """Sets the description."""
        self._description = description

    _set_group_name, _set_group_desc = setGroupName, setGroupDesc
    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    def _has_hooks(self) -> bool:
        return False


def _explain(
    group: str, global_ranks: list[int], error: errors.Error, timeout: float
) -> Exception:
    """The exception for torch's users. `global_ranks` is empty for the default group."""
    ranks = getattr(error, "ranks", [])
    if isinstance(error, errors.InvalidArgumentError) and not ranks:
        return error
    message = f"rucx: {error}"
    if isinstance(error, errors.TimeoutError):
        message += f" (the timeout is {timeout:g} s)"
    if global_ranks:
        names = "".join(
            f"; its rank {rank} is global rank {global_ranks[rank]}" for rank in ranks
        )
        message += f", in process group {group}{names}"
    return dist.DistBackendError(message)


@_exit.after_hooks
def _leave_all() -> None:
    """Ends what is pending, so that no callback runs, and no tensor is written, during the exit."""
    for group in list(_groups):
        group._communicator.close()
    _callbacks.stop()
