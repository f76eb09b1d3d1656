"""Random numbers for the functions that rules pass to `call`.

They are a hash of the seed and the element's place, since torch's generators differ between devices.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_BITS = 23  # with one more for the half that keeps a draw off 0 and 1, they fill an fp32
_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32))  # shifts and multipliers of Wellons's lowbias32


def _draws(like: Tensor, seeds: Sequence[int]) -> Tensor:
    """Uniform between −1 and 1."""
    size, dtype = math.prod(like.shape[1:]), torch.promote_types(like.dtype, torch.float32)
    if len(seeds) != len(like) or size >= 2**31:
        raise ValueError(f"{len(seeds)} seeds cannot fill {tuple(like.shape)}: each has one matrix below 2³¹")
    halves = [[(seed >> shift) % 2**32 - 2**31 for shift in (0, 32)] for seed in seeds]
    keys = torch.tensor(halves, dtype=torch.int32, device="cpu").to(like.device, non_blocking=True)
    x = torch.arange(size, dtype=torch.int32, device=like.device) + keys[:, :1]
    high = torch.empty_like(x)
    for shift, multiplier in _ROUNDS:
        torch.bitwise_right_shift(x, shift, out=high).bitwise_and_(2 ** (32 - shift) - 1)  # without the sign
        x.bitwise_xor_(high).mul_(multiplier).add_(keys[:, 1:])
    x.bitwise_right_shift_(32 - _BITS)
    return x.to(dtype).add_(0.5).mul_(2.0 ** (1 - _BITS)).view(like.shape)


def uniform(like: Tensor, seeds: Sequence[int]) -> Tensor:
    """For `call`: draws between 0 and 1, which are the same on every device and rank.

    Args:
        like: A batch of matrices, as `call` passes it.
        seeds: One for each matrix, from `w.seed`.

    Examples:
        >>> noise = call(uniform, g, w.seed)
    """
    return _draws(like, seeds).add_(1).mul_(0.5)


def standard_normal(like: Tensor, seeds: Sequence[int]) -> Tensor:
    """For `call`: Gaussian draws, which are the same on every device and rank.

    Args:
        like: A batch of matrices, as `call` passes it.
        seeds: One for each matrix, from `w.seed`.

    Examples:
        >>> noise = call(standard_normal, g, w.seed)
    """
    return _draws(like, seeds).erfinv_().mul_(math.sqrt(2))
