"""Weights in other layouts, which the CPU's kernels reorder tile by tile."""

import ctypes
import itertools
import random
from array import array

import pytest
import torch
from helpers import build, movement_error, raw, snapshot, train, weights
from random_rules import Arena

from fusestep.backends.llvm import layouts
from fusestep.backends.llvm.target import host

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
FORMATS = [
    (torch.bfloat16, "stochastic", "bf16"),
    (torch.bfloat16, "master24", "int8"),
    (torch.float16, "stochastic", "int4"),
    (torch.float32, "nearest", "scaled_fp16"),
]
# Each with the order of its dimensions in memory.
LAID_OUT = [
    ((24, 70, 3, 3), (0, 2, 3, 1)),
    ((40, 3, 7, 7), (0, 2, 3, 1)),
    ((9, 64, 2, 2, 2), (0, 2, 3, 4, 1)),
    ((100, 333), (1, 0)),
    ((5, 48, 64), (0, 2, 1)),
    ((33, 10, 20), (2, 1, 0)),
]


def in_order(x, order):
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


@pytest.mark.parametrize("size", INTEGERS)
@pytest.mark.parametrize("line", [0, 3, 9, 15])
def test_any_stretch_is_copied_in_and_out_and_nothing_else(size, line):
    functions = layouts.functions(size, line, host())
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)
    copy_in, copy_out = (signature(functions[layouts.function_name(size, x)]) for x in (True, False))
    for seed in range(40):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        shape = [rng.choice([2, 5, 16, 37, 70]) for _ in range(rng.randint(1 + bool(line), 3))]
        shape[-1] = line or shape[-1]
        old, new = torch.randint(100, (2, *shape), generator=generator).to(INTEGERS[size])
        arena = Arena(rng)
        tensor = arena.place(old) if seed % 2 or len(shape) < 2 else arena.place(old.mT, dense=True).mT
        first = rng.choice([0, rng.randrange(old.numel())])
        count = rng.choice([old.numel() - first, rng.randint(1, old.numel() - first)])
        copy = arena.place(old.new_zeros(count), dense=True)
        sizes, strides = array("q", shape), array("q", tensor.stride())
        lists = sizes.buffer_info()[0], strides.buffer_info()[0]
        arguments = copy.data_ptr(), tensor.data_ptr(), first, count, len(shape), *lists
        copy_in(*arguments)
        assert torch.equal(copy, old.flatten()[first : first + count])
        old.view(-1)[first : first + count] = copy.copy_(new.flatten()[:count])
        copy_out(*arguments)
        assert torch.equal(tensor, old)
        arena.check()


def pair(name, dtype, **options):
    """The same run on contiguous weights and on others."""
    runs = []
    for reordered in (False, True):
        params = weights([shape for shape, _ in LAID_OUT], dtype)
        for p, (_, order) in zip(params, LAID_OUT, strict=True):
            p.data = in_order(p.data, order) if reordered else p.data
        runs.append(build(name, params, **options))
        train(runs[-1], params, 3)
    return runs


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "weight_format", "state_format"), FORMATS)
def test_a_layout_changes_no_bit_in_any_format(dtype, weight_format, state_format, threads):
    threads(3)
    plain, other = pair("AdamW", dtype, weight_format=weight_format, state_format=state_format)
    assert snapshot(plain) == snapshot(other)


@pytest.mark.parametrize("name", ["Adafactor", "CAME", "AdamP", "RowWiseAdagrad"])
@pytest.mark.slow
def test_rules_with_rows_and_columns(name):
    plain, other = (each.param_groups[0]["params"] for each in pair(name, torch.float32))
    assert movement_error(other, plain, weights([shape for shape, _ in LAID_OUT])) < 1e-6


def test_state_that_was_saved_in_the_weights_layout_goes_on_with_the_same_bits():
    runs = pair("AdamW", torch.bfloat16, weight_format="master24", state_format="int8")
    for p, (_, order) in zip(runs[1].param_groups[0]["params"], LAID_OUT, strict=True):
        state = runs[1].state[p]
        state.update({key: in_order(x, order) for key, x in state.items() if x.shape == p.shape})
    for optimizer, reload in itertools.product(runs, (False, True)):
        if reload:
            optimizer.load_state_dict(optimizer.state_dict())
        train(optimizer, optimizer.param_groups[0]["params"], 1, first=3 + reload)
    assert snapshot(runs[0]) == snapshot(runs[1])


def test_an_expanded_gradient_is_not_written():
    p, q = weights([(70, 100)], torch.bfloat16) + weights([(70, 100)], torch.bfloat16)
    p.grad = torch.arange(100.0).bfloat16().expand(70, 100)
    q.grad = p.grad.contiguous()
    for each in (p, q):
        build("AdamW", [each], state_format="int8").step()
    assert raw(p) == raw(q) and raw(p.grad) == raw(q.grad)
