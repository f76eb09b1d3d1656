"""Steps optimizers in every format and through every kind of pass, to compare two platforms bit for bit.

python tests/platforms/bits.py write FILE      # on one
python tests/platforms/bits.py compare FILE    # on the other
"""

import argparse
import itertools
import math
import platform
import random
import sys
import warnings
from typing import NamedTuple, get_args

import llvmlite
import torch

import fusestep
from fusestep import rule
from fusestep.formats.weights import WeightFormat
from fusestep.rule.trace import StateFormat

BF16, FP16 = torch.bfloat16, torch.float16
STEPS = 3
# The matrix has work for two threads, and the vector ends in a partial vector.
USUAL = [(260, 544), (1031,)]
CONVOLUTIONS = [(24, 40, 3, 3), (8, 32, 4, 32)]
INT8 = dict(weight_format="master24", state_format="int8")


class Maxima(fusestep.Optimizer):
    """No optimizer of ours takes a maximum over elements."""

    def __init__(self, params, lr, **options):
        super().__init__(params, dict(lr=lr), **options)

    @staticmethod
    def rule(w, g, state, h):
        size = abs(g)
        return w - h.lr * g / (rule.amax(size) + rule.amax(size, "row") + rule.amax(size, "column"))


class LibraryCalls(Maxima):
    """Nor does one call the C library for each element."""

    @staticmethod
    def rule(w, g, state, h):
        terms = rule.exp(g), rule.log(2 + g), rule.cos(g), rule.tanh(g), rule.atan2(g, w), (2 + g) ** w
        return w - h.lr * (sum(terms) + g % 0.125 + rule.floor(8 * g))


class Case(NamedTuple):
    optimizer: type
    options: dict
    dtype: torch.dtype = torch.float32
    shapes: list = USUAL
    layout: str = "contiguous"  # or "channels_last", "transposed", "strided"
    gradients: str = "dense"  # or "sparse", "tiny", "one infinite", "in backward"
    tolerance: float = 0.0  # as a share of the weights' movement. At 0, every bit must agree.


def format_cases():
    state_formats = get_args(StateFormat)
    for state in state_formats:
        yield f"float32, {state} state", Case(fusestep.AdamW, dict(state_format=state))
    weights = itertools.product((BF16, FP16), get_args(WeightFormat))
    for (dtype, weight), state in zip(weights, itertools.cycle(state_formats)):
        name = f"{str(dtype).removeprefix('torch.')} {weight}, {state} state"
        yield name, Case(fusestep.AdamW, dict(weight_format=weight, state_format=state), dtype)


CASES = dict(format_cases()) | {
    "float64": Case(fusestep.AdamW, {}, torch.float64),
    "complex64": Case(fusestep.AdamW, {}, torch.complex64),
    "subnormal values": Case(fusestep.AdamW, dict(state_format="int8"), gradients="tiny"),
    "signs and masks": Case(fusestep.Lion, dict(caution=True, weight_decay=0.1)),
    "a cosine schedule": Case(fusestep.BertAdam, dict(schedule="warmup_cosine", t_total=9, warmup=0.1)),
    "sums over a tensor": Case(fusestep.Lamb, {}),
    "sums in float64": Case(fusestep.Lamb, {}, torch.float64),
    "sums over rows": Case(fusestep.AdamP, dict(weight_decay=0.1)),
    "sums over rows and columns": Case(fusestep.Adafactor, {}, shapes=[(260, 544), (130, 4200), (3, 70, 40)]),
    "maxima": Case(Maxima, {}, shapes=[(260, 544)]),
    "rows and columns with blocks": Case(fusestep.CAME, INT8, BF16),
    "short rows": Case(fusestep.Adafactor, {}, shapes=[(300, 5)]),
    "tiny matrices": Case(fusestep.CAME, dict(weight_format="stochastic"), FP16, [(24, 40, 3, 3)]),
    "tiny rows": Case(fusestep.RowWiseAdagrad, {}, shapes=[(300, 5)]),
    "channels-last": Case(fusestep.Lamb, {}, shapes=CONVOLUTIONS, layout="channels_last"),
    "channels-last with blocks": Case(fusestep.AdamW, INT8, BF16, CONVOLUTIONS, "channels_last"),
    "transposed": Case(fusestep.Adafactor, {}, shapes=[(260, 544)], layout="transposed"),
    "strided": Case(fusestep.SGD, dict(momentum=0.9), layout="strided"),
    "sparse rows": Case(fusestep.SparseAdam, {}, shapes=[(5000, 64)], gradients="sparse"),
    "sparse rows with blocks": Case(fusestep.SparseAdam, INT8, BF16, [(5000, 64)], gradients="sparse"),
    "sparse rows with sums": Case(fusestep.RowWiseAdagrad, {}, shapes=[(5000, 64)], gradients="sparse"),
    "sums over the optimizer": Case(fusestep.Prodigy, dict(lr=1.0, d0=1e-2)),
    "clipping": Case(fusestep.AdamW, dict(max_grad_norm=1.0), BF16),
    "a skipped step": Case(fusestep.AdamW, dict(skip_nonfinite=True), gradients="one infinite"),
    "stepping in backward": Case(fusestep.AdamW, INT8, BF16, gradients="in backward"),
    "the average": Case(fusestep.AdamW, dict(ema_decay=0.9), BF16),
    "schedule-free": Case(fusestep.ScheduleFreeAdamW, {}),
    # Each C library rounds in its own way.
    "the C library's functions": Case(LibraryCalls, {}, shapes=[(1031,)], tolerance=1e-6),
    # Matrix products are torch's, and their order of sums differs between processors.
    "products in bf16": Case(fusestep.Muon, {}, shapes=[(48, 80)], tolerance=3e-2),
    "products in fp32": Case(
        fusestep.SOAP, dict(max_precondition_dim=48), shapes=[(48, 200)], tolerance=1e-3
    ),
}


def values(source, shape, dtype, scale=1.0):
    """Spread over eight octaves. They are made from integers, since `torch.randn` differs by platform."""
    if dtype.is_complex:
        return torch.view_as_complex(values(source, (*shape, 2), dtype.to_real(), scale))
    words = torch.frombuffer(bytearray(source.randbytes(4 * math.prod(shape))), dtype=torch.int32)
    return ((words >> 8).double() / (2**23 << (words & 7)) * scale).to(dtype).view(shape)


def laid_out(x, layout):
    if layout == "channels_last":
        return x.contiguous(memory_format=torch.channels_last)
    if layout == "transposed":
        return x.t().contiguous().t()
    if layout == "strided":
        return torch.stack([x, x], dim=-1)[..., 0]
    return x.clone()


def gradient(source, case, shape, step):
    if case.gradients == "sparse":
        rows = source.sample(range(shape[0]), 1500)
        entries = values(source, (len(rows), *shape[1:]), case.dtype)
        # torch adds up a repeated row, and rounds a tie in bf16 by platform. Doubling needs no rounding.
        rows, entries = rows + rows[:200], torch.cat([entries, entries[:200]])
        return torch.sparse_coo_tensor([rows], entries, shape, check_invariants=True)
    grad = values(source, shape, case.dtype, 2.0**-60 if case.gradients == "tiny" else 1.0)
    if case.gradients == "one infinite" and step == 1:
        grad.view(-1)[-1] = math.inf
    return laid_out(grad, case.layout)


def run(case):
    """The weights' movement, and every tensor that the steps have written."""
    source = random.Random(0)
    starts = [values(source, shape, case.dtype, 0.125) for shape in case.shapes]
    in_backward = case.gradients == "in backward"
    params = [laid_out(x, case.layout).requires_grad_(in_backward) for x in starts]
    optimizer = case.optimizer(params, **dict(lr=1e-2, backend="llvm") | case.options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    handle = optimizer.step_in_backward() if in_backward else None
    for step in range(STEPS):
        grads = [gradient(source, case, p.shape, step) for p in params]
        if in_backward:
            sum((p * grad).sum() for p, grad in zip(params, grads, strict=True)).backward()
            assert len(handle.updated) == len(params)
        else:
            for p, grad in zip(params, grads, strict=True):
                p.grad = grad
        optimizer.step()
    if hasattr(optimizer, "eval"):
        optimizer.eval()
    if case.tolerance:
        return {f"movement {i}": p - start for i, (p, start) in enumerate(zip(params, starts, strict=True))}
    tensors = {} if optimizer.grad_norm is None else {"grad_norm": optimizer.grad_norm}
    for i, p in enumerate(params):
        tensors[f"weight {i}"] = p.detach()
        tensors |= {f"{key} {i}": torch.as_tensor(x) for key, x in optimizer.state[p].items()}
    return tensors


def differences(found, expected, tolerance):
    if found.keys() != expected.keys():
        yield f"the tensors are {list(found)}, not {list(expected)}"
        return
    for name, x in found.items():
        y = expected[name]
        if (x.dtype, x.shape) != (y.dtype, y.shape):
            yield f"{name} is {x.dtype} {x.shape}, not {y.dtype} {y.shape}"
        elif tolerance:
            error = ((x - y).abs().sum() / y.abs().sum()).item()
            if not error <= tolerance:
                yield f"{name} is off by {error:.1e}, over the limit of {tolerance:.0e}"
        elif count := int((as_bytes(x) != as_bytes(y)).any(1).sum()):
            yield f"{count} of {x.numel()} entries of {name} differ"


def as_bytes(x):
    return x.contiguous().view(-1, 1).view(torch.uint8)


def this_platform():
    versions = (
        f"Python {platform.python_version()}, torch {torch.__version__}, llvmlite {llvmlite.__version__}"
    )
    return f"{platform.system()} {platform.machine()} ({versions})"


def write(path):
    torch.set_num_threads(1)
    torch.save((this_platform(), {name: run(case) for name, case in CASES.items()}), path)
    return 0


def compare(path):
    torch.set_num_threads(2)
    other_platform, expected = torch.load(path, weights_only=True)
    print(f"{this_platform()} on two threads, against\n{other_platform} on one\n")
    failures = 0
    for name, case in CASES.items():
        faults = "; ".join(differences(run(case), expected[name], case.tolerance))
        agreement = f"within {case.tolerance:.0e} of the movement" if case.tolerance else "the same bits"
        print(f"{'WRONG' if faults else 'ok':<8} {name}: {faults or agreement}", flush=True)
        failures += bool(faults)
    print(f"\n{len(CASES) - failures} of {len(CASES)} cases agree")
    return int(failures > 0)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["write", "compare"])
    parser.add_argument("file")
    args = parser.parse_args(argv)
    with warnings.catch_warnings():
        # A fallback, to Python's checks or to one thread, would leave native code untested.
        warnings.filterwarnings("error", module="fusestep")
        warnings.filterwarnings("default", message=".*hides its C interface")  # torch 2.6 for Windows
        warnings.filterwarnings("ignore", message="Most of .* step goes to")
        return {"write": write, "compare": compare}[args.action](args.file)


if __name__ == "__main__":
    sys.exit(main())
