"""What trainers do to the optimizers that they have built, under `patch_torch`."""

import abc
import contextlib
import copy
import functools
import inspect
import pickle
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import movement_error, set_gradients, snapshot, train, weights
from test_other_packages import BNB, build, load

import fusestep

pytestmark = pytest.mark.filterwarnings("error:fusestep", "ignore:torch.distributed is disabled")
SHAPES = [(64, 96), (5, 7)]
ADAFACTOR = "transformers.optimization.Adafactor"
FIXED_RATE = dict(lr=0.01, relative_step=False, scale_parameter=False)


# Subclasses.


class Configurable(torch.optim.Optimizer, abc.ABC):
    @abc.abstractmethod
    def step(self, closure=None): ...


class FromConfig(torch.optim.AdamW, Configurable):
    """As torchtitan's."""

    class Config:
        lr = 0.03

    def __init__(self, config, *, params):
        self.config = config
        super().__init__(params, lr=config.lr, betas=(0.8, 0.9))
        self.steps = []
        self.register_step_post_hook(lambda optimizer, *_: optimizer.steps.append(1))


def test_a_subclass_that_only_adds_a_constructor_is_replaced():
    ours, theirs = weights(SHAPES), weights(SHAPES)
    train(FromConfig(FromConfig.Config(), params=theirs), theirs, 3)
    with fusestep.patch_torch():
        optimizer = FromConfig(FromConfig.Config(), params=ours)
        again = type(optimizer)(optimizer.config, params=weights(SHAPES))
    train(optimizer, ours, 3)
    assert isinstance(optimizer, FromConfig) and isinstance(optimizer, fusestep.AdamW)
    assert optimizer.steps == [1, 1, 1] and movement_error(ours, theirs, weights(SHAPES)) < 1e-5
    assert type(again) is type(optimizer) is type(pickle.loads(pickle.dumps(optimizer)))


def test_a_subclass_of_a_replaced_optimizers_type_stays_ours():
    """Horovod makes one."""
    with fusestep.patch_torch(state_format="int8"):
        first = torch.optim.AdamW(params := weights(SHAPES))
        cls = type("Distributed", (type(first),), {})
        second = cls(first.param_groups)
    train(second, params, 1)
    assert type(second) is cls and cls != torch.optim.AdamW and "exp_avg_int8" in second.state[params[0]]


# A step of the program's own.


@torch.no_grad()
def own_step_param(self, p, group, index=None):
    """As OneTrainer's and kohya's, it makes the original's state and needs that in the weight's dtype."""
    state = self.state[p]
    if not state:
        state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
    state["step"] += 1
    p.sub_(state["exp_avg"].lerp_(p.grad, 0.1), alpha=group["lr"])


def own_step(self, closure=None):
    for group in self.param_groups:
        for p in group["params"]:
            own_step_param(self, p, group)


def test_a_program_with_a_step_of_its_own_resumes_as_under_the_original():
    def run(params):
        checkpoint = None
        for first in (0, 2):
            optimizer = torch.optim.AdamW(params, lr=0.1)
            optimizer.step = types.MethodType(own_step, optimizer)
            if checkpoint:
                optimizer.load_state_dict(checkpoint)
            train(optimizer, params, 2, first)
            checkpoint = copy.deepcopy(optimizer.state_dict())
        return type(optimizer), snapshot(optimizer), checkpoint["param_groups"], optimizer.defaults

    with (
        pytest.warns(UserWarning, match="not fused.*step.. of its own"),
        fusestep.patch_torch(state_format="int8"),
    ):
        found = run(weights(SHAPES, torch.bfloat16))
    assert found == run(weights(SHAPES, torch.bfloat16)) and found[0] is torch.optim.AdamW


@pytest.mark.parametrize("name", ["step_param", "step_parameter"])
@pytest.mark.parametrize("wrapped", [False, True], ids=["OneTrainer", "kohya"])
def test_a_fused_backward_pass_that_brings_its_own_adafactor(name, wrapped, request):
    """kohya assigns to accelerate's wrapper, and only after it has resumed."""
    accelerate = pytest.importorskip("accelerate")
    request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(reset_partial_state=True))
    cls = load(ADAFACTOR)

    def step_one(self, p, group, index=None):
        alone = cls.__new__(cls)
        alone.state, alone.param_groups = self.state, [group | {"params": [p]}]
        bare_step(alone)

    def run(checkpoint):
        optimizer = inner = cls(params := weights(SHAPES, torch.bfloat16), **FIXED_RATE)
        optimizer = accelerate.Accelerator(cpu=True).prepare(inner) if wrapped else inner
        optimizer.load_state_dict(copy.deepcopy(checkpoint))
        assert not any("weight_master32" in state for state in inner.state.values())
        setattr(optimizer, name, types.MethodType(step_one, optimizer))
        set_gradients(params, 2)
        for p in params:
            getattr(optimizer, name)(p, optimizer.param_groups[0])
        return type(inner), [p.tolist() for p in params], inner.state_dict()["param_groups"]

    bare_step = torch.no_grad()(inspect.unwrap(cls.step))
    train(earlier := cls(spare := weights(SHAPES, torch.bfloat16), **FIXED_RATE), spare, 2)
    with pytest.warns(UserWarning, match=f"not fused.*{name}"), fusestep.patch_torch():
        found = run(earlier.state_dict())
    assert found == run(earlier.state_dict()) and found[0] is cls


def test_wrappers_around_our_step_leave_it_fused():
    with fusestep.patch_torch():
        optimizer = torch.optim.AdamW(params := weights(SHAPES))
    bound = optimizer.step
    optimizer.step = lambda *args: bound(*args)  # as accelerate does around a loss scaler's step
    optimizer.step = bound
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train(optimizer, params, 1)
    assert isinstance(optimizer, fusestep.AdamW)


@pytest.mark.parametrize("name", ["AdamW", "Adagrad"])
def test_a_method_that_calls_the_step_it_has_replaced_goes_on_with_the_original(name):
    ours, theirs, cls = weights(SHAPES), weights(SHAPES), getattr(torch.optim, name)
    with fusestep.patch_torch():
        optimizer = cls(ours)
    before = optimizer.step
    with pytest.warns(UserWarning, match="not fused"):
        optimizer.step = types.MethodType(lambda self: before(), optimizer)
    train(optimizer, ours, 3)
    train(cls(theirs), theirs, 3)
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("name", ["step_param", "step_parameter"])
@pytest.mark.parametrize(("path", "options"), [(ADAFACTOR, FIXED_RATE), (f"{BNB}adamw.AdamW8bit", {})])
def test_a_trainers_own_hooks_get_the_bits_of_the_ordinary_step(path, options, name, capsys):
    runs = [weights(SHAPES, torch.bfloat16) for _ in range(2)]
    hooked, plain = (build(path, params, options, {}) for params in runs)

    def hook(p, *place):
        getattr(hooked, name)(p, *place[: 1 if name == "step_param" else 2])
        p.grad = None

    for group in hooked.param_groups:
        for index, p in enumerate(group["params"]):
            p.register_post_accumulate_grad_hook(lambda p, place=(group, index): hook(p, *place))
    for _ in range(3):
        for params in runs:
            sum(p.sin().sum() for p in params).backward()
        plain.step()
        plain.zero_grad()
    first, second = capsys.readouterr().err.splitlines()
    assert snapshot(hooked) == snapshot(plain) and first == second


def test_a_compiled_step_has_the_same_bits():
    runs = [weights(SHAPES) for _ in range(2)]
    with fusestep.patch_torch():
        compiled, plain = (torch.optim.AdamW(params) for params in runs)
        step = torch.compile(lambda: compiled.step(), backend="eager")
        for i in range(2):
            set_gradients(runs[0], i)
            step()
    train(plain, runs[1], 2)
    assert snapshot(compiled) == snapshot(plain)


# Optimizers that we have not replaced.


class FusedLAMB(torch.optim.Optimizer):
    def step(self, closure=None):
        pass


class Container(torch.optim.Optimizer):
    def __init__(self, inner):
        self.optimizers = [inner]
        super().__init__(inner.param_groups[0]["params"], {})

    def step(self, closure=None):
        self.optimizers[0].step()


def test_an_optimizer_that_we_have_not_replaced_says_so_at_its_first_step(capsys):
    params, earlier = weights(SHAPES), torch.optim.SGD(weights(SHAPES))
    with fusestep.patch_torch():
        for optimizer in (FusedLAMB(params, {}), earlier, Container(torch.optim.AdamW(params))):
            train(optimizer, params, 2)
    FusedLAMB(params, {}).step()
    other, unpatched, replaced = capsys.readouterr().err.splitlines()
    assert f"not replaced {__name__}.FusedLAMB" in other and other.endswith("timm.optim.lamb.Lamb.")
    assert "built before the patch" in unpatched and "has replaced torch.optim.AdamW" in replaced


# DeepSpeed's ZeRO.


def zero(make, shapes=SHAPES):
    """As DeepSpeed does, it gives each group one flat copy of its weights, and steps one group at a time."""
    optimizer = make([{"params": [p]} for p in weights(shapes)])
    groups = optimizer.param_groups
    flat = [group["params"][0].detach().flatten().clone().requires_grad_() for group in groups]
    for group, each in zip(groups, flat, strict=True):
        group["params"] = [each]
    getattr(optimizer, "train", lambda: None)()
    for step in range(3):
        set_gradients(flat, step)
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
            optimizer.param_groups = groups
    return optimizer, flat


@pytest.mark.parametrize(
    ("path", "stays_ours"),
    [
        ("torch.optim.AdamW", True),
        (f"{BNB}adamw.AdamW", True),
        (ADAFACTOR, False),
        ("prodigyopt.prodigy.Prodigy", False),
        ("schedulefree.adamw_schedulefree.AdamWScheduleFree", False),
    ],
)
def test_flat_weights_run_also_where_our_class_refuses_them(path, stays_ours):
    cls = load(path)
    told = contextlib.nullcontext() if stays_ours else pytest.warns(UserWarning, match="not fused.*DeepSpeed")
    with told, fusestep.patch_torch():
        optimizer, ours = zero(cls)
    assert type(optimizer) in [cls] and {cls: 1}[type(optimizer)]
    assert isinstance(optimizer, fusestep.Optimizer) == stays_ours
    assert movement_error(ours, zero(cls)[1], [p.flatten() for p in weights(SHAPES)]) < 1e-5


def test_an_8_bit_class_keeps_its_size_on_flat_weights():
    with fusestep.patch_torch():
        optimizer, (flat,) = zero(load(f"{BNB}adamw.AdamW8bit"), [(300, 300)])
    assert isinstance(optimizer, fusestep.Optimizer)
    assert sum(x.nbytes for x in optimizer.state[flat].values()) < 2.13 * flat.numel()


# State that the program makes or flattens itself.


def narrow_moments(optimizer, *_):
    for p in optimizer.param_groups[0]["params"]:
        if not optimizer.state[p]:
            zeros = functools.partial(torch.zeros_like, p, dtype=torch.bfloat16)
            optimizer.state[p].update(step=torch.zeros(()), exp_avg=zeros(), exp_avg_sq=zeros())


@pytest.mark.parametrize(
    ("flags", "like"), [({}, "bf16"), ({"state_format": "fp32"}, "fp32"), ({"state_format": "int8"}, "int8")]
)
def test_narrow_state_from_a_hook_stays_narrow_unless_a_format_is_given(flags, like):
    ours, wanted = weights(SHAPES), weights(SHAPES)
    with fusestep.patch_torch(**flags):
        optimizer = torch.optim.AdamW(ours)
    optimizer.register_step_pre_hook(narrow_moments)
    train(optimizer, ours, 3)
    train(plain := fusestep.AdamW(wanted, state_format=like), wanted, 3)
    assert snapshot(optimizer) == snapshot(plain)


class Flattened:
    """As torchtitan does, it names the entries itself, and reads back those that its optimizer has."""

    def __init__(self, params, cls=torch.optim.AdamW, **options):
        self.optimizer = cls([(f"layers.{i}.weight", p) for i, p in enumerate(params)], **options)
        (self.group,) = self.optimizer.param_groups
        rate, self.group["lr"] = self.group["lr"], 0.0
        train(self.optimizer, params, 1, scale=0.0)
        self.group["lr"] = rate
        for state in self.optimizer.state.values():
            state.get("step", torch.zeros(())).zero_()

    def state_dict(self):
        saved, flat = self.optimizer.state_dict(), {}
        (group,) = saved["param_groups"]
        for index, name in enumerate(group["param_names"]):
            flat |= {f"state.{name}.{key}": x for key, x in saved["state"][index].items()}
            flat |= {f"param_groups.{name}.{key}": x for key, x in group.items() if "param" not in key}
        return flat

    def load_state_dict(self, flat):
        (group,) = self.optimizer.param_groups
        names, held = group["param_names"], [self.optimizer.state[p] for p in group["params"]]
        state = {i: {key: flat[f"state.{names[i]}.{key}"] for key in its} for i, its in enumerate(held)}
        options = {key: flat[f"param_groups.{names[0]}.{key}"] for key in group if "param" not in key}
        self.optimizer.load_state_dict({"state": state, "param_groups": [options | {"params": list(state)}]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("formats", [{}, {"state_format": "int8", "weight_format": "master24"}], ids=str)
def test_a_folder_that_the_program_flattens_goes_over_to_ours_and_back(formats, dtype, tmp_path):
    """The same run carries its state in ordinary state dicts too, and must end on the same bits."""
    runs = [weights(SHAPES, dtype) for _ in range(2)]
    legs = [None, formats, formats, {"state_format": "fp32", "weight_format": "nearest"}, None]
    for leg, options in enumerate(legs):
        with contextlib.nullcontext() if options is None else fusestep.patch_torch(**options):
            by_folder, by_dict = (Flattened(params, lr=1.0 if leg else 0.03) for params in runs)
        if leg:
            dcp.load({"optimizer": by_folder}, checkpoint_id=tmp_path / str(leg - 1))
            by_dict.optimizer.load_state_dict(carried)  # noqa: F821
        for each, params in zip((by_folder, by_dict), runs, strict=True):
            train(each.optimizer, params, 2, 2 * leg)
        assert all(map(torch.equal, *runs)), leg
        dcp.save({"optimizer": by_folder}, checkpoint_id=tmp_path / str(leg))
        carried = by_dict.optimizer.state_dict()
    assert carried["param_groups"][0]["lr"] == by_folder.optimizer.param_groups[0]["lr"] == 0.03


def test_a_flattened_folder_of_another_optimizer_is_refused(tmp_path):
    dcp.save({"optimizer": Flattened(weights(SHAPES), torch.optim.RMSprop)}, checkpoint_id=tmp_path)
    with fusestep.patch_torch(state_format="int8"), pytest.raises(ValueError, match=r"lacks .*exp_avg"):
        dcp.load({"optimizer": Flattened(weights(SHAPES))}, checkpoint_id=tmp_path)
