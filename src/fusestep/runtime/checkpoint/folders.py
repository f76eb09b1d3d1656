"""Reads a Distributed Checkpoint folder by the keys that it has, where `dcp.load` goes by a template's."""

import functools
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..params import Param
from ..weights.definition import OptimizerView
from ..weights.plan import Plan, Planner
from .distributed import unflattened


def stored_tree(metadata: Any) -> Any:
    """The dicts and lists that were saved, with a description in place of each tensor or other object."""
    paths = metadata.planner_data if isinstance(metadata.planner_data, Mapping) else {}
    entries = metadata.state_dict_metadata
    return _nested({tuple(path): entries[name] for name, path in paths.items() if name in entries})


def _nested(values: Mapping[tuple[Any, ...], Any]) -> Any:
    if () in values:
        return values[()]
    branches: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for path, value in values.items():
        branches.setdefault(path[0], {})[path[1:]] = value
    tree = {key: _nested(branch) for key, branch in branches.items()}
    if tree and all(isinstance(key, int) for key in tree):
        return [tree.get(i, {}) for i in range(max(tree) + 1)]  # an empty dict leaves no trace in the files
    return tree


def room_for(stored: Any, plan: Plan | None = None, key: str = "", own: Any = None) -> Any:
    """A template for a branch of `stored_tree`. `own` is what a template has there now.

    A new tensor is on the CPU. It is split as the plan splits `key` if the shapes agree, and otherwise whole.
    """
    if isinstance(stored, dict):
        return {name: room_for(x) for name, x in stored.items()}
    if isinstance(stored, list):
        return [room_for(x) for x in stored]
    if not hasattr(stored, "size"):
        return None  # any other object, which `dcp.load` puts in its place
    shape, dtype = tuple(stored.size), stored.properties.dtype
    if isinstance(own, Tensor) and tuple(own.size()) == shape:
        return own
    if plan is not None and (shard := plan.shards_by_key.get(key)) is not None and shard.shape == shape:
        return shard.wrap(torch.empty(shard.piece()[1], dtype=dtype, device="cpu"))
    return torch.empty(shape, dtype=dtype, device="cpu")


def _branch(tree: Any, key: str) -> Any:
    """What is under a key such as "app.optimizers.0", or None."""
    for part in key.split(".") if key else ():
        if isinstance(tree, list):
            tree = {str(i): x for i, x in enumerate(tree)}
        tree = tree.get(part) if isinstance(tree, dict) else None
    return tree


def _names_of(model: torch.nn.Module, opt: OptimizerView) -> list[list[str]]:
    """The names that `get_state_dict` gives the weights of each group, whatever wraps the model."""
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    # An optimizer with no options and no state, so that asking creates none.
    bare = torch.optim.Optimizer([{"params": list(group["params"])} for group in opt.groups], {})
    bare.state[next(p for group in opt.groups for p in group["params"])] = {}
    groups: Any = get_optimizer_state_dict(model, bare)["param_groups"]
    return [group["params"] for group in groups]


class _Unread(Mapping[str, Any]):
    """One weight's state in a folder. It reads an entry whenever it is asked for one, and keeps none."""

    def __init__(self, stored: dict[str, Any], plan: Plan, prefix: str, read: Callable[[Any], None]) -> None:
        self._stored, self._plan, self._prefix, self._read = stored, plan, prefix, read

    def __getitem__(self, slot: str) -> Any:
        # `dcp.load` joins a template's keys with dots, so this one also fits a flattened state dict.
        key = f"{self._prefix}.{slot}"
        template = {key: room_for(self._stored[slot], self._plan, slot)}
        self._read(template)
        return template[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def _read_alone(reader: Any, metadata: Any, template: dict[str, Any]) -> None:
    """As `dcp.load`, but without the other ranks, and without reading the metadata again."""
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

    # Flattening leaves reference cycles in torch 2.6, which would keep the tensors in memory.
    nested = any(isinstance(each, dict | list) for each in template.values())
    planner = DefaultLoadPlanner(flatten_state_dict=nested, flatten_sharded_tensors=False)
    planner.set_up_planner(template, type(metadata)(metadata.state_dict_metadata))
    try:
        reader.read_data(planner.create_local_plan(), planner).wait()
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"{reader.path} is damaged, at {next(iter(template))!r}: {error!r}") from error


def read_folder(
    opt: OptimizerView,
    params: Sequence[Param],
    model: torch.nn.Module,
    folder: str | os.PathLike[str],
    key: str,
    process_group: Any,
) -> dict[str, Any]:
    """The optimizer that was saved under `key`, as a state dict whose tensors are yet to be read."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    reader = FileSystemReader(folder)
    metadata = reader.read_metadata()
    reader.set_up_storage_reader(metadata, False)
    tree = stored_tree(metadata)
    stored = _branch(tree, key)
    flat = isinstance(stored, dict) and "param_groups" not in stored
    sections = unflattened(stored) if flat else stored
    if not (isinstance(sections, dict) and sections["param_groups"]):
        raise ValueError(f"{folder} has no optimizer under the key {key!r}. Its keys are {list(tree)[:9]}")

    names = _names_of(model, opt)
    in_order = [name for group in names for name in group]
    by_name, planner = {in_order[param.index]: param for param in params}, Planner(opt)
    if strangers := sorted(sections.get("state", {}).keys() - by_name.keys()):
        raise ValueError(f"{folder} has state for {strangers[:9]}, which this optimizer has no weights for")
    read, prefix = functools.partial(_read_alone, reader, metadata), f"{key}.state" if key else "state"
    states = {
        name: _Unread(entries, planner.plan(by_name[name]), f"{prefix}.{name}", read)
        for name, entries in sections.get("state", {}).items()
    }
    saved = {"param_groups": room_for(sections["param_groups"])}
    load({key: saved} if key else saved, checkpoint_id=folder, process_group=process_group)

    groups = saved["param_groups"]
    if flat:  # it has a group's options once for each weight
        groups = [groups[own[0]] | {"params": own} for own in names if own and own[0] in groups]
    for group, own in zip(groups, names, strict=False):
        if set(group.get("params", own)) != set(own):
            raise ValueError(
                f"a group in {folder} has other weights than this optimizer's: {group['params'][:9]}"
            )
        group["params"] = list(own)
    return {"state": states, "param_groups": groups}
