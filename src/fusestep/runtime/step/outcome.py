"""What a step leaves for the user to read: its norms, and whether it was skipped."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...rule.passes import CHECKED
from ..launch.launch import Launch, known_to_skip
from ..launch.pointers import Inputs
from ..params import Param
from ..weights.definition import OptimizerView
from ..weights.program import NORMS
from .global_sums import OpenSums
from .gradients import Gradients
from .norms import Norms, names_of
from .scaling import Scaling
from .skipping import Skips
from .update import Update


@dataclass
class Outcome:
    """Of the last step."""

    number: int = 0  # counted from 1
    grad_norm: Tensor | None = None
    skipped: Tensor | None = None
    overflow: Tensor | None = None  # whether it was skipped for a gradient that is not finite
    norms: Norms | None = None
    skips: Skips = field(default_factory=Skips)
    # Of the step that is under way: the launches whose results hold sums for each weight.
    runs: dict[Launch, list[Param]] = field(default_factory=dict)
    sums: OpenSums = field(default_factory=OpenSums)


def note_update(outcome: Outcome, update: Update) -> None:
    """After a weight has moved ahead of `step()`."""
    outcome.sums.note(update)
    _note_norms(outcome, update)


def _note_norms(outcome: Outcome, update: Update) -> None:
    settings = update.opt.settings
    if settings.track_norms or settings.skip_nonfinite == "weight":
        outcome.runs[update.launch] = update.params
    # A sparse step visits only some rows, so its weight's norm needs a pass of its own.
    if settings.track_norms and (places := [i for i, x in enumerate(update.inputs.indices) if x is not None]):
        params = [update.params[i] for i in places]
        inputs = Inputs(*([each[i] for i in places] for each in update.inputs))
        launch, arguments = update.weight_norms.bind(params, inputs)
        launch.run(arguments)
        outcome.runs[launch] = params


def report(
    outcome: Outcome, opt: OptimizerView, gradients: Gradients, update: Update | None, scaling: Scaling
) -> None:
    """Ends a step. `update` is its last, and the only one that can have been skipped."""
    if update:
        _note_norms(outcome, update)
    runs, outcome.runs = outcome.runs, {}
    per_weight, skip = gradients.per_weight, outcome.skipped
    if opt.settings.track_norms:
        squares = per_weight.table(runs, *NORMS).parts
        if skip is not None and (known_to_skip(skip) or not skip.is_cpu):
            squares = torch.where(
                skip.to(squares.device), _at_rest(gradients, update, scaling, skip), squares
            )
        totals = per_weight.totals(squares)
        outcome.norms = Norms(names_of(opt.groups, per_weight.params), *totals.sqrt())
        if outcome.grad_norm is None and opt.settings.expert_mesh is None and not gradients.partners:
            outcome.grad_norm = totals[0].sum().sqrt()

    squares_of = gradients.last_squares
    if opt.settings.skip_nonfinite == "weight":
        (checked,), (present,) = per_weight.table(runs, CHECKED)
        present = present if skip is None else present & ~skip.to(present.device)
        stayed = present & ~checked.isfinite()
        none_moved = stayed.any() & (stayed == present).all()
        outcome.skipped = none_moved if skip is None else none_moved | skip.to(present.device)
        outcome.skips.note(
            outcome.skipped, per_weight.params, squares_of if skip is not None else lambda: checked
        )
        outcome.skips.note_weights(stayed, present, per_weight.params, outcome.number)
    elif skip is not None:
        outcome.skips.note(skip, per_weight.params, squares_of)


def _at_rest(gradients: Gradients, update: Update | None, scaling: Scaling, skip: Tensor) -> Tensor:
    """The squared norms of a skipped step. A GPU reads the weights for them only if it has skipped."""
    grad = scaling.unscaled(scaling.unscaled(gradients.last_squares()))
    runs = {}
    if update:
        launch, arguments = update.weight_norms.bind(update.params, update.inputs)
        launch.run(arguments, skip=~skip)
        runs[launch] = update.params
    (weight,) = gradients.per_weight.table(runs, "weight").parts
    return torch.stack([grad, weight, torch.zeros_like(grad)])
