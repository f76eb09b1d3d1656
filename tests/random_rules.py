"""Seeded random rules, shapes, strides and formats, with guard bytes around every tensor."""

import math
import random
import types

import torch
from helpers import raw

import fusestep
from fusestep import rule as traced

PERS = ["tensor", "matrix", "row", "column"]
SLOTS = {
    "signed": traced.Slot("signed"),
    "square": traced.Slot("square"),
    **{per: traced.Slot("square", per=per, keepdim=True) for per in PERS},
}
_GUARD = 0x5A


def torch_maths(ndim, view):
    """The functions of `fusestep.rule` on real tensors: an oracle that shares nothing with the compiler."""
    dims = list(range(ndim))
    rows, columns = (
        ([], dims) if ndim < 2 else (dims[:1], dims[1:]) if view == "flatten" else (dims[-2:-1], dims[-1:])
    )
    over = {"tensor": dims, "matrix": rows + columns, "row": columns, "column": rows}

    def reduction(function):
        return lambda x, per: function(x, over[per], keepdim=True) if over[per] and x.ndim else x

    mean = reduction(torch.mean)
    return types.SimpleNamespace(
        sqrt=torch.sqrt, exp=torch.exp, log=torch.log, cos=torch.cos,
        tanh=torch.tanh, atan2=torch.atan2, floor=torch.floor, clamp=torch.clamp,
        maximum=torch.maximum, minimum=torch.minimum, where=torch.where,
        mean=mean, amax=reduction(torch.amax), total=reduction(torch.sum),
        rms=lambda x, per: mean(x * x, per).sqrt(),
    )  # fmt: skip


def _expression(rng, depth):
    """A function of (maths, leaves). It is smooth and bounded, so rounding errors stay small."""
    if depth == 0:
        name = rng.choice(["w", "g", "g", "signed", "square", "beta", "step", *PERS])
        return lambda m, leaves: leaves[name]
    a, b, per = _expression(rng, depth - 1), _expression(rng, rng.randrange(depth)), rng.choice(PERS)
    form = rng.choice(
        [
            lambda m, x, y, g: (x + y) / 2,
            lambda m, x, y, g: x - 0.5 * y,
            lambda m, x, y, g: x * y / (1 + abs(y)),
            lambda m, x, y, g: x / m.sqrt(1 + y * y),
            lambda m, x, y, g: m.maximum(x, -y),
            lambda m, x, y, g: m.minimum(x, y),
            lambda m, x, y, g: m.where((g > 0) | ~(g > -1), x, y),
            lambda m, x, y, g: m.cos(x) * m.exp(-abs(y)),
            lambda m, x, y, g: m.log(1 + abs(x)) + (1 + abs(y)) ** -0.3,
            lambda m, x, y, g: m.tanh(x) + m.atan2(y, 1 + abs(x)) / 2,
            lambda m, x, y, g: m.clamp(x, -1, 0.5) + m.clamp(y, None, abs(x)) / 2,
            # These jump, so they take only the gradient, which has the same bits everywhere.
            lambda m, x, y, g: x * (g % -0.75) + y * (m.floor(g) + g // 0.5) / 8,
            lambda m, x, y, g: m.mean(x, per) + y,
            lambda m, x, y, g: m.amax(x * g, per) * y / 4,
            lambda m, x, y, g: x / (1 + m.rms(y, per)),
            lambda m, x, y, g: x / (1 + m.total(g * g, per)),
        ]
    )
    return lambda m, leaves: form(m, a(m, leaves), b(m, leaves), leaves["g"])


def random_rule(rng):
    """Returns `update(maths, leaves)`, which gives the new weight and the new state."""
    parts = {name: _expression(rng, rng.randint(1, 2)) for name in ("signed", "square", "small", "w")}
    per = rng.choice(PERS)

    def update(m, old):
        new = dict(old)
        new["signed"] = 0.5 * old["signed"] + old["g"] + parts["signed"](m, new)
        new["square"] = old["beta"] * old["square"] + old["g"] ** 2 + parts["square"](m, new) ** 2
        new[per] = 0.5 * old[per] + m.mean((old["g"] + parts["small"](m, new)) ** 2, per)
        step = new["signed"] / (1 + m.sqrt(new["square"] + new[per])) + parts["w"](m, new)
        return old["w"] - 0.1 * step, {name: new[name] for name in ("signed", "square", per)}

    return update


def optimizer_class(update, view):
    class Random(fusestep.Optimizer):
        slots, matrix_view = {f"per_{name}": slot for name, slot in SLOTS.items()}, view

        @staticmethod
        def rule(w, g, state, h):
            leaves = {name: getattr(state, f"per_{name}") for name in SLOTS}
            weight, new = update(traced, {**leaves, "w": w, "g": g, "beta": h.beta, "step": 1 / state.step})
            for name, value in new.items():
                setattr(state, f"per_{name}", value)
            return weight

    return Random


class Arena:
    """Makes copies of tensors in odd layouts, each surrounded by bytes that must not change."""

    def __init__(self, rng):
        self.rng, self.placed = rng, []

    def place(self, values, dense=False):
        rng, order = self.rng, list(range(values.ndim))
        odd = not dense and rng.random() < 0.3
        if odd:
            rng.shuffle(order)
        strides, span = [0] * values.ndim, rng.choice([1, 2]) if odd else 1
        for dim in reversed(order):
            strides[dim] = span
            span = span * max(1, values.shape[dim]) + (rng.choice([0, 3]) if odd else 0)
        size, offset = (span + 200) * values.itemsize, rng.choice([64, 65, 67])
        memory = torch.full((size,), _GUARD, dtype=torch.uint8, device=values.device)
        view = memory.view(values.dtype).as_strided(values.shape, strides, offset).copy_(values)
        self.placed.append((memory, view))
        return view

    def check(self):
        for memory, view in self.placed:
            copy = memory.clone()
            strides = [stride * view.itemsize for stride in view.stride()]
            start = view.storage_offset() * view.itemsize
            copy.as_strided((*view.shape, view.itemsize), (*strides, 1), start).fill_(_GUARD)
            assert raw(copy) == bytes([_GUARD]) * len(copy), "a byte outside a tensor was written"


def _shapes(rng, ndim, largest):
    sizes = [1, 2, 3, 7, 31, 32, 33, 64, 97, 130, 300, 1030, 2100]
    shapes = []
    for least in (1, 4096, largest // 3):  # small, large enough for narrow state, and many tiles
        tries = (tuple(rng.choice(sizes) for _ in range(ndim)) for _ in range(500))
        shapes.append(
            next(
                (s for s in tries if least <= math.prod(s) <= largest),
                (least + 5,) * min(ndim, 1) + (1,) * (ndim - 1),
            )
        )
    return shapes


def _distance(xs, ys):
    return sum((x.double().cpu() - y.double().cpu()).abs().sum().item() for x, y in zip(xs, ys, strict=True))


def check_random_rule(seed, backend, device="cpu", largest=300_000, shapes=None):
    """Compares a backend with the reference, and without narrow formats also with plain torch in float64."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    update, view, ndim = random_rule(rng), rng.choice(["stack", "flatten"]), rng.choice([0, 1, 2, 2, 2, 3, 4])
    dtype = [torch.float32, torch.bfloat16, torch.float64, torch.float16][seed % 4]
    exact = dtype.itemsize > 2 and rng.random() < 0.8
    formats = {
        "weight_format": rng.choice(["master32", "master24", "stochastic", "nearest"]),
        "state_format": "fp32" if exact else rng.choice(["bf16", "scaled_fp16", "int8", "int4"]),
    }
    shapes, ndim = (shapes, len(shapes[0])) if shapes else (_shapes(rng, ndim, largest), ndim)
    start, *grads = (
        [torch.randn(s, generator=generator).to(device, dtype) for s in shapes] for _ in range(4)
    )

    results = []
    for name in (backend, "reference"):
        arena = Arena(random.Random(seed))
        params = [arena.place(x) for x in start]
        optimizer = optimizer_class(update, view)(params, {"beta": 0.7}, backend=name, **formats)
        for step in grads:
            for param, grad in zip(params, step, strict=True):
                param.grad = arena.place(grad)
            optimizer.step()
            if step is grads[0]:
                for param, state in optimizer.state.items():
                    state.update(
                        {key: arena.place(x, dense=x.shape != param.shape) for key, x in state.items()}
                    )
            assert [raw(p.grad) for p in params] == [raw(g) for g in step]
        arena.check()
        results.append([optimizer.master_weight(p) for p in params])

    # With a narrow format, a last-place difference in a sum now and then rounds the other way.
    limit = {torch.float32: 1e-5, torch.float64: 1e-12}[dtype] if exact else 1e-3
    assert _distance(*results) <= limit * _distance(results[1], start)
    if exact:
        expected = [_in_torch(update, view, w, [step[i] for step in grads]) for i, w in enumerate(start)]
        assert _distance(results[0], expected) <= limit * _distance(expected, start)


def _in_torch(update, view, w, grads):
    m, w = torch_maths(w.ndim, view), w.double()
    state = {name: torch.zeros_like(w) for name in SLOTS}
    state |= {per: m.mean(state[per], per) for per in PERS}
    for step, g in enumerate(grads, 1):
        w, new = update(
            m, {**state, "w": w, "g": g.double(), "beta": w.new_tensor(0.7), "step": w.new_tensor(1 / step)}
        )
        state |= {name: value.expand_as(state[name]) for name, value in new.items()}
    return w
