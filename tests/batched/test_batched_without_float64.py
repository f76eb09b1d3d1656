"""On a device that has neither float64 nor a division of 64-bit integers."""

import math
import random
from array import array
from unittest import mock

import pytest
import torch
from helpers import build, movement_error, set_gradients, snapshot, train, weights
from other_device import NothingWide, Operations
from test_peers import VARIANTS, WITH_PEER, assert_same_state, pair, tolerance, usable

import fusestep
from fusestep import backends, rule
from fusestep.backends.job import Job, Memory
from fusestep.rule import ir
from fusestep.rule.ir import Buffer, Level
from fusestep.rule.passes import split

pytestmark = pytest.mark.usefixtures("no_float64")


def test_the_simulated_device_refuses_both():
    with NothingWide(), pytest.raises(AssertionError, match="float64"):
        torch.ones(1).double()
    with NothingWide(), pytest.raises(AssertionError, match="int64"):
        torch.arange(3) // 2


@pytest.mark.parametrize("variant", [False, True], ids=["defaults", "options"])
@pytest.mark.parametrize("name", WITH_PEER)
@pytest.mark.slow
def test_every_optimizer_equals_its_peer(name, variant):
    """The defaults are the hard case: their betas are closest to 1."""
    shapes = usable(name, [(43, 17)])
    runs = pair(name, lambda: weights(shapes), VARIANTS[name][0] if variant else {}, backend="torch")
    on_the_host = int(name == "SOAP")  # its first step sends the bases there
    train(*runs[0], on_the_host)
    with NothingWide():
        train(*runs[0], 2, first=on_the_host)
    train(*runs[0], 10 - on_the_host, first=2 + on_the_host)
    train(*runs[1], 12)
    assert movement_error(runs[0][1], runs[1][1], weights(shapes)) < tolerance(name)
    assert_same_state(*runs[0], *runs[1], 1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Prodigy", {}),
        ("DAdaptAdam", {}),
        ("ProdigyPlusScheduleFree", {}),
        ("AdamW", dict(caution=True, cautious_weight_decay=True, ema_decay=0.999, ema_warmup=True)),
    ],
)
def test_a_whole_step_reads_nothing_and_gives_the_result_of_float64(name, options, no_reads, monkeypatch):
    """The sums over all weights, and the step size that follows from them, stay on the device."""
    shapes = [(43, 17), (5,)]

    def run(backend):
        params = weights(shapes)
        optimizer = build(name, params, backend=backend, max_grad_norm=9.0, skip_nonfinite=True, **options)
        for step in range(8):
            for p in params:  # a steady direction, so that the step size grows
                p.grad = (p.detach() - 1) * (math.inf if step == 3 else 1)
            optimizer.step()
        return optimizer, params + [
            x for p in params if (x := optimizer.state[p].get("weight_ema")) is not None
        ]

    with NothingWide(), Operations() as counted, mock.patch.object(torch.Tensor, "tolist", None):
        ours, moved = run("torch")
    assert not counted.reads
    monkeypatch.undo()
    fusestep.runtime.weights.plan._shared_plan.cache_clear()
    theirs, expected = run("reference")
    assert movement_error(moved, expected, (weights(shapes) * 2)[: len(expected)]) < 1e-5
    if name != "AdamW":
        d, wanted = (each.param_groups[0]["d"] for each in (ours, theirs))
        assert wanted > 2 * theirs.defaults["d0"] and d.item() == pytest.approx(wanted, rel=1e-5)


def test_clipping_skipping_and_random_rounding_with_a_large_seed(monkeypatch):
    def run(backend):
        params = weights([(70, 67), (5,)], torch.bfloat16)
        options = dict(weight_format="master24", state_format="int8", max_grad_norm=1e3, skip_nonfinite=True)
        optimizer = fusestep.SGD(params, 0.25, momentum=0.5, seed=2**32 - 77, backend=backend, **options)
        train(optimizer, params, 2)
        for state in optimizer.state.values():
            assert state.pop("step") == 2
        return snapshot(optimizer)

    with NothingWide():
        ours = run("torch")
    monkeypatch.undo()
    fusestep.runtime.weights.plan._shared_plan.cache_clear()
    assert ours == run("reference")


class Exact:
    sqrt, exp, log = math.sqrt, math.exp, math.log

    @staticmethod
    def where(condition, a, b):
        return a if condition else b


FORMULAS = {
    "a bias correction": lambda m, beta, t: 1 - beta**t,
    "a power": lambda m, beta, t: 1e-30 + beta ** m.where(t * (1 - beta) < 9, t, 1),
    "RAdam's rho": lambda m, beta, t: 2 / (1 - beta) - 1 - 2 * t * beta**t / (1 - beta**t),
    "a logarithm": lambda m, beta, t: m.log(beta),
    "a root": lambda m, beta, t: 1 - m.sqrt(beta),
    "an exponential": lambda m, beta, t: 1 - m.exp(-(1 - beta) * 3),
    "a choice": lambda m, beta, t: m.where(t > 5, beta * beta, 0.99999) - 1,
}


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_subtraction_that_cancels_keeps_its_digits(formula):
    class Formula(fusestep.Optimizer):
        @staticmethod
        def rule(w, g, state, h):
            return g * FORMULAS[formula](rule, h.beta, h.t)

    cases = [(beta, t) for beta in (0.3, 0.9, 0.95, 0.999, 0.9999) for t in (1, 2, 6, 70, 3000, 10**6)]
    cases += [(0.0, 3)] if formula == "a bias correction" else []
    groups = [{"params": [torch.zeros(1)], "beta": beta, "t": t} for beta, t in cases]
    for group in groups:
        group["params"][0].grad = torch.ones(1)
    Formula(groups, {"lr": 0.0, "beta": 0.0, "t": 0}, backend="torch").step()
    for group, case in zip(groups, cases, strict=True):
        assert group["params"][0].item() == pytest.approx(FORMULAS[formula](Exact, *case), rel=3e-6, abs=0), (
            case
        )


def test_an_infinite_option_stays_infinite():
    class Limit(fusestep.Optimizer):
        @staticmethod
        def rule(w, g, state, h):
            return g * (h.limit * 0.1 - 0.3)

    (p,) = weights([(3,)])
    set_gradients([p], 0)
    Limit([p], {"lr": 0.0, "limit": math.inf}, backend="torch").step()
    assert torch.equal(p, p.grad * math.inf)


def test_long_integers_are_divided_exactly():
    rng, cases = random.Random(0), [(0, 1), (2**62, 1), (2**62, 3), (2**62 - 1, 2**62)]
    for _ in range(20_000):
        divisor = rng.getrandbits(rng.randint(1, 40)) + 1
        multiple = divisor * rng.getrandbits(rng.randint(0, 62 - divisor.bit_length()))
        cases.append((multiple + rng.choice([0, 1, divisor - 1, rng.randrange(divisor)]), divisor))
    x, y, quotient, rest = (Buffer("state", name, "i64", Level.ELEMENT) for name in "xyqr")
    operands = ir.load(x), ir.load(y)
    program = split(((quotient, ir.node("div", *operands)), (rest, ir.node("rem", *operands))))
    found = dict(zip((x, y, quotient, rest), torch.tensor(cases).T.repeat(2, 1), strict=True))
    job = Job(program, (1, 1, len(cases)), {}, 0, 0, (0, 0), (0, 0), (0, 0))
    memory = Memory([found[each] for each in program.tensors], array("q", [0] * 4), None, array("q", [0, 0]))
    with NothingWide():
        backends.prepare("torch", [job], torch.device("cpu")).run(memory, None)
    assert list(zip(found[quotient].tolist(), found[rest].tolist(), strict=True)) == [
        divmod(*c) for c in cases
    ]
