"""Block formats many blocks at a time, and the processor's own conversions, against the oracle."""

import math

import pytest
import torch
from helpers import build, raw, snapshot, train, weights

import fusestep
from fusestep.rule import Slot


@pytest.mark.parametrize("state_format", ["scaled_fp16", "int8", "int4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.slow
def test_rows_of_any_number_of_blocks_have_the_oracles_bits(dtype, state_format):
    shapes = [(math.ceil(4096 / n), n) for n in (33, 480, 511, 513, 545, 1025, 1060)] + [(130, 544)]
    runs = []
    for backend in ("llvm", "reference"):
        params = weights(shapes, dtype)
        runs.append(
            build("AdamW", params, backend=backend, weight_format="master24", state_format=state_format)
        )
        train(runs[-1], params, 3)
    assert snapshot(runs[0]) == snapshot(runs[1])


class Remember(fusestep.Optimizer):
    slots = {"signed": Slot("signed"), "square": Slot("square")}

    @staticmethod
    def rule(w, g, state, h):
        state.signed, state.square = g, abs(g)
        return w


def test_scaled_fp16_has_the_oracles_bits_from_zero_to_infinity():
    generator = torch.Generator().manual_seed(0)
    grad = torch.randn(512, 64, generator=generator) * 2.0 ** torch.randint(
        -48, 1, (512, 64), generator=generator
    )
    grad *= 2.0 ** torch.linspace(-120, 126, 512)[:, None].round()
    grad[::7, 3], grad[::11, 5], grad[::13, 40] = 0.0, -0.0, -math.inf
    runs = []
    for backend in ("llvm", "reference"):
        p = torch.zeros_like(grad)
        p.grad = grad
        runs.append(Remember([p], {}, backend=backend, state_format="scaled_fp16"))
        runs[-1].step()
    assert snapshot(runs[0]) == snapshot(runs[1])


def test_a_nan_of_any_payload_stays_one_in_scaled_fp16():
    p = torch.zeros(128, 32)
    payloads = torch.tensor([0x7FFF_FFFF, -1, 0x7F80_0001, 0x7FC0_0000], dtype=torch.int32)
    p.grad = payloads.view(torch.float32).repeat(128, 8)
    optimizer = Remember([p], {}, state_format="scaled_fp16")
    optimizer.step()
    assert all(optimizer.state[p][name].isnan().all() for name in Remember.slots) and raw(p) == bytes(
        p.nbytes
    )
