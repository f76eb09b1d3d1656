"""The projection of a gradient to a low rank: its shapes, how it is chosen, and Adam's moments in it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

PROJ_TYPES = ("std", "reverse_std", "left", "right", "full")
_DRAWS_PER_SEED = 15  # apollo-torch's next seed is the last of so many
_latest_seeds: dict[int, tuple[int, int]] = {}  # by first seed, so that no renewal walks the whole chain


def side_of(proj_type: str, shape: Sequence[int]) -> str:
    """Left, right or full. The standard side is the shorter one, and the right of a square."""
    wide = shape[0] < math.prod(shape[1:])
    by_shape = {"std": "left" if wide else "right", "reverse_std": "right" if wide else "left"}
    return by_shape.get(proj_type, proj_type)


class Projection(NamedTuple):
    """How a group projects a matrix G: to LᵀG, to GRᵀ, or to LᵀGRᵀ."""

    rank: int
    proj_type: str
    random: bool

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "Projection":
        return cls(int(group["rank"]), group["proj_type"], False)

    @classmethod
    def of_apollo(cls, group: Mapping[str, Any]) -> "Projection":
        return cls(int(group["rank"]), group["proj_type"], group["proj"] == "random")

    def shapes(self, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Of the state of one matrix."""
        rows, columns, side = shape[0], math.prod(shape[1:]), side_of(self.proj_type, shape)
        rank = self.rank if self.random else min(self.rank, rows, columns)
        low = (rows if side == "right" else rank, columns if side == "left" else rank)
        shapes: dict[str, tuple[int, ...]] = {"exp_avg": low, "exp_avg_sq": low}
        if side != "right":
            shapes["projector_left"] = (rows, rank)
        if side != "left":
            shapes["projector_right"] = (rank, columns)
        return shapes


def singular_vectors(left: Tensor | None, right: Tensor | None, g: Tensor) -> list[Tensor | None]:
    """New projectors of the old ones' shapes: the gradient's strongest directions."""
    # The solver would raise on a NaN, halfway through the step. The NaN still reaches the weights later.
    finite = g.flatten(2).float().nan_to_num(0, 0, 0)
    u, _, vh = torch.linalg.svd(finite if g.is_cuda else finite.cpu(), full_matrices=False)
    # Copies, since a slice would keep all of the vectors alive.
    return [
        None if left is None else torch.empty_like(left).copy_(u[:, :, : left.shape[2]]),
        None if right is None else torch.empty_like(right).copy_(vh[:, : right.shape[1]]),
    ]


def seed_after(first: int, renewals: int) -> int:
    """Each projector's seed is drawn from the one before, as in apollo-torch. So no state need hold it."""
    done, seed = _latest_seeds.get(first, (0, first))
    if done > renewals:
        done, seed = 0, first
    for _ in range(done, renewals):
        generator = torch.Generator().manual_seed(seed)
        seed = int(torch.randint(2**63 - 1, (_DRAWS_PER_SEED,), generator=generator, device="cpu")[-1])
    _latest_seeds[first] = renewals, seed
    return seed


def gaussians(like: Tensor, seeds: Sequence[int], rank: int) -> Tensor:
    """Random projectors. They are drawn on the CPU, so that every device and rank gets the same."""
    drawn = torch.empty(like.shape, dtype=torch.float32, device="cpu")
    for matrix, seed in zip(drawn, seeds, strict=True):
        matrix.normal_(generator=torch.Generator().manual_seed(seed))
    return (drawn / math.sqrt(rank)).to(like.device)


def projected(g: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    low = g.flatten(2) if left is None else left.mT @ g.flatten(2)
    return low if right is None else low @ right.mT


def projected_back(low: Tensor, left: Tensor | None, right: Tensor | None, out: Tensor) -> Tensor:
    if right is None:
        assert left is not None
        torch.bmm(left, low, out=out.flatten(2))
    else:
        torch.bmm(low if left is None else left @ low, right, out=out.flatten(2))
    return out


def averaged(m: Tensor, v: Tensor, low: Tensor, betas: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Adam's two moments, after one more projected gradient."""
    beta1, beta2 = map(float, betas)
    return torch.lerp(m, low, 1 - beta1), (v * beta2).addcmul_(low, low, value=1 - beta2)


def normalized(m: Tensor, v: Tensor, eps: Any, beta2: Any, step: int) -> Tensor:
    """m / (√v + ε·√(1 − β2^step))."""
    root = v.sqrt().add_(eps * (1 - beta2**step) ** 0.5)
    return torch.div(m, root, out=root)
