"""Code that wants a gradient which stepping in backward has freed: it is right, or is told."""

import contextlib
import copy
import pickle
import warnings

import pytest
import torch
from helpers import snapshot
from loop_models import Branching, batch, holds_no_gradient, mlp
from random_loops import EDITS, drop
from torch import nn

import fusestep
from fusestep import _torch

LATE_USE = "comes too late|middle of this step"


def spent(summed=False, make=nn.Parameter):
    """A weight whose gradient of 100 has moved it, or is in its velocity."""
    w = make(torch.zeros(1))
    optimizer = fusestep.SGD([w], lr=1.0, momentum=0.9)
    optimizer.step_in_backward()
    with optimizer.accumulate(summed):
        (100 * w).sum().backward()
    return w, optimizer


def divide(params):
    for p in params:
        if p.grad is None:
            continue
        p.grad /= 4


def clamp(params):
    for p in params:
        if p.grad is not None:
            p.grad.data.clamp_(-1, 1)


def replace(params):
    for p in params:
        if p.grad is not None:
            p.grad = torch.sign(p.grad)


def delete(params):
    del params[0].grad


def overwrite(params):
    params[0].grad = torch.ones(1)


def scale_a_list(params):
    torch._foreach_mul_([p.grad for p in params], 0.5)


def swap_data(params):
    params[0].grad.data = params[0].grad.data * 2


def model_zero_grad(params):
    nn.ParameterList(params).zero_grad(set_to_none=False)


def other_zero_grad(params):
    torch.optim.SGD(params).zero_grad()


LATE = [
    divide,
    clamp,
    replace,
    drop,
    delete,
    overwrite,
    scale_a_list,
    swap_data,
    model_zero_grad,
    other_zero_grad,
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("late", [*EDITS.values(), *LATE])
def test_code_that_would_have_changed_the_gradient_raises(late, summed):
    w, optimizer = spent(summed)
    with pytest.raises(RuntimeError, match=r"comes too late|middle of this step|gave parameter 0"):
        late([w])
        optimizer.step()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_discarded_batch_raises_unless_a_checkpoint_undoes_it(set_to_none):
    w, optimizer = spent()
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    for undone in (True, False):
        w.sum().backward()
        with pytest.warns(UserWarning, match="zero_grad.*comes too late"):
            optimizer.zero_grad(set_to_none)
        if undone:
            optimizer.load_state_dict(saved)
        with contextlib.nullcontext() if undone else pytest.raises(RuntimeError, match="comes too late"):
            optimizer.step()
    optimizer.step()  # the error has ended that step


@pytest.mark.parametrize("passed", [True, False])
def test_an_unscale_before_a_plain_step_counts_once_or_raises(passed):
    early, late = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizer, scaler = fusestep.SGD([early, late], lr=1.0), fusestep.amp.GradScaler("cpu", 8, dynamic=False)
    optimizer.step_in_backward(scaler if passed else None)
    with optimizer.accumulate():
        scaler.scale(late.sum()).backward()
    scaler.scale(early.sum()).backward()
    with contextlib.nullcontext() if passed else pytest.raises(RuntimeError, match="scaler comes too late"):
        scaler.unscale_(optimizer)
        optimizer.step()
        assert early.item() == late.item() == -1


def test_clipping_of_only_the_gradients_that_are_left_raises():
    early, late = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizer = fusestep.AdamW([early, late])
    optimizer.step_in_backward()
    with optimizer.accumulate():
        late.sum().backward()
    early.sum().backward()
    with pytest.raises(RuntimeError, match="comes too late"):
        EDITS["filtered"]([early, late])


def test_zeroing_a_micro_batch_brings_back_no_gradient_of_the_step_before():
    first, second = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    optimizer = fusestep.AdamW([first, second])
    optimizer.step_in_backward()
    first.sum().backward()
    optimizer.step()
    nn.ParameterList([first, second]).zero_grad()
    with optimizer.accumulate():
        second.sum().backward()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert [optimizer.state[p]["step"] for p in (first, second)] == [1, 1]


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w.grad.norm(),
        lambda w: w.grad.tolist(),
        lambda w: w.grad.item(),
        lambda w: w.grad.numpy(),
        lambda w: torch.cat([w.grad]),
        lambda w: torch.ones(1).add_(w.grad),
        lambda w: w.grad.add_(1),
        lambda w: nn.utils.clip_grad_norm_([w], torch.inf),
    ],
)
def test_a_read_raises_and_the_step_can_go_on(read, summed):
    w, optimizer = spent(summed)
    with pytest.raises(RuntimeError, match=f"{LATE_USE}|not supported for tensor subclasses"):
        read(w)
    assert "placeholder for the gradient of parameter 0" in repr(w.grad)
    optimizer.step()
    assert w.item() == -100 and w.grad is None


def test_the_model_can_be_saved_copied_and_cast_between_backward_and_step():
    model = mlp()
    optimizer = fusestep.AdamW(model.parameters())
    optimizer.step_in_backward()
    model(batch(0)).sum().backward()
    twin = copy.deepcopy(model.to("cpu"))
    assert pickle.loads(pickle.dumps(model)).state_dict().keys() == model.state_dict().keys()
    optimizer.step()
    assert torch.equal(twin[0].weight, model[0].weight) and twin[0].weight.grad is None


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [nn.Parameter, torch.Tensor.requires_grad_, lambda x: torch.Tensor._make_subclass(Marked, x, True)],
)
def test_a_usual_loop_with_micro_batches_warns_of_nothing(make):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        w, optimizer = spent(True, make)
        plain = make(torch.ones(1))
        assert type(w * 2) is type(plain * 2) and type(pickle.loads(pickle.dumps(w))) is type(plain)
        assert repr(w).count("(") == repr(plain).count("(")
        w.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert w.item() == -101 and type(w) is type(plain)


def test_a_hook_on_the_accumulated_gradient_sees_the_whole_sum():
    w, seen = nn.Parameter(torch.zeros(1)), []
    w.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.item()))
    optimizer = fusestep.SGD([w], momentum=0.9)
    optimizer.step_in_backward()
    for i in range(3):
        with optimizer.accumulate(i < 2):
            w.sum().backward()
    assert seen == [1, 2, 3]


@pytest.mark.parametrize("remove", [False, True])
def test_after_zeroing_a_weight_that_backward_misses_steps_on_zeros(remove):
    def run(in_backward, set_to_none):
        model = Branching()
        optimizer = fusestep.AdamW(model.parameters())
        handle = optimizer.step_in_backward() if in_backward else None
        for step in range(5):
            if handle and remove and step == 2:
                handle.remove()
            model(batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return snapshot(optimizer)

    assert run(True, False) == run(False, False) != run(False, True)


@pytest.mark.parametrize("then", [drop, lambda params: nn.ParameterList(params).zero_grad(), clamp, len])
def test_those_zeros_take_no_memory_and_can_be_read_or_dropped(then):
    w, optimizer = spent()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    assert holds_no_gradient(w)
    then([w])
    assert holds_no_gradient(w) == (then is not clamp)
    optimizer.step()
    assert w.item() == (-190 if then in (clamp, len) else -100) and type(w) is nn.Parameter


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("when", ["before", "after", "closure"])
@pytest.mark.parametrize("kind", [fusestep.SGD, torch.optim.SGD])
def test_a_second_optimizer_of_the_weight_raises(kind, when):
    w, first = spent()
    second = kind([w], lr=10.0)
    if when != "before":
        first.step()
    if when == "closure":
        first.zero_grad()
    with pytest.raises(RuntimeError, match="a second optimizer"):
        second.step(w.sum().backward if when == "closure" else None)


@pytest.mark.parametrize("kind", [fusestep.SGD, torch.optim.SGD])
def test_a_second_optimizer_may_take_turns(kind):
    w = nn.Parameter(torch.zeros(1))
    first, second = fusestep.SGD([w], lr=1.0), kind([w], lr=10.0)
    handle = first.step_in_backward()
    w.sum().backward()
    first.step()
    with first.accumulate():
        w.sum().backward()
    second.step()
    second.zero_grad()
    w.sum().backward()
    first.step()
    first.zero_grad()
    second.step()
    w.sum().backward()
    first.step()
    handle.remove()
    second.step()
    assert w.item() == -13


def test_a_wrapper_is_no_second_optimizer_and_ours_keep_the_short_path():
    class Wrapper(torch.optim.Optimizer):
        def step(self):
            inner.step()

    w, inner = spent()
    Wrapper([w], {}).step()
    assert w.item() == -100 and not _torch.has_step_hooks(inner)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "AdaMuon", "SOAP"])
def test_a_lazy_module_steps_as_with_the_ordinary_step(name):
    results = []
    for in_backward in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
        optimizer = fusestep.create(name, model.parameters())
        handle = optimizer.step_in_backward() if in_backward else None
        for step in range(3):
            model(batch(step)).square().sum().backward()
            assert not (handle and step) or len(handle.updated) == 6
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


def test_zeros_of_a_sparse_gradient_name_no_rows():
    results = []
    for in_backward in (True, False):
        torch.manual_seed(0)
        table, other = nn.Embedding(9, 4, sparse=True), nn.Parameter(torch.ones(1))
        optimizer = fusestep.SparseAdam([table.weight, other])
        if in_backward:
            optimizer.step_in_backward()
        for rows in ([1, 2], None, [3]):
            (other.sum() + (table(torch.tensor(rows)).sum() if rows else 0)).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


@pytest.mark.slow
def test_a_compiled_model_takes_micro_batches_into_the_velocity_and_recompiles_between_them():
    results = []
    for compiled in (True, False):
        torch.compiler.reset()
        model = mlp()
        forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        optimizer = fusestep.SGD(model.parameters(), lr=0.1, momentum=0.9)
        optimizer.step_in_backward()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*step_in_backward")
            for i in range(9):
                with optimizer.accumulate(i % 3 < 2):
                    forward(batch(i)[: {1: 1, 3: 0}.get(i, 4)]).square().sum().backward()
                if i % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
        results.append(snapshot(optimizer))
    assert results[0] == results[1]
