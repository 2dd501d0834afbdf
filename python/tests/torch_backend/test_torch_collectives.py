"""Every collective gives what Gloo gives, for every type and layout."""

import itertools
import warnings
from datetime import timedelta

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TYPES = [*INTEGERS, *FLOATS, torch.bool, torch.complex64, torch.complex128]
ARITHMETIC = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
SHAPES = [(), (0,), (3, 0), (5,), (4, 6)]
ANY_SHAPE = ["all_reduce", "all_reduce_coalesced", "reduce", "broadcast"]
ANY_SHAPE += ["all_gather", "all_gather_coalesced", "gather", "scatter"]
BY_ROWS = ["all_gather_tensor", "reduce_scatter_tensor"]
BY_ROWS += ["all_to_all_single", "all_to_all_uneven"]


def numbers(shape, dtype, seed):
    """Small whole numbers, whose sums and products are exact in every type."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_complex:
        parts = torch.randint(-3, 4, (*shape, 2), generator=generator)
        return torch.view_as_complex(parts.double()).to(dtype)
    low, high = (0, 2) if dtype is torch.bool else (-3 * dtype.is_signed, 4)
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def strided(tensor):
    """The same elements, with gaps between them."""
    return tensor.new_zeros((*tensor.shape, 2))[..., 1].copy_(tensor)


def transposed(tensor):
    return tensor.t().contiguous().t()


class Case:
    """Each method issues one operation, and gives its handle and its outputs."""

    def __init__(self, group, dtype, shape, layout, async_op, op, device="cpu"):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.dtype, self.shape, self.layout, self.op = dtype, shape, layout, op
        self.how = {"group": group, "async_op": async_op}
        self.seeds = itertools.count(1000 * self.rank)
        self.root, self.device = self.size - 1, device

    def new(self, shape=None):
        shape = self.shape if shape is None else shape
        return self.layout(numbers(shape, self.dtype, next(self.seeds)).to(self.device))

    def each(self):
        return [self.new() for _ in range(self.size)]

    def long(self):
        return self.new((self.size * self.shape[0], *self.shape[1:]))

    def all_reduce(self):
        return dist.all_reduce(data := self.new(), self.op, **self.how), data

    def all_reduce_coalesced(self):
        data = [self.new(), self.new((7,))]
        return dist.all_reduce_coalesced(data, self.op, **self.how), data

    def reduce(self):
        work = dist.reduce(data := self.new(), self.root, self.op, **self.how)
        return work, data if self.rank == self.root else []

    def broadcast(self):
        return dist.broadcast(data := self.new(), self.root, **self.how), data

    def all_gather(self):
        return dist.all_gather(data := self.each(), self.new(), **self.how), data

    def all_gather_tensor(self):
        data = self.long()
        return dist.all_gather_into_tensor(data, self.new(), **self.how), data

    def all_gather_coalesced(self):
        data = [[self.new(), self.new((2,))] for _ in range(self.size)]
        inputs = [self.new(), self.new((2,))]
        return dist.all_gather_coalesced(data, inputs, **self.how), data

    def gather(self):
        source, data = self.new(), self.each() if self.rank == self.root else None
        return dist.gather(source, data, self.root, **self.how), data or []

    def scatter(self):
        data, inputs = self.new(), self.each() if self.rank == self.root else None
        return dist.scatter(data, inputs, self.root, **self.how), data

    def reduce_scatter_tensor(self):
        data = self.new()
        return dist.reduce_scatter_tensor(data, self.long(), self.op, **self.how), data

    def all_to_all_single(self):
        data = self.long()
        return dist.all_to_all_single(data, self.long(), **self.how), data

    def all_to_all_uneven(self):
        sent = [(2 * self.rank + peer) % 3 for peer in range(self.size)]
        received = [(2 * peer + self.rank) % 3 for peer in range(self.size)]
        data, source = (self.new((sum(n), *self.shape[1:])) for n in (received, sent))
        return dist.all_to_all_single(data, source, received, sent, **self.how), data

    def outputs_of(self, name):
        work, outputs = getattr(self, name)()
        if self.how["async_op"]:
            work.wait()
        return outputs


def compare(gloo, name, dtype, shape, op=ReduceOp.SUM, device="cpu"):
    """Gloo gets dense tensors, since it misreads some of the others."""
    expected = Case(gloo, dtype, shape, torch.clone, False, op).outputs_of(name)
    for layout, async_op in [(torch.clone, False), (torch.clone, True)] + [
        (strided, True),
        (transposed, False),
    ]:
        found = Case(None, dtype, shape, layout, async_op, op, device).outputs_of(name)
        where = f"{name}, {dtype}, {shape}, {op}, {layout.__name__}"
        torch.testing.assert_close(
            found, expected, rtol=0, atol=0, check_device=False, msg=where
        )


def forms(rank, size):
    warnings.simplefilter("ignore", FutureWarning)
    gloo = dist.new_group(backend="gloo")
    for name in ANY_SHAPE + BY_ROWS:
        for shape in SHAPES if name in ANY_SHAPE else [(5,), (4, 6)]:
            compare(gloo, name, torch.float32, shape)
        # Gloo reduces only the complex tensors that torch has made real for it.
        is_real = name in ("reduce", "reduce_scatter_tensor", "gather")
        for dtype in TYPES[:-2] if is_real else TYPES:
            compare(gloo, name, dtype, (4, 6))
        compare(gloo, name, torch.float32, (300, 701))


@pytest.mark.parametrize(("size", "transport"), [(1, None), (2, "tcp"), (3, None)])
def test_every_form_gives_what_gloo_gives(size, transport):
    ranks.run(size, forms, transport=transport)


def reductions(rank, size):
    gloo = dist.new_group(backend="gloo")
    pairs = [*itertools.product([*INTEGERS, *FLOATS, torch.bool], ARITHMETIC)]
    pairs += itertools.product([*INTEGERS, torch.bool], BITWISE)
    for dtype, op in pairs:
        for name in ("all_reduce", "reduce", "reduce_scatter_tensor"):
            compare(gloo, name, dtype, (33,), op)


def test_every_reduction_gives_what_gloo_gives():
    ranks.run(3, reductions)


def beyond_gloo(rank, size):
    everyone = range(size)
    parts = [torch.empty(peer, 2) for peer in everyone]
    dist.all_gather(parts, torch.full((rank, 2), float(rank)))
    assert [part.tolist() for part in parts] == [[[p, p]] * p for p in everyone]

    mine = torch.empty(rank, dtype=torch.complex64)
    dist.reduce_scatter(mine, [torch.full((peer,), rank + 1j) for peer in everyone])
    assert mine.tolist() == [3 + 3j] * rank

    received = [torch.empty(peer + 2 * rank) for peer in everyone]
    sent = [torch.full((rank + 2 * peer,), 10.0 * rank + peer) for peer in everyone]
    dist.all_to_all(received, sent)
    expected = [[10 * peer + rank] * (peer + 2 * rank) for peer in everyone]
    assert [part.tolist() for part in received] == expected

    dist.all_reduce(mean := torch.tensor(float(rank)), ReduceOp.AVG)
    assert mean == 1
    dist.all_reduce(short := torch.tensor([1000 * rank], dtype=torch.int16))
    assert short == 3000
    dist.all_reduce(loss := torch.tensor([0, torch.nan, 2][rank] * 1.0), ReduceOp.MAX)
    assert loss.isnan()
    gathered = torch.empty(size, dtype=torch.float8_e4m3fn)
    dist.all_gather_into_tensor(gathered, torch.tensor([rank]).to(gathered.dtype))
    assert gathered.float().tolist() == [0, 1, 2]


def test_uneven_lists_and_the_types_that_gloo_lacks():
    ranks.run(3, beyond_gloo)


def awkward_tensors(rank, size):
    parameter = torch.nn.Parameter(torch.ones(2, 3).t())
    dist.all_reduce(parameter)
    assert parameter.tolist() == [[size] * 2] * 3

    with torch.inference_mode():
        frozen = torch.ones(4)[::2]
    dist.all_reduce(frozen, async_op=True).wait()
    assert frozen.tolist() == [size] * 2

    conjugate = torch.tensor([1 + 2j]).conj()
    dist.group.WORLD.allreduce([conjugate]).wait()
    assert conjugate.tolist() == [size * (1 - 2j)]

    wrapper = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_reduce(wrapper)
    assert wrapper.tolist() == [size * size] * 2

    for block in (rank, 0):
        whole = torch.full((size,), float(rank))
        dist.all_gather_into_tensor(whole, whole[block : block + 1])
        assert whole.tolist() == list(range(size))
        dist.reduce_scatter_tensor(whole[block : block + 1], whole)
        assert whole[block] == size * rank
    whole = torch.full((size,), float(rank))
    dist.all_to_all_single(whole, whole)
    assert whole.tolist() == list(range(size))


def test_views_wrappers_and_overlapping_tensors():
    ranks.run(3, awkward_tensors)


def sparse(rank, size):
    gloo = dist.new_group(backend="gloo")
    for shape, dimensions, async_op in [((9,), 1, False), ((5, 4), 1, True)] + [
        ((5, 4), 2, False)
    ]:
        dense = numbers(shape, torch.float32, rank).relu() * (rank != 1)
        found, expected = dense.to_sparse(dimensions), dense.to_sparse(dimensions)
        dist.all_reduce(expected, group=gloo)
        if work := dist.all_reduce(found, async_op=async_op):
            assert work.get_future().wait()[0] is found
        assert found.is_coalesced()
        torch.testing.assert_close(found, expected)
    with pytest.raises(ValueError, match="only ReduceOp.SUM"):
        dist.all_reduce(found, ReduceOp.MAX)
    with pytest.raises(ValueError, match="differ in shape"):
        dist.all_reduce(torch.ones(rank + 1).to_sparse())


def test_sparse_all_reduce_gives_what_gloo_gives():
    ranks.run(3, sparse)


def coalesced(rank, size):
    inputs = [torch.full((n,), float(rank)) for n in (1, 100_000, 2)]
    outputs = [strided(torch.empty(size * len(tensor))) for tensor in inputs]
    with dist._coalescing_manager(async_ops=True) as manager:
        for output, tensor in zip(outputs, inputs, strict=True):
            dist.all_gather_into_tensor(output, tensor)
    manager.wait()
    with dist._coalescing_manager():
        for output, tensor in zip(outputs, inputs, strict=True):
            dist.reduce_scatter_tensor(tensor, output)
    with dist._coalescing_manager():
        for tensor in inputs:
            dist.all_reduce(tensor)
    assert [set(tensor.tolist()) for tensor in inputs] == [{9}] * 3


def test_the_coalescing_manager():
    ranks.run(3, coalesced)


def short_forms(rank, size):
    for group in (dist.new_group(backend="gloo"), dist.group.WORLD):
        data = torch.tensor([rank + 1.0])
        group.allreduce(data, ReduceOp.MAX).wait()
        group.allreduce([data], op=ReduceOp.SUM).wait()
        group.reduce(data, 1, ReduceOp.PRODUCT).wait()
        group.broadcast(data, root=1).wait()
        assert data == 16
        parts = [torch.empty(1) for _ in range(size)]
        group.allgather(parts, data + rank).wait()
        group.scatter(data, parts if rank == 0 else [], 0).wait()
        group.gather(parts if rank == 1 else [], data + 1, 1).wait()
        assert parts == ([17, 18] if rank == 1 else [16, 17])
        group.barrier().wait(timedelta(minutes=3))


def test_the_short_forms_of_a_groups_methods():
    ranks.run(2, short_forms)


def subgroups(rank, size):
    pairs = [dist.new_group(pair, group_desc="pair") for pair in ([0, 1], [1, 2])]
    totals = [torch.tensor(rank) for _ in pairs]
    mine = [n for n in (0, 1) if rank in (n, n + 1)]
    works = [dist.all_reduce(totals[n], group=pairs[n], async_op=True) for n in mine]
    for n, work in reversed(list(zip(mine, works, strict=True))):
        work.wait()
        assert totals[n] == 2 * n + 1
        assert (dist.get_backend(pairs[n]), pairs[n].group_desc) == ("rucx", "pair")
        dist.destroy_process_group(pairs[n])
    dist.all_gather_object(names := [None] * size, f"rank {rank}")
    assert names == ["rank 0", "rank 1", "rank 2"]


def test_overlapping_subgroups():
    ranks.run(3, subgroups)


def wrong_arguments(rank, size):
    one, world = torch.ones(1), dist.group.WORLD
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for cause, call in {
        "bitwise|bit": lambda: dist.all_reduce(one, ReduceOp.BAND, async_op=True),
        "float8_e5m2 cannot be": lambda: dist.all_reduce(one.to(torch.float8_e5m2)),
        "3 elements where 2": lambda: dist.all_gather_into_tensor(torch.ones(3), one),
        "one type": lambda: dist.reduce_scatter_tensor(one, torch.ones(2).double()),
        "1 items, but there are 2": lambda: dist.all_gather([one], one),
        "do not add up": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
        "root 5": lambda: world.broadcast(one, 5),
        "destination -1": lambda: world.send([one], -1, 0),
        "a tag must be": lambda: dist.isend(one, 1 - rank, tag=-1),
        "not on meta": lambda: dist.all_reduce(one.to("meta")),
        "dense tensors": lambda: dist.broadcast(one.to_sparse(), 0),
        "storage has been freed": lambda: dist.all_reduce(freed),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
    dist.all_reduce(one)
    assert one == size


def test_a_wrong_argument_names_its_cause_and_leaves_the_group_working():
    ranks.run(2, wrong_arguments)


def expanded(rank, size):
    total = torch.tensor([[1.0], [2.0]]).expand(2, 3)
    dist.all_reduce(total)
    assert total.tolist() == [[size] * 3, [2 * size] * 3]
    copy = torch.tensor([rank]).expand(3)
    dist.broadcast(copy, 1)
    assert copy.tolist() == [1] * 3


def test_an_expanded_tensor_can_be_an_output():
    ranks.run(2, expanded)
