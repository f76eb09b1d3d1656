"""The Newton-Schulz iteration of Muon and its relatives: plain torch code, which rules reach by `call`."""

import functools
import itertools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .calls import call, from_group
from .ir import Level
from .option_values import plain
from .value import RuleError, Value, lift

Triple = tuple[Any, Any, Any]

# "quintic" is modded-nanogpt's. The last two are from Amsel et al., 2025, as timm has computed them.
_TABLES: dict[str, tuple[Triple, ...]] = {
    "original": ((3.4445, -4.7750, 2.0315),),
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    "polar_express": (
        (8.237312490495555, -23.157747414558198, 16.680568411445915),
        (4.082441999064835, -2.893047735332586, 0.5252849256975648),
        (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
        (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
        (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
        (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
        (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
        (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
    ),
    "polar_express_safer": (
        (8.156554524902461, -22.48329292557795, 15.878769915207462),
        (4.0429299351667245, -2.808917465908704, 0.5000178451051299),
        (3.8916678022926563, -2.7724841532176825, 0.5060648178503389),
        (3.285753657755658, -2.3681294933425394, 0.46449024233003117),
        (2.3005307116270983, -1.6111665557258408, 0.3833374427545273),
        (1.8631210546382593, -1.2042160621002727, 0.3421879560523383),
        (1.8382572152247512, -1.1779263289537742, 0.3396513038637379),
        (1.8749999923301852, -1.2499999836060613, 0.374999991275876),
    ),
}
_OPTIONS = ("ns_coefficients", "ns_steps", "eps")
_STRIP = 192  # rows of a symmetric product that a CPU forms at a time


@functools.cache
def matmul_dtype(device: torch.device) -> torch.dtype:
    """The dtype in which to multiply bf16 matrices: fp32 on a CPU that has no instructions for bf16.

    Args:
        device: The matrices' device.

    Examples:
        >>> matmul_dtype(torch.device("cuda"))
        torch.bfloat16
    """
    return torch.bfloat16 if device.type != "cpu" or _torch.has_bf16_instructions() else torch.float32


def _is_number(x: object) -> bool:
    return isinstance(x, Tensor) or (isinstance(x, numbers.Real) and x == x)


def _table(coefficients: Any) -> tuple[Triple, ...]:
    given = plain(coefficients)
    if isinstance(given, str):
        rows: Any = _TABLES.get(given.lower(), ())
    else:
        rows = given.tolist() if isinstance(given, Tensor) else given
        rows = list(rows) if isinstance(rows, tuple | list) else []
        rows = [rows] if rows and _is_number(rows[0]) else rows
    if rows and all(isinstance(x, tuple | list) and len(x) == 3 and all(map(_is_number, x)) for x in rows):
        return tuple(map(tuple, rows))
    raise ValueError(
        f"Invalid ns_coefficients: {given!r}. It holds three numbers, or a list of such triples, "
        f"or one of the names {list(_TABLES)}"
    )


class NewtonSchulz:
    """An iteration X ← aX + (bXXᵀ + c(XXᵀ)²)X that brings a matrix's singular values near 1.

    Args:
        coefficients: (a, b, c); or a list of those, one for each iteration with the last repeated; or
            `"original"`, `"quintic"`, `"polar_express"` or `"polar_express_safer"`.
        steps: How many iterations.
        eps: The least norm that the matrix is divided by at the start.
        method: `"gram"` iterates on XXᵀ, which takes fewer products unless X is square.

    Examples:
        >>> NewtonSchulz("original", steps=5)(torch.randn(2, 8, 16).bfloat16()).shape
        torch.Size([2, 8, 16])
    """

    def __init__(self, coefficients: Any, steps: int, eps: Any = 1e-7, method: str = "plain") -> None:
        table, count, self.eps = _table(coefficients), plain(steps), plain(eps)
        if not hasattr(count, "__index__"):
            raise ValueError(f"Invalid ns_steps: {count!r}. It must be a whole number")
        if not _is_number(self.eps):
            raise ValueError(f"Invalid eps: {self.eps!r}. It must be a number")
        if method not in ("plain", "gram"):
            raise ValueError(f"Invalid ns_method: {method!r}. It must be 'plain' or 'gram'")
        self.coefficients = table
        self._rows = [table[min(i, len(table) - 1)] for i in range(count)]
        self._gram = method == "gram"

    def __call__(self, x: Tensor, norms: Tensor | None = None) -> Tensor:
        """Iterates on a batch of bf16 or fp64 matrices, divided by `norms` or else by their own norms."""
        if norms is None:
            norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=self.eps)
        if self._gram and x.shape[1] != x.shape[2]:
            return _iterate_on_gram(x / norms, self._rows).to(x.dtype)
        return _iterate_on_x(x / norms, self._rows).to(x.dtype)


def _gram_of(x: Tensor) -> Tensor:
    """XXᵀ or XᵀX, whichever is smaller. It makes no transposed copy of a tall matrix, which is slow."""
    rows = x.mT if x.shape[1] > x.shape[2] else x
    if not x.is_cpu or (len(x) > 1 and rows.shape[1] < 2 * _STRIP):
        return rows @ rows.mT
    if rows.shape[1] < 2 * _STRIP:  # `mm` takes a transposed view as it is, where `bmm` may copy it
        return (rows[0] @ rows[0].T)[None]
    return _in_strips(rows, lambda x, block, stop: x[block] @ x[:stop].T)


def _in_strips(matrices: Tensor, strip_of: Callable[[Tensor, slice, int], Tensor]) -> Tensor:
    """A symmetric product of each matrix. Strips of rows are computed up to the diagonal, and mirrored."""
    products = matrices.new_empty(len(matrices), matrices.shape[1], matrices.shape[1])
    for product, x in zip(products, matrices, strict=True):
        for start in range(0, len(x), _STRIP):
            block, stop = slice(start, start + _STRIP), start + _STRIP
            product[block, :stop] = strip = strip_of(x, block, stop)
            product[:start, block] = strip[:, :start].T
    return products


def _factors(square: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return (x, square.mT) if x.shape[1] > x.shape[2] else (square, x)


def _quadratic(r: Tensor, b: Any, c: Any) -> Tensor:
    """bR + cR². With an alpha of 0, torch's bf16 `baddbmm` is wrong on a CPU."""
    if not c:
        return r.mul(b)
    if not r.is_cpu or r.shape[1] < 2 * _STRIP or r.itemsize == 2:  # bf16 products are too quick to gain
        return torch.baddbmm(r, r, r, beta=b, alpha=c)
    return _in_strips(
        r, lambda x, block, stop: torch.addmm(x[block, :stop], x[block], x[:, :stop], beta=b, alpha=c)
    )


def _iterate_on_x(x: Tensor, rows: list[Triple]) -> Tensor:
    """Every product is rounded to the matrices' own type, on any processor. It overwrites `x`."""
    dtype = matmul_dtype(x.device) if x.dtype == torch.bfloat16 else x.dtype
    if dtype == x.dtype:
        for a, b, c in rows:
            x = torch.baddbmm(x, *_factors(_quadratic(_gram_of(x), b, c), x), beta=a)
        return x
    # Large temporaries are reused, since fresh ones cost as much as a tenth of the products.
    x, y = x.contiguous(), x.new_empty(x.shape, dtype=dtype)
    product = torch.empty_like(y)
    for a, b, c in rows:
        gram = _gram_of(y.copy_(x))
        polynomial = _quadratic(gram.copy_(gram.to(x.dtype)), b, c)
        polynomial.copy_(polynomial.to(x.dtype)).diagonal(dim1=1, dim2=2).add_(a)
        x.copy_(torch.bmm(*_factors(polynomial, y), out=product))
    return x


def _gram_dtype(x: Tensor, rows: list[Triple]) -> torch.dtype:
    """bf16 only for the original coefficients. With its error in XXᵀ, the steeper ones diverge."""
    if x.dtype != torch.bfloat16:
        return x.dtype
    if x.device.type != "cpu":
        return torch.float16
    return matmul_dtype(x.device) if set(rows) == set(_TABLES["original"]) else torch.float32


def _iterate_on_gram(x: Tensor, rows: list[Triple]) -> Tensor:
    """With R = XXᵀ and P = aI + bR + cR²: Q ← PQ and R ← PRP, and at the end QX.

    Each iteration multiplies R's rounding error by a², so R is formed anew after the second. In 16 bits that
    is needed after every second, or singular values end above the plain iteration's.
    """
    x = x.to(_gram_dtype(x, rows))
    starts = range(0, len(rows), 2) if x.itemsize == 2 else range(0, min(len(rows), 3), 2)
    for part in (rows[start:stop] for start, stop in itertools.pairwise([*starts, len(rows)])):
        r, q = _gram_of(x), None
        for i, (a, b, c) in enumerate(part, 1):
            z = _quadratic(r, b, c)  # P − aI: adding a first would round it away
            if q is None:
                q = z.clone()
                q.diagonal(dim1=1, dim2=2).add_(a)
            else:
                q = torch.baddbmm(q, z, q, beta=a)
            if i < len(part):
                half = torch.baddbmm(r, z, r, beta=a)
                r = torch.baddbmm(half, half, z, beta=a)
        assert q is not None
        x = torch.bmm(*_factors(q, x))
    return x


def _of_group(group: Mapping[str, Any]) -> NewtonSchulz:
    if missing := [name for name in _OPTIONS if name not in group]:
        raise RuleError(f"orthogonalize() needs the options {missing}. Add them to the defaults.")
    coefficients, steps, eps = (group[name] for name in _OPTIONS)
    return NewtonSchulz(coefficients, steps, eps, group.get("ns_method", "plain"))


def _orthogonalized(x: Tensor, iteration: NewtonSchulz) -> Tensor:
    matrices = x.flatten(2) if x.ndim > 2 else x.reshape(len(x), 1, -1)
    return iteration(matrices).reshape(x.shape)


def orthogonalize(x: Value) -> Value:
    """Each matrix of `x` after Muon's Newton-Schulz iteration, in bf16.

    It follows the options `ns_coefficients`, `ns_steps` and `eps`, which the group must have, and `ns_method`
    if it has that.

    Args:
        x: A value with an entry for each element of the weight.

    Examples:
        >>> update = h.lr * orthogonalize(state.exp_avg)
    """
    if lift(x)._node.level != Level.ELEMENT:
        raise RuleError("orthogonalize() takes a value with an entry for each element of the weight.")
    return call(_orthogonalized, x, from_group(_of_group), dtype=torch.bfloat16)
