"""Fits the template of somebody else's `dcp.load` to a folder that another class or format has written."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor

from ..options import FAMILY_KEY
from ..params import Param
from ..weights.definition import OptimizerView
from ..weights.plan import Planner
from .folders import Path, room_for


def _states(tree: Any, path: Path = ()) -> Iterator[tuple[Path, MutableMapping[Any, Any]]]:
    """Each optimizer's "state" in a nested state dict."""
    if isinstance(tree, Mapping) and tree.keys() >= {"state", "param_groups"}:
        yield (*path, "state"), tree["state"]
    elif isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from _states(branch, (*path, str(key)))
    elif isinstance(tree, list):
        for i, branch in enumerate(tree):
            yield from _states(branch, (*path, i))


def ask_for_stored_state(opt: OptimizerView, params: Sequence[Param], template: Any, metadata: Any) -> None:
    """A template holds the optimizer's own tensors, which is how it tells whose state it is."""
    owners = {id(x): m for m in params for x in opt.state.get(m.tensor, {}).values() if isinstance(x, Tensor)}
    stored: dict[Path, dict[str, Any]] = defaultdict(dict)
    for name, path in (metadata.planner_data or {}).items():
        stored[tuple(path[:-1])][path[-1]] = metadata.state_dict_metadata[name]
    planner = Planner(opt)
    for path, states in _states(template):
        for name, state in list(states.items()):
            param = next((owners[id(x)] for x in state.values() if id(x) in owners), None)
            entries = stored.get((*path, str(name)))
            if param is not None and entries and entries.keys() != state.keys():
                states[name] = {key: room_for(x, planner.plan(param), key) for key, x in entries.items()}


def spare_our_options(wanted: MutableMapping[str, Any], metadata: Any) -> None:
    """Drops from a flattened template the keys of our groups that torch's class has not saved."""
    missing = wanted.keys() - metadata.state_dict_metadata.keys()
    groups = {name.removesuffix(FAMILY_KEY) for name in missing if name.endswith(f".{FAMILY_KEY}")}
    known = {group for group in groups if f"{group}lr" not in missing}  # or the folder has no such group
    for name in missing:
        if name.rpartition(".")[0] + "." in known:
            del wanted[name]
