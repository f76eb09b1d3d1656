"""Every weight format, through every class of float, against torch's own casts."""

import pytest
import torch
from helpers import build, give_gradient, raw, ready, set_gradients, snapshot, train, weights

import fusestep

HALVES = [torch.bfloat16, torch.float16]
FORMATS = ["master32", "master24", "stochastic", "nearest"]
INF, NAN = float("inf"), float("nan")


class Assign(fusestep.Optimizer):
    @staticmethod
    def rule(w, g, state, h):
        return g


def store(values, dtype, format, backend="llvm", **options):
    """The weight and the master that a format makes of fp32 values."""
    p = torch.nn.Parameter(torch.zeros_like(values, dtype=dtype))
    give_gradient(p, values.clone())
    optimizer = Assign([p], {"lr": 0.0}, weight_format=format, backend=backend, **options)
    optimizer.step()
    return p.detach(), optimizer.master_weight(p)


def every_code(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def hard_floats(dtype):
    """Each 16-bit value, each tie, their fp32 neighbours, and random bit patterns. No NaN."""
    exact = every_code(dtype).double()
    ties = (exact[:-1] + exact[1:]) / 2
    largest = torch.finfo(torch.float32).max
    points = torch.cat([exact, ties, torch.tensor([65520, -65520, largest, -largest])]).float()
    bits = torch.randint(-(2**31), 2**31, (50_000,), generator=torch.Generator().manual_seed(0))
    beside = [points.nextafter(torch.tensor(end)) for end in (INF, -INF)]
    values = torch.cat([points, *beside, bits.int().view(torch.float32)])
    return values[~values.isnan()]


def spacing(values, dtype):
    """The distance between the 16-bit values on either side."""
    info = torch.finfo(dtype)
    return 2 ** values.double().abs().clamp(min=info.tiny).log2().floor() * info.eps


@pytest.mark.parametrize("dtype", HALVES)
def test_nearest_is_torchs_cast(dtype):
    values = hard_floats(dtype)
    assert raw(store(values, dtype, "nearest")[0]) == raw(values.to(dtype))


def test_master32_holds_every_fp32_value_beside_bf16():
    values = hard_floats(torch.bfloat16)
    weight, master = store(values, torch.bfloat16, "master32")
    # Beside a weight of zero or infinity, the master is that weight.
    extreme = (values.abs() < 2.0**-134) | (values.abs().double() >= 2.0**128 - 2.0**119)
    assert raw(master[~extreme]) == raw(values[~extreme]) and raw(master[extreme]) == raw(
        weight[extreme].float()
    )


def test_master32_holds_the_normal_range_of_fp16():
    values = hard_floats(torch.float16)
    master = store(values, torch.float16, "master32")[1]
    normal, small = (values.abs() >= 2**-14) & (values.abs() < 65520), values.abs() < 2**-14
    assert raw(master[normal]) == raw(values[normal])
    zero = values.abs() < 2**-25 - 2**-38
    assert (master - values)[small & (values.abs() >= 2**-25)].abs().max() <= 2**-38 and not master[
        zero
    ].any()
    assert torch.equal(master[~normal & ~small], values[~normal & ~small] * INF)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_masters_weight_is_the_nearest_with_ties_away_from_zero(dtype):
    values = hard_floats(dtype)
    values = values[(values.abs() >= torch.finfo(dtype).tiny) & (values.abs() <= torch.finfo(dtype).max)]
    step = spacing(values, dtype)
    expected = (values.abs() / step + 0.5).floor() * step * values.sign()
    assert torch.equal(store(values, dtype, "master32")[0].double(), expected)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format, share", [("master24", 2**-8), ("stochastic", 1)])
def test_random_rounding_picks_a_neighbour(dtype, format, share):
    values = hard_floats(dtype)
    values = values[values.abs() <= torch.finfo(dtype).max]
    weight, master = store(values, dtype, format)
    share = torch.where(weight == 0, max(share, 0.5), share)  # a weight of zero has no low bits
    assert ((master.double() - values).abs() < share * spacing(values, dtype)).all()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format", FORMATS)
def test_what_16_bits_can_hold_passes_unchanged(dtype, format):
    """Zeros of both signs, subnormals, the largest value and infinities; and NaN stays NaN."""
    codes = every_code(dtype)
    nans = torch.tensor([0x7FFF_FFFF, -1, 0x7FC0_0000, 0x7FFF_8000], dtype=torch.int32).view(torch.float32)
    numbers = codes[~codes.isnan()]
    weight, master = store(torch.cat([nans, numbers.float()]), dtype, format)
    assert weight[:4].isnan().all() and master[:4].isnan().all()
    assert raw(weight[4:]) == raw(numbers)
    assert raw(master[4:]) == raw(numbers.float())


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format", FORMATS)
def test_backends_store_the_same_bits(dtype, format):
    values = hard_floats(dtype)[::7]
    compiled, reference = (store(values, dtype, format, backend) for backend in ("llvm", "reference"))
    assert list(map(raw, compiled)) == list(map(raw, reference))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format, share", [("master24", 2**-8), ("stochastic", 1)])
@pytest.mark.parametrize("size", [-3e-7, 1e-3, -1.0, 3e4])
def test_random_rounding_is_unbiased(dtype, format, share, size):
    low = torch.tensor(size).to(dtype).float()
    step = spacing(low, dtype).item() * share
    values = (low + 0.25 * step * low.sign()).expand(2**16).contiguous()
    master = store(values, dtype, format)[1]
    assert abs((master.double() - values).mean()) < 5 * 0.433 * step / 2**8  # five standard errors


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format, kind", [("master32", torch.int16), ("master24", torch.int8)])
def test_any_remainder_beside_a_finite_weight_decodes_next_to_it(dtype, format, kind):
    codes = every_code(dtype)
    p = torch.nn.Parameter(codes[codes.isfinite()])
    optimizer = fusestep.SGD([p], weight_format=format)
    for remainder in (torch.iinfo(kind).min, -1, 1, torch.iinfo(kind).max):
        optimizer.state[p][f"weight_{format}"] = torch.full_like(p, remainder, dtype=kind)
        master = optimizer.master_weight(p)
        assert ((master.double() - p.double()).abs() <= spacing(p.detach(), dtype) / 2).all()
        assert torch.equal(master.signbit(), p.signbit())


@pytest.mark.parametrize("name", fusestep.names())
def test_master32_has_the_bits_of_the_fp32_run(name):
    narrow = weights([(13, 70)], torch.bfloat16)
    wide = [torch.nn.Parameter(p.detach().float()) for p in narrow]
    ours, fp32 = build(name, narrow), build(name, wide)
    for step in range(7):
        set_gradients(narrow, step)
        wide[0].grad = narrow[0].grad.float()
        ours.step()
        fp32.step()
    assert raw(ours.master_weight(narrow[0])) == raw(wide[0])
    assert not torch.equal(wide[0], weights([(13, 70)], torch.bfloat16)[0].float())


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format", FORMATS)
def test_tiny_updates_and_tiny_decay_add_up(dtype, format):
    """Each step is under a hundredth of the weight's, and below master24's last bit beside bf16."""
    pushed, decayed = (torch.nn.Parameter(torch.full((2**14,), 1.5, dtype=dtype)) for _ in range(2))
    groups = [{"params": [pushed], "weight_decay": 0.0}, {"params": [decayed], "weight_decay": 1 / 1.5}]
    optimizer = fusestep.AdamW(groups, lr=8e-6, weight_format=format)
    pushed.grad, decayed.grad = torch.ones_like(pushed), torch.zeros_like(decayed)
    for _ in range(300):
        optimizer.step()
    for p in (pushed, decayed):
        moved = 1.5 - optimizer.master_weight(p).double().mean().item()
        assert moved == (0 if format == "nearest" else pytest.approx(300 * 8e-6, rel=0.05))


@pytest.mark.parametrize("format", FORMATS)
def test_weights_written_after_the_optimizer_was_built_win(format):
    (p,) = weights([(64, 70)], torch.bfloat16)
    optimizer = fusestep.AdamW([p], lr=1e-2, weight_format=format)
    train(optimizer, [p], 3)
    new = weights([(64, 70)], torch.bfloat16, seed=1)[0].detach().clamp(0, 0.1)  # half are zero
    p.data.copy_(new)
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, [p], 1)
    assert ((optimizer.master_weight(p) - new).abs() <= spacing(new, torch.bfloat16) / 2).all()
    assert (p == new).float().mean() > 0.99  # a remainder of exactly half a step below a power of two moves
    assert (p[new == 0] == 0).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_weights_ignore_the_weight_format(dtype):
    results = []
    for format in FORMATS:
        params = weights([(13, 70)], dtype)
        optimizer = fusestep.AdamW(params, weight_format=format)
        train(optimizer, params, 2)
        results.append(snapshot(optimizer))
        master = optimizer.master_weight(params[0])
        assert raw(master) == raw(params[0]) and master.data_ptr() != params[0].data_ptr()
    assert results == results[:1] * 4


def coins(steps, tensors=1, first_seed=0):
    """Which way an exact tie was rounded, for each step and tensor."""
    params = [torch.nn.Parameter(torch.zeros(2**14, dtype=torch.bfloat16)) for _ in range(tensors)]
    optimizer = Assign(params, {"lr": 0.0}, weight_format="stochastic", seed=first_seed)
    rows = []
    for p in params:
        give_gradient(p, torch.full((2**14,), 1 + 2**-8))
    for _ in range(steps):
        optimizer.step()
        rows += [(p > 1).double() * 2 - 1 for p in params]
    return torch.stack(rows)


def test_the_noise_differs_by_step_tensor_seed_and_element():
    rows = torch.cat([coins(4, tensors=3), coins(4, first_seed=1)])
    rows = torch.cat([rows, *(rows[:1].roll(shift) for shift in (1, 32, 33))])
    correlations = rows @ rows.T / rows.shape[1] - torch.eye(len(rows))
    assert correlations.abs().max() < 0.2


def test_each_element_gets_fair_noise_over_time():
    assert (coins(256).mean(0).abs() < 6 / 16).all()  # six standard errors


def test_replicas_round_alike_and_leave_torchs_generator_alone():
    before = torch.get_rng_state()
    assert torch.equal(coins(2, tensors=2), coins(2, tensors=2))
    assert torch.equal(torch.get_rng_state(), before)


def test_an_idle_parameter_keeps_its_own_count():
    both, alone = weights([(64, 70)] * 2, torch.bfloat16), weights([(64, 70)] * 2, torch.bfloat16)
    options = dict(lr=1e-2, weight_decay=0.5, weight_format="stochastic", state_format="int8")
    busy, quiet = ready(fusestep.AdamW(both, **options)), ready(fusestep.AdamW(alone, **options))
    for step in range(7):
        set_gradients(both, step)
        if step % 3:
            both[1].grad = None
        else:
            alone[1].grad = both[1].grad
            quiet.step()
        busy.step()
    assert [busy.state[p]["step"] for p in both] == [7, 3]
    assert raw(both[1]) == raw(alone[1])


@pytest.mark.parametrize("dtype, value", [(torch.bfloat16, 0.1), (torch.float16, 300.0)])
def test_the_norm_of_a_hundred_million_16_bit_gradients(dtype, value):
    """The square of 300 is beyond fp16, and a running fp32 sum would stall."""
    params = [torch.nn.Parameter(torch.empty(10**7, dtype=dtype)) for _ in range(10)]
    for p in params:
        p.grad = torch.full_like(p, value)
    norm = fusestep.SGD(params).clip_grad_norm_(INF)
    assert norm.item() == pytest.approx(params[0].grad[0].item() * 1e4, rel=1e-6)
