"""A weight's state as others see it, where a slot is stored as codes and scales."""

import dataclasses
from typing import Any

import torch

from ...formats.state import Blocked
from ..options import Settings
from ..params import Param
from .plan import Plan
from .state import StateConverter, stored_codec


class CodedState(dict[str, Any]):
    """It also answers to torch's keys: `state["exp_avg"]` decodes that slot, and keeps the tensor.

    The next step compares that tensor with the codes, encodes it if it differs, and drops it. So reading
    changes no run, and an edit always counts. Until such a read, the keys are those of the stored tensors.
    """

    _converter: StateConverter | None = None

    def bind(self, param: Param, plan: Plan, settings: Settings) -> None:
        # Users read the state after they have resized or replaced its weight.
        stand_in = torch.empty(plan.geometry.shard.shape, dtype=plan.weight.dtype, device="meta")
        self._converter = StateConverter(dataclasses.replace(param, tensor=stand_in), plan, settings)

    def replace_with(self, state: dict[str, Any]) -> None:
        self._converter = state._converter if isinstance(state, CodedState) else None
        self.update(state)
        for key in self.keys() - state.keys():
            super().pop(key)

    def _coded(self, key: object) -> Blocked | None:
        if self._converter is None or not isinstance(key, str) or key not in self._converter.plan.codecs:
            return None
        plan = self._converter.plan
        codec = stored_codec(plan, plan.codecs[key], {k: x for k, x in self.items() if k != key})
        return codec if isinstance(codec, Blocked) else None

    def __missing__(self, key: str) -> Any:
        if self._converter is None or (codec := self._coded(key)) is None:
            raise KeyError(key)
        with torch.inference_mode(False):
            decoded = self[key] = self._converter.decode(dict(self), codec)
        return decoded

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._coded(key) is not None

    def __delitem__(self, key: str) -> None:
        if (codec := self._coded(key)) is None:
            return super().__delitem__(key)
        for name in (key, *(part.key for part in codec.parts)):
            super().pop(name, None)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else super().setdefault(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        if key not in self:
            return super().pop(key, *default)
        value = self[key]
        del self[key]
        return value

    def copy(self) -> "CodedState":
        twin = CodedState(self)
        twin._converter = self._converter
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
