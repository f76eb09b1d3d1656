"""Makes `dcp.load` read all that a folder holds of our optimizers.

`dcp.load` fills in a template: the state dict of the new optimizer. It ignores whatever the template lacks,
such as a frozen layer's state, the average, or a flag, and it raises on whatever the folder lacks. It has no
hook, and the optimizer never learns of the folder. So we wrap the method in which torch's planner first sees
both, and there give our part of the template the folder's keys.

A program that flattens the state dict itself, as torchtitan does, goes on by the optimizer's own keys. So its
template has the folder's keys only while that is read, and then gets the values converted to its own.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from ... import _torch
from ..options import FAMILY_KEY
from ..params import Param
from ..weights.definition import OptimizerView
from ..weights.install import conformed
from ..weights.plan import Plan, Planner
from .distributed import unflattened
from .folders import room_for, stored_tree
from .validation import missing_slots, zeroed_planner

# For each name that a state dict has given a weight: the optimizers that have such a weight, the latest last.
Owners = Mapping[str, list[tuple[OptimizerView, Param]]]
_AFTER_READING: contextvars.ContextVar[list[Callable[[], None]]] = contextvars.ContextVar("after_reading")


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    pending: list[Callable[[], None]] = []
    token = _AFTER_READING.set(pending)
    try:
        yield
    finally:
        _AFTER_READING.reset(token)
    while pending:  # popped, so that each weight's loaded tensors are freed in turn
        pending.pop()()


@functools.cache
def fit_templates(owners: Callable[[], Owners]) -> None:
    """From now on. The templates of other libraries' optimizers, and of models, stay as they are."""
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

    original = DefaultLoadPlanner.set_up_planner

    @functools.wraps(original)
    def set_up_planner(
        planner: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if metadata is not None and (known := owners()):
            _Fitter(known, state_dict).fit(state_dict, stored_tree(metadata))
        original(planner, state_dict, metadata, *args, **kwargs)

    DefaultLoadPlanner.set_up_planner = set_up_planner  # type: ignore[method-assign, assignment]
    _torch.around_folder_loads(_reading)


def _is_ours(group: Any) -> bool:
    return isinstance(group, Mapping) and isinstance(group.get(FAMILY_KEY), str)


def _converted(
    opt: OptimizerView, param: Param, plan: Plan, state: dict[str, Any], group: Mapping[str, Any]
) -> dict[str, Any]:
    state = opt.definition.state_from_peer(state, group)
    if missing := missing_slots(plan, zeroed_planner(opt).plan(param), state):
        raise ValueError(f"the folder's state for {param.label} lacks {missing}: it is another optimizer's")
    return conformed(opt, param, plan, state)


class _Fitter:
    def __init__(self, owners: Owners, root: Any) -> None:
        self._owners, self._root = owners, root
        self._planners: dict[int, Planner] = {}

    def fit(self, template: Any, stored: Any) -> None:
        """Walks the template and the folder's tree side by side."""
        if isinstance(template, list) and isinstance(stored, list):
            for pair in zip(template, stored, strict=False):
                self.fit(*pair)
        elif isinstance(template, MutableMapping) and isinstance(stored, dict):
            if isinstance(template.get("param_groups"), list) and isinstance(template.get("state"), dict):
                self._fit_nested(template, stored)
                return
            self._fit_flattened(template, stored)
            for key, branch in template.items():
                self.fit(branch, stored.get(str(key)))

    def _fit_nested(self, template: MutableMapping[str, Any], stored: dict[str, Any]) -> None:
        for group, stored_group in zip(
            template["param_groups"], stored.get("param_groups", ()), strict=False
        ):
            if not (_is_ours(group) and isinstance(stored_group, dict)):
                continue
            names = group.get("params", ())
            if not (names and all(str(name) in self._owners for name in names)):
                continue
            for name in names:
                if (state := self._state(str(name), template["state"].get(name), stored)) is not None:
                    template["state"][name] = state
            options = self._options(str(names[0]), group, stored_group)
            group.clear()
            group.update({"params": names} | options)

    def _fit_flattened(self, template: MutableMapping[Any, Any], stored: dict[str, Any]) -> None:
        """With `flatten_optimizer_state_dict`, a key reads "state.NAME.KEY" or "param_groups.NAME.KEY"."""
        own = unflattened(template)
        names = [name for name, group in own["param_groups"].items() if _is_ours(group)]
        names = [name for name in names if name in self._owners]
        folders = unflattened(stored) if names or own["state"] else {}
        for name in own["state"].keys() - set(names):
            self._fit_own_flattening(template, name, own, folders)
        for name in names:
            fitted = {"state": self._state(name, own["state"].get(name), folders)}
            if name in folders["param_groups"]:
                options = self._options(name, own["param_groups"][name], folders["param_groups"][name])
                fitted["param_groups"] = options
            for section, entries in fitted.items():
                if entries is not None:
                    self._put_flattened(template, f"{section}.{name}", own[section].get(name, {}), entries)

    @functools.cached_property
    def _holders(self) -> dict[int, tuple[OptimizerView, Param]]:
        """By the id of each tensor of a state. A state dict has those very tensors, under whatever name."""
        return {
            id(x): (opt, param)
            for owners in self._owners.values()
            for opt, param in owners
            for x in opt.state.get(param.tensor, {}).values()
            if isinstance(x, Tensor)
        }

    def _fit_own_flattening(
        self,
        template: MutableMapping[Any, Any],
        name: str,
        own: Mapping[str, Any],
        folders: Mapping[str, Any],
    ) -> None:
        state, stored = own["state"][name], folders["state"].get(name)
        holder = next((self._holders[id(x)] for x in state.values() if id(x) in self._holders), None)
        if holder is None or stored is None or (pending := _AFTER_READING.get(None)) is None:
            return
        (opt, param), plan = holder, self._plan(*holder)
        options, stored_options = (each["param_groups"].get(name, {}) for each in (own, folders))
        at_state, at_options = f"state.{name}.", f"param_groups.{name}."
        unread = {at_options + key: x for key, x in options.items() if key not in stored_options}
        borrowed = {at_options + key: room_for(x) for key, x in stored_options.items() if key not in options}
        if differs := stored.keys() != state.keys():
            unread |= {at_state + key: x for key, x in state.items()}
            borrowed |= {at_state + key: room_for(x, plan, key) for key, x in stored.items()}
        for key in unread:
            del template[key]
        template.update(borrowed)

        def restore() -> None:
            group = {key: template[at_options + key] for key in stored_options}
            loaded = {key: template[at_state + key] for key in stored}
            for key in borrowed:
                del template[key]
            template.update(unread)
            if differs:
                for key, x in _converted(opt, param, plan, loaded, group).items():
                    kept = isinstance(state.get(key), Tensor)
                    template[at_state + key] = state[key].copy_(x) if kept else x

        pending.append(restore)

    def _put_flattened(
        self, template: MutableMapping[Any, Any], prefix: str, old: Mapping[str, Any], new: Mapping[str, Any]
    ) -> None:
        if template is self._root and (added := sorted(new.keys() - old.keys())):
            raise ValueError(  # `dcp.load` hands back no new key of the outermost dict
                f"the folder has {added} for {prefix}, which the state dict lacks. Load it with "
                'optimizer.load_distributed_checkpoint(model, folder, key="")'
            )
        # torch's unflattening needs each of the optimizer's keys. For an empty dict, nothing is read.
        template.update({f"{prefix}.{key}": {} for key in old})
        template.update({f"{prefix}.{key}": x for key, x in new.items()})

    def _state(self, name: str, own: Any, stored: Mapping[str, Any]) -> dict[str, Any] | None:
        """The template for one weight's state, or None to leave it as it is."""
        entries = stored.get("state", {}).get(name)
        left_out_by_user = own is None and all(opt.state.get(x.tensor) for opt, x in self._owners[name])
        if not isinstance(entries, dict) or left_out_by_user:
            return None
        plan = self._plan(*self._owners[name][-1])
        return {key: room_for(x, plan, key, (own or {}).get(key)) for key, x in entries.items()}

    def _options(self, name: str, own: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        offered = set.intersection(*(set(opt.groups[x.group]) for opt, x in self._owners[name]))
        # The user has taken the first out of the template, and no load would use the second.
        unread = (offered | set(self._owners[name][-1][0].settings.offload_key)) - own.keys()
        return {key: room_for(x, own=own.get(key)) for key, x in stored.items() if key not in unread}

    def _plan(self, opt: OptimizerView, param: Param) -> Plan:
        """It only decides which piece of a tensor this rank reads."""
        return self._planners.setdefault(id(opt), Planner(opt)).plan(param)
