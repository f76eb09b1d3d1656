"""`Optimizer.explain`: what a step would do, worked out without running or allocating anything."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from .. import backends
from ..backends.job import Job, is_strided
from ..formats.floats import HALVES
from ..formats.state import Blocked, Codec
from ..rule.ir import Level
from ..rule.passes import MATRIX
from . import recipes
from .batch import Task
from .members import Member, Planner, Spec
from .shards import local
from .traffic import Call, calls_of

if TYPE_CHECKING:
    from .optimizer import Optimizer

_NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class Explanation(str):
    """Text that an interactive prompt shows as it prints."""

    def __repr__(self) -> str:
        return str(self)


def _name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype, str(dtype).removeprefix("torch."))


def _format(codec: Codec) -> str:
    return codec.format if isinstance(codec, Blocked) else _name(codec.parts[0].dtype)


def task_of(member: Member, spec: Spec) -> Task:
    """The member's part in a step, for a gradient like its weight."""
    program = recipes.program(spec.recipe, member.param.dtype, recipes.Prologue())
    return Task(program, spec.geometry, {}, member.group, member.index)


def _slow_paths(optimizer: Optimizer, member: Member, spec: Spec, task: Task) -> list[str]:
    param, notes = member.param, []
    tensors = {"weight": param, "grad": param.grad, **optimizer.state.get(param, {})}
    if param.grad is not None and param.grad.layout != torch.strided:
        notes.append("the sparse gradient is made dense for each step")
        del tensors["grad"]
    usual = torch.empty_like(local(param), device="meta")
    names = [each.name for each in task.program.buffers if is_strided(each) and each != MATRIX]
    strides = {name: local(usual if tensors.get(name) is None else tensors[name]).stride() for name in names}
    if all(spec.geometry.local_shape) and task.addressing(strides)[0]:
        notes.append(
            "compiled, but addressed element by element, which is slower: the layout is not contiguous"
        )
    if Job(task.program, spec.geometry.extents, {}, {}).short_rows:
        notes.append("compiled, but slower: the rule's rows are too short for vectors")
    return notes


@dataclass
class _Row:
    tensors: int = 0
    elements: int = 0
    state_bytes: int = 0


def traffic(optimizer: Optimizer) -> list[Call]:
    """The collectives of a step in which every trainable weight has a gradient."""
    planner, engine = Planner(optimizer), optimizer._engine
    members = [member for member in engine.members(optimizer) if member.param.requires_grad]
    tasks = [task_of(member, planner.spec(member)) for member in members]
    takes_norm = engine.settings.max_grad_norm is not None or engine.settings.skip_nonfinite
    return calls_of(tasks, [member.param for member in members], takes_norm)


def explain(optimizer: Optimizer) -> Explanation:
    from tabulate import tabulate  # a step does not need it

    planner, settings = Planner(optimizer), optimizer._engine.settings
    rows: dict[tuple[object, ...], _Row] = defaultdict(_Row)
    notes: dict[str, list[str]] = defaultdict(list)
    for member in optimizer._engine.members(optimizer):
        spec, group = planner.spec(member), optimizer.param_groups[member.group]
        task, weight = task_of(member, spec), spec.recipe.weight
        backend, reason = backends.choose(settings.backend, spec.device)
        slots = [each for each in spec.recipe.codecs if each.slot.per != "tensor"]
        row = rows[
            member.group,
            optimizer._rule_name(group),
            f"{backend} on {spec.device}",
            _name(weight.dtype) + (f" {weight.format}" if weight.dtype in HALVES else ""),
            ", ".join(f"{each.name} {_format(each)}" for each in slots) or "none",
            sum(step.level == Level.ELEMENT for step in task.program.passes),
        ]
        row.tensors += 1
        row.elements += member.param.numel()
        row.state_bytes += spec.state_bytes
        found = _slow_paths(optimizer, member, spec, task)
        if reason:
            found.append(f"reference backend, because {reason}")
        wanted = group["state_format"]
        if wanted != "fp32" and any(each.slot.per == "element" and _format(each) != wanted for each in slots):
            found.append(f"some state is wider than {wanted}: a small tensor, short rows or a delicate slot")
        for part, shard in spec.state if spec.geometry.shard.mesh is not None else ():
            if shard.shape:
                split = f"split as {shard.placements}" if shard.mesh is not None else "whole"
                found.append(
                    f"{part.buffer.name} {shard.shape} is {split}; this rank holds {shard.piece()[1]}"
                )
        for note in found:
            notes[note].append(member.label)

    headers = ["group", "rule", "backend", "weights", "state", "passes", "tensors", "elements", "state bytes"]
    body = [(*key, row.tensors, row.elements, row.state_bytes) for key, row in rows.items()]
    lines = [tabulate(body, headers, intfmt=",")]
    if settings.max_grad_norm is not None or settings.skip_nonfinite:
        lines.append("One more pass reads the gradients, for their norm.")
    sizes = defaultdict(list)
    for call in traffic(optimizer):
        sizes[call.collective].append(call.size)
    for collective, each in sizes.items():
        lines.append(f"Each step: {len(each)} {collective}, with {sum(each):,} bytes from this rank.")
    for note, labels in notes.items():
        more = f" and {len(labels) - 3} more" if len(labels) > 3 else ""
        lines.append(f"{', '.join(labels[:3])}{more}: {note}")
    return Explanation("\n".join(lines))
