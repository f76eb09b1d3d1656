"""Options in every form that torch takes, and the weights and gradients that it steps."""

import io

import numpy as np
import pytest
import torch
from helpers import USUAL, build, movement_error, peer, raw, ready, set_gradients, snapshot, train, weights
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.utils._pytree import tree_map_only

import fusestep


def in_numpy(value, array):
    if isinstance(value, tuple):
        return np.array(value) if array and None not in value else tuple(in_numpy(x, array) for x in value)
    return value if value is None else np.array(value) if array else np.array(value)[()]


FORMS = {
    "NumPy scalars": lambda x: in_numpy(x, False),
    "NumPy arrays": lambda x: x if isinstance(x, str) else in_numpy(x, True),
    "OmegaConf": lambda x: OmegaConf.create({"x": x}).x,
    "0 and 1": lambda x: int(x) if isinstance(x, bool) else x,
    "boolean tensors": lambda x: torch.tensor(x) if isinstance(x, bool) else x,
    "integer tensors": lambda x: torch.tensor(int(x)) if isinstance(x, bool) else x,
}


def own_options(name):
    """Those of the constructor."""
    defaults = build(name, weights([(2, 2)])).defaults
    hidden = ("max_lr_snapshot", "adam", "fixed_decay", "train_mode", "differentiable", "fusestep_version")
    hidden += ("decoupled_weight_decay",) * (name == "AdamW") + ("fixed_decay", "fusestep_optimizer")
    return {key: x for key, x in defaults.items() if key not in hidden}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", fusestep.names())
def test_any_form_gives_the_same_bits_and_a_safe_checkpoint(name, form):
    def run(change):
        params = weights([(5, 7)])
        optimizer = ready(
            fusestep.create(name, params, **{k: change(x) for k, x in own_options(name).items()})
        )
        train(optimizer, params, 2)
        group = optimizer.param_groups[0]
        for key in group.keys() & {"maximize", "nesterov", "amsgrad", "caution", "centered"}:
            group[key] = change(not group[key])
        group["lr"] = change(0.003)
        train(optimizer, params, 2, 2)
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        train(optimizer, params, 1, 4)
        return snapshot(optimizer)

    assert run(FORMS[form]) == run(lambda x: x)


def test_values_that_change_in_place_are_read_at_every_step():
    runs = []
    for cls in (fusestep.Adam, torch.optim.Adam):
        runs.append(weights([(5,)]))
        maximize, betas = torch.tensor(False), torch.tensor([0.9, 0.99], dtype=torch.float64)
        optimizer = cls(runs[-1], betas=betas, maximize=maximize, lr=(lr := np.array(1e-2)))
        train(optimizer, runs[-1], 2)
        maximize.fill_(True), betas.mul_(0.5), lr.fill(0.5)
        train(optimizer, runs[-1], 2, 2)
    assert movement_error(*runs, weights([(5,)])) < 1e-4


@pytest.mark.parametrize("nan", [float("nan"), np.float32("nan"), torch.tensor(torch.nan)], ids=repr)
@pytest.mark.parametrize(
    ("name", "key"), [("AdamW", "lr"), ("AdamW", "betas"), ("SGD", "momentum"), ("Muon", "eps")]
)
def test_an_option_that_turns_nan_is_named_before_any_write(name, key, nan):
    params = weights([(3, 5), (3, 5)])
    optimizer = build(name, [{"params": [p]} for p in params])
    train(optimizer, params, 1)
    before = snapshot(optimizer)
    optimizer.param_groups[1][key] = (0.9, nan) if key == "betas" else nan
    with pytest.raises(ValueError, match=f"Invalid {key}.*nan"):
        optimizer.step()
    assert snapshot(optimizer) == before


def layer_decay(cls, **options):
    """A loop that applies its own `lr_multiplier`."""
    params = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    optimizer = cls(
        [{"params": [p], "lr_multiplier": x} for p, x in zip(params, (1.0, 0.1), strict=True)], **options
    )
    for rate in (0.5, 0.25):
        for group in optimizer.param_groups:
            group["lr"] = rate * group["lr_multiplier"]
        train(optimizer, params, 1)
    return optimizer, params


@pytest.mark.parametrize("value", [0.1, 2, np.float32(0.1), torch.tensor(0.1)], ids=repr)
@pytest.mark.parametrize("way", ["constructor", "new group", "assignment", "checkpoint", "in backward"])
def test_a_groups_lr_multiplier_is_refused_until_the_user_says_who_applies_it(way, value):
    p, q = weights([(3,), (3,)])
    optimizer = fusestep.SGD([{"params": [p], "lr_multiplier": 1}], lr=1.0)
    train(optimizer, [p], 1)
    before, saved = snapshot(optimizer), optimizer.state_dict()
    with pytest.raises(ValueError, match=r"apply_lr_multiplier=True.*apply_lr_multiplier=False"):
        if way == "constructor":
            fusestep.SGD([{"params": [q], "lr_multiplier": value}])
        elif way == "new group":
            optimizer.add_param_group({"params": [q], "lr_multiplier": value})
        elif way == "checkpoint":
            saved["param_groups"][0]["lr_multiplier"] = value
            optimizer.load_state_dict(saved)
        else:
            optimizer.param_groups[0]["lr_multiplier"] = value
        if way == "in backward":
            optimizer.step_in_backward()
            p.sum().backward()
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("said", [dict(apply_lr_multiplier=True), dict(lr_multiplier=2.0)])
def test_lr_multiplier_is_ours_to_apply_once_the_user_says_so(said):
    p = nn.Parameter(torch.zeros(1))
    fusestep.SGD([{"params": [p], "lr_multiplier": 0.25}], lr=1.0, **said).minimize(p.sum())
    assert p.item() == -0.25


def test_a_loop_that_applies_lr_multiplier_itself_can_turn_ours_off():
    optimizer, ours = layer_decay(fusestep.SGD, apply_lr_multiplier=False)
    other, theirs = layer_decay(torch.optim.SGD)
    assert movement_error(ours, theirs, [torch.zeros(1)] * 2) < 1e-6
    for key in ("lr", "lr_multiplier"):
        assert optimizer.torch_state_dict()["param_groups"][1][key] == other.param_groups[1][key]


def works(action):
    try:
        action()
    except (TypeError, ValueError, AssertionError):
        return False
    return True


@pytest.mark.parametrize("name", [name for name in fusestep.names() if peer(name)])
def test_rebuilding_from_the_defaults_and_an_lr_only_in_groups_work_where_the_peers_do(name):
    theirs, params, others = peer(name), weights([(3, 5)]), weights([(3, 5)])
    if works(lambda: theirs(params, **theirs(params, **USUAL[name]).defaults)):
        first = build(name, params, rank=None, max_grad_norm=0.5, seed=3)
        second = ready(type(first)(others, **first.defaults))
        train(first, params, 2)
        train(second, others, 2)
        assert snapshot(first) == snapshot(second) and second.grad_norm is not None
        assert not first.state_dict()["param_groups"][0].keys() & {"max_grad_norm", "seed"}
    if works(lambda: theirs([{"params": params, "lr": 0.1}])):
        train(ready(fusestep.create(name, [{"params": params, "lr": 0.1}])), params, 1)


def test_adamw_is_rebuilt_from_its_defaults_but_never_with_coupled_decay():
    params = weights([(3, 5)])
    defaults = fusestep.AdamW(params, weight_decay=0.3).defaults
    assert fusestep.AdamW(params, **defaults).defaults == defaults
    with pytest.raises(ValueError, match="use Adam"):
        fusestep.AdamW(params, decoupled_weight_decay=False)


def test_a_group_with_no_lr_at_all_is_refused():
    with pytest.raises(ValueError, match="learning rate"):
        fusestep.SGDP(weights([(2,)]))


class Wrapper(torch.Tensor):
    """Its values are those of the tensor inside, times a factor."""

    @staticmethod
    def __new__(cls, inner, factor=1):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, strides=inner.stride(), dtype=inner.dtype
        )
        wrapper.inner, wrapper.factor = inner, factor
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return Wrapper(args[0].inner, args[0].factor)
        unwrapped = tree_map_only(Wrapper, lambda x: x.inner * x.factor if x.factor != 1 else x.inner, args)
        return function(*unwrapped, **kwargs or {})


@pytest.mark.parametrize("wrapped_gradient", [False, True])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "state_format": "int8"}])
def test_a_subclass_that_wraps_one_tensor_trains_as_that_tensor(options, wrapped_gradient):
    (plain,), (inner,) = weights([(64, 70)], torch.bfloat16), weights([(64, 70)], torch.bfloat16)
    p = nn.Parameter(Wrapper(inner.detach()))
    optimizer, other = fusestep.Lamb([p], **options), fusestep.Lamb([plain], **options)
    for step in range(3):
        set_gradients([plain], step)
        p.grad = Wrapper(plain.grad.clone()) if wrapped_gradient else plain.grad.clone()
        p.inner, version = p.inner.clone(), p._version
        assert optimizer.clip_grad_norm_(9.0) == other.clip_grad_norm_(9.0)
        optimizer.step()
        other.step()
        optimizer.load_state_dict(optimizer.state_dict())
        assert p._version > version
    assert raw(optimizer.master_weight(p)) == raw(other.master_weight(plain)) and raw(p.inner) == raw(plain)
    assert optimizer.explain() == other.explain() and optimizer.torch_state_dict()["state"]


def test_a_wrapper_that_scales_its_tensor_is_refused():
    p = nn.Parameter(Wrapper(torch.ones(3), factor=2))
    p.grad = torch.ones(3)
    with pytest.raises(TypeError, match="not those that it holds"):
        fusestep.SGD([p]).step()
    assert p.inner.tolist() == [1] * 3


@pytest.mark.parametrize(
    "loss",
    [lambda p: p.sgn().sum(), lambda p: p.sum(), lambda p: torch.complex(0 * p, p).conj().imag.sum()],
    ids=["zero tensor", "expanded", "negated"],
)
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("clip", [False, True])
def test_autograds_own_kinds_of_gradient(loss, create_graph, clip):
    ours, theirs = weights([(5,)]), weights([(5,)])
    optimizer, other = fusestep.AdamW(ours, weight_decay=1), torch.optim.AdamW(theirs, weight_decay=1)
    train(optimizer, ours, 1)
    train(other, theirs, 1)
    for (p,) in (ours, theirs):
        (p.grad,) = torch.autograd.grad(loss(p), p, create_graph=create_graph)
    if clip:
        theirs[0].grad = torch.empty(5).copy_(theirs[0].grad.detach())
        assert optimizer.clip_grad_norm_(1.0) == pytest.approx(nn.utils.clip_grad_norm_(theirs, 1.0).item())
    optimizer.step()
    other.step()
    assert movement_error(ours, theirs, weights([(5,)])) < 1e-5


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64, torch.bool, torch.float8_e4m3fn])
def test_a_frozen_weight_of_any_dtype_is_left_alone_by_every_method(dtype):
    model = nn.Linear(4, 3)
    model.table = nn.Parameter(torch.ones(3, 4).to(dtype), requires_grad=False)
    optimizer = fusestep.AdamW(model.parameters(), max_grad_norm=1.0, state_format="int8")
    optimizer.minimize(model(torch.ones(4)).sum())
    optimizer.clip_grad_norm_(1.0)
    optimizer.load_state_dict(optimizer.torch_state_dict())
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    assert optimizer.master_weight(model.table).tolist() == [[1] * 4] * 3
    assert "AdamW" in optimizer.explain() and model.table not in optimizer.state
