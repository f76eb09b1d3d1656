"""`Optimizer.explain`: what a step would do, worked out without running or allocating anything."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .. import backends
from ..formats.floats import HALVES
from ..formats.state import Blocked, Codec, Sampled
from ..rule.ir import Level
from ..rule.passes import Program
from .launch.task import GRAD, WEIGHT, addressing
from .launch.tensors import is_passive
from .params import Param
from .ranks.shards import local
from .traffic import traffic
from .weights.definition import Group, OptimizerView
from .weights.plan import Plan, Planner
from .weights.program import PARTIAL_SUMS, Variant
from .weights.slow_paths import SlowPath, slow_path

_NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class Explanation(str):
    """Text that an interactive prompt shows as it prints."""

    def __repr__(self) -> str:
        return str(self)


def _name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype, str(dtype).removeprefix("torch."))


def _format(codec: Codec) -> str:
    if isinstance(codec, Sampled):
        return f"bf16 sample of 1 in {codec.slot.every}"
    return codec.format if isinstance(codec, Blocked) else _name(codec.parts[0].dtype)


def _slow_path(opt: OptimizerView, param: Param, plan: Plan, program: Program) -> SlowPath | None:
    """State that is yet to be made is taken to have the layout that it will get."""
    tensor = param.tensor
    held = {("state", key): x for key, x in opt.state.get(tensor, {}).items()}
    held |= {WEIGHT: tensor, GRAD: tensor.grad}
    usual = torch.empty_like(local(tensor), device="meta")
    strides = {}
    for each in program.tensors:
        name = each.role, each.name
        x = held.get(name)
        stand_in = usual.contiguous() if each.role == "state" and plan.in_order else usual
        strides[name] = local(x if torch.is_tensor(x) and not x.is_sparse else stand_in).stride()
    return slow_path(opt, param, plan, program, tensor.grad, addressing(program, plan.geometry, strides))


def _state_notes(plan: Plan, wanted: str) -> list[str]:
    notes = []
    whole = [each for each in plan.used if each.slot.per == "element" and each.slot.every == 1]
    if wanted != "fp32" and any(_format(each) != wanted for each in whole):
        notes.append(
            f"some state is wider than {wanted}: it is small, has short rows or needs more precision"
        )
    if plan.offloaded:
        notes.append("the state is offloaded to the CPU's memory")
    if plan.geometry.shard.mesh is None:
        return notes
    for part, shard in plan.state:
        if shard.shape:
            split = f"sharded as {shard.placements}" if shard.mesh is not None else "whole"
            notes.append(f"{part.key} {shard.shape} is {split}; this rank holds {shard.piece()[1]}")
    return notes


@dataclass
class _Row:
    tensors: int = 0
    elements: int = 0
    state_bytes: int = 0


def plans_of(opt: OptimizerView, params: Sequence[Param]) -> list[tuple[Param, Plan]]:
    planner = Planner(opt)
    return [(param, planner.plan(param)) for param in params if not is_passive(param.tensor)]


def explain(opt: OptimizerView, params: Sequence[Param], rule_name: Callable[[Group], str]) -> Explanation:
    from tabulate import tabulate  # a step does not need it

    plans, settings = plans_of(opt, params), opt.settings
    rows: dict[tuple[object, ...], _Row] = defaultdict(_Row)
    variant = Variant(check_alone=settings.skip_nonfinite == "weight")
    notes: dict[str, list[str]] = defaultdict(list)
    for param, plan in plans:
        group, weight = opt.groups[param.group], plan.weight
        program = plan.fitted(plan.program(param.tensor.dtype, variant), settings.backend)
        sums = plan.program(param.tensor.dtype, PARTIAL_SUMS)
        backend, reason = backends.choose(settings.backend, plan.device)
        slots = [each for each in plan.used if each.slot.per != "tensor"]
        row = rows[
            param.group,
            rule_name(group),
            f"{backend} on {plan.device}",
            _name(weight.dtype) + (f" {weight.format}" if weight.dtype in HALVES else ""),
            ", ".join(f"{each.name} {_format(each)}" for each in slots) or "none",
            sum(each.level == Level.ELEMENT for each in (*sums.passes, *program.passes)),
        ]
        row.tensors += 1
        row.elements += param.tensor.numel()
        row.state_bytes += plan.state_bytes
        found = []
        if path := _slow_path(opt, param, plan, program):
            found.append(str(path))
        if reason:
            found.append(f"{backend} backend, because {reason}")
        for note in found + _state_notes(plan, group["state_format"]):
            notes[note].append(param.label)

    headers = ["group", "optimizer", "backend", "weight format", "state formats", "memory passes"]
    headers += ["tensors", "parameters", "state bytes"]
    body = [(*key, row.tensors, row.elements, row.state_bytes) for key, row in rows.items()]
    lines = [tabulate(body, headers, intfmt=",")]
    if settings.takes_the_norm:
        lines.append("One more pass over memory reads the gradients, for their global norm.")
    sizes = defaultdict(list)
    for call in traffic(opt, plans):
        sizes[call.collective].append(call.size)
    for collective, each in sizes.items():
        lines.append(f"Each step: {len(each)} {collective}, with {sum(each):,} bytes from this rank.")
    for note, labels in notes.items():
        more = f" and {len(labels) - 3} more" if len(labels) > 3 else ""
        lines.append(f"{', '.join(labels[:3])}{more}: {note}")
    return Explanation("\n".join(lines))
