"""Every optimizer against the real class that it replaces."""

import copy
import inspect
import io

import pytest
import torch
from helpers import (
    AWKWARD_SHAPES,
    LOW_RANK,
    MUONS,
    USUAL,
    WITH_CALLS,
    WITHOUT_DECAY,
    movement_error,
    peer,
    ready,
    set_gradients,
    train,
    weights,
)

import fusestep

BACKENDS = ["llvm", "reference"]
WITH_PEER = [name for name in fusestep.names() if name != "BertAdam"]
if not hasattr(torch.optim, "Muon"):  # new in 2.9
    WITH_PEER.remove("Muon")
BY_ROWS = ("Adafactor", "TransformersAdafactor", "CAME", "AdamP", "SGDP", "RowWiseAdagrad")
DECAY = dict(weight_decay=0.1)
# What torch's table of configurations leaves out, and all options of the other peers.
DECOUPLED_ADAM = {} if torch.__version__ < "2.7" else dict(decoupled_weight_decay=True)  # new in 2.7
VARIANTS = {
    "SGD": [dict(dampening=0.3, maximize=True, **DECAY)],
    "Adam": [dict(betas=(0.7, 0.8), eps=1e-2, amsgrad=True, **DECOUPLED_ADAM, **DECAY)],
    "AdamW": [dict(betas=(0.0, 0.5), eps=1e-2, amsgrad=True, maximize=True)],
    "Adamax": [dict(betas=(0.7, 0.8), eps=1e-2)],
    "NAdam": [dict(betas=(0.7, 0.8), eps=1e-2, momentum_decay=0.3)],
    "RAdam": [dict(betas=(0.7, 0.8), eps=1e-2)],
    "Adagrad": [dict(eps=1e-2, lr_decay=0.1, initial_accumulator_value=2.0, **DECAY)],
    "RowWiseAdagrad": [dict(eps=1e-2, lr_decay=0.1, initial_accumulator_value=2.0, maximize=True, **DECAY)],
    "SparseAdam": [dict(betas=(0.7, 0.8), eps=1e-2, maximize=True)],
    "Adadelta": [dict(eps=1e-2, rho=0.5)],
    "RMSprop": [dict(alpha=0.7, eps=1e-2, momentum=0.8, centered=True, **DECAY)],
    "Rprop": [dict(etas=(0.3, 2.0), step_sizes=(1e-3, 0.03))],
    "ASGD": [dict(lambd=0.5, alpha=0.5, t0=3, **DECAY)],
    "Adafactor": [dict(lr=0.4, eps=(1.1, 0.2), d=1.05, beta2_decay=-0.5, **DECAY)],
    "Lamb": [
        dict(betas=(0.7, 0.8), eps=1e-2, weight_decay=0, max_grad_norm=5.0),
        dict(weight_decay=0, always_adapt=True),
        dict(bias_correction=False, grad_averaging=False, max_grad_norm=None),
        dict(trust_clip=True, eps=0.02, caution=True),
        dict(decoupled_decay=True, **DECAY),
        dict(decoupled_decay=True, corrected_weight_decay=True, **DECAY),
    ],
    "Lars": [
        dict(lr=0.01, weight_decay=0),
        dict(weight_decay=0, always_adapt=True, trust_coeff=0.02, eps=0.5),
        dict(nesterov=True),
        dict(dampening=0.3),
        dict(lr=0.01, momentum=0, trust_clip=True, trust_coeff=0.1),
    ],
    "AdamP": [dict(nesterov=True, caution=True, betas=(0.7, 0.8), eps=1e-3, **DECAY)],
    "SGDP": [dict(nesterov=True, caution=True, eps=1e-3), dict(momentum=0, dampening=0.3)],
    "RMSpropTF": [
        dict(alpha=0.7, eps=1e-2, centered=True, caution=True, **DECAY),
        dict(momentum=0.8, decoupled_decay=True, **DECAY),
        dict(momentum=0.8, caution=True, decoupled_decay=True, corrected_weight_decay=True, **DECAY),
        dict(momentum=0.8, lr_in_momentum=False, caution=True),
    ],
    "Lion": [
        dict(betas=(0.7, 0.8), maximize=True, **DECAY),
        dict(caution=True, corrected_weight_decay=True, **DECAY),
    ],
    "CAME": [dict(eps=(1e-2, 1e-3), clip_threshold=0.7, betas=(0.7, 0.8, 0.9), **DECAY)],
    "AdEMAMix": [
        dict(betas=(0.7, 0.8, 0.95), alpha=2.0, t_alpha_beta3=12, eps=1e-2, maximize=True, **DECAY),
        dict(weight_decouple=True, cautious=True, **DECAY),
        dict(weight_decouple=True, fixed_decay=True, weight_decay=0.01, stable_adamw=True),
    ],
    "ScheduleFreeAdamW": [
        dict(betas=(0.7, 0.8), eps=1e-2, warmup_steps=5, r=0.5, weight_lr_power=1.0, **DECAY)
    ],
    "RAdamScheduleFree": [
        dict(betas=(0.7, 0.8), eps=1e-2, r=0.5, weight_lr_power=1.0, **DECAY),
        dict(silent_sgd_phase=True),
    ],
    "SGDScheduleFree": [dict(momentum=0.7, warmup_steps=5, r=0.5, weight_lr_power=1.0, **DECAY)],
    "Prodigy": [
        dict(betas=(0.7, 0.8), beta3=0.6, eps=1e-2, d_coef=20.0, growth_rate=1.1, slice_p=1, **DECAY),
        dict(decouple=False, use_bias_correction=True, safeguard_warmup=True, fsdp_in_use=False, **DECAY),
        dict(betas=(0.0, 0.9), eps=1.0, d_coef=20.0),
    ],
    "ProdigyPlusScheduleFree": [
        dict(betas=(0.7, 0.8), beta3=0.6, eps=1e-2, d_coef=2.0, schedulefree_c=6, use_speed=False, **DECAY),
        dict(use_cautious=True, use_bias_correction=True, weight_decay_by_lr=False, weight_decay=1e-3),
        dict(use_grams=True, use_adopt=True, use_orthograd=True, d_limiter=False, prodigy_steps=30),
        dict(
            use_schedulefree=False, eps=None, factored=False, use_stableadamw=False, use_focus=False, **DECAY
        ),
    ],
    "DAdaptAdam": [
        dict(betas=(0.7, 0.8), eps=1e-2, decouple=True, growth_rate=1.1, log_every=5, **DECAY),
        dict(use_bias_correction=True, fsdp_in_use=False, **DECAY),
    ],
    "TransformersAdafactor": [
        dict(eps=(1e-2, 0.2), clip_threshold=0.7, decay_rate=-0.5, beta1=0.8, scale_parameter=True, **DECAY),
        dict(scale_parameter=True, warmup_init=False),
    ],
    "Adopt": [
        dict(betas=(0.7, 0.8), eps=0.5, clip_exp=0.1, maximize=True, **DECAY),
        dict(eps=0.1, clip_exp=None, caution=True, decoupled=True, corrected_weight_decay=True, **DECAY),
    ],
    "Adan": [dict(betas=(0.7, 0.8, 0.9), eps=1e-2, **DECAY), dict(no_prox=True, caution=True, **DECAY)],
    "AdaBelief": [
        dict(betas=(0.7, 0.8), eps=1e-2, amsgrad=True, rectify=False, **DECAY),
        dict(amsgrad=True, decoupled_decay=False, degenerated_to_sgd=False, **DECAY),
        dict(fixed_decay=True, weight_decay=0.01, rectify=False),
    ],
    "LaProp": [
        dict(betas=(0.7, 0.8), eps=1e-2, **DECAY),
        dict(caution=True, corrected_weight_decay=True, **DECAY),
    ],
    "StableAdamW": [
        dict(betas=(0.7, 0.8), eps=0.3, kahan_sum=True, triton=False, gradient_release=False, **DECAY),
        dict(decouple_lr=True, weight_decay=9e-4),
        dict(decouple_lr=True, max_lr=2e-3, weight_decay=9e-4),
    ],
    "NorMuon": [
        dict(
            momentum=0.7,
            beta2=0.8,
            nesterov=False,
            update_scale="match_rms",
            maximize=True,
            eps=0.05,
            **DECAY,
        ),
        dict(weight_decouple=False, use_adjusted_lr=True, ns_steps=3, ns_coeffs="quintic", **DECAY),
        # These are for the other kind of group, which test_muon.py compares.
        dict(
            adamw_betas=(0.7, 0.8),
            adamw_wd=0.1,
            adamw_eps=1e-2,
            ns_coeffs=[(3.0, -3.0, 1.0), (1.5, -0.5, 0.0)],
        ),
    ],
    "AdaMuon": [
        dict(momentum=0.7, nesterov=True, betas=(0.7, 0.8), eps=1e-2, fallback_lr_scale=0.3, **DECAY),
        dict(
            ns_steps=3, ns_coefficients="original", safety_factor=1.5, adjust_lr_fn="rms_to_rms", verbose=True
        ),
        dict(scale_eps=True, eps=0.5, adjust_lr_fn="rsqrt_in", conv_mode="batched", normalize_spatial=False),
        dict(adjust_lr_fn=None, adamw_lr=None, algo="adamuon"),
    ],
    "SOAP": [
        dict(betas=(0.7, 0.8), shampoo_beta=0.9, eps=1e-2, precondition_frequency=4, maximize=True, **DECAY),
        dict(correct_bias=False, normalize_gradient=True, data_format="channels_last"),
        dict(max_precondition_dim=16, precondition_1d=True, merge_dims=False),
    ],
    # These are groups without a rank. test_low_rank.py compares the others.
    "GaLoreAdamW": [
        dict(betas=(0.7, 0.8), eps=1e-2, correct_bias=False, no_deprecation_warning=True, **DECAY)
    ],
    "APOLLOAdamW": [
        dict(
            betas=(0.7, 0.8),
            eps=1e-2,
            correct_bias=False,
            scale_front=True,
            disable_nl=True,
            no_deprecation_warning=True,
            **DECAY,
        )
    ],
    "SignSGD": [
        dict(momentum=0.7, maximize=True, **DECAY),
        dict(momentum=0.0, weight_decouple=False, weight_decay=5.0),
    ],
    "MuSGD": [dict(nesterov=True, muon=0.2, sgd=1.0, **DECAY), dict(use_muon=False, nesterov=True, **DECAY)],
    "Kron": [
        dict(
            momentum=0.7,
            preconditioner_update_probability=0.3,
            precond_lr=0.3,
            precond_init_scale=2.0,
            **DECAY,
        ),
        dict(max_size_triangular=40, min_ndim_triangular=1, momentum_into_precond_update=False),
        dict(decoupled_decay=True, corrected_weight_decay=True, stochastic_weight_decay=True, **DECAY),
        dict(memory_save_mode="one_diag", mu_dtype=torch.float32, precond_dtype=torch.float32),
        # test_kron.py has weights that these change.
        dict(flatten=True, flatten_start_dim=1, flatten_end_dim=2, deterministic=True),
    ],
    "Muon": [
        dict(nesterov=False, momentum=0.7, adjust_lr_fn="match_rms_adamw", weight_decay=0.5),
        dict(ns_steps=2, ns_coefficients=(1.5, -0.5, 0.0), eps=30.0, adjust_lr_fn="original"),
    ],
}
CASES = [
    pytest.param(name, options, id=f"{name}-{i}")
    for name in WITH_PEER
    for i, options in enumerate(VARIANTS[name])
]
# Rounding one product of the iteration the other way costs a bf16 step, 2^-8, and five rounds amplify it.
MUON_TOLERANCE = 4 * 2**-8
# The peers write these and never read them, or they hold an option, or our weight formats stand for them.
UNUSED_STATE = {"RMS", "eps_sq", "kahan_comp", "use_muon", "precondition_frequency", "shampoo_beta"}
# Ours has these under other keys, with columns in another order. test_soap.py compares them.
UNUSED_STATE |= {"GG", "Q"}
UNUSED_STATE |= {"update_counter"}  # Kron's follows from the step count
UNUSED_STATE |= {"seed"}  # APOLLO's is the weight's number


def tolerance(name):
    return MUON_TOLERANCE if name in MUONS else 1e-5


def usable(name, shapes):
    if name == "SOAP":  # the null space of a longer side's first factor is arbitrary; see test_soap.py
        return [(min(shape),) * 2 if len(shape) == 2 else shape for shape in shapes if shape]
    if name == "Kron":  # a fit costs the cube of a side
        return [tuple(min(size, 67) for size in shape) for shape in shapes]
    if name in ("NorMuon", "MuSGD"):
        return [shape for shape in shapes if len(shape) >= 2]
    return [shape for shape in shapes if name != "Muon" or len(shape) == 2]


def pair(name, make_weights, options=(), **ours_only):
    """Ours and the peer, each with its own copy of the weights."""
    options = USUAL[name] | dict(options)
    ours, theirs = make_weights(), make_weights()
    return (
        (ready(fusestep.create(name, ours, **options, **ours_only)), ours),
        (ready(peer(name)(theirs, **options)), theirs),
    )


def from_shared_bases(runs):
    """The first eigenvectors carry the solver's error, and are arbitrary where the gradient has low rank."""
    (optimizer, _), (other, theirs) = runs
    if isinstance(optimizer, fusestep.SOAP):
        (group,) = other.param_groups
        lr, group["lr"] = group["lr"], 0.0
        train(other, theirs, 25, first=100)
        group["lr"] = lr
        optimizer.load_state_dict(other.state_dict())
    return runs


def states_of(optimizer, params):
    if isinstance(optimizer, fusestep.ProdigyPlusScheduleFree):  # its samples and factors lie otherwise
        return list(optimizer.torch_state_dict()["state"].values())
    return [optimizer.state[p] for p in params]


def assert_same_state(optimizer, params, other, others, limit):
    for p, q, state in zip(params, others, states_of(optimizer, params), strict=True):
        for key, theirs in other.state[q].items():
            if key not in UNUSED_STATE and not ("Q" in other.state[q] and key == "exp_avg_sq" and p.ndim > 1):
                ours, theirs = torch.as_tensor(state[key]), torch.as_tensor(theirs)
                if key == "p0" and not theirs.ndim:  # one zero stands for all
                    theirs = theirs.expand(ours.numel())
                if isinstance(optimizer, fusestep.Prodigy) and key in ("s", "p0"):  # they are flat
                    theirs = theirs.view(p.shape)
                if key == "second_momentum_buffer":
                    ours = ours.flatten(1)
                # These average an iteration's result.
                iterated = "momentum_buffer" in other.state[q] and key in (
                    "second_momentum_buffer",
                    "exp_avg_sq",
                )
                assert ours.shape == theirs.shape, key
                error = (ours - theirs).abs().sum()
                assert error <= (MUON_TOLERANCE if iterated else limit) * theirs.abs().sum(), key


def awkward_weights(name):
    params = weights(usable(name, [*AWKWARD_SHAPES, (6, 5, 3, 3), (9, 4), (4, 9)]))
    if name != "Muon":
        params[-3].data = params[-3].data.contiguous(memory_format=torch.channels_last)
    params[-2].data.zero_()
    return params


@pytest.mark.parametrize("backend", ["llvm", pytest.param("reference", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", WITH_PEER)
def test_awkward_shapes_zero_weights_and_zero_gradients(name, backend):
    runs = from_shared_bases(pair(name, lambda: awkward_weights(name), backend=backend))
    for optimizer, params in runs:
        for step in range(20):
            set_gradients(params, step)
            if step < 2 or step == 9:
                params[-1].grad.zero_()
            params[-1].grad[1] = params[-1].grad[:, 2] = 0
            optimizer.step()
    (_, ours), (_, theirs) = runs
    assert movement_error(ours, theirs, awkward_weights(name)) < tolerance(name)
    # Each tensor alone, since a large one would hide a small one. A single element has no average.
    for p, q, start in zip(ours, theirs, awkward_weights(name), strict=True):
        assert p.stride() == q.stride()
        assert movement_error([p], [q], [start]) < tolerance(name) * (10 if p.numel() == 1 else 1), p.shape
    assert_same_state(*runs[0], *runs[1], 1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "options"), CASES)
def test_options_under_a_falling_lr(name, options, backend):
    shapes = usable(name, [(37,), (43, 17)])
    runs = pair(name, lambda: weights(shapes), options, backend=backend)
    for optimizer, params in runs:
        for step in range(20):
            train(optimizer, params, 1, step, scale=1 + step % 3)
            optimizer.param_groups[0]["lr"] *= 0.95
    assert movement_error(runs[0][1], runs[1][1], weights(shapes)) < tolerance(name)
    assert_same_state(*runs[0], *runs[1], 1e-5)


@pytest.mark.parametrize(("weight_size", "gradient_size"), [(1, 1), (0.02, 1e-4)])
@pytest.mark.parametrize("name", WITH_PEER)
def test_default_rates_on_weights_of_real_sizes(name, weight_size, gradient_size):
    """Here a step is small beside the weight, so it matters where the weight is rounded."""

    def make():
        return [torch.nn.Parameter(10 * weight_size * p.detach()) for p in weights(usable(name, [(43, 67)]))]

    lr = inspect.signature(getattr(fusestep, name)).parameters["lr"].default
    options = {"lr": lr if isinstance(lr, float) else 1e-3} | (
        {} if name in WITHOUT_DECAY else {"weight_decay": 0.01}
    )
    runs = from_shared_bases(pair(name, make, options))
    for optimizer, params in runs:
        train(optimizer, params, 20, scale=gradient_size)
    assert movement_error(runs[0][1], runs[1][1], make()) < tolerance(name)


@pytest.mark.parametrize("name", ["Adafactor", "CAME"])
def test_factored_statistics_of_huge_gradients_do_not_overflow(name):
    """The peer runs in float64: in fp32, torch's product of rows and columns is inf."""
    ours, theirs = weights([(43, 17)]), weights([(43, 17)], torch.float64)
    train(fusestep.create(name, ours, lr=1e-2), ours, 5, scale=1e15)
    train(peer(name)(theirs, lr=1e-2), theirs, 5, scale=1e15)
    assert movement_error(ours, theirs, weights([(43, 17)])) < 1e-5


def test_the_variants_cover_every_option_of_the_peers_outside_torch():
    for name in WITH_PEER:
        if not hasattr(torch.optim, name):
            covered = {key for options in (USUAL[name], *VARIANTS[name]) for key in options}
            # delta and wd_ratio have a test of their own, below.
            others = {"params", "foreach", "capturable", "differentiable", "kwargs", "delta", "wd_ratio"}
            # test_prodigy_plus.py has these three. The next two concern only the peer's 16-bit weights.
            others |= {"split_groups", "split_groups_mean", "fused_back_pass"}
            others |= {"factored_fp32", "stochastic_rounding"}
            assert inspect.signature(peer(name)).parameters.keys() - others <= covered, name


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", WITH_PEER)
def test_float64(name, backend):
    shapes = usable(name, [(13, 17)])
    runs = pair(name, lambda: weights(shapes, torch.float64), backend=backend)
    torch.set_default_dtype(torch.float64)  # or the peers keep their counts and schedules in fp32
    try:
        for optimizer, params in runs:
            train(optimizer, params, 8)
    finally:
        torch.set_default_dtype(torch.float32)
    limit = MUON_TOLERANCE if name in MUONS else 1e-12
    limit = 1e-6 if name == "Kron" else limit  # the peer solves in fp32; test_kron.py has the formula
    limit = 1e-5 if name == "ProdigyPlusScheduleFree" else limit  # the peer takes the whole step in fp32
    assert movement_error(runs[0][1], runs[1][1], weights(shapes, torch.float64)) < limit


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", WITH_PEER)
def test_complex_weights_move_as_pairs_of_reals(name, backend):
    shapes = [(13, 17), (1, 1)]
    ours = weights(shapes, torch.complex64)
    if name in (*BY_ROWS, *WITH_CALLS, "SignSGD") and name not in LOW_RANK:
        with pytest.raises(RuntimeError, match=r"not support complex parameters.*parameter 0"):
            train(fusestep.create(name, ours, **USUAL[name], backend=backend), ours, 1)
        return
    optimizer = ready(fusestep.create(name, ours, **USUAL[name], backend=backend))
    start = [torch.view_as_real(p.detach()).clone() for p in ours]
    theirs = [torch.nn.Parameter(x.clone()) for x in start]
    other = ready(peer(name)(theirs, **USUAL[name]))
    for step in range(8):
        set_gradients(ours, step)
        for p, q in zip(ours, theirs, strict=True):
            q.grad = torch.view_as_real(p.grad).clone()
        optimizer.step()
        other.step()
    assert movement_error([torch.view_as_real(p) for p in ours], theirs, start) < 1e-5


def with_cosines(w, noise, cosines):
    """A gradient whose rows have these cosines with the weight's, and the same lengths."""
    rows, noise = w.detach().flatten(1).double(), noise.flatten(1).double()
    unit = torch.nn.functional.normalize(rows)
    across = torch.nn.functional.normalize(noise - unit * (unit * noise).sum(1, keepdim=True))
    gradient = (cosines * unit + (1 - cosines**2).sqrt() * across) * rows.norm(dim=1, keepdim=True)
    return gradient.reshape(w.shape).float()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("extra", [{}, dict(nesterov=True, caution=True)], ids=["plain", "cautious"])
@pytest.mark.parametrize("side", ["rows", "whole", "neither"])
@pytest.mark.parametrize("name", ["AdamP", "SGDP"])
def test_each_side_of_the_projection_test(name, side, extra, backend):
    shapes, delta = [(6, 5, 3, 3)], 0.2
    # Each case is within 2% of the limit that decides it.
    limit = delta / 45**0.5
    cosines = torch.full((6, 1), 0.98 * limit, dtype=torch.float64)
    if side != "rows":
        cosines[0] = 1.02 * limit
    options = dict(lr=1e-2, weight_decay=0.5, delta=delta, wd_ratio=0.3, **extra)
    runs = pair(name, lambda: weights(shapes), options, backend=backend)
    unprojected = pair(name, lambda: weights(shapes), options | dict(delta=0.0))[1]
    for step in range(10):
        (w,) = runs[1][1]
        if side != "rows":
            squares = w.detach().flatten(1).double().square().sum(1)
            whole = (0.98 if side == "whole" else 1.02) * delta / 270**0.5
            cosines[1:] = (whole * squares.sum() - cosines[0] * squares[0]) / squares[1:].sum()
        gradient = with_cosines(w, weights(shapes, seed=step + 1)[0].detach(), cosines)
        for optimizer, (p,) in (*runs, unprojected):
            p.grad = gradient.clone()
            optimizer.step()
    assert movement_error(runs[0][1], runs[1][1], weights(shapes)) < 1e-5
    assert (movement_error(unprojected[1], runs[1][1], weights(shapes)) > 1e-2) == (side != "neither")


@pytest.mark.parametrize("backend", BACKENDS)
def test_schedule_free_modes(backend):
    shapes = [(13, 17)]
    runs = pair("ScheduleFreeAdamW", lambda: weights(shapes), backend=backend)
    for first in (0, 5):
        for optimizer, params in runs:
            optimizer.train()
            optimizer.train()
            train(optimizer, params, 5, first)
            optimizer.eval()
            optimizer.eval()
        assert movement_error(runs[0][1], runs[1][1], weights(shapes)) < 1e-5
    with pytest.raises(RuntimeError, match=r"Call optimizer\.train\(\)"):
        runs[0][0].step()


@pytest.mark.parametrize("name", WITH_PEER)
def test_signature_and_defaults(name):
    ours = inspect.signature(getattr(fusestep, name)).parameters
    theirs = inspect.signature(getattr(peer(name), "func", peer(name))).parameters

    def positional(parameters):
        return [key for key, x in parameters.items() if x.kind == x.POSITIONAL_OR_KEYWORD]

    assert positional(ours) == positional(theirs)
    for key, x in theirs.items():
        if (
            key in ours and (name, key) != ("SGDP", "lr") and key != "algo"
        ):  # timm marks that lr with an object
            assert ours[key].default == x.default, key
    keywords = {key: x.default for key, x in theirs.items() if x.kind == x.KEYWORD_ONLY}
    (optimizer, _), (other, _) = pair(name, lambda: weights([(2, 2)]), keywords)
    # What we keep for each weight, or for the whole optimizer.
    elsewhere = {"k", "weight_sum", "lr_max", "scheduled_lr", "max_grad_norm", "setup", "optimiser_version"}
    elsewhere |= {key for key, slot in optimizer.slots.items() if slot.per in ("group", "optimizer")}
    for key in other.defaults.keys() - elsewhere:
        assert optimizer.defaults[key] == other.defaults[key], key


@pytest.mark.parametrize("name", WITH_PEER)
def test_state_keys(name):
    runs = pair(name, lambda: weights(usable(name, [(37,), (43, 17)])))
    for optimizer, params in runs:
        train(optimizer, params, 1)
    (optimizer, ours), (other, theirs) = runs
    for state, q in zip(states_of(optimizer, ours), theirs, strict=True):
        in_group = (
            {"step"} if name in ("Lamb", "AdEMAMix", "Adan", "StableAdamW", "NorMuon", "SOAP") else set()
        )
        if "ScheduleFree" in name and "Prodigy" not in name:
            in_group = {"step", "weight_sum", "lr_max"}
        assert (
            state.keys() - {"RMS", "GG_0", "GG_1", "Q_0", "Q_1"}
            == (other.state[q].keys() - UNUSED_STATE) | in_group
        )


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def resumed(make, source, params, checkpoint, steps):
    copies = copy.deepcopy(params)
    optimizer = make(copies)
    optimizer.load_state_dict(through_a_file(getattr(source, checkpoint)()))
    train(ready(optimizer), copies, 6, steps)
    return copies


@pytest.mark.parametrize("steps", [0, 6])
@pytest.mark.parametrize("name", WITH_PEER)
def test_checkpoints_go_both_ways(name, steps):
    if (name, steps) == ("Adagrad", 0) and torch.__version__ < "2.12":
        pytest.skip("this Adagrad of torch's needs state for every weight")
    shapes, options = usable(name, [(37,), (43, 17)]), VARIANTS[name][0]
    (optimizer, ours), (other, theirs) = pair(name, lambda: weights(shapes), options)
    train(optimizer, ours, steps)
    train(other, theirs, steps)
    start = copy.deepcopy(theirs)
    # The new optimizers start with other options, so these too must come from the checkpoint. The
    # exceptions are the options that a peer takes only from its constructor.
    fresh = {"lr": 0.5} | {
        k: x
        for k, x in (USUAL[name] | options).items()
        if k in ("max_grad_norm", "initial_accumulator_value", "triton", "relative_step", "muon", "sgd")
    }
    fresh |= {"maximize": True} if name in ("AdEMAMix", "NorMuon", "SOAP", "SignSGD") else {}
    results = [
        resumed(lambda params: fusestep.create(name, params, **fresh), other, theirs, "state_dict", steps),
        resumed(lambda params: peer(name)(params, **fresh), optimizer, ours, "torch_state_dict", steps),
    ]
    if hasattr(torch.optim, name):
        results.append(
            resumed(lambda params: peer(name)(params, **fresh), optimizer, ours, "state_dict", steps)
        )
    expected = [theirs] * len(results)
    if name == "ProdigyPlusScheduleFree":  # the peer's own load widens its bf16 state, which changes its run
        expected[1] = resumed(lambda params: peer(name)(params, **fresh), other, theirs, "state_dict", steps)
    train(other, theirs, 6, steps)
    for result, wanted in zip(results, expected, strict=True):
        assert movement_error(result, wanted, start) < tolerance(name)


def test_a_schedule_free_checkpoint_saved_in_eval_mode_goes_both_ways():
    name = "ScheduleFreeAdamW"
    runs = (optimizer, ours), (other, theirs) = pair(name, lambda: weights([(43, 17)]))
    for each, params in runs:
        train(each, params, 6)
        each.eval()
    start = copy.deepcopy(theirs)
    results = [
        resumed(fusestep.ScheduleFreeAdamW, other, theirs, "state_dict", 6),
        resumed(peer(name), optimizer, ours, "torch_state_dict", 6),
    ]
    train(ready(other), theirs, 6, 6)
    assert all(movement_error(result, theirs, start) < 1e-5 for result in results)


def test_a_peer_continues_with_lr_multiplier_and_corrected_decay():
    options = dict(lr=1e-2, weight_decay=1.0, corrected_weight_decay=True, lr_multiplier=3.0)
    params = weights([(43, 17)])
    optimizer = fusestep.Lion(params, **options)
    optimizer.param_groups[0]["lr"] /= 2
    train(optimizer, params, 3)
    start = copy.deepcopy(params)
    theirs = resumed(peer("Lion"), optimizer, params, "torch_state_dict", 3)
    train(optimizer, params, 6, 3)
    assert movement_error(params, theirs, start) < 1e-5


@pytest.mark.parametrize(("name", "options"), CASES)
def test_flags_may_be_zero_and_one(name, options):
    """Configuration files and command lines often spell them so."""
    results = []
    for kind in (bool, int):
        params = weights([(43, 17)])
        spelled = {key: kind(x) if isinstance(x, bool) else x for key, x in options.items()}
        train(ready(fusestep.create(name, params, **USUAL[name] | spelled)), params, 2)
        results += params
    assert torch.equal(*results)
