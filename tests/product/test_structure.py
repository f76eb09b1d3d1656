"""Imports run one way, and nothing is public by accident."""

import ast
import importlib.util
import inspect
from pathlib import Path

import pytest

import fusestep

ROOT = Path(fusestep.__file__).parent
BELOW = {
    "rule": set(),
    "formats": {"rule"},
    "backends": {"rule"},
    "runtime": {"rule", "formats", "backends"},
    "optimizers": {"rule", "runtime"},
    "registry": {"runtime"},
    "amp": {"formats", "backends", "runtime"},
    "compat": {"rule", "runtime", "optimizers", "registry", "amp"},
}


def imported_layers(path):
    package = ".".join(("fusestep", *path.relative_to(ROOT).parts[:-1]))
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("fusestep."))


def test_every_part_of_the_package_has_a_layer():
    parts = {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")}
    assert parts == {*BELOW, "cli", "__init__", "__main__"}


@pytest.mark.parametrize("layer", BELOW)
def test_a_layer_imports_only_those_below_it(layer):
    for path in [*ROOT.glob(f"{layer}.py"), *(ROOT / layer).rglob("*.py")]:
        assert set(imported_layers(path)) <= BELOW[layer] | {layer}, path


def test_the_public_names_are_these():
    optimizers = (
        "SGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD Adafactor Muon Lamb Lars"
    )
    optimizers += " AdamP SGDP RMSpropTF Lion CAME BertAdam AdEMAMix ScheduleFreeAdamW"
    assert fusestep.names() == sorted(optimizers.split())
    others = {"Optimizer", "CommonOptions", "create", "names", "muon_groups", "rule", "amp"}
    assert set(fusestep.__all__) == {*fusestep.names(), *others}
    assert {name for name in vars(fusestep.Optimizer) if not name.startswith("_")} == {
        *("slots", "matrix_view", "rule", "step", "add_param_group", "state_dict", "load_state_dict"),
        *("grad_norm", "step_skipped", "clip_grad_norm_", "minimize", "master_weight", "explain"),
        *("torch_state_dict", "step_in_backward", "accumulate", "zero_grad"),
    }


@pytest.mark.parametrize("module", ["", ".rule", ".amp", ".compat.torch_npu"])
def test_every_public_name_has_a_docstring(module):
    module = importlib.import_module(f"fusestep{module}")
    for name in module.__all__:
        public = getattr(module, name)
        assert public.__doc__, name
        if inspect.isclass(public):
            for member, value in vars(public).items():
                if not member.startswith("_") and (callable(value) or isinstance(value, property)):
                    assert inspect.getdoc(getattr(public, member)), f"{name}.{member}"
