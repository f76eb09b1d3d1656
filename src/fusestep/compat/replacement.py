"""An optimizer that another package's constructor has built, and that is ours from then on."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..amp.wrappers import unwrapped
from ..extend import CommonOptions
from ..runtime import integration, persistence
from ..runtime.attributes import Reading, Setting
from ..runtime.integration import FAMILY_KEY, OptimizerView
from ..runtime.optimizer import Optimizer
from . import notices
from .construction import ADDED, Call, construct, obstacle

_STEPS = ("step", "step_param", "step_parameter")


class _Assignable:
    """A property of ours that a program may set for its own use, as it can on the original class."""

    def __init__(self, ours: Any) -> None:
        self._ours = ours

    def __get__(self, optimizer: object, owner: type) -> Any:
        return self._ours.__get__(optimizer, owner)


@dataclasses.dataclass
class _Progress:
    reported: bool = False
    first_weight: int | None = None  # the id of the one that `step_parameter` got first


class Replacement(Optimizer):
    """Ours in all that it does, and an instance of the original class too.

    This class serves packages whose options and state have our names. `dialects.py` has the others.
    """

    _original: ClassVar[Any]  # the class that the program has asked for
    _listed: ClassVar[Any]  # the class in our table: the same, or a base of it
    _ours: ClassVar[Any]
    _implied: ClassVar[Mapping[str, Any]]  # the options that the table gives it
    _understood: ClassVar[tuple[str, ...]] = ()  # the original's arguments that ours lacks, and needs not

    # Lightning's wrapper inherits from this class and forwards what it lacks, so these have no defaults.
    _call: Call
    _progress: _Progress

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """For `type(optimizer)(...)`, which takes the original's arguments, also after `undo()`."""
        built, init = object.__new__(self._original), self._original.__init__
        if self._original is self._listed and not hasattr(init, "fusestep_patch"):
            self._adopt(built, *construct(built, init, self._ours, args, kwargs), {})
        else:
            init(built, *args, **kwargs)
        if not isinstance(built, Replacement):
            if "_original" not in vars(type(self)):
                raise ValueError(
                    f"{type(self).__name__} inherits from a replaced class, which refuses this call"
                )
            self.__class__ = self._original
        vars(self).update(vars(built))

    # Becoming ours.

    @classmethod
    def _adopt(
        cls, optimizer: Any, call: Call, groups: list[dict[str, Any]], options: Mapping[str, Any]
    ) -> str | None:
        """Turns a newly built original into this class. If it cannot, it changes nothing and says why.

        `groups` are copies of the groups as the program gave them, and `options` those of the patch.
        """
        if reason := obstacle(optimizer, call, cls._listed, cls._ours, cls._understood, _own_names(cls)):
            return reason
        hybrid: Any = next(each for each in cls.__mro__ if "_original" in vars(each))
        twin = object.__new__(hybrid)
        chosen = frozenset((*options, *call.added))
        vars(twin).update(vars(optimizer), _call=call._replace(chosen=chosen), _progress=_Progress())
        try:
            twin._set_up(groups, options)
        except (ValueError, TypeError, RuntimeError) as error:  # the original has taken these arguments
            return str(error)
        if taken := _our_keys(twin, call, groups):
            return f"a group has the keys {taken}, which are fusestep's options"

        for held, group in zip(optimizer.param_groups, twin.param_groups, strict=True):
            held.clear()  # the program may hold on to these dicts
            held.update(group)
        vars(optimizer).update(vars(twin), param_groups=optimizer.param_groups)
        optimizer.__class__ = hybrid
        optimizer._start()
        return None

    def _set_up(self, groups: list[dict[str, Any]], options: Mapping[str, Any]) -> None:
        """Runs our constructor. Until then, the attributes are those that the original's has made."""
        defaults, given = self._our_arguments(groups)
        # To the original, a group's `lr_multiplier` is the program's to apply.
        arguments = {"apply_lr_multiplier": False, **defaults, **self._implied, **options}
        self._ours.__init__(self, [dict(group) for group in groups], **arguments | given | self._call.added)

    def _our_arguments(self, groups: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those that come from the original's defaults, and those that the program has given."""
        takes = {*inspect.signature(self._ours).parameters, *CommonOptions.__optional_keys__}
        defaults, given = self._call.signature_defaults, self._call.arguments
        return {k: x for k, x in defaults.items() if k in takes}, {
            k: x for k, x in given.items() if k in takes
        }

    def _start(self) -> None:
        if not persistence.shards_state(self):  # under FSDP2, the original has pieces too, and saves them
            self.allow_per_rank_checkpoints()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_call": self._call}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).setdefault("_call", Call({}, {}, {}, {}, frozenset(), []))  # older pickles have none
        vars(self).setdefault("_progress", _Progress(reported=True))
        super().__setstate__(state)

    # Stepping.

    def _view(self) -> OptimizerView:
        for group in self.param_groups:
            if "state_format" not in group:  # the program has built it by hand
                group.update({name: x for name, x in self.defaults.items() if name not in group})
            group.update(self._derived(group))
        return super()._view()

    def _derived(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """Our options that follow from the original's, which schedulers and the program go on writing."""
        return {}

    def _state_format_of(self, param: Tensor, group: Mapping[str, Any]) -> Any:
        """State that the program has made narrow itself stays narrow, unless a format was asked for."""
        if group["state_format"] == "fp32" and "state_format" not in self._call.chosen:
            held = (x for key, x in self.state.get(param, {}).items() if key in self.slots)
            if any(isinstance(x, Tensor) and x.ndim and x.dtype.itemsize == 2 for x in held):
                return "bf16"
        return group["state_format"]

    def _check_surroundings(self) -> None:
        """Raises ValueError for what a program may do after construction, and we cannot honour."""
        low_bit_class = self.defaults["state_format"] != "fp32" and "state_format" not in self._call.chosen
        integration.check_flat_pieces(self, needs_blocks=low_bit_class)

    def _gave_way(self) -> bool:
        """Before the first step or load: goes back to the original class if we cannot serve after all."""
        if not self._progress.reported:
            try:
                self._check_surroundings()
            except ValueError as error:
                give_back(self, str(error))
                return True
        return False

    @integration.outside_compiled_graphs
    def _step(self) -> None:
        if self._gave_way():
            return self._step()  # now the original's
        super()._step()
        self._report()

    def step_parameter(
        self, p: Tensor, group: dict[str, Any] | None = None, index: int | None = None
    ) -> None:
        progress = self._progress
        if progress.first_weight is None:
            self._check_surroundings()
            progress.first_weight = id(p)
        elif progress.first_weight == id(p):  # a round is over, so the state has its full size
            self._report()
        super().step_parameter(p, group, index)

    step_param = step_parameter

    def _report(self) -> None:
        """Only at the first step have trainers finished casting and sharding the weights."""
        if not self._progress.reported:
            self._progress.reported = True
            notices.replaced(self, self._original, self._original_bytes)

    def _original_bytes(self, param: Tensor, group: Mapping[str, Any], values: int) -> float:
        """The size of the original's state for a weight, given how many values the rule keeps."""
        return values * param.dtype.itemsize

    # Checkpoints, and the way back.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._gave_way():
            return self.load_state_dict(state_dict)  # now the original's
        super().load_state_dict(state_dict)

    def torch_state_dict(self) -> dict[str, Any]:
        return self._for_original(super().torch_state_dict())

    def _for_original(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Rearranges a checkpoint for our class's peer into one for the original, in place."""
        only_ours = self.defaults.keys() - self._call.keys if self._call.keys else set()
        for group, own in zip(saved["param_groups"], self.param_groups, strict=True):
            for name in only_ours & group.keys():
                if name != "lr_multiplier" or group[name] == 1:
                    del group[name]
            group.update({name: x for name, x in self._call.defaults.items() if name not in group})
            for index, param in dict(zip(group["params"], own["params"], strict=True)).items():
                if state := self._original_state(saved["state"].get(index, {}), param, own):
                    saved["state"][index] = state
        return saved

    def _original_state(
        self, state: dict[str, Any], param: Tensor, group: Mapping[str, Any]
    ) -> dict[str, Any]:
        """One weight's decoded state, as the original keeps it."""
        return state

    def __setattr__(self, name: str, value: Any) -> None:
        notice_assignment(self, name, value)
        object.__setattr__(self, name, value)


for _name, _member in vars(Optimizer).items():
    # Our Trainer and Lightning callback set `track_norms`, and no other package has either name.
    if isinstance(_member, Setting | property) and _name not in ("track_norms", "skip_spikes"):
        setattr(Replacement, _name, _Assignable(_member))


def _own_names(hybrid: type) -> set[str]:
    """The members that we bring to the class."""
    ours = [cls for cls in hybrid.__mro__ if issubclass(cls, Optimizer) or cls is persistence.Persistent]
    return {
        name
        for cls in ours
        for name, x in vars(cls).items()
        if not isinstance(x, _Assignable | Reading | Setting | property)
    }


def _our_keys(ours: Replacement, call: Call, groups: list[dict[str, Any]]) -> list[str]:
    """Keys of the program's groups that the original ignores, and ours would act on."""
    read = {*ours.defaults, *ADDED} - {"weight_format", "state_format", "lr_multiplier", "foreach", "fused"}
    from_program = [group for group in groups if FAMILY_KEY not in group]
    return sorted({name for group in from_program for name in group} & (read - call.defaults.keys()))


def _package_of(member: Any) -> str:
    return str(getattr(member, "__module__", "")).partition(".")[0]


def notice_assignment(holder: Any, name: str, value: Any) -> None:
    """Gives a replaced optimizer back if the program gives it, or its wrapper, a step of its own.

    Such a step is a method, since torch's schedulers need one. What schedulers and accelerate assign is a
    plain function that calls ours. An attribute that hides a private method of ours has the same effect.
    """
    if name in _STEPS:
        method = getattr(value, "__func__", None) if getattr(value, "__self__", None) is holder else None
        if method is None or inspect.unwrap(method) is inspect.unwrap(getattr(type(holder), name, print)):
            return
        original = getattr(unwrapped(holder), "_original", None)
        if original and _package_of(method) == _package_of(original) and unwrapped(holder) is not holder:
            return  # the original's own package makes a wrapper forward to it, as prodigyplus does for kohya
        reason = f"the program has given it a {name}() of its own"
    elif name.startswith("_") and inspect.isfunction(getattr(Replacement, name, None)):
        if not isinstance(holder, Replacement):
            return
        reason = f"the program uses the attribute {name}, as fusestep does"
    else:
        return
    if isinstance(optimizer := unwrapped(holder), Replacement):
        give_back(optimizer, reason)


@contextlib.contextmanager
def _all_groups(optimizer: Replacement) -> Iterator[None]:
    """DeepSpeed shows an optimizer one group at a time. Afterwards it has the same list and dicts again."""
    shown, built = optimizer.param_groups, optimizer._call.groups
    if set(map(id, shown)) <= set(map(id, built)):
        optimizer.param_groups = built
    try:
        yield
    finally:
        optimizer.param_groups = shown


def give_back(optimizer: Any, reason: str) -> None:
    """Turns a replaced optimizer into the original class again, with its state."""
    optimizer = unwrapped(optimizer)
    original, call = optimizer._original, optimizer._call
    with _all_groups(optimizer):
        saved = optimizer._for_original(persistence.peer_state_dict(optimizer))
        persistence.forget(optimizer)
        optimizer.__class__ = original
        optimizer.state, optimizer.defaults = defaultdict(dict), dict(call.defaults or optimizer.defaults)
        for group, options in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            kept = {name: x for name, x in group.items() if name in ("params", "lr")}  # lr may be a tensor
            group.clear()
            group.update(options | kept)
        if saved["state"]:
            optimizer.load_state_dict(saved)
    # A scheduler's wrapper still calls our `step`, which has run the closure and the hooks by then.
    optimizer._step = _original_step(weakref.ref(optimizer))
    notices.left_alone(original, reason)


def _original_step(reference: Callable[[], Any]) -> Callable[[], None]:
    @torch.no_grad()
    def step() -> None:
        inspect.unwrap(type(optimizer := reference()).step)(optimizer)

    return step


def for_original(optimizer: Any, hybrid: type[Replacement], saved: Any) -> Any:
    """A checkpoint of ours, converted for an optimizer that has kept its class. Any other stays as it is."""
    groups = saved.get("param_groups") if isinstance(saved, Mapping) else None
    if not groups or FAMILY_KEY not in groups[0] or (call := vars(optimizer).get("_call")) is None:
        return saved
    twin = object.__new__(hybrid)
    vars(twin).update(vars(optimizer), _progress=_Progress(reported=True))
    vars(twin).pop("_step", None)
    bare = [{k: x for k, x in group.items() if k not in call.defaults} for group in optimizer.param_groups]
    try:
        twin._set_up(bare, {name: groups[0][name] for name in ("state_format", "weight_format")})
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"the checkpoint is fusestep's, and does not fit this optimizer: {error}") from error
    twin.load_state_dict(saved)
    return twin._for_original(persistence.peer_state_dict(twin))
