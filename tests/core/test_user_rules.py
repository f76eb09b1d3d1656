"""Writing an optimizer outside the package."""

import inspect
import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import pytorch_optimizer
import torch
from helpers import movement_error, peer, set_gradients, train, weights

import fusestep
from fusestep import rule as R

BACKENDS = ["llvm", "reference"]
EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_rule.py"


def define(rule, slots=None, **attributes):
    return type("Mine", (fusestep.Optimizer,), dict(rule=staticmethod(rule), slots=slots or {}, **attributes))


def test_the_example_trains(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    losses = [float(x) for x in re.findall(r"loss (\S+)", output)]
    assert "exp_avg_sq int8" in output and losses[-1] < losses[0] / 5


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_example_equals_pytorch_optimizers_yogi(backend):
    shapes = [(37,), (43, 17)]
    ours, theirs = weights(shapes), weights(shapes)
    options = dict(lr=1e-2, weight_decay=0.1)
    train(runpy.run_path(str(EXAMPLE))["Yogi"](ours, **options, backend=backend), ours, 20)
    train(pytorch_optimizer.Yogi(theirs, **options), theirs, 20)
    assert movement_error(ours, theirs, weights(shapes)) < 1e-5


DIMS = {"tensor": (0, 1, 2), "matrix": (1, 2), "row": (2,), "column": (1,)}
# Each is an update in a rule's words, then in torch's.
MATHS = {
    "powers": (
        lambda w, g: (
            sum(abs(g) ** p for p in (0.5, 1, 2, 3, 4, 1.5)) + sum((1 + w) ** p for p in (-0.5, -1, -2))
        ),
        lambda w, g: (
            sum(abs(g) ** p for p in (0.5, 1, 2, 3, 4, 1.5)) + sum((1 + w) ** p for p in (-0.5, -1, -2))
        ),
    ),
    "functions": (
        lambda w, g: R.exp(w) + R.log(abs(g)) + R.cos(g) + 2**w + R.sign(+g) + R.lerp(w, g, 0.3),
        lambda w, g: w.exp() + g.abs().log() + g.cos() + 2**w + g.sign() + w.lerp(g, 0.3),
    ),
    "conditions": (
        lambda w, g: R.where((w > 0) & ~(g >= 1) | (g <= -1), R.maximum(w, g), R.minimum(0.5, g)) + (g > 0),
        lambda w, g: torch.where((w > 0) & ~(g >= 1) | (g <= -1), w.maximum(g), g.clamp(max=0.5)) + (g > 0),
    ),
    "one number": (lambda w, g: w - R.mean(g), lambda w, g: w - g.mean()),
    "nested": (
        lambda w, g: R.norm(g - R.mean(g, "row") - R.amax(R.total(g, "column"), "matrix"), "column"),
        lambda w, g: (g - g.mean(2, True) - g.sum(1, True).amax(2, True)).norm(dim=1, keepdim=True),
    ),
} | {
    per: (
        lambda w, g, per=per: (
            R.total(g, per)
            + R.amax(g, per)
            + R.mean(g > 0, per)
            + R.norm(g, per) / R.count(g, per)
            + R.rms(w, per)
        ),
        lambda w, g, d=dims: (
            g.sum(d, True)
            + g.amax(d, True)
            + (g > 0).double().mean(d, True)
            + g.square().sum(d, True).sqrt() / math.prod(g.shape[i] for i in d)
            + w.square().mean(d, True).sqrt()
        ),
    )
    for per, dims in DIMS.items()
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", MATHS)
def test_the_maths_is_torchs(case, backend):
    ours, theirs = MATHS[case]
    (p,) = weights([(3, 11, 37)])
    set_gradients([p], 0)
    w = p.detach().double()
    define(lambda w, g, state, h: w - ours(w, g))([p], {}, backend=backend).step()
    assert movement_error([p], [w - theirs(w, p.grad.double())], [w]) < 1e-6


@pytest.mark.parametrize("backend", BACKENDS)
def test_slots_of_every_size(backend):
    def rule(w, g, state, h):
        for per in DIMS:
            setattr(state, f"per_{per}", getattr(state, f"per_{per}") + R.total(g, per))
        state.previous, state.constant = g, state.step
        return R.mean(w)  # a coarser value fills the weight

    slots = {f"per_{per}": R.Slot(per=per, init="start", keepdim=True) for per in DIMS}
    (p,) = weights([(3, 11, 37)])
    mean = p.detach().mean()
    optimizer = define(rule, slots | {"previous": R.Slot(), "constant": R.Slot()})(
        [p], {"start": 2}, backend=backend
    )
    set_gradients([p], 0)
    optimizer.step()
    optimizer.step()
    state = optimizer.state[p]
    for per, dims in DIMS.items():
        expected = 2 + 2 * p.grad.double().sum(dims, keepdim=per != "tensor")
        torch.testing.assert_close(state[f"per_{per}"].float(), expected.float())
    assert torch.equal(state["previous"], p.grad) and (state["constant"] == 2).all()
    torch.testing.assert_close(p.detach(), mean.expand_as(p))


@pytest.mark.parametrize("backend", BACKENDS)
def test_orthogonalize_is_open_to_users(backend):
    ours, theirs = weights([(13, 17)]), weights([(13, 17)])
    options = dict(lr=0.02, ns_coefficients=(1.5, -0.5, 0.0), ns_steps=4, eps=1e-7)
    cls = define(lambda w, g, state, h: w - h.lr * R.orthogonalize(g))
    train(cls(ours, options, backend=backend), ours, 5)
    train(peer("Muon")(theirs, **options, momentum=0, weight_decay=0), theirs, 5)
    assert movement_error(ours, theirs, weights([(13, 17)])) < 4 * 2**-8


MISTAKES = [
    (lambda w, g, state, h: w - g if g > 0 else w, r"where\(condition, a, b\)"),
    (lambda w, g, state, h: w if state.step == 1 else w - g, r"where\(condition, a, b\)"),
    (lambda w, g, state, h: w - max(g, 0), r"maximum\(\) and minimum\(\)"),
    (lambda w, g, state, h: w - g.sqrt(), r"Write sqrt\(x\)"),
    (lambda w, g, state, h: w.add_(g), "assign the result"),
    (lambda w, g, state, h: w - g / g.shape[0], r"Write count\(x\)"),
    (lambda w, g, state, h: w - torch.clamp(g, -1, 1), r"torch\.clamp.*clamp\(x, low, high\)"),
    (lambda w, g, state, h: w - torch.erf(g), r"torch\.erf cannot be traced.*fusestep\.rule"),
    (lambda w, g, state, h: w - torch.nn.functional.relu(g), r"torch\.relu cannot be traced"),
    (lambda w, g, state, h: w - g / torch.linalg.norm(g), r"Write norm\(x\)"),
    (lambda w, g, state, h: w - np.sqrt(g), r"numpy\.sqrt.*Write sqrt\(x\)"),
    (lambda w, g, state, h: w - np.mean(g), r"numpy\.mean.*Write mean\(x\)"),
    (lambda w, g, state, h: w - g * math.sqrt(h.lr), r"Python numbers.*sqrt\(x\)"),
    (lambda w, g, state, h: w - g * int(state.step), "Python numbers"),
    (lambda w, g, state, h: w - g * torch.ones(1), "not with Tensor"),
    (lambda w, g, state, h: w - g @ g, "matrix product"),
    (lambda w, g, state, h: w - g[0], "Indexing"),
    (lambda w, g, state, h: w - sum(g), "loop over elements"),
    (lambda w, g, state, h: w - state["row"], r"Write state\.row"),
    (lambda w, g, state, h: w - h["lr"], r"Write h\.lr"),
    (lambda w, g, state, h: w - state.unknown, "`slots`"),
    (lambda w, g, state, h: w - h.unknown, "defaults"),
    (lambda w, g, state, h: w - h.seed, "uses the name 'seed' itself"),
    (lambda w, g, state, h: w - R.mean(g, "rows"), "per='rows'"),
    (lambda w, g, state, h: R.where(g, w, 0), "a comparison"),
    (lambda w, g, state, h: R.where(g > 0 & w, w, 0), "brackets"),
    (lambda w, g, state, h: setattr(state, "row", g), r"mean\(x, per='row'\)"),
    (lambda w, g, state, h: setattr(state, "step", 0), "counted for you"),
    (lambda w, g, state, h: None, "return the new weight"),
    (lambda w, g, state, h: w - state.late, "option 'absent'"),
]


@pytest.mark.parametrize(("rule", "advice"), MISTAKES)
def test_a_mistake_is_shown_at_its_line_with_what_to_write(rule, advice):
    params = weights([(2, 3)])
    slots = {"row": R.Slot(per="row"), "late": R.Slot(init="absent")}
    optimizer = define(rule, slots)(params, dict(lr=0.1, seed=0))
    with pytest.raises(R.RuleError, match=advice) as caught:
        train(optimizer, params, 1)
    assert str(caught.value).startswith(f"{__file__}, line {rule.__code__.co_firstlineno}:")
    assert torch.equal(params[0], weights([(2, 3)])[0]) and not optimizer.state


def test_a_rule_that_could_read_self_is_refused():
    class Mine(fusestep.Optimizer):
        def rule(self, w, g, state, h):
            return w - self.rate * g

    with pytest.raises(R.RuleError, match="@staticmethod"):
        Mine(weights([(2,)]), {}).explain()


def test_bad_slots_are_refused():
    for field, value in dict(kind="unsigned", per="rows", narrowest="fp8", init=None).items():
        with pytest.raises(ValueError, match=field):
            R.Slot(**{field: value})


def test_every_public_name_has_a_docstring():
    assert [name for name in R.__all__ if not inspect.getdoc(getattr(R, name))] == []
