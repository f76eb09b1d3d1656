"""`patch_torch` on each class of another package, against that class itself."""

import contextlib
import copy
import functools
import importlib
import importlib.util
import io
import pickle
import sys
import types

import musgd_formula
import pytest
import shared_probe
import torch
from helpers import LOW_RANK, movement_error, ready, snapshot, train, weights

import fusestep
from fusestep.compat.equals import REPLACED

pytestmark = pytest.mark.filterwarnings("error:fusestep", "ignore:Paged optimizers", "ignore::FutureWarning")
SHAPES = [(64, 128), (37,)]
PATHS = [path for path in REPLACED if not path.startswith("torch.")]
# Sums within a step, and what the original copies from its defaults or leaves None. Its checkpoint has them.
PRODIGYPLUS_ONLY = (
    "running_d_numerator",
    "running_d_denom",
    "running_weight_sum",
    "optimiser_version",
    "shared_d",
)
BNB = "bitsandbytes.optim."
DECAY = dict(weight_decay=0.1)
ADAM = dict(lr=3e-3, betas=(0.7, 0.8), eps=1e-2, **DECAY)
# By our class, or by package and our class. test_peers.py covers the other options of the same signatures.
CHANGED = {
    **dict.fromkeys(("Adam", "AdamW", "AdamP", "LaProp", *LOW_RANK), ADAM),
    "AdaBelief": ADAM | dict(rectify=False),
    "AdaMuon": dict(momentum=0.7, nesterov=True, adamw_lr=0.01, **DECAY),
    "Adagrad": dict(eps=1e-2, **DECAY),
    "Adan": dict(betas=(0.7, 0.8, 0.9), no_prox=True, **DECAY),
    "AdEMAMix": ADAM | dict(betas=(0.7, 0.8, 0.95), alpha=2.0, t_alpha=6, t_beta3=6),
    "Adopt": ADAM | dict(decoupled=True, caution=True),
    "CAME": dict(clip_threshold=0.7, betas=(0.7, 0.8, 0.9), **DECAY),
    "DAdaptAdam": dict(betas=(0.7, 0.8), decouple=True, use_bias_correction=True, **DECAY),
    "Kron": dict(momentum=0.7, preconditioner_update_probability=0.5, flatten=True, **DECAY),
    "MuSGD": dict(momentum=0.7, nesterov=True, muon=0.2, sgd=1.0, **DECAY),
    "SignSGD": dict(momentum=0.7, maximize=True, **DECAY),
    "Lamb": ADAM | dict(max_grad_norm=5.0, trust_clip=True),
    "Lars": dict(momentum=0.8, nesterov=True, **DECAY),
    "Lion": dict(lr=3e-3, betas=(0.7, 0.8), **DECAY),
    "Prodigy": dict(betas=(0.7, 0.8), d_coef=20.0, safeguard_warmup=True, **DECAY),
    "ProdigyPlusScheduleFree": dict(betas=(0.7, 0.8), d_coef=2.0, split_groups_mean=True, **DECAY),
    "RAdamScheduleFree": ADAM | dict(silent_sgd_phase=False),
    "RMSprop": dict(alpha=0.7, eps=1e-2, momentum=0.5, **DECAY),
    "RMSpropTF": dict(momentum=0.8, decoupled_decay=True, **DECAY),
    "ScheduleFreeAdamW": ADAM | dict(warmup_steps=5, r=0.5),
    "SGD": dict(momentum=0.7, dampening=0.3, nesterov=True, **DECAY),
    "SGDP": dict(momentum=0.7, nesterov=True, **DECAY),
    "SGDScheduleFree": dict(lr=0.01, momentum=0.7, warmup_steps=5, **DECAY),
    "StableAdamW": ADAM | dict(decouple_lr=True, weight_decay=9e-4, kahan_sum=True),
    "TransformersAdafactor": dict(lr=0.01, relative_step=False, scale_parameter=False, beta1=0.8, **DECAY),
}


@functools.cache
def load(path):
    module, _, name = path.rpartition(".")
    if module.startswith("ultralytics."):  # our stand-in, under the real class's name
        spec = importlib.util.spec_from_file_location(module, musgd_formula.__file__)
        spec.loader.exec_module(stand_in := importlib.util.module_from_spec(spec))
        return stand_in.MuSGD
    if not module.startswith("timm."):
        return getattr(pytest.importorskip(module), name)
    if (spec := importlib.util.find_spec("timm")) is None:
        pytest.skip("timm is not installed")
    with pytest.MonkeyPatch.context() as patch:  # timm's own __init__ needs torchvision
        for package in ("timm", "timm.optim"):
            patch.setitem(sys.modules, package, types.ModuleType(package))
            sys.modules[package].__path__ = [
                spec.submodule_search_locations[0] + package[4:].replace(".", "/")
            ]
        return getattr(importlib.import_module(module), name)


@pytest.fixture(autouse=True)
def no_compiler():
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its step
        yield


def needed(path):
    """The arguments without which a class does not run on a CPU, or hardly moves."""
    ours = REPLACED[path].ours
    options = {
        "SGD": dict(lr=0.01, momentum=0.9),
        "AdaMuon": dict(algo="adamuon"),
        "SGDP": dict(lr=0.01),
        "CAME": dict(lr=0.01),
        "Prodigy": dict(d0=3e-3),
        "ProdigyPlusScheduleFree": dict(d0=3e-3),
        "DAdaptAdam": dict(d0=3e-3),
    }.get(ours, {})
    return dict(lr=0.01, triton=False) if path.startswith("optimi.") else options


def is_narrow(path):
    return path.endswith(("4bit", "8bit", "Fp8"))


def limit(path):
    """Two quantizers differ by their noise. The tests with fp32 state hold the maths of such classes."""
    if is_narrow(path):
        return 0.3 if "4bit" in path else 0.05
    return 4 * 2**-8 if "muon" in path else 2e-5


def build(path, params, options=(), patch=None):
    """With `patch`, the options of `patch_torch`, it is replaced."""
    cls = load(path)
    with contextlib.nullcontext() if patch is None else fusestep.patch_torch(**patch):
        groups = [{"params": iter(params[:1])}, {"params": params[1:], "weight_decay": 0.0}]
        if REPLACED[path].ours in LOW_RANK:
            groups[0].update(rank=4, update_proj_gap=2, scale=16.0, proj_type="std")
            groups[0].update({"proj": "random", "scale_type": "channel"} if "apollo" in path else {})
        if REPLACED[path].ours == "MuSGD":
            groups[0]["use_muon"] = True
        optimizer = ready(cls(groups, **needed(path) | dict(options)))
    return shared_probe.share_draws(optimizer, sys.modules[cls.__module__]) if "Kron" in path else optimizer


def run(optimizer, params, steps, first=0):
    for step in range(first, first + steps):
        train(optimizer, params, 1, step)
        for group in optimizer.param_groups:
            if group["lr"] is not None:
                group["lr"] *= 0.95


def saved(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    projectors = [type(x["projector"]) for x in checkpoint["state"].values() if "projector" in x]
    with torch.serialization.safe_globals(projectors):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def state_bytes(optimizer):
    def size(x):
        return sum(getattr(x, name).nbytes for name in x.tensor_attrs) if hasattr(x, "codes") else x.nbytes

    return sum(size(x) for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x))


@pytest.mark.slow
@pytest.mark.parametrize("changed", [False, True], ids=["defaults", "changed"])
@pytest.mark.parametrize("path", PATHS)
def test_it_trains_as_the_original(path, changed, capsys):
    options = CHANGED[REPLACED[path].ours] if changed else {}
    ours, theirs = weights(SHAPES), weights(SHAPES)
    replaced, original = build(path, ours, options, {}), build(path, theirs, options)
    assert isinstance(replaced, fusestep.Optimizer) and isinstance(replaced, type(original))
    assert type(replaced) in [type(original)] and type(replaced).__name__ == type(original).__name__
    run(replaced, ours, 8)
    run(original, theirs, 8)
    assert movement_error(ours, theirs, weights(SHAPES)) < limit(path)
    assert f"has replaced {path}," in capsys.readouterr().err
    wanted = ("int4" if "4bit" in path else "int8", "stochastic") if is_narrow(path) else ("fp32", "master32")
    wanted = ("fp32", "stochastic") if REPLACED[path].ours in LOW_RANK else wanted
    assert (replaced.defaults["state_format"], replaced.defaults["weight_format"]) == wanted
    for own, group in zip(replaced.param_groups, original.param_groups, strict=True):
        for key in group.keys() - {"params", "step", "setup", "max_grad_norm", *PRODIGYPLUS_ONLY}:
            assert own[key] == group[key] or own[key] == pytest.approx(group[key], rel=1e-4), key


@pytest.mark.parametrize("path", [path for path in PATHS if is_narrow(path)])
def test_without_quantizers_a_low_bit_class_has_the_originals_maths(path):
    """Both keep small weights' state in fp32."""
    shapes, options = [(13, 17), (37,)], CHANGED[REPLACED[path].ours]
    ours, theirs = weights(shapes), weights(shapes)
    run(build(path, ours, options, {}), ours, 8)
    run(build(path, theirs, options), theirs, 8)
    assert movement_error(ours, theirs, weights(shapes)) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_a_run_goes_over_to_ours_and_back(path):
    options = CHANGED[REPLACED[path].ours]
    params, plain = weights(SHAPES), weights(SHAPES)
    run(uninterrupted := build(path, plain, options), plain, 6)
    if path.startswith("prodigyplus."):  # its own load widens its bf16 state, which changes its run
        uninterrupted.load_state_dict(saved(uninterrupted.state_dict()))
    run(uninterrupted, plain, 3, 6)
    run(old := build(path, params, options), params, 3)
    (new := build(path, params, options, {})).load_state_dict(saved(old.state_dict()))
    run(new, params, 3, 3)
    with fusestep.patch_torch(only=[]):
        (last := build(path, params, options)).load_state_dict(saved(new.state_dict()))
    run(last, params, 3, 6)
    assert type(last) is load(path) and movement_error(params, plain, weights(SHAPES)) < limit(path)
    assert state_bytes(last) <= state_bytes(uninterrupted) + 64
    assert all(own.keys() >= its.keys() for own, its in zip(last.param_groups, old.param_groups, strict=True))


SOME = [
    f"{BNB}adamw.AdamW8bit",
    f"{BNB}sgd.SGD8bit",
    "torchao.optim.adam.AdamW4bit",
    "optimi.adamw.AdamW",
    "optimi.lion.Lion",
    "optimi.stableadamw.StableAdamW",
    "schedulefree.radam_schedulefree.RAdamScheduleFree",
    "prodigyopt.prodigy.Prodigy",
    "transformers.optimization.Adafactor",
    "apollo_torch.apollo.AdamW",
]


@pytest.mark.parametrize("path", SOME)
def test_with_bf16_weights_it_resumes_and_unpickles_to_the_bit_and_goes_back(path):
    options, params = CHANGED[REPLACED[path].ours], weights(SHAPES, torch.bfloat16)
    run(first := build(path, params, options, {}), params, 3)
    resumed = build(path, copy.deepcopy(params), options, {})
    resumed.load_state_dict(saved(first.state_dict()))
    back = build(path, copy.deepcopy(params), options)
    back.load_state_dict(saved(first.torch_state_dict()))
    start, twins = copy.deepcopy(params), [resumed, pickle.loads(pickle.dumps(first)), copy.deepcopy(first)]
    for each in (first, back, *twins):
        run(each, [group["params"][0] for group in each.param_groups], 3, 3)
    assert all(snapshot(each) == snapshot(first) and type(each) is type(first) for each in twins)
    # The original rounds each step to bf16.
    assert movement_error([group["params"][0] for group in back.param_groups], params, start) < 0.3


@pytest.mark.parametrize("path", [path for path in SOME if path.startswith("optimi.")])
def test_kahan_sums_become_low_bits(path):
    params = weights(SHAPES, torch.bfloat16)
    run(old := build(path, params), params, 3)
    (new := build(path, params, patch={})).load_state_dict(saved(old.state_dict()))
    sums = old.state[params[0]]["kahan_comp"]
    # Low bits reach half way to the next bf16 value, and a few of optimi's sums are larger.
    assert movement_error([new.master_weight(params[0])], [params[0].float() + sums], params[:1]) < 0.02


@pytest.mark.parametrize("name", ["adamw.AdamW", "sgd.SGD", "rmsprop.RMSprop", "lion.Lion"])
def test_a_scheduler_that_writes_bitsandbytes_betas_has_the_same_effect(name):
    runs = []
    for patch in ({}, None):
        runs.append(params := weights(SHAPES))
        optimizer = build(BNB + name, params, patch=patch)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=9, base_momentum=0.3)
        for step in range(8):
            train(optimizer, params, 1, step)
            scheduler.step()
    assert movement_error(*runs, weights(SHAPES)) < 2e-5


@pytest.mark.parametrize(
    ("path", "options", "reason"),
    [
        (f"{BNB}ademamix.AdEMAMix8bit", dict(t_alpha=5), "t_alpha and t_beta3 differ"),
        ("lion_pytorch.lion_pytorch.Lion", dict(decoupled_weight_decay=True), "decoupled_weight_decay"),
        ("optimi.adamw.AdamW", dict(decouple_lr=True, weight_decay=1e-4), "decouple_lr"),
        ("optimi.lion.Lion", dict(gradient_release=True), "gradient_release"),
        ("prodigyopt.prodigy.Prodigy", dict(slice_p=11), "slice_p"),
        ("timm.optim.muon.Muon", dict(algo="muon"), "algo"),
        (
            f"{BNB}adamw.AdamW",
            dict(args=types.SimpleNamespace(optim_bits=32, min_8bit_size=9, max_unorm=0.1, skip_zeros=False)),
            "args",
        ),
    ],
)
def test_an_argument_that_we_cannot_honour_keeps_the_original(path, options, reason):
    ours, theirs = weights(SHAPES), weights(SHAPES)
    with pytest.warns(UserWarning, match="replaced no optimizer"), pytest.warns(UserWarning, match=reason):
        kept = build(path, ours, options, {"state_format": "int8"})
    original = build(path, theirs, options)
    assert type(kept) is type(original) and kept.defaults == original.defaults
    if "gradient_release" not in options:
        run(kept, ours, 2)
        run(original, theirs, 2)
        assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize(
    ("path", "key"),
    [(f"{BNB}adamw.AdamW", {"amsgrad": True}), ("prodigyopt.prodigy.Prodigy", {"d_coef": 2.0})],
)
def test_a_groups_key_that_the_original_ignores_keeps_the_original(path, key):
    runs = weights(SHAPES), weights(SHAPES)
    with pytest.warns(UserWarning, match=f"leaves .*{next(iter(key))}"), fusestep.patch_torch():
        torch.optim.SGD(weights(SHAPES))
        run(load(path)([{"params": runs[0][:1]}, {"params": runs[0][1:], **key}]), runs[0], 3)
    run(load(path)([{"params": runs[1][:1]}, {"params": runs[1][1:], **key}]), runs[1], 3)
    assert all(map(torch.equal, *runs))


def formats(optimizer, params):
    keys = [
        key
        for p in params
        for key in optimizer.state[p]
        if key in ("exp_avg", "exp_avg_int8", "exp_avg_int4")
    ]
    return [key.removeprefix("exp_avg").removeprefix("_") or "fp32" for key in keys]


@pytest.mark.parametrize(
    ("bits", "flags", "wanted"),
    [
        (8, {}, ["fp32", "fp32", "fp32", "fp32", "int8", "int8"]),
        (8, {"state_format": "int4"}, ["fp32", "fp32", "fp32", "fp32", "int4", "int4"]),
        (8, {"state_format": "fp32"}, ["fp32"] * 6),
        (32, {}, ["fp32"] * 5 + ["int8"]),
        (32, {"state_format": "int8"}, ["fp32", "fp32", "fp32", "int8", "int8", "int8"]),
    ],
)
def test_bitsandbytes_overrides_and_smallest_size(bits, flags, wanted):
    cls, manager = (
        load(f"{BNB}adamw.AdamW"),
        sys.modules["bitsandbytes.optim"].GlobalOptimManager.get_instance(),
    )
    params = weights([(128, 64)] * 3 + [(80, 64)] + [(128, 64)] * 2)
    manager.override_config(params[0], "optim_bits", 32)
    manager.index2config[0, 2] = {"optim_bits": 32}
    with fusestep.patch_torch(**flags):
        optimizer = cls(params, optim_bits=bits, min_8bit_size=6000)
    manager.register_module_override(types.SimpleNamespace(weight=params[1]), "weight", {"optim_bits": 32})
    manager.override_config(params[5], "optim_bits", 8)
    train(optimizer, params, 2)
    assert formats(optimizer, params) == wanted
    if not flags:
        train(original := cls(params, optim_bits=bits, min_8bit_size=6000), params, 1)
        assert [original.state[p]["state1"].dtype == torch.uint8 for p in params] == [
            x != "fp32" for x in wanted
        ]


@pytest.mark.parametrize("resumes", [False, True])
def test_an_override_of_a_weights_rate_gives_the_original_back(resumes):
    path, runs = f"{BNB}adamw.AdamW8bit", (weights(SHAPES), weights(SHAPES))
    optimizers = build(path, runs[0], patch={}), build(path, runs[1])
    train(earlier := build(path, spare := weights(SHAPES)), spare, 2)
    with pytest.warns(UserWarning, match=r"GlobalOptimManager sets \['lr'\]"):
        for optimizer, params in zip(optimizers, runs, strict=True):
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            optimizer.mng.override_config(params[0], "lr", 0.1)
            if resumes:
                optimizer.load_state_dict(earlier.state_dict())
            for step in range(3):
                train(optimizer, params, 1, step)
                scheduler.step()
    assert snapshot(optimizers[0]) == snapshot(optimizers[1])


@pytest.mark.parametrize(
    ("path", "flags", "advice"),
    [
        ("torch.optim.AdamW", {}, "pass --weight-format stochastic --state-format bf16."),
        ("torch.optim.AdamW", dict(weight_format="stochastic", state_format="bf16"), None),
        ("transformers.optimization.Adafactor", {}, "pass --weight-format stochastic."),
        ("transformers.optimization.Adafactor", dict(weight_format="stochastic"), None),
        ("optimi.adamw.AdamW", dict(state_format="bf16"), None),
        (f"{BNB}adamw.AdamW", {}, "pass --weight-format stochastic."),
        (f"{BNB}adamw.AdamW8bit", {}, None),
        (f"{BNB}adamw.AdamW8bit", dict(state_format="fp32"), "pass --state-format int8."),
        (f"{BNB}adagrad.Adagrad8bit", {}, "leave bitsandbytes out of --only."),
        ("torchao.optim.adam.AdamW4bit", {}, None),
    ],
)
def test_the_first_step_says_if_the_state_has_grown(path, flags, advice, capsys):
    shapes = [(512, 256), (37,)]
    ours, theirs = weights(shapes, torch.bfloat16), weights(shapes, torch.bfloat16)
    run(replaced := build(path, ours, patch=flags), ours, 1)
    run(original := build(path, theirs), theirs, 1)
    line = capsys.readouterr().err.strip()
    assert (state_bytes(replaced) > 1.1 * state_bytes(original)) == ("more than" in line) == bool(advice)
    if advice:
        size = int(line.partition("original's ")[2].partition(".")[0].replace(",", ""))
        assert line.endswith(advice) and size == pytest.approx(state_bytes(original), rel=0.02)


def test_only_limits_the_packages(capsys):
    cls, params = load(f"{BNB}adamw.AdamW8bit"), weights(SHAPES)
    for only, wanted in ((["torch"], [True, False]), (["bitsandbytes", "lion-pytorch"], [False, True])):
        with fusestep.patch_torch(only=only):
            built = torch.optim.AdamW(params), cls(params)
            train(built[wanted.index(False)], params, 1)
        assert [isinstance(each, fusestep.Optimizer) for each in built] == wanted
    assert not capsys.readouterr().err
    with pytest.raises(ValueError, match=r"\['bnb'\]. Choose from .*bitsandbytes"):
        fusestep.patch_torch(only=["bnb"])


def test_undo_leaves_every_class_as_it_was():
    classes = [torch.optim.Optimizer, *map(load, PATHS)]
    before = [dict(vars(cls)) for cls in classes]
    fusestep.patch_torch(only=[]).undo()
    assert [dict(vars(cls)) for cls in classes] == before


@pytest.mark.parametrize(
    ("name", "patch", "offloads"),
    [
        ("PagedAdamW8bit", {}, True),
        ("PagedAdamW8bit", {"offload_state": False}, False),
        ("AdamW8bit", {}, False),
        ("AdamW8bit", {"offload_state": True}, True),
    ],
)
def test_a_paged_class_offloads_and_says_how_not_to(name, patch, offloads, capsys):
    params = weights(SHAPES)
    optimizer = build(f"{BNB}adamw.{name}", params, patch=patch)
    train(optimizer, params, 1)
    assert optimizer.param_groups[0].get("offload_state", False) == offloads
    assert ("pass --no-offload-state" in capsys.readouterr().err) == offloads


def test_a_replaced_optimizer_is_rebuilt_with_the_originals_arguments():
    first = build(f"{BNB}adamw.AdamW", weights(SHAPES), patch={})
    second = type(first)(weights(SHAPES), optim_bits=8, is_paged=True)
    assert type(second) is type(first) and second.defaults["state_format"] == "int8" and second.is_paged


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("AdamW8bit", 'fusestep.AdamW(params, state_format="int8", weight_format="stochastic")'),
        (
            "PagedLion8bit",
            'fusestep.Lion(params, state_format="int8", weight_format="stochastic", offload_state=True)',
        ),
        ("Adam4bit", 'fusestep.Adam(params, state_format="int4", weight_format="stochastic")'),
        ("LAMB32bit", "fusestep.Lamb(params)"),
    ],
)
def test_a_low_bit_name_raises_with_the_line_to_write(name, line):
    with pytest.raises(AttributeError) as attribute:
        getattr(fusestep, name)
    with pytest.raises(ValueError, match="no optimizer named") as by_name:
        fusestep.create(name, weights(SHAPES))
    assert str(attribute.value).endswith(line) and str(by_name.value).endswith(line)
    assert isinstance(eval(line, {"fusestep": fusestep, "params": weights(SHAPES)}), fusestep.Optimizer)
    assert not hasattr(fusestep, "Nothing8bit")
