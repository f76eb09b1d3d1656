"""What has no peer to install, against its formula in float64; and PopART's and MindSpore's own tests."""

import copy
import math

import pytest
import torch
from helpers import movement_error, peer, set_gradients, train, weights
from torch import nn

import fusestep

BACKENDS = ["llvm", "reference"]
SHAPES = [(37,), (43, 17)]


class Formula(torch.optim.Optimizer):
    """Applies `update(w, g, state, t, lr)` to float64 weights."""

    def __init__(self, params, update, lr):
        super().__init__(params, {"lr": lr})
        self.update = update

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            state = self.state[p]
            state["t"] = state.get("t", 0) + 1
            p.copy_(self.update(p, p.grad, state, state["t"], group["lr"]))


def average(state, key, x, beta):
    state[key] = beta * state.get(key, 0) + (1 - beta) * x
    return state[key]


def sgd(momentum=0, dampening=0, weight_decay=0, nesterov=False, dampen_first_step=True):
    def update(w, g, state, t, lr):
        g = g + weight_decay * w
        v = state["v"] = momentum * state.get("v", 0) + (1 - dampening) * g
        return w - lr * (g + momentum * v if nesterov else v)

    return update


def adam(betas, eps, weight_decay, bias_correction, decoupled_weight_decay):
    assert not bias_correction

    def update(w, g, state, t, lr):
        g = g if decoupled_weight_decay else g + weight_decay * w
        u = average(state, "m", g, betas[0]) / (average(state, "v", g * g, betas[1]).sqrt() + eps)
        return w - lr * (u + weight_decay * w if decoupled_weight_decay else u)

    return update


def lamb(betas, eps, weight_decay, bias_correction, max_weight_norm, always_adapt, max_grad_norm):
    assert always_adapt and max_grad_norm is None

    def update(w, g, state, t, lr):
        m, v = average(state, "m", g, betas[0]), average(state, "v", g * g, betas[1])
        if bias_correction:
            m, v = m / (1 - betas[0] ** t), v / (1 - betas[1] ** t)
        u = m / (v.sqrt() + eps) + weight_decay * w
        return w - lr * min(w.norm(), max_weight_norm) / u.norm() * u

    return update


def decoupled(cls, params, weight_decay, decoupled_weight_decay, **options):
    """torch's class, with w ← w − lr·λ·w before each step."""
    optimizer = cls(params, **options)

    def shrink(*_):
        for p in params:
            p.data *= 1 - optimizer.param_groups[0]["lr"] * weight_decay

    optimizer.register_step_pre_hook(shrink)
    return optimizer


def reference(name, params, lr, options):
    """torch.optim where it has the mode, on fp32 weights. Otherwise the weights become float64."""
    if name == "SGD" and options["momentum"]:
        optimizer = torch.optim.SGD(
            params, lr, **{k: x for k, x in options.items() if k != "dampen_first_step"}
        )
        for p in params:
            optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
        return optimizer
    formula = name in ("SGD", "Lamb") or "bias_correction" in options
    by_hand = options.get("decoupled_weight_decay") and (name != "Adam" or torch.__version__ < "2.7")
    if formula or by_hand:
        for p in params:
            p.data = p.data.double()
    if formula:
        return Formula(params, {"SGD": sgd, "Adam": adam, "Lamb": lamb}[name](**options), lr)
    return decoupled(peer(name), params, lr=lr, **options) if by_hand else peer(name)(params, lr, **options)


def store_in_fp32(optimizer, *_):
    for p in optimizer.param_groups[0]["params"]:
        p.data.copy_(p.data.float())


def popart_rows():
    for mode in (dict(dampening=0.3), dict(nesterov=True), dict(momentum=0, dampening=0.3)):
        yield "SGD", dict(momentum=0.1, weight_decay=0.01, dampen_first_step=True) | mode
    betas, common = dict(betas=(0.7, 0.8)), dict(eps=1e-6, weight_decay=0.1)
    for decay in ({}, dict(decoupled_weight_decay=True)):
        yield "Adam", betas | common | decay
        yield "Adam", betas | common | dict(bias_correction=False, decoupled_weight_decay=bool(decay))
        yield "Adamax", betas | common | decay
        yield "Adagrad", common | decay
        yield "Adadelta", dict(rho=0.7) | common | decay
        for momentum in (0, 0.8):
            for centered in (False, True):
                yield "RMSprop", dict(alpha=0.7, momentum=momentum, centered=centered) | common | decay
    for bias_correction in (True, False):
        mode = dict(
            max_weight_norm=10, always_adapt=True, max_grad_norm=None, bias_correction=bias_correction
        )
        yield "Lamb", betas | common | mode


ROWS = [pytest.param(name, options, id=f"{name}-{i}") for i, (name, options) in enumerate(popart_rows())]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "options"), ROWS)
def test_poparts_measure(name, options, backend):
    rates = (0.5, 0.3, 0.1) if name == "SGD" else (0.005, 0.003, 0.001)
    ours, theirs, start = (weights([(2, 2), (2, 2)]) for _ in range(3))
    optimizer = fusestep.create(name, ours, lr=rates[0], backend=backend, **options)
    other = reference(name, theirs, rates[0], options)
    if name == "Adadelta" and theirs[0].dtype == torch.float64:
        # It moves a weight by 0.5% in all, so storing the exact result in fp32 already costs 2e-5 of that.
        other.register_step_post_hook(store_in_fp32)
    scaler = fusestep.amp.GradScaler("cpu", init_scale=10, dynamic=False)
    generator = torch.Generator().manual_seed(0)
    for lr in rates:
        optimizer.param_groups[0]["lr"] = other.param_groups[0]["lr"] = lr
        for _ in range(5):
            x, target = torch.rand(2, 2, 2, generator=generator)
            optimizer.zero_grad()
            scaler.scale((x * ours[0] + ours[1] - target).abs().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            other.zero_grad()
            (x * theirs[0] + theirs[1] - target).abs().mean().backward()
            other.step()
    assert scaler.get_scale() == 10
    assert movement_error(ours, theirs, start) < 1e-5


def assert_follows(optimizer, ours, other, theirs, clip=None):
    start = copy.deepcopy(ours)
    for step in range(20):
        set_gradients(ours, step)
        set_gradients(theirs, step)
        if clip:
            nn.utils.clip_grad_norm_(theirs, clip)
        optimizer.step()
        other.step()
    assert movement_error(ours, theirs, start) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_lambs_weight_norm_limit(backend):
    """The vector's norm is below the limit, and the matrix's above."""
    options = dict(betas=(0.7, 0.8), eps=1e-6, weight_decay=0.0, bias_correction=True)
    options |= dict(max_weight_norm=1.0, always_adapt=True, max_grad_norm=None)
    ours, theirs = weights(SHAPES), weights(SHAPES, torch.float64)
    assert ours[0].norm() < 1 < ours[1].norm()
    optimizer = fusestep.Lamb(ours, 1e-2, backend=backend, **options)
    assert_follows(optimizer, ours, Formula(theirs, lamb(**options), 1e-2), theirs)


SCHEDULES = {
    "warmup_constant": lambda x, warmup: 1,
    "warmup_linear": lambda x, warmup: max((x - 1) / (warmup - 1), 0),
    "warmup_cosine": lambda x, warmup: (1 + math.cos(math.pi * x)) / 2,
    "warmup_poly": lambda x, warmup: math.sqrt(1 - x) if x < 1 else 0,
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("warmup", "t_total", "clip"), [(0.25, 16, 1.0), (-1, 30, -1), (0, 16, 0), (0.25, -1, 2.0)]
)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_bert_adam(schedule, warmup, t_total, clip, backend):
    def update(w, g, state, t, lr):
        x = (t - 1) / t_total
        s = 1 if t_total == -1 else x / warmup if x < warmup else SCHEDULES[schedule](x, warmup)
        m, v = average(state, "m", g, 0.8), average(state, "v", g * g, 0.9)
        return w - lr * s * (m / (v.sqrt() + 1e-3) + 0.2 * w)

    ours, theirs = weights(SHAPES), weights(SHAPES, torch.float64)
    optimizer = fusestep.BertAdam(
        ours, 1e-2, warmup, t_total, schedule, 0.8, 0.9, 1e-3, 0.2, clip, backend=backend
    )
    assert_follows(optimizer, ours, Formula(theirs, update, 1e-2), theirs, max(clip, 0))


def test_bert_adams_schedule_survives_a_checkpoint():
    params = weights(SHAPES)
    optimizer = fusestep.BertAdam(params, 1e-2, 0.25, 16, "warmup_cosine")
    train(optimizer, params, 6)
    copies = copy.deepcopy(params)
    resumed = fusestep.BertAdam(copies, 1.0)
    resumed.load_state_dict(optimizer.state_dict())
    train(optimizer, params, 6, 6)
    train(resumed, copies, 6, 6)
    assert all(map(torch.equal, params, copies))


@pytest.mark.parametrize("backend", BACKENDS)
def test_came_with_mindspores_options(backend):
    """The peer in float64, with its β2 and lr set from outside before each step."""
    ours, theirs = weights(SHAPES), weights(SHAPES, torch.float64)
    ours[0].data *= 1e-3  # below the floor of the scale
    theirs[0].data = ours[0].data.double()
    options = dict(lr=0.1, betas=(0.9, 0.999, 0.99), weight_decay=0.1)
    optimizer = fusestep.CAME(ours, **options, beta2_decay=-0.8, scale_parameter=True, backend=backend)
    other = peer("CAME")([{"params": [p]} for p in theirs], **options)

    def schedule(*_):
        for group, p in zip(other.param_groups, theirs, strict=True):
            t = other.state[p].get("step", 0) + 1
            group.update(betas=(0.9, 1 - t**-0.8, 0.99), lr=0.1 * max(1e-3, p.square().mean().sqrt().item()))

    other.register_step_pre_hook(schedule)
    start = copy.deepcopy(ours)
    assert_follows(optimizer, ours, other, theirs)
    assert movement_error(ours[:1], theirs[:1], start[:1]) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_mindspores_came_test(backend):
    torch.manual_seed(0)
    model, x, y = nn.Linear(10, 64), torch.randn(32, 10), torch.randint(64, (32,))
    optimizer = fusestep.CAME(
        model.parameters(), 0.1, betas=(0.9, 0.999, 0.99), beta2_decay=-0.8, backend=backend
    )
    losses = []
    for _ in range(10):
        losses.append(nn.functional.cross_entropy(model(x), y))
        optimizer.minimize(losses[-1])
    assert losses[-1] < losses[0] / 2
    state = optimizer.state[model.weight]
    assert (state["exp_avg_sq_row"].shape, state["exp_avg_sq_col"].shape) == ((64,), (10,))
