"""What torch, its schedulers and its users expect of any optimizer."""

import copy
import inspect

import pytest
import torch
from helpers import movement_error, set_gradients, snapshot, train, weights
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.optim.swa_utils import SWALR

import fusestep

SHAPES = [(37,), (43, 17)]
BACKENDS = ["llvm", "reference"]


def two(optimizer):
    return [schedulers.ConstantLR(optimizer, 0.5, 3), schedulers.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda t: t / 10),  # the first lr is 0
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda t: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 3, 0.5),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [2, 7]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o),
    "LinearLR": lambda o: schedulers.LinearLR(o),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 8, 2),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 8),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 4),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, two(o), [4]),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(two(o)),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=2),
    # Momentum starts at zero, leaves it, and comes back.
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.03, 3, base_momentum=0.9, max_momentum=0.0),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.03, total_steps=13),
    "SWALR": lambda o: SWALR(o, 0.03, 5),
}


def test_the_table_has_every_scheduler():
    classes = {name for name in schedulers.__all__ if inspect.isclass(getattr(schedulers, name))}
    assert classes - {"LRScheduler"} <= SCHEDULERS.keys()


@pytest.mark.filterwarnings("error", "ignore:The epoch parameter")  # an old SequentialLR passes one itself
@pytest.mark.parametrize("kind", [float, torch.tensor], ids=["float", "tensor"])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", dict(momentum=0.9, dampening=0.3))])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_schedulers(scheduler, name, options, kind):
    results = []
    for module in (fusestep, torch.optim):
        params = weights(SHAPES)
        optimizer = getattr(module, name)([{"params": [p], "lr": kind(0.02)} for p in params], **options)
        schedule = SCHEDULERS[scheduler](optimizer)
        for step in range(12):
            train(optimizer, params, 1, step)
            schedule.step(*[1.0] * (scheduler == "ReduceLROnPlateau"))
            if step == 5:  # the keys that the scheduler added must survive
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        results.append(params)
    assert movement_error(*results, weights(SHAPES)) < 1e-5


def test_a_scheduler_leaves_lr_multiplier_alone():
    params = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    optimizer = fusestep.SGD(
        [{"params": params[:1]}, {"params": params[1:], "lr_multiplier": 2}], 1.0, apply_lr_multiplier=True
    )
    schedule = schedulers.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        optimizer.minimize(-sum(params).sum())
        schedule.step()
    assert [p.item() for p in params] == [1.75, 3.5] and schedule.get_last_lr() == [0.125, 0.125]


def test_the_closure_runs_first_with_grad_enabled():
    p = nn.Parameter(torch.tensor(3.0))

    def closure():
        loss = p * p
        loss.backward()
        return loss

    with torch.no_grad():
        assert fusestep.SGD([p], 0.25).step(closure) == 9
    assert p == 1.5


class Overriding(fusestep.AdamW):
    def step(self, closure=None):
        return super().step(closure)


class Inheriting(Overriding):
    pass


@pytest.mark.parametrize("cls", [fusestep.AdamW, Overriding, Inheriting])
@pytest.mark.parametrize("copied", [False, True])
def test_each_hook_fires_once_around_the_update(cls, copied):
    optimizer = cls(weights(SHAPES))
    optimizer = copy.deepcopy(optimizer) if copied else optimizer
    calls = []

    def note(name):
        return lambda optimizer, *_: calls.append((name, bool(optimizer.state)))

    optimizer.register_step_pre_hook(note("pre"))
    optimizer.register_step_post_hook(note("post"))
    with (
        register_optimizer_step_pre_hook(note("all pre")),
        register_optimizer_step_post_hook(note("all post")),
    ):
        train(optimizer, optimizer.param_groups[0]["params"], 1)
    assert calls == [("all pre", False), ("pre", False), ("post", True), ("all post", True)]


def test_a_profile_shows_the_step():
    params = weights(SHAPES)
    with torch.profiler.profile() as profile:
        train(fusestep.AdamW(params), params, 1)
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.events()}


def test_checkpoint_hooks_fire_once_and_may_replace_it():
    optimizer, calls = fusestep.AdamW(weights(SHAPES)), []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["save", "loaded"]


def test_a_wrapper_that_skips_the_constructor_can_step():
    """As Lightning's does."""

    class Forwarding:
        def __init__(self, inner):
            self.inner = inner
            self.__class__ = type("Wrapped", (Forwarding, type(inner)), {})

        def __getattr__(self, name):
            return getattr(self.inner, name)

    ours, theirs = weights(SHAPES), weights(SHAPES)
    inner, plain = fusestep.AdamW(ours, max_grad_norm=1.0), fusestep.AdamW(theirs, max_grad_norm=1.0)
    train(Forwarding(inner), ours, 2)
    train(plain, theirs, 2)
    assert snapshot(inner) == snapshot(plain) and inner.grad_norm == plain.grad_norm


def test_names_of_parameters_are_kept_as_torch_keeps_them():
    model = nn.Linear(3, 2)
    ours, theirs = (module.AdamW(model.named_parameters()).state_dict() for module in (fusestep, torch.optim))
    assert (
        ours["param_groups"][0]["param_names"]
        == theirs["param_groups"][0]["param_names"]
        == ["weight", "bias"]
    )


def test_loading_keeps_dtypes_and_the_options_that_the_file_lacks():
    params = weights([(64, 64)], torch.bfloat16)
    optimizer = fusestep.AdamW(params, state_format="int8")
    train(optimizer, params, 2)
    saved = copy.deepcopy(optimizer.state_dict())
    del saved["param_groups"][0]["lr_multiplier"]
    other = fusestep.AdamW([{"params": params, "mine": 7}], state_format="int8", lr_multiplier=3.0)
    other.load_state_dict(saved)
    dtypes = [{key: x.dtype for key, x in each.state[params[0]].items()} for each in (optimizer, other)]
    assert dtypes[0] == dtypes[1] and snapshot(other) == snapshot(optimizer)
    assert (other.param_groups[0]["mine"], other.param_groups[0]["lr_multiplier"]) == (7, 3.0)


DAMAGE = {
    "shape": lambda saved: saved["state"][1].update(exp_avg=torch.zeros(17, 43)),
    "lacks": lambda saved: saved["state"][1].pop("exp_avg_sq"),
    "size": lambda saved: saved["param_groups"][0]["params"].pop(),
    "number of parameter groups": lambda saved: saved["param_groups"].clear(),
    "another optimizer's": lambda saved: saved.update(torch.optim.RMSprop(weights(SHAPES)).state_dict()),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_bad_checkpoint_changes_nothing(reason):
    params = weights(SHAPES)
    optimizer = fusestep.AdamW(params, 1e-2)
    train(optimizer, params, 1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 0.5
    DAMAGE[reason](saved)
    train(optimizer, params, 1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=reason):
        optimizer.load_state_dict(saved)
    assert snapshot(optimizer) == before and optimizer.param_groups[0]["lr"] == 1e-2


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", dict(momentum=0.9, maximize=True)), ("Adagrad", dict(lr_decay=0.1, eps=0))],
)
def test_sparse_gradients(name, options, clip, backend):
    ours, theirs = weights([(11, 5)]), weights([(11, 5)])
    optimizer = fusestep.create(name, ours, lr=0.1, **options, max_grad_norm=clip, backend=backend)
    other = getattr(torch.optim, name)(theirs, 0.1, **options)
    for step in range(6):
        rows = torch.tensor([step, 3, 3, 9 - step])  # a row may come twice
        for each, (p,) in ((optimizer, ours), (other, theirs)):
            each.zero_grad()
            nn.functional.embedding(rows, p, sparse=True).sin().sum().backward()
        if clip:
            theirs[0].grad *= (clip / (theirs[0].grad.to_dense().norm() + 1e-6)).clamp(max=1)
        optimizer.step()
        other.step()
    assert ours[0].grad.is_sparse and movement_error(ours, theirs, weights([(11, 5)])) < 1e-5


def test_minimize_returns_only_what_took_part():
    used, unused = params = weights([(3,), (3,)])
    start = used.detach().clone()
    ((p, grad),) = fusestep.SGD(params, 0.5).minimize((2 * used).sum())
    assert p is used and grad.tolist() == [2, 2, 2] and used.grad is None
    assert torch.equal(used, start - 1) and torch.equal(unused, weights([(3,), (3,)])[1])


def test_explain_describes_the_step_without_taking_it():
    params = weights([(1000,), (40, 25)])
    optimizer = fusestep.Lamb(params)
    row = optimizer.explain().splitlines()[2].split()
    assert row[:6] == ["0", "Lamb", "llvm", "on", "cpu", "fp32"] and row[-4:-1] == ["2", "2", "2,000"]
    assert not optimizer.state
    train(optimizer, params, 1)
    assert row[-1] == f"{sum(x.nbytes for state in optimizer.state.values() for x in state.values()):,}"


def test_explain_names_a_slow_layout_but_not_a_dense_one():
    dense, gaps = nn.Parameter(torch.ones(4, 6).T), nn.Parameter(torch.ones(4, 6)[:, ::2])
    optimizer = fusestep.AdamW([("dense", dense), ("gaps", gaps)])
    set_gradients([dense, gaps], 0)
    assert "'gaps'" in optimizer.explain() and "'dense'" not in optimizer.explain()


def test_create_lists_the_names_when_it_has_no_such_one():
    with pytest.raises(ValueError, match=r"'Adm'.*Adam, AdamP"):
        fusestep.create("Adm", weights(SHAPES))


def test_explain_tells_of_rows_that_are_too_short_for_vectors():
    tall, kernels = (
        fusestep.CAME(weights([shape]), lr=0.1).explain() for shape in ((640, 2), (64, 64, 1, 1))
    )
    assert "too short" in tall and "too short" not in kernels
