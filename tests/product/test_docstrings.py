"""Every public name is in the API reference, describes each argument, and has an example that runs."""

import doctest
import importlib
import inspect
import re

import pytest
from manual import PAGES, assumed

import fusestep
from fusestep.rule.trace import trace

MODULES = ["", ".rule", ".extend", ".amp", ".compat.torch_npu", ".compat.transformers", ".compat.lightning"]
MODULES = [importlib.import_module(f"fusestep{name}") for name in (*MODULES, ".compat.accelerate")]
# Modules, a second name for a class, and what `fusestep.extend` repeats of `fusestep`.
ELSEWHERE = {"amp", "extend", "rule", "lr_scheduler", "swa_utils", "AdamWScheduleFree"}
ELSEWHERE = {f"fusestep.{name}" for name in (*ELSEWHERE, "extend.Optimizer", "extend.CommonOptions")}
NAMES = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
NAMES = {name: x for name, x in NAMES.items() if name not in ELSEWHERE}
METHODS = {
    f"fusestep.Optimizer.{name}": x
    for name, x in inspect.getmembers(fusestep.Optimizer, inspect.isfunction)
    if not name.startswith("_") and x.__module__.startswith("fusestep")
}
CALLABLES = {name: x for name, x in NAMES.items() if inspect.isclass(x) or inspect.isfunction(x)} | METHODS
BUILT_FOR_YOU = {f"fusestep.rule.{name}" for name in ("Weight", "State", "Options", "Value")}


def test_the_api_reference_has_every_public_name():
    text = "".join(
        path.read_text(encoding="utf-8") for page, path in PAGES.items() if page.startswith("api/")
    )
    shown = set(re.findall(r"^::: (.*)", text, re.MULTILINE))
    members = re.findall(r"\w+", re.search(r"members: \[(.*?)\]", text, re.DOTALL)[1])
    shown |= {f"fusestep.Optimizer.{name}" for name in members}
    assert (NAMES | METHODS).keys() - shown == {"fusestep.Optimizer.step_param"}  # step_parameter names it


def section(doc, title):
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", doc, re.MULTILINE)
    return re.findall(r"^    \**(\w+): ", found[1], re.MULTILINE) if found else []


@pytest.mark.parametrize("name", sorted(CALLABLES.keys() - BUILT_FOR_YOU))
def test_each_argument_is_described_in_order(name):
    public = CALLABLES[name]
    doc = inspect.cleandoc(public.__doc__)
    if inspect.isclass(public) and "__init__" not in vars(public) and name[9:] not in fusestep.names():
        assert not section(doc, "Args")  # they are its base class's
        return
    takes = public.__init__ if inspect.isclass(public) else public
    assert section(doc, "Args") == [each for each in inspect.signature(takes).parameters if each != "self"]


def test_the_common_options_are_described_once_and_every_optimizer_leads_to_them():
    described = section(inspect.cleandoc(fusestep.Optimizer.__doc__), "Keyword Args")
    assert sorted(described) == sorted(fusestep.CommonOptions.__optional_keys__)
    for name in fusestep.names():
        doc = " ".join(getattr(fusestep, name).__doc__.split())
        assert "[fusestep.Optimizer][]" in doc and " ← " in doc and re.search(r', (19|20)\d\d, "', doc), name


def run_examples(name, names):
    test = doctest.DocTestParser().get_doctest(CALLABLES[name].__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert attempted and not failed


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [name for name, x in CALLABLES.items() if "For subclasses" not in x.__doc__])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not name.startswith("fusestep.rule."):
        run_examples(name, assumed() | vars(fusestep.extend))
        return

    def rule(w, g, state, h):
        run_examples(name, assumed() | vars(fusestep.rule) | dict(w=w, g=g, state=state, h=h))
        return w

    options = dict(lr=1.0, lr_multiplier=1.0, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.1)
    slots = {**fusestep.rule.MOMENTS, "step": fusestep.rule.Slot(per="tensor")}
    trace(rule, slots, options, "f32", 2, frozenset(), {})
