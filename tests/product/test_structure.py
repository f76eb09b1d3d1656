"""Imports run one way, and nothing is public by accident."""

import ast
import graphlib
import importlib.util
import inspect
from pathlib import Path

import pytest

import fusestep

ROOT = Path(fusestep.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in FILES.items()}
BELOW = {
    "_torch": set(),
    "rule": {"_torch"},
    "formats": {"rule"},
    "backends": {"_torch", "rule"},
    "runtime": {"_torch", "rule", "formats", "backends"},
    "extend": {"runtime"},
    "optimizers": {"rule", "extend"},
    "registry": {"runtime"},
    "amp": {"_torch", "formats", "runtime"},
    "compat": {"extend", "runtime", "optimizers", "registry", "amp"},
}
# The folders of `runtime/`, from the bottom up. Its other files are above them all.
FOLDERS = [
    ("options", "params", "notes"),
    ("ranks",),
    ("launch",),
    ("weights",),
    ("step",),
    ("in_backward",),
    ("checkpoint",),
]
TOP = {
    f"runtime.{name}"
    for name in ("optimizer", "persistence", "integration", "recast", "streaming", "attributes")
}


def inside(part):
    return [name for name in FILES if name.split(".")[0] == part]


def imports(name):
    """Each (module, name) that a file imports of ours, also in functions and under `TYPE_CHECKING`."""
    package = ".".join(("fusestep", *FILES[name].relative_to(ROOT).parts[:-1]))
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            paths = [f"{module}.{alias.name}" for alias in node.names]
        else:
            paths = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for path in (each.removeprefix("fusestep.") for each in paths if each.startswith("fusestep.")):
            module, _, member = path.rpartition(".")
            yield (path, None) if path in FILES else (module or "__init__", member)


def modules(name):
    return {module for module, _ in imports(name)}


def attributes(name):
    return [node for node in ast.walk(TREES[name]) if isinstance(node, ast.Attribute)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_every_part_of_the_package_has_a_layer():
    assert {name.split(".")[0] for name in FILES} == {*BELOW, "cli", "__init__", "__main__"}


@pytest.mark.parametrize("layer", BELOW)
def test_a_layer_imports_only_those_below_it(layer):
    for name in inside(layer):
        assert {module.split(".")[0] for module in modules(name)} <= BELOW[layer] | {layer}, name


def test_a_folder_of_the_runtime_imports_only_those_below_it():
    def floor(module):
        folder = [*module.split("."), ""][1]
        return next((i for i, names in enumerate(FOLDERS) if folder in names), len(FOLDERS))

    for name in inside("runtime"):
        assert all(floor(module) <= floor(name) for module in modules(name) if "runtime" in module), name
    folders = {path.name for path in (ROOT / "runtime").iterdir() if (path / "__init__.py").exists()}
    assert folders == {names[0] for names in FOLDERS[1:]}


def test_no_files_import_each_other_in_a_circle():
    graph = {name: modules(name) for name in FILES}
    assert "runtime.engine" in graph["runtime.optimizer"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_rest_of_the_package_imports_only_the_top_of_the_runtime():
    for name in FILES:
        if not name.startswith("runtime") and name not in ("extend", "__init__"):
            assert {module for module in modules(name) if module.startswith("runtime")} <= TOP, name


def test_the_optimizers_use_only_public_names():
    for name in inside("optimizers"):
        for module, member in imports(name):
            assert module.startswith("optimizers") or member in getattr(fusestep, module).__all__, name
        assert not {node.attr for node in attributes(name) if is_private(node.attr)} - own_names(name), name
        methods = {node.name for node in ast.walk(TREES[name]) if isinstance(node, ast.FunctionDef)}
        assert not set(filter(is_private, methods)) & set(dir(fusestep.Optimizer)), name


def own_names(name):
    """What a file defines or assigns."""
    found = set()
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.attr if isinstance(node, ast.Attribute) else node.id)
    return found


def test_private_names_of_torch_are_in_one_module():
    others = [name for name in FILES if name != "_torch"]
    ours = set().union(*map(own_names, others), {"_replace", "_fields", "_getframe"})
    # These hosts' private names are not torch's.
    hosts = {
        "amp.kept",
        "compat.transformers",
        "compat.accelerate",
        "compat.dialects",
        "compat.lightning",
        "backends.triton.interpreter",
    }
    for name in set(others) - hosts:
        used = [node.attr for node in attributes(name)]
        for node in ast.walk(TREES[name]):
            if isinstance(node, ast.ImportFrom) and not node.level:
                used += [*node.module.split("."), *(alias.name for alias in node.names)]
            elif isinstance(node, ast.Import):
                used += [part for alias in node.names for part in alias.name.split(".")]
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
                used += [node.args[1].value] if isinstance(node.args[1], ast.Constant) else []
        assert not set(filter(is_private, used)) - ours, name


def own_members(cls):
    ours = [each for each in cls.__mro__ if each.__module__.startswith("fusestep.")]
    return {name for each in ours for name in vars(each) if not name.startswith("_")}


def test_the_public_names_are_these():
    optimizers = (
        "SGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD Adafactor Muon Lamb Lars"
    )
    optimizers += " AdamP SGDP RMSpropTF Lion CAME BertAdam AdEMAMix ScheduleFreeAdamW"
    optimizers += " Prodigy DAdaptAdam TransformersAdafactor SGDScheduleFree RAdamScheduleFree"
    optimizers += " Adopt Adan AdaBelief LaProp StableAdamW NorMuon AdaMuon SOAP SparseAdam RowWiseAdagrad"
    optimizers += " GaLoreAdamW APOLLOAdamW"
    optimizers += " SignSGD MuSGD Kron ProdigyPlusScheduleFree"
    assert fusestep.names() == sorted(optimizers.split())
    others = {
        "Optimizer",
        "CommonOptions",
        "create",
        "names",
        "muon_groups",
        "rule",
        "extend",
        "amp",
    }
    others |= {"master_state_dict", "AdamWScheduleFree", "patch_torch", "lr_scheduler", "swa_utils"}
    others |= {"low_rank_groups"}
    assert set(fusestep.__all__) == {*fusestep.names(), *others}
    assert own_members(fusestep.Optimizer) == {
        *("slots", "matrix_view", "rule", "step", "add_param_group", "state_dict", "load_state_dict"),
        *("grad_norm", "step_skipped", "clip_grad_norm_", "minimize", "master_weight", "explain"),
        *("max_grad_norm", "skip_nonfinite", "ema_decay", "ema_warmup", "apply_lr_multiplier", "seed"),
        *("step_parameter", "step_param", "backend", "shard_state", "shard_min_bytes", "expert_mesh"),
        *("track_norms", "norms", "skip_spikes", "skipped_steps"),
        *("torch_state_dict", "step_in_backward", "accumulate", "zero_grad", "ema_weights"),
        *(
            "apply_rule",
            "check_group",
            "check_weight",
            "check_sparse",
            "updates_named_entries",
            "check_step",
            "after_step",
            "slots_for",
            "flags_for",
            "rule_name",
        ),
        *(
            "micro_batch_rules",
            "group_from_peer",
            "state_from_peer",
            "to_peer",
            "load_distributed_checkpoint",
            "allow_per_rank_checkpoints",
        ),
    }


@pytest.mark.parametrize("module", ["", ".rule", ".extend", ".amp", ".compat.torch_npu"])
def test_every_public_name_has_a_docstring(module):
    module = importlib.import_module(f"fusestep{module}")
    for name in module.__all__:
        public = getattr(module, name)
        assert public.__doc__, name
        if inspect.isclass(public):
            for member, value in vars(public).items():
                if not member.startswith("_") and (callable(value) or isinstance(value, property)):
                    assert inspect.getdoc(getattr(public, member)), f"{name}.{member}"
