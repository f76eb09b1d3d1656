"""Reads a Distributed Checkpoint folder by the keys that it has, where `dcp.load` goes by a template's."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..params import Param
from ..weights.definition import OptimizerView
from ..weights.plan import Plan, Planner

Path = tuple[Any, ...]


def names_of(model: torch.nn.Module, opt: OptimizerView) -> list[list[str]]:
    """The names that `get_state_dict` gives the weights of each group, whatever wraps the model."""
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    # An optimizer with no options and no state, so that asking creates none.
    bare = torch.optim.Optimizer([{"params": list(group["params"])} for group in opt.groups], {})
    bare.state[next(p for group in opt.groups for p in group["params"])] = {}
    groups: Any = get_optimizer_state_dict(model, bare)["param_groups"]
    return [group["params"] for group in groups]


def _unflattened(path: Path, groups: Sequence[Sequence[str]]) -> Path | None:
    """With `flatten_optimizer_state_dict`, a key reads "state.NAME.KEY" or "param_groups.NAME.KEY"."""
    if path[0] in ("state", "param_groups"):
        return path
    section, _, rest = str(path[0]).partition(".")
    name, _, key = rest.rpartition(".")
    if section == "state":
        return "state", name, key
    firsts = [names[0] if names else None for names in groups]
    return (
        ("param_groups", firsts.index(name), key, *path[1:])
        if section == "param_groups" and name in firsts
        else None
    )


def room_for(entry: Any, plan: Plan | None, key: Any) -> Any:
    """An empty tensor: split as our state is if that has the same shape, and otherwise whole."""
    if not hasattr(entry, "size"):
        return None  # any other object, which `dcp.load` puts in its place
    shape, dtype = tuple(entry.size), entry.properties.dtype
    shards = plan.shards_by_key if plan is not None else {}
    if plan is not None and key in shards and shards[key].shape == shape:
        return shards[key].wrap(torch.empty(shards[key].piece()[1], dtype=dtype, device=plan.device))
    return torch.empty(shape, dtype=dtype, device="cpu")


def _nested(values: Mapping[Path, Any]) -> Any:
    if () in values:
        return values[()]
    branches: dict[Any, dict[Path, Any]] = {}
    for path, value in values.items():
        branches.setdefault(path[0], {})[path[1:]] = value
    tree = {key: _nested(branch) for key, branch in branches.items()}
    return [tree[i] for i in sorted(tree)] if tree and all(isinstance(key, int) for key in tree) else tree


def read_folder(
    opt: OptimizerView,
    params: Sequence[Param],
    names: Sequence[Sequence[str]],
    folder: str | os.PathLike[str],
    key: str,
    process_group: Any,
) -> dict[str, Any]:
    """An ordinary checkpoint. `names` are those that torch gives the weights of each group."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    metadata = FileSystemReader(folder).read_metadata()
    depth = len(key.split(".")) if key else 0
    paths = {
        name: inner
        for name, path in (metadata.planner_data or {}).items()
        if ".".join(map(str, path[:depth])) == key and path[depth:]
        if (inner := _unflattened(tuple(path[depth:]), names)) is not None
    }
    if not any(path[0] == "param_groups" for path in paths.values()):
        found = sorted({str(path[0]) for path in (metadata.planner_data or {}).values()})
        raise ValueError(f"{folder} has no optimizer under the key {key!r}. Its keys are {found[:9]}")

    in_order = [name for group in names for name in group]
    by_name, planner = {in_order[param.index]: param for param in params}, Planner(opt)
    owners = {path[1] for path in paths.values() if path[0] == "state"}
    if strangers := sorted(owners - by_name.keys()):
        raise ValueError(f"{folder} has state for {strangers[:9]}, which this optimizer has no weights for")
    plans = {name: planner.plan(by_name[name]) for name in owners}
    values = {
        name: room_for(
            metadata.state_dict_metadata[name], plans[path[1]] if path[0] == "state" else None, path[-1]
        )
        for name, path in paths.items()
    }
    load(
        values,
        checkpoint_id=folder,
        process_group=process_group,
        no_dist=not torch.distributed.is_initialized(),
    )

    tree = _nested({paths[name]: value for name, value in values.items()})
    groups = tree["param_groups"]
    for group, own in zip(groups, names, strict=False):
        if set(group.setdefault("params", own)) != set(own):
            raise ValueError(
                f"a group in {folder} has other weights than this optimizer's: {group['tensors'][:9]}"
            )
        group["params"] = list(own)
    return {"state": tree.get("state", {}), "param_groups": groups}
