"""Tensors that could make a kernel write in the wrong place. Layouts are in test_every_optimizer.py."""

import contextlib
import mmap
import random

import psutil
import pytest
import torch
from helpers import give_gradient, movement_error, raw, set_gradients, snapshot, train, weights
from torch import nn

import fusestep
from fusestep.runtime.launch import pointers, task

SHAPES = [(37,), (43, 17)]


@pytest.fixture(params=["llvm", "reference"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True, params=["native checks", "Python checks"])
def checks(request, monkeypatch):
    if request.param == "native checks":
        assert pointers.native() is not None
    else:
        monkeypatch.setattr(pointers, "native", lambda: None)
        monkeypatch.setattr(task, "native", lambda: None)
        monkeypatch.setattr(task, "_signature", task.KernelSignature)


def adamw_pair(backend, make=lambda: weights(SHAPES)):
    ours, theirs = make(), make()
    return (fusestep.AdamW(ours, 1e-2, backend=backend), ours), (torch.optim.AdamW(theirs, 1e-2), theirs)


@pytest.mark.parametrize("size", [1, 7, 8, 15, 31, 33, 63, 65, 127, 129, 65_537])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_byte_beside_a_tensor_is_touched(dtype, size):
    (p,), (expected,) = weights([(size,)], dtype), weights([(size,)], dtype)
    optimizer = fusestep.AdamW([p], backend="llvm")
    train(optimizer, [p], 1)
    buffers = []

    def guarded(x):
        buffers.append(torch.full((size + 130,), 7, dtype=x.dtype))
        return buffers[-1][65:-65].copy_(x)

    p.data = guarded(p.detach())
    optimizer.state[p].update({key: guarded(x) for key, x in optimizer.state[p].items() if x.ndim})
    set_gradients([p], 1)
    p.grad = guarded(p.grad)
    optimizer.step()
    train(fusestep.AdamW([expected], backend="llvm"), [expected], 2)
    assert torch.equal(p, expected)
    optimizer.clip_grad_norm_(1e-3)
    assert all((x[:65] == 7).all() and (x[-65:] == 7).all() for x in buffers)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_expanded_gradients_and_odd_strides_on_axes_of_one(name, backend):
    shapes = [(13, 17), (13, 17), (13, 17), (13, 1, 17)]
    ours, theirs = weights(shapes), weights(shapes)
    ours[3].data = ours[3].data.as_strided(shapes[3], (17, 999, 1))
    optimizer, other = (
        fusestep.create(name, ours, lr=1e-2, backend=backend),
        getattr(torch.optim, name)(theirs, 1e-2),
    )
    for step in range(3):
        set_gradients(theirs, step)
        sources = [theirs[0].grad[:1], theirs[1].grad[:, :1], theirs[2].grad[0, 0]]
        grads = [*(x.expand(13, 17) for x in sources), theirs[3].grad.as_strided(shapes[3], (17, 5, 1))]
        for p, q, grad in zip(ours, theirs, grads, strict=True):
            p.grad, q.grad = grad, grad.contiguous()
        optimizer.step()
        other.step()
    assert movement_error(ours, theirs, weights(shapes)) < 1e-5 and ours[3].stride() == (17, 999, 1)


def test_interleaved_weights_and_a_gradient_that_is_its_weight(backend):
    buffer = torch.arange(20.0)
    params = [nn.Parameter(buffer[0::2]), nn.Parameter(buffer[1::2])]
    params[0].grad, params[1].grad = params[0].detach(), torch.ones(10)
    fusestep.SGD(params, 0.5, backend=backend).step()
    assert buffer.tolist() == [i - 0.5 if i % 2 else i / 2 for i in range(20)]


def test_a_weight_listed_twice_moves_once(backend):
    (p,) = weights([(5,)])
    expected, p.grad = p.detach() - 0.5, torch.ones(5)
    with pytest.warns(UserWarning, match="duplicate parameters"):
        optimizer = fusestep.SGD([p, p], 0.5, backend=backend)
    optimizer.step()
    assert torch.equal(p, expected)


def untouched(count):
    """16-bit zeros whose pages exist only once they are written."""
    return torch.frombuffer(mmap.mmap(-1, 2 * count, flags=mmap.MAP_PRIVATE), dtype=torch.bfloat16)


needs_memory = pytest.mark.skipif(
    not hasattr(mmap, "MAP_PRIVATE") or psutil.virtual_memory().available < 8 << 30,
    reason="needs anonymous mappings and 8 GiB of free memory",
)


@needs_memory
def test_strides_beyond_32_bits():
    step = 2**31 + 3
    p = nn.Parameter(untouched(step + 40).as_strided((2, 40), (step, 1)))
    p.grad = untouched(step + 40).as_strided((2, 40), (step, 1)).copy_(torch.arange(80).view(2, 40))
    fusestep.SGD([p], 1.0, weight_format="nearest", backend="llvm").step()
    assert torch.equal(p, -p.grad)


@pytest.mark.slow
@needs_memory
@pytest.mark.parametrize("checks", ["native checks"], indirect=True)
def test_more_than_two_to_the_31_elements():
    count = 2**31 + 77
    mappings = [mmap.mmap(-1, 2 * count, flags=mmap.MAP_PRIVATE) for _ in range(2)]
    for each in mappings if hasattr(mmap, "MADV_HUGEPAGE") else ():
        each.madvise(mmap.MADV_HUGEPAGE)  # a million small page faults would take most of the time
    weight, grad = (torch.frombuffer(each, dtype=torch.bfloat16) for each in mappings)
    p, places = nn.Parameter(weight), torch.tensor([0, 2**30, 2**31 - 1, 2**31, count - 1])
    p.grad = grad
    grad[places] = torch.tensor([1.0, 2, 3, 4, 5], dtype=torch.bfloat16)
    fusestep.SGD([p], 1.0, weight_format="nearest", backend="llvm").step()
    assert weight[places].tolist() == [-1, -2, -3, -4, -5]
    assert weight[:100].count_nonzero() == 1 and weight[-100:].count_nonzero() == 3


def test_mixed_dtypes_in_a_group(backend):
    def make():
        dtypes = [torch.float32, torch.float64, torch.complex64, torch.complex128]
        return [p for dtype in dtypes for p in weights([(), (37,)], dtype)]

    runs = adamw_pair(backend, make)
    for run in runs:
        train(*run, 5)
    assert movement_error(runs[0][1], runs[1][1], make()) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_gradient_of_another_dtype(dtype, backend):
    (optimizer, ours), (other, theirs) = adamw_pair(backend)
    for step in range(4):
        set_gradients(theirs, step)
        for p, q in zip(ours, theirs, strict=True):
            give_gradient(p, q.grad.to(dtype if step % 2 else torch.float32, copy=True))
            q.grad = p.grad.float()
        optimizer.step()
        other.step()
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nearest_rounds_torchs_fp32_step_once(dtype, backend):
    (p,) = weights([(43, 17)], dtype)
    set_gradients([p], 0)
    expected = (p.detach().float() - 2**-6 * p.grad.float()).to(dtype)
    fusestep.SGD([p], 2**-6, weight_format="nearest", backend=backend).step()
    assert torch.equal(p, expected)


def reassign_data(optimizer, params):
    params[1].data = params[1].data.clone()


def swap_data(optimizer, params):
    params[1].data = params[1].data.T.contiguous().T


def share_memory(optimizer, params):
    params[1].share_memory_()


def replace_state(optimizer, params):
    optimizer.state[params[1]] = {key: 2 * x for key, x in optimizer.state[params[1]].items()}


def clear_state(optimizer, params):
    del optimizer.state[params[1]]


def replace_params(optimizer, params):
    params[1] = nn.Parameter(params[1].detach() + 0.01)
    optimizer.param_groups[0]["params"] = list(params)


def replace_groups(optimizer, params):
    optimizer.param_groups = [optimizer.param_groups[0] | {"lr": 0.05, "maximize": True}]


def add_group(optimizer, params):
    params += weights([(5,)])
    optimizer.add_param_group({"params": params[2:], "lr": 0.05, "amsgrad": True})


def cast_model(optimizer, params):
    nn.ParameterList(params).to(torch.float64)
    if not isinstance(optimizer, fusestep.Optimizer):  # ours converts its own state
        optimizer.load_state_dict(optimizer.state_dict())


CHANGES = [reassign_data, swap_data, share_memory, replace_state, clear_state]
CHANGES += [replace_params, replace_groups, add_group, cast_model]


@pytest.mark.parametrize("change", CHANGES)
def test_the_live_tensors_are_updated_after_a_change(change, backend):
    runs = adamw_pair(backend)
    for optimizer, params in runs:
        train(optimizer, params, 2)
        old = [params[1].data, optimizer.state[params[1]]["exp_avg"]]
        change(optimizer, params)
        start, before = [p.detach().clone() for p in params], [raw(x) for x in old]
        train(optimizer, params, 4, 2)
        live = {x.data_ptr() for p in params for x in (p, optimizer.state[p]["exp_avg"])}
        assert all(raw(x) == was or x.data_ptr() in live for x, was in zip(old, before, strict=True))
    assert movement_error(runs[0][1], runs[1][1], start) < 1e-5


def test_gradients_that_trade_addresses(backend):
    def make():
        return weights([(37,), (37,)])

    runs = adamw_pair(backend, make)
    for optimizer, params in runs:
        set_gradients(params, 0)
        for _ in range(4):
            optimizer.step()
            params[0].grad, params[1].grad = params[1].grad, params[0].grad.mul_(2)
    assert movement_error(runs[0][1], runs[1][1], make()) < 1e-5


class Wrapper(torch.Tensor):
    """Has no memory of its own, like a quantised tensor."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return Wrapper._make_wrapper_subclass(cls, args[0].shape)


def with_gradient(values):
    p = nn.Parameter(values, requires_grad=False)
    p.grad = torch.empty_like(values)
    return p


def set_state(key, make):
    return lambda p, other, optimizer: optimizer.state[p].update({key: make(p, other)})


def join(make):
    def act(p, other, optimizer):
        optimizer.param_groups[0]["params"][1] = make()

    return act


def free(x):
    x.untyped_storage().resize_(0)


FAULTS = {
    "self-overlap": (lambda p, other, _: p.set_(torch.ones(1).expand(6, 4)), "overlaps itself"),
    "sliding window": (lambda p, other, _: p.set_(torch.ones(9).unfold(0, 4, 1)), "overlaps itself"),
    "two weights": (lambda p, other, _: p.set_(other[3:27].view(6, 4)), "share memory"),
    "gradient in a weight": (lambda p, other, _: p.grad.set_(other[3:27].view(6, 4)), "share memory"),
    "state in a weight": (set_state("exp_avg", lambda p, other: p.detach()), "share memory"),
    "freed weight": (lambda p, *_: free(p), "freed"),
    "freed gradient": (lambda p, *_: free(p.grad), "freed"),
    "freed state": (lambda p, _, optimizer: free(optimizer.state[p]["exp_avg"]), "freed"),
    "shrunk weight": (lambda p, *_: p.untyped_storage().resize_(8), "too small"),
    "shrunk state": (lambda p, _, o: o.state[p]["exp_avg"].untyped_storage().resize_(92), "too small"),
    "negated weight": (lambda p, *_: setattr(p, "data", torch._neg_view(p.data)), "negated"),
    "resized weight": (lambda p, *_: p.set_(torch.ones(7, 4)), "gradient"),
    "resized gradient": (lambda p, *_: p.grad.set_(torch.ones(5)), "gradient"),
    "short state": (set_state("exp_avg", lambda *_: torch.ones(3)), "shape"),
    "integer state": (set_state("exp_avg", lambda *_: torch.ones(6, 4, dtype=torch.int8)), "dtype"),
    "meta state": (set_state("exp_avg", lambda *_: torch.ones(6, 4, device="meta")), "meta"),
    "expanded state": (set_state("exp_avg", lambda *_: torch.ones(1).expand(6, 4)), "overlaps itself"),
    "text for state": (set_state("exp_avg", lambda *_: "zero"), "exp_avg"),
    "sparse gradient": (lambda p, *_: setattr(p, "grad", p.grad.to_sparse()), "sparse"),
    "subclass gradient": (
        lambda p, *_: setattr(p, "grad", Wrapper._make_wrapper_subclass(Wrapper, (6, 4))),
        "Wrapper",
    ),
    "meta weight": (join(lambda: with_gradient(torch.ones(3, device="meta"))), "meta"),
    "sparse weight": (join(lambda: with_gradient(torch.ones(3).to_sparse())), "sparse"),
    "integer weight": (join(lambda: with_gradient(torch.ones(3, dtype=torch.int32))), "dtype"),
    "subclass weight": (
        join(lambda: with_gradient(Wrapper._make_wrapper_subclass(Wrapper, (3,)))),
        "Wrapper",
    ),
}


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_tensor_is_named_and_nothing_is_written(fault, clip):
    other, p = params = weights([(37,), (6, 4)])
    optimizer = fusestep.AdamW([("good", other), ("bad", p)], max_grad_norm=clip)
    train(optimizer, params, 2)
    spoil, reason = FAULTS[fault]
    with torch.no_grad():
        spoil(p, other, optimizer)
    before = [raw(x) for x in (other, *optimizer.state[other].values(), optimizer.state[p]["step"])]
    for _ in range(2):  # the failure must not leave a plan that would pass next time
        with pytest.raises((TypeError, ValueError, RuntimeError), match=reason) as caught:
            optimizer.step()
        assert "'bad'" in str(caught.value)
    assert [raw(x) for x in (other, *optimizer.state[other].values(), optimizer.state[p]["step"])] == before


@pytest.mark.parametrize("value", [None, "fast", torch.ones(2), (0.1, 0.2)], ids=str)
def test_a_bad_lr_assigned_later_is_named_and_nothing_is_written(value, backend):
    params = weights(SHAPES)
    optimizer = fusestep.AdamW([{"params": [p]} for p in params], backend=backend)
    train(optimizer, params, 2)
    before = snapshot(optimizer)
    optimizer.param_groups[1]["lr"] = value
    with pytest.raises((TypeError, ValueError), match=r"\blr\b|learning rate"):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="cannot swap memory")
@pytest.mark.parametrize("which", ["weight", "grad", "exp_avg"])
@pytest.mark.parametrize("offset", [0, 3])
def test_a_storage_that_shrinks_at_the_same_address(which, offset):
    params = weights([(8,)])
    optimizer = fusestep.AdamW(params)
    train(optimizer, params, 1)
    tensor = {"weight": params[0], "grad": params[0].grad, **optimizer.state[params[0]]}[which]
    memory = bytearray(4 * (8 + offset))
    storage = torch.frombuffer(memory, dtype=torch.float32).untyped_storage()
    with torch.no_grad():
        tensor.set_(storage, offset, (8,))
    optimizer.step()
    address = tensor.data_ptr()
    storage._swap_data_ptr_(torch.UntypedStorage(0))
    shorter = torch.frombuffer(memory, dtype=torch.float32, count=7 + offset).untyped_storage()
    storage._swap_data_ptr_(shorter)
    assert tensor.data_ptr() == address
    before = bytes(memory)
    with pytest.raises(ValueError, match="too small"):
        optimizer.step()
    assert bytes(memory) == before


def test_a_gradient_that_turns_into_a_negated_view_is_resolved():
    runs = adamw_pair("llvm")
    for optimizer, params in runs:
        train(optimizer, params, 1)
        params[0].grad = torch._neg_view(params[0].grad)
        optimizer.step()
    assert movement_error(runs[0][1], runs[1][1], weights(SHAPES)) < 1e-5


@pytest.mark.parametrize("seed", range(4))
def test_a_gradient_is_refused_exactly_when_it_reaches_into_a_weight(seed):
    rng, memory = random.Random(seed), torch.zeros(400)
    starts = rng.sample(range(0, 400, 20), rng.randint(2, 9))
    params = [nn.Parameter(memory[start : start + 5]) for start in starts]
    optimizer = fusestep.SGD(params)
    train(optimizer, params, 1)
    for start in range(396):
        params[0].grad = memory[start : start + 5]
        overlaps = start != starts[0] and any(abs(start - each) < 5 for each in starts)
        with pytest.raises(ValueError, match="share memory") if overlaps else contextlib.nullcontext():
            optimizer.step()


def test_a_named_backend_does_not_fall_back():
    params = weights(SHAPES)
    with pytest.raises(RuntimeError, match='backend="triton" cannot be used'):
        train(fusestep.SGD(params, backend="triton"), params, 1)


def test_steps_under_autocast_and_inference_mode(backend):
    (optimizer, ours), (other, theirs) = adamw_pair(backend)
    for step, mode in enumerate([torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")] * 2):
        set_gradients(ours, step)
        with mode():
            optimizer.step()
    train(other, theirs, 6)
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-5
