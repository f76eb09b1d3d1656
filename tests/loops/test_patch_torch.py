"""`patch_torch`, and `import fusestep as optim`."""

import contextlib
import copy
import functools
import importlib
import inspect
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import USUAL, movement_error, snapshot, train, weights
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import AdamW

import fusestep

NAMES = [name for name in fusestep.names() if hasattr(torch.optim, name)]
SHAPES = [(64, 96), (5, 7)]
pytestmark = pytest.mark.filterwarnings("error:fusestep", "ignore:torch.distributed is disabled")


@pytest.mark.parametrize("name", NAMES)
def test_each_of_torchs_classes_gives_ours_and_stays_an_instance(name):
    cls, runs = getattr(torch.optim, name), [weights(SHAPES) for _ in range(2)]
    signature = inspect.signature(cls)
    with fusestep.patch_torch():
        replaced = cls(iter(runs[0]), **USUAL[name])
        assert inspect.signature(cls) == signature
    ours = fusestep.create(name, runs[1], **USUAL[name])
    assert (
        all(isinstance(replaced, each) for each in (*cls.__mro__, type(ours)))
        and type(replaced).__name__ == name
    )
    for optimizer, params in zip((replaced, ours), runs, strict=True):
        train(optimizer, params, 3)
    assert snapshot(replaced) == snapshot(ours)
    for twin in (copy.deepcopy(replaced), pickle.loads(pickle.dumps(replaced))):
        train(twin, twin.param_groups[0]["params"], 1, first=3)
        assert type(twin) is type(replaced) and snapshot(twin) != snapshot(ours)
    assert type(cls(runs[0])) is cls


def test_a_pickle_of_the_first_release_opens():
    """It names the class in `compat.patched`, and has no record of the constructor's call."""
    with fusestep.patch_torch():
        train(optimizer := AdamW(params := weights(SHAPES)), params, 1)
    state = copy.deepcopy({key: x for key, x in optimizer.__getstate__().items() if key != "_call"})
    opened = object.__new__(pickle.loads(b"cfusestep.compat.patched\nAdamW\n."))
    opened.__setstate__(state)
    for each in (optimizer, opened):
        train(each, each.param_groups[0]["params"], 1, first=1)
    assert snapshot(opened) == snapshot(optimizer)


def test_the_only_class_that_is_left_is_lbfgs():
    theirs = {
        x for x in vars(torch.optim).values() if isinstance(x, type) and issubclass(x, torch.optim.Optimizer)
    }
    assert {each.__name__ for each in theirs} - set(NAMES) == {"LBFGS", "Optimizer"}


def test_the_first_step_says_what_the_state_takes(capsys):
    params = weights(SHAPES, torch.bfloat16)
    handle = fusestep.patch_torch(state_format="int8", weight_format="master24")
    optimizer = AdamW([{"params": iter(params)}, {"params": torch.ones(99)}], 1e-2, (0.8, 0.9), fused=True)
    handle.undo()
    handle.undo()
    train(optimizer, params, 2)
    size = sum(x.nbytes for state in optimizer.state.values() for x in state.values())
    (line,) = capsys.readouterr().err.splitlines()
    assert all(part in line for part in ("torch.optim.AdamW", "int8", "master24", f" {size:,} bytes"))
    assert optimizer.param_groups[0]["betas"] == (0.8, 0.9)


class Mine(AdamW):
    def zero_grad(self, set_to_none=False):
        super().zero_grad(set_to_none)


class Counting(AdamW):
    def __init__(self, params):
        self._step = 0
        super().__init__(params)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Mine, "subclass of AdamW with its own zero_grad"),
        (Counting, "the attribute _step"),
        (lambda params: AdamW(iter(params), differentiable=True), "differentiable"),
        (lambda params: AdamW([{"params": iter(params), "differentiable": True}]), "differentiable"),
        (lambda params: AdamW([{"params": params, "caution": "mine"}]), "caution"),
        (lambda params: AdamW([*params, torch.ones(3).to_sparse().requires_grad_()]), "dense tensor"),
    ],
)
def test_what_we_cannot_serve_keeps_torchs_code_and_says_so_once(make, reason):
    with pytest.warns(UserWarning) as caught, fusestep.patch_torch(state_format="int8"):
        optimizers = [make(weights(SHAPES)) for _ in range(2)]
    kept, unused = (str(each.message) for each in caught)
    assert reason in kept and "replaced no optimizer" in unused
    assert (
        not isinstance(optimizers[0], fusestep.Optimizer) and len(optimizers[0].param_groups[0]["params"]) > 1
    )


def test_a_programs_own_lr_multiplier_is_left_to_it():
    runs = [weights(SHAPES) for _ in range(2)]
    with fusestep.patch_torch():
        train(AdamW([{"params": runs[0], "lr_multiplier": 0.1}]), runs[0], 2)
    train(AdamW([{"params": runs[1], "lr_multiplier": 0.1}]), runs[1], 2)
    assert movement_error(*runs, weights(SHAPES)) < 1e-5


def test_bad_input_raises_and_leaves_torch_as_it_was():
    before = vars(AdamW)["__init__"]
    for options, error in (({"state_format": "int9"}, ValueError), ({"lr": 1.0}, TypeError)):
        with pytest.raises(error, match=next(iter(options))):
            fusestep.patch_torch(**options)
    with pytest.raises(RuntimeError, match="patched already"), fusestep.patch_torch():
        fusestep.patch_torch()
    for params, options in ((weights(SHAPES), {"nonsense": 1}), (weights(SHAPES)[0], {})):
        with pytest.raises(TypeError), fusestep.patch_torch():
            AdamW(params, **options)
    assert vars(AdamW)["__init__"] is before


def test_hogwilds_adagrad_shares_its_sums():
    ours, theirs = weights(SHAPES), weights(SHAPES)
    with fusestep.patch_torch():
        optimizer = torch.optim.Adagrad(ours, initial_accumulator_value=0.5)
    optimizer.share_memory()
    sums = optimizer.state[ours[0]]["sum"]
    train(optimizer, ours, 2)
    train(torch.optim.Adagrad(theirs, initial_accumulator_value=0.5), theirs, 2)
    assert optimizer.state[ours[0]]["sum"] is sums and sums.is_shared()
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-5


def by_file(model, old, new, folder):
    torch.save(old.state_dict(), folder)
    new.load_state_dict(torch.load(folder))


def by_folder(model, old, new, folder, flat=False):
    model.zero_grad()  # or torch makes no state to load into
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    dcp.save(
        {"app": {"optimizer": get_optimizer_state_dict(model, old, options=options)}}, checkpoint_id=folder
    )
    state = {"app": {"optimizer": get_optimizer_state_dict(model, new, options=options)}}
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, new, state["app"]["optimizer"], options=options)


def by_flat_folder(*arguments):
    by_folder(*arguments, flat=True)


BACK = {"weight_format": "nearest"}


@pytest.mark.parametrize(
    ("carry", "dtype", "options", "limit"),
    [
        *((carry, torch.float32, {}, 1e-5) for carry in (by_file, by_folder, by_flat_folder)),
        *((carry, torch.float32, {"state_format": "int8"}, 0.03) for carry in (by_file, by_folder)),
        *((carry, torch.bfloat16, {}, 0.03) for carry in (by_file, by_folder)),
    ],
)
def test_a_run_goes_over_to_ours_and_back(carry, dtype, options, limit, tmp_path):
    model, plain = torch.nn.ParameterList(weights(SHAPES, dtype)), weights(SHAPES, dtype)
    train(AdamW(plain, lr=0.03), plain, 12)
    old = AdamW(model, lr=0.03)
    train(old, model, 3)
    for leg, formats in enumerate((options, BACK), 1):
        with fusestep.patch_torch(**formats):
            carry(model, old, new := AdamW(model, lr=1.0), tmp_path / str(leg))
        train(old := new, model, 3, first=3 * leg)
    carry(model, old, new := AdamW(model, lr=1.0), tmp_path / "last")
    train(new, model, 3, first=9)
    assert type(new) is AdamW and movement_error(model, plain, weights(SHAPES, dtype)) < limit


def test_a_folder_without_the_optimizer_still_raises(tmp_path):
    model = torch.nn.ParameterList(weights(SHAPES))
    dcp.save({"other": torch.ones(1)}, checkpoint_id=tmp_path)
    with fusestep.patch_torch(), pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"optimizer": get_optimizer_state_dict(model, AdamW(model))}, checkpoint_id=tmp_path)


@pytest.mark.parametrize("name", ["lr_scheduler", "swa_utils"])
def test_the_package_stands_in_for_torch_optim(name):
    assert (
        getattr(fusestep, name) is importlib.import_module(f"fusestep.{name}") is getattr(torch.optim, name)
    )


def test_a_step_that_the_program_has_wrapped_stays_in_use(monkeypatch):
    calls, original = [], torch.optim.SGD.step
    wrapper = functools.wraps(original)(lambda self: calls.append(original(self)))
    monkeypatch.setattr(torch.optim.SGD, "step", wrapper)
    with pytest.warns(UserWarning, match="replaced its step"), fusestep.patch_torch():
        AdamW(weights(SHAPES))
        torch.optim.SGD(weights(SHAPES)).step()
    assert len(calls) == 1


def test_an_optimizer_that_is_rebuilt_from_another_keeps_the_patchs_options():
    with fusestep.patch_torch(state_format="int8"):
        first = torch.optim.Adam(weights(SHAPES), lr=0.5)
        rebuilt = type(first)(weights(SHAPES), lr=0.5), torch.optim.Adam(weights(SHAPES), **first.defaults)
    assert all(each.defaults == first.defaults for each in rebuilt)


def test_what_programs_do_to_torchs_optimizers():
    runs = []
    for context in (fusestep.patch_torch, contextlib.nullcontext):
        runs.append(weights(SHAPES))
        with context():
            optimizer = torch.optim.Adagrad(runs[-1])
        for state in optimizer.state.values():
            state["sum"].fill_(10.0)
        optimizer.grad_norm = "mine"
        own = dict(lr=0.1, lr_decay=0, eps=1e-10, weight_decay=0, foreach=None, maximize=False, fused=None)
        optimizer.param_groups = [dict(params=runs[-1], differentiable=False, **own)]
        train(optimizer, runs[-1], 2)
        assert optimizer.grad_norm == "mine"
    assert movement_error(*runs, weights(SHAPES)) < 1e-5


def test_a_weight_that_could_not_step_and_never_does_spoils_no_report(capsys):
    with fusestep.patch_torch():
        optimizer = torch.optim.Adafactor([*(params := weights(SHAPES)), *weights(SHAPES, torch.complex64)])
    train(optimizer, params, 1)
    assert "704 bytes" in capsys.readouterr().err
