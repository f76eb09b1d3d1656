"""The slow ways that remain to update a weight. `explain()` lists them all; a step warns of a costly one."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from ...backends import choose, has_failed
from ...backends.job import has_short_rows, is_strided, stride_fact
from ...rule.passes import Program
from ..params import Param
from .definition import OptimizerView
from .plan import Plan

_NOTICEABLE = 1 << 20  # elements; fewer take too little time for anyone to mind
_VECTOR = 16  # elements that must lie side by side to be copied as one


class SlowPath(NamedTuple):
    cause: str
    way_out: str
    cost: float  # roughly how many times the usual time an element takes

    def __str__(self) -> str:
        return f"{self.cause}. {self.way_out}"


_SCATTERED = SlowPath(
    "the layout makes the kernel address each element alone",
    "Make the weight and its gradient contiguous",
    3,
)
_SHORT_ROWS = SlowPath(
    "the rule's rows are too short for vectors",
    "Store the weight transposed, or give it to an optimizer that keeps no sums of rows",
    6,
)


def _is_scattered(program: Program, ndim: int, facts: Mapping[str, int], backend: str) -> bool:
    """The CPU's kernels reorder a tensor in vectors if one of its last two dimensions has a stride of 1."""
    if not ndim or backend not in ("llvm", "triton"):
        return False
    long = [dim for dim in range(max(0, ndim - 2), ndim) if facts[f"size{dim}"] >= _VECTOR]
    return backend == "triton" or not all(
        any(facts[stride_fact(buffer, dim)] == 1 for dim in {*long, ndim - 1})
        for buffer in filter(is_strided, program.buffers)
    )


def _of_sparse(opt: OptimizerView, param: Param, plan: Plan, grad: Tensor) -> SlowPath | None:
    reason: str | None = "with these options every row changes, as with momentum or weight decay"
    if opt.definition.updates_named_entries(opt.groups[param.group]):
        reason = plan.why_every_row(grad.sparse_dim(), param.tensor, opt.state.get(param.tensor, {}))
    if reason is None:
        return None
    way_out = "Give the table to a SparseAdam, Adagrad or plain SGD of its own, without that"
    return SlowPath(f"the sparse gradient is made dense, since {reason}", way_out, 2)


def slow_path(
    opt: OptimizerView,
    param: Param,
    plan: Plan,
    program: Program,
    grad: Tensor | None,
    layout: tuple[int, Mapping[str, int]],
) -> SlowPath | None:
    """`layout` is a job's `ndim` and facts."""
    if grad is not None and grad.is_sparse:
        return _of_sparse(opt, param, plan, grad)
    if program.flat and not layout[0] and plan.device.type != "cuda":
        return None
    backend, reason = choose(opt.settings.backend, plan.device)
    if reason and plan.device.type == "cuda" and not has_failed(plan.device):  # that has had its own warning
        return SlowPath("this GPU gets batched torch operations, not kernels", reason, 3)
    if backend == "llvm" and has_short_rows(program, plan.geometry.extents):
        return _SHORT_ROWS
    return _SCATTERED if _is_scattered(program, *layout, backend) else None


class SlowPaths:
    """Warns once of each that takes most of a step, going by the weights' sizes."""

    def __init__(self) -> None:
        self._paths: dict[Param, SlowPath] = {}
        self._told: set[SlowPath] = set()
        self._news = False

    def note(self, param: Param, path: SlowPath | None) -> None:
        self._news |= path is not None and path not in self._told and path != self._paths.get(param)
        self._paths.pop(param, None)
        if path is not None:
            self._paths[param] = path

    def warn(self, opt: OptimizerView) -> None:
        if not self._news:
            return
        self._news = False
        for path in set(self._paths.values()) - self._told:
            params = [param for param, its in self._paths.items() if its == path]
            slow = sum(param.tensor.numel() for param in params)
            if slow < _NOTICEABLE:
                continue
            trained = (
                p for group in opt.groups for p in group["params"] if p.requires_grad or p.grad is not None
            )
            if slow * path.cost > sum(p.numel() for p in trained if not is_lazy(p)) - slow:
                self._told.add(path)
                more = f" and {len(params) - 1} more" if len(params) > 1 else ""
                message = f"Most of {opt.definition.name}'s step goes to {params[0].label}{more}: {path}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
