"""Makes `dcp.load` read all that a folder holds of our optimizers.

`dcp.load` fills in a template: the state dict of the new optimizer. It ignores whatever the template lacks,
such as a frozen layer's state, the average, or a flag, and it raises on whatever the folder lacks. It has no
hook, and the optimizer never learns of the folder. So we wrap the method in which torch's planner first sees
both, and there give our part of the template the folder's keys.
"""

import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from ..options import FAMILY_KEY
from ..params import Param
from ..weights.definition import OptimizerView
from ..weights.plan import Plan, Planner
from .distributed import unflattened
from .folders import room_for, stored_tree

# For each name that a state dict has given a weight: the optimizers that have such a weight, the latest last.
Owners = Mapping[str, list[tuple[OptimizerView, Param]]]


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


def _is_ours(group: Any) -> bool:
    return isinstance(group, Mapping) and isinstance(group.get(FAMILY_KEY), str)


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
        folders = unflattened(stored) if names else {}
        for name in filter(self._owners.__contains__, names):
            fitted = {"state": self._state(name, own["state"].get(name), folders)}
            if name in folders["param_groups"]:
                options = self._options(name, own["param_groups"][name], folders["param_groups"][name])
                fitted["param_groups"] = options
            for section, entries in fitted.items():
                if entries is not None:
                    self._put_flattened(template, f"{section}.{name}", own[section].get(name, {}), entries)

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
        left_out_by_user = offered - own.keys()
        return {
            key: room_for(x, own=own.get(key)) for key, x in stored.items() if key not in left_out_by_user
        }

    def _plan(self, opt: OptimizerView, param: Param) -> Plan:
        """It only decides which piece of a tensor this rank reads."""
        return self._planners.setdefault(id(opt), Planner(opt)).plan(param)
