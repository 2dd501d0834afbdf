"""The operations of `torch.distributed`, each as one operation of rucx."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from rucx import errors
from rucx.torch import _cuda, _monitored_barrier, _staging
from rucx.torch._base import GroupBase
from rucx.torch._methods import collective, recorded
from rucx.torch._staging import (
    Copies,
    apart,
    packed,
    readable,
    room_for,
    updatable,
    writable,
)
from rucx.torch._work import Receive, Work

T = TypeVar("T")


class ProcessGroupRucx(GroupBase):
    """A process group of the back end "rucx". `init_process_group` and `new_group` make them."""

    @collective("all_reduce", c10d.AllreduceOptions, 1, short="op")
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        """Reduces a dense or sparse tensor in place."""
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, opts)
        data = updatable(tensor, copies := Copies())
        reduction = _reduction(data, opts)
        return self._collective(
            "all_reduce", data, None, opts, tensors, copies, reduction
        )

    @collective("all_reduce", c10d.AllreduceCoalescedOptions, 1, short="op")
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        """Reduces several tensors in place."""
        flat = packed(tensors, copies := Copies())
        reduction = _reduction(flat, opts)
        return self._collective(
            "all_reduce", flat, None, opts, tensors, copies, reduction
        )

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        """Every rank gets all the entries, and adds them up in the order of the ranks."""
        if opts.reduceOp != dist.ReduceOp.SUM:
            raise ValueError(
                "the all-reduce of a sparse tensor supports only ReduceOp.SUM"
            )
        mine = tensor.detach().coalesce()
        indices, values = mine.indices().t().contiguous(), readable(mine.values())
        # The call waits for this, since the next two need the counts and may not be overtaken.
        form = (
            len(values),
            mine.sparse_dim(),
            hash((*mine.shape, values.element_size())),
        )
        forms = torch.empty(self._size, len(form), dtype=torch.int64)
        self._wait_or_abort(
            self._collective("all_gather", torch.tensor(form), forms, opts, [])
        )
        if not (forms[:, 1:] == forms[0, 1:]).all():
            raise ValueError(
                "the ranks' sparse tensors differ in shape, sparse dimensions or type"
            )
        entries = forms[:, 0].tolist()

        def gather(
            part: Tensor, whole: Tensor, then: Callable[[], None] | None
        ) -> Work:
            counts = [count * _row_bytes(part) for count in entries]
            return self._collective(
                "all_gather", part, whole, opts, [tensor], then, counts=counts
            )

        def add_up() -> None:
            total = torch.sparse_coo_tensor(
                all_indices.t(), all_values, mine.shape, check_invariants=False
            )
            with torch.no_grad():
                tensor.copy_(total.coalesce())

        all_indices = indices.new_empty((sum(entries), *indices.shape[1:]))
        all_values = values.new_empty((sum(entries), *values.shape[1:]))
        gather(indices, all_indices, None)
        return gather(values, all_values, add_up)

    @collective("broadcast", c10d.BroadcastOptions, 1, short="root")
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        """Copies the root's tensor to every rank's."""
        tensor, root, copies = _only(tensors), self._root(opts), Copies()
        data = readable(tensor) if root == self._rank else writable(tensor, copies)
        return self._collective(
            "broadcast", data, None, opts, tensors, copies, root=root
        )

    @collective("reduce", c10d.ReduceOptions, 1, short="root op")
    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        """Reduces into the root's tensor. The others stay as they are."""
        tensor, root, copies = _only(tensors), self._root(opts), Copies()
        data = updatable(tensor, copies) if root == self._rank else readable(tensor)
        reduction = _reduction(data, opts)
        return self._collective(
            "reduce", data, None, opts, tensors, copies, reduction, root
        )

    @collective("all_gather", c10d.AllgatherOptions, 2, 1)
    def allgather(
        self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work:
        """Gathers into a list with a tensor for each rank. Their sizes may differ."""
        outputs, source = self._by_rank(_only(output_lists)), readable(_only(inputs))
        _check_fit(outputs[self._rank], source, 1)
        flat, counts = (
            room_for(outputs, copies := Copies()),
            _if_uneven([t.nbytes for t in outputs]),
        )
        return self._collective(
            "all_gather", source, flat, opts, outputs, copies, counts=counts
        )

    @collective("all_gather", c10d.AllgatherOptions, 2, 1)
    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work:
        """Gathers several tensors into a list of them for each rank."""
        for outputs in self._by_rank(output_lists):
            if [t.shape for t in outputs] != [t.shape for t in inputs]:
                raise ValueError(
                    "each list of outputs must have the shapes of the inputs"
                )
        outputs = [tensor for outputs in output_lists for tensor in outputs]
        source, flat = packed(inputs), room_for(outputs, copies := Copies())
        _check_fit(flat, source, self._size)
        return self._collective("all_gather", source, flat, opts, outputs, copies)

    @collective("all_gather", c10d.AllgatherOptions, 0, 0)
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        """Gathers into one tensor."""
        return self._all_gather_each([output], [input], opts)

    @collective("all_gather", c10d.AllgatherOptions, 1, 1)
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        """Gathers each input into its output."""
        return self._all_gather_each(outputs, inputs, opts)

    def _all_gather_each(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        calls, copies = [], Copies()
        for output, input in zip(outputs, inputs, strict=True):
            _check_fit(output, input, self._size)
            whole = writable(output, copies)
            calls.append(
                (apart(readable(input), whole, self._rank * input.nbytes), whole, None)
            )
        return self._in_turn("all_gather", calls, opts, outputs, copies)

    @collective("gather", c10d.GatherOptions, 2, 1, short="root")
    def gather(
        self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work:
        """Gathers into the root's list."""
        source, root, copies = readable(_only(inputs)), self._root(opts), Copies()
        outputs = (
            self._blocks(_only(output_lists), source) if root == self._rank else []
        )
        flat = room_for(outputs, copies) if outputs else source.new_empty(0)
        return self._collective(
            "gather", source, flat, opts, outputs, copies, root=root
        )

    @collective("gather", c10d.GatherOptions, 0, 0, short="root")
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        """Gathers into the root's tensor."""
        source, root, copies = readable(input), self._root(opts), Copies()
        if root == self._rank:
            _check_fit(output, input, self._size)
        whole = writable(output, copies) if root == self._rank else source.new_empty(0)
        source = apart(source, whole, self._rank * input.nbytes)
        return self._collective(
            "gather", source, whole, opts, [output], copies, root=root
        )

    @collective("scatter", c10d.ScatterOptions, 1, 2, short="root")
    def scatter(
        self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any
    ) -> Work:
        """Gives each rank its tensor of the root's list."""
        data, root = writable(_only(outputs), copies := Copies()), self._root(opts)
        is_root = root == self._rank
        flat = (
            packed(self._blocks(_only(input_lists), data))
            if is_root
            else data.new_empty(0)
        )
        return self._collective("scatter", flat, data, opts, outputs, copies, root=root)

    @collective("reduce_scatter", c10d.ReduceScatterOptions, 1, 2, short="op")
    def reduce_scatter(
        self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any
    ) -> Work:
        """Gives each rank the reduction of its tensor of every list. Their sizes may differ."""
        inputs, data = (
            self._by_rank(_only(input_lists)),
            writable(_only(outputs), copies := Copies()),
        )
        _check_fit(inputs[self._rank], data, 1)
        counts, reduction = (
            _if_uneven([t.numel() for t in inputs]),
            _reduction(data, opts),
        )
        return self._collective(
            "reduce_scatter",
            packed(inputs),
            data,
            opts,
            outputs,
            copies,
            reduction,
            0,
            counts,
        )

    @collective("reduce_scatter", c10d.ReduceScatterOptions, 0, 0, short="op")
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        """Gives each rank the reduction of its block of every input."""
        return self._reduce_scatter_each([output], [input], opts)

    @collective("reduce_scatter", c10d.ReduceScatterOptions, 1, 1, short="op")
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        """Reduces and scatters each input into its output."""
        return self._reduce_scatter_each(outputs, inputs, opts)

    def _reduce_scatter_each(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        calls, copies = [], Copies()
        for output, input in zip(outputs, inputs, strict=True):
            _check_fit(input, output, self._size)
            block = writable(output, copies)
            whole = apart(readable(input), block, -self._rank * block.nbytes)
            calls.append((whole, block, _reduction(block, opts)))
        return self._in_turn("reduce_scatter", calls, opts, outputs, copies)

    def _in_turn(
        self,
        name: str,
        calls: Sequence[tuple[Tensor, Tensor, tuple[str, str] | None]],
        opts: Any,
        outputs: list[Tensor],
        copies: Copies,
    ) -> Work:
        """Collectives end in their order, and a failure is final, so the last stands for all."""
        if not calls:
            raise ValueError("the list of tensors is empty")
        for source, destination, reduction in calls[:-1]:
            self._collective(
                name, source, destination, opts, [], None, reduction, may_block=False
            )
        source, destination, reduction = calls[-1]
        return self._collective(
            name, source, destination, opts, outputs, copies, reduction
        )

    @collective("all_to_all", c10d.AllToAllOptions, 1, 1)
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        """Sends each rank its tensor of the inputs. Their sizes may differ."""
        source, flat = (
            packed(self._by_rank(inputs)),
            room_for(self._by_rank(outputs), copies := Copies()),
        )
        _staging.check_alike(source, flat)
        counts = [tensor.nbytes for tensor in (*inputs, *outputs)]
        return self._collective(
            "all_to_all", source, flat, opts, outputs, copies, counts=counts
        )

    @collective("all_to_all", c10d.AllToAllOptions, 0, 0)
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any,
    ) -> Work:
        """Sends each rank its rows of the input. An empty list of rows splits them evenly."""
        _staging.check_alike(output, input)
        whole = writable(output, copies := Copies())
        source = apart(readable(input), whole, None)
        # One rank may name an even split that another leaves out, so all use the uneven form.
        counts = self._split(input, input_rows) + self._split(output, output_rows)
        return self._collective(
            "all_to_all", source, whole, opts, [output], copies, counts=counts
        )

    @collective("barrier", c10d.BarrierOptions)
    def barrier(self, opts: Any) -> Work:
        """Ends once every rank has begun it, and this rank's earlier collectives have ended."""
        blocks, earlier = not getattr(opts, "asyncOp", True), list(self._staged)

        def finish_earlier() -> None:
            for work in earlier:
                work.is_completed()

        request, epilogue = None, finish_earlier if earlier else None
        try:
            request = self._communicator.barrier(blocks)
            return self._work(request, opts, [], blocks, epilogue)
        except BaseException as error:  # noqa: BLE001 - `_raise` raises it
            self._raise(error, request if blocks else None)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier in which rank 0 names the late ranks. If it fails, so does the group."""
        seconds = self._timeout if timeout is None else timeout.total_seconds()
        try:
            if self._rank == 0:
                _monitored_barrier.monitor(
                    self._communicator, self._size, seconds, wait_all_ranks
                )
            else:
                # Only rank 0 knows who is late, so its timeout must pass first.
                _monitored_barrier.report(
                    self._communicator, self._rank, seconds + self._timeout
                )
        except BaseException as error:
            self.abort()
            if isinstance(error, errors.Error):
                raise self._explain(error, seconds) from None
            raise

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        """Starts a send, which waits for no other operation."""

        def issue() -> Work:
            # On a stream it would wait for the operations before it.
            data = readable(_only(tensors)).cpu()
            peer = self._checked("destination", dstRank)
            request = self._call(self._communicator.send, data, peer, _tag(tag))
            self._remember_send(request)
            return Work(request, tensors, self._timeout, self._explain)

        return recorded("send", tensors, issue)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        """Starts a receive, which waits for no other operation."""
        peer = self._checked("source", srcRank)
        return recorded("recv", tensors, lambda: self._receive(tensors, peer, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        """Starts a receive from whichever rank sends first."""
        return recorded(
            "recvAnySource", tensors, lambda: self._receive(tensors, None, tag)
        )

    def _receive(self, tensors: list[Tensor], source: int | None, tag: int) -> Work:
        # A message may be shorter than the tensor, whose other elements stay as they are.
        tensor = _only(tensors)
        if tensor.is_cuda:
            data = readable(tensor).detach().cpu()
            then: Callable[[], None] | None = _cuda.copy_when_received(tensor, data)
        else:
            data = updatable(tensor, copies := Copies())
            then = copies or None
        request = self._call(self._communicator.recv, data, source, _tag(tag))
        return Receive(self.abort, request, tensors, self._timeout, self._explain, then)

    # The spellings of older releases.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
    recvAnysource = recv_anysource

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return function(*arguments)
        except errors.Error as error:
            raise self._explain(error, self._timeout) from None

    def _root(self, opts: Any) -> int:
        return self._checked("root", opts.rootRank)

    def _checked(self, role: str, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(
                f"the {role} {rank} is not among the group's {self._size} ranks"
            )
        return rank

    def _by_rank(self, items: list[T]) -> list[T]:
        if len(items) != self._size:
            raise ValueError(
                f"the list has {len(items)} items, but there are {self._size} ranks"
            )
        return items

    def _blocks(self, tensors: list[Tensor], like: Tensor) -> list[Tensor]:
        for tensor in self._by_rank(tensors):
            _check_fit(tensor, like, 1)
        return tensors

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """The bytes for each rank."""
        total = len(tensor)
        rows = self._by_rank(list(rows) or [total // self._size] * self._size)
        if sum(rows) != total or min(rows) < 0:
            raise ValueError(
                f"the split sizes {rows} do not add up to the tensor's {total} rows"
            )
        return [count * _row_bytes(tensor) for count in rows]


def _only(items: list[T]) -> T:
    if len(items) != 1:
        raise ValueError(f"expected a list of one item, not of {len(items)}")
    return items[0]


def _reduction(tensor: Tensor, opts: Any) -> tuple[str, str]:
    # Taking the hash of the operation costs a third of what its attributes do.
    return _names(tensor.dtype, hash(opts.reduceOp))


@functools.cache
def _names(dtype: torch.dtype, op_hash: int) -> tuple[str, str]:
    ops = dist.ReduceOp.RedOpType.__members__
    return str(dtype), next(name for name, op in ops.items() if hash(op) == op_hash)


def _check_fit(whole: Tensor, block: Tensor, blocks: int) -> None:
    _staging.check_alike(whole, block)
    if whole.numel() != blocks * block.numel():
        raise ValueError(
            f"a tensor has {whole.numel()} elements where {blocks * block.numel()} are needed: "
            f"{blocks} times the {block.numel()} of the other"
        )


def _if_uneven(counts: list[int]) -> list[int] | None:
    return counts if min(counts) != max(counts) else None


def _row_bytes(tensor: Tensor) -> int:
    return int(tensor.shape[1:].numel() * tensor.element_size())


def _tag(tag: int) -> int:
    if not 0 <= tag < _monitored_barrier.FIRST_TAG:
        raise ValueError(
            f"a tag must be from 0 to {_monitored_barrier.FIRST_TAG - 1}, not {tag}"
        )
    return tag
