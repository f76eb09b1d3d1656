"""Weights spread over a mesh, beside twins that one process updates whole. This runs on the ranks."""

import collections
import contextlib
import functools
import itertools
import math
import types
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp
import torch.distributed.tensor.parallel
from helpers import build, raw, set_gradients, weights
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import fusestep

# Most are uneven over 2 and 3 ranks, and some leave a rank with nothing.
SHAPES = [(), (1,), (13,), (1, 9), (7, 5), (2, 3, 7), (5, 3, 2, 2), (134, 35)]
# Each rank cuts its piece out of its own tensor. torch 2.6 can only send out the first rank's.
OWN_DATA = {} if torch.__version__ < "2.7" else dict(src_data_rank=None)
# These deltas make some tensors project by rows, some as a whole and some not at all.
OPTIONS = {
    "AdamP": dict(delta=1.2, weight_decay=0.5),
    "SGDP": dict(delta=1.2),
    "Lars": dict(trust_coeff=0.02),
    "Adafactor": dict(lr=0.1),
    "CAME": dict(scale_parameter=True, lr=0.1),
}


def let_fsdp2_run_on_cpus():
    """In an old torch it needs what only GPUs have: events, a copy that leaves versions alone, averaging."""
    if hasattr(torch.cpu.Stream, "record_event"):
        return
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: torch.cpu.Event()
    split = torch.split_with_sizes_copy
    torch.split_with_sizes_copy = lambda *args, dim, out: split(*args, dim=dim, out=[x.data for x in out])

    def with_average(collective):
        def run(*args, op=dist.ReduceOp.SUM, **kwargs):
            if op != dist.ReduceOp.AVG:
                return collective(*args, op=op, **kwargs)
            collective(*args, **kwargs)
            (args[0] if args else kwargs["output"]).div_(dist.get_world_size(kwargs["group"]))

        return run

    fsdp = torch.distributed.fsdp._fully_shard._fsdp_collectives
    averaging = {name: with_average(getattr(dist, name)) for name in ("all_reduce", "reduce_scatter_tensor")}
    fsdp.dist = types.SimpleNamespace(**vars(dist) | averaging)


def warm_up():
    for name in fusestep.names():
        params = weights(SHAPES)
        optimizer = build(name, params, **OPTIONS.get(name, {}))
        set_gradients(params, 0)
        optimizer.step()


def every_placement(mesh, shapes):
    """Each shape as a plain tensor (None), and in each way that the mesh can hold it."""
    cases = []
    for shape in shapes:
        choices = [Replicate(), *map(Shard, range(len(shape)))]
        choices = choices[: 4 if mesh.ndim > 1 else None]
        cases += [(shape, each) for each in (None, *itertools.product(choices, repeat=mesh.ndim))]
        # Before 2.8, torch has no uneven pieces of this kind.
        if mesh.ndim == 2 and shape and (torch.__version__ >= "2.8" or shape[0] % mesh.size() == 0):
            cases.append((shape, (_StridedShard(0, split_factor=mesh.size(1)), Shard(0))))
    return cases


@functools.cache
def _numbered(mesh, shape, placements):
    """Each element's global index, spread by torch's code and not by ours."""
    numbers = torch.arange(math.prod(shape)).view(shape)
    return distribute_tensor(numbers, mesh, placements, **OWN_DATA).to_local()


def piece(whole, like):
    """The part of a whole tensor that this rank would hold if it were spread as `like` is."""
    if not isinstance(like, DTensor):
        return whole.detach()
    return whole.detach().take(_numbered(like.device_mesh, tuple(like.shape), like.placements))


def spread(whole, mesh, placements):
    if placements is None:
        return whole.detach().clone()
    part = whole.detach().take(_numbered(mesh, tuple(whole.shape), tuple(placements)))
    return DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())


def spread_like(whole, like):
    if not isinstance(like, DTensor):
        return whole.detach().clone()
    return DTensor(piece(whole, like), like._spec, requires_grad=False)


def local(tensor):
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Twins:
    """`ours` steps the spread `params`, and `alone` their `wholes`, with the same gradients."""

    def __init__(self, mesh, name, cases, dtype=torch.float32, **options):
        self.cases = cases
        self.wholes = weights([shape for shape, _ in cases], dtype)
        self.initial = [x.detach().clone() for x in self.wholes]
        self.params = [
            torch.nn.Parameter(spread(x, mesh, placements))
            for x, (_, placements) in zip(self.wholes, cases, strict=True)
        ]
        options = OPTIONS.get(name, {}) | options
        self.ours = build(name, self.params, **options)
        self.alone = build(name, self.wholes, **{k: x for k, x in options.items() if "shard" not in k})

    def pairs(self):
        return zip(self.params, self.wholes, strict=True)

    def set_gradients(self, step, scale=1.0):
        set_gradients(self.wholes, step, scale)
        for param, twin in self.pairs():
            param.grad = spread_like(twin.grad, param)

    def train(self, steps, first=0):
        for step in range(first, first + steps):
            self.set_gradients(step)
            self.ours.step()
            self.alone.step()
        return self

    def assert_close(self):
        """Every piece's movement error, against the mean movement of its whole tensor."""
        for (param, twin), start, case in zip(self.pairs(), self.initial, self.cases, strict=True):
            movement = (twin.detach() - start).abs().mean()
            assert movement > 0, case
            if local(param).numel():
                error = (local(param) - piece(twin, param)).abs().mean() / movement
                assert error < 1e-5, (case, error)
            # A sample is compact only if the split cuts no block. test_ranks_step_sizes.py compares its sums.
            samples = tuple(name for name, slot in self.ours.slots.items() if slot.every > 1)
            ours, alone = (
                {key: x for key, x in state.items() if key.partition("_sample")[0] not in samples}
                for state in (self.ours.state[param], self.alone.state[twin])
            )
            assert ours.keys() == alone.keys()
            for key, value in ours.items():
                expected = alone[key]
                assert value.shape == expected.shape, (case, key)
                error = (local(value) - piece(expected, value)).abs()
                assert (error <= 1e-5 * expected.abs().max()).all(), (case, key)

    def assert_same_bits(self):
        for (param, twin), start, case in zip(self.pairs(), self.initial, self.cases, strict=True):
            assert raw(twin) != raw(start), case
            assert raw(local(param)) == raw(piece(twin, param)), case
            assert self.ours.state[param].keys() == self.alone.state[twin].keys()
            for key, value in self.ours.state[param].items():
                assert raw(local(value)) == raw(piece(self.alone.state[twin][key], value)), (case, key)


def held(optimizer):
    """Every byte of weights and state on this rank."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    states = [{key: raw(local(x)) for key, x in optimizer.state.get(p, {}).items()} for p in params]
    return [raw(local(p)) for p in params], states


@contextlib.contextmanager
def collectives():
    """Yields a list of (collective, bytes put in), and fails if the profiler saw any other collective."""
    calls = []
    watched = {
        "all_reduce": ("all-reduce", 0),
        "all_to_all_single": ("all-to-all", 1),
        "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor": (
            "all-gather",
            1,
        ),
    }

    def spy(function, label, place):
        def call(*args, **kwargs):
            calls.append((label, args[place].nbytes))
            return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name, described in watched.items():
            stack.enter_context(mock.patch.object(dist, name, spy(getattr(dist, name), *described)))
        with torch.autograd.profiler.profile() as profile:
            yield calls
    names = [each.name() for each in profile.kineto_results.events()]
    seen = collections.Counter(name for name in names if name.startswith("c10d::"))
    assert seen.total() == len(calls), (seen, calls)
