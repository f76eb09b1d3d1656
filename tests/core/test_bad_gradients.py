"""Clipping each weight alone, leaving out weights or spikes, and the count of skipped steps."""

import copy
import io
import math
import statistics
import warnings

import pytest
import torch
from helpers import MUONS, build, movement_error, set_gradients, snapshot, train, weights

import fusestep

SHAPES = [(13, 17), (37,), (11, 17)]  # unequal, since a product's last bit depends on its batch
NARROW = dict(weight_format="master24", state_format="int8", ema_decay=0.9)
WITH_SUMS = [x for x in fusestep.names() if "Prodigy" in x or x == "DAdaptAdam"]  # they count it as zero
# With bf16 iterations, a last bit of the gradient can change the update by much more.
LIMITS = dict.fromkeys(MUONS, 2**-6)


def test_each_weight_is_clipped_as_torch_would_clip_it_alone_and_after_the_global_clip():
    ours, theirs = weights(SHAPES), weights(SHAPES)
    groups = [{"params": ours[:2]}, {"params": ours[2:], "max_grad_norm_per_weight": None}]
    optimizer = fusestep.SGD(groups, lr=1.0, max_grad_norm=10.0, max_grad_norm_per_weight=4.0)
    for step, limit in enumerate((4.0, 1.0)):
        optimizer.param_groups[0]["max_grad_norm_per_weight"] = limit
        train(optimizer, ours, 1, first=step)
        set_gradients(theirs, step)
        torch.nn.utils.clip_grad_norm_(theirs, 10.0)
        for p in theirs[:2]:
            torch.nn.utils.clip_grad_norm_(p, limit)
        torch.optim.SGD(theirs, lr=1.0).step()
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-6


@pytest.mark.parametrize("name", fusestep.names())
def test_every_optimizer_clips_each_weight_and_leaves_out_one_that_is_not_finite(name):
    """Against the plain optimizer, on gradients that torch has clipped and with none for the bad weight."""
    ours, theirs = weights(SHAPES), weights(SHAPES)
    options = dict(max_grad_norm_per_weight=math.inf, skip_nonfinite="weight")
    optimizer, plain = (
        build(name, ours, max_grad_norm=None, **options),
        build(name, theirs, max_grad_norm=None),
    )
    for step, limit in enumerate((math.inf, math.inf, math.inf, 8.0, 8.0)):
        set_gradients(ours, step), set_gradients(theirs, step)
        if step == 1 and name not in WITH_SUMS:
            ours[0].grad[2, 3], theirs[0].grad = math.nan, None
        for group in optimizer.param_groups:
            group["max_grad_norm_per_weight"] = limit
        for p in theirs:
            torch.nn.utils.clip_grad_norm_(p, limit)
        optimizer.step(), plain.step()
        if limit == math.inf:
            assert snapshot(optimizer) == snapshot(plain)
    assert movement_error(ours, theirs, weights(SHAPES)) < LIMITS.get(name, 1e-5)


@pytest.mark.parametrize("backend", ["llvm", "torch", "reference"])
@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("AdamW", torch.bfloat16, NARROW),
        ("AdamW", torch.float16, dict(weight_format="stochastic", state_format="int4")),
        ("Adafactor", torch.float32, {}),
        ("SOAP", torch.float32, dict(precondition_frequency=2)),
    ],
)
def test_a_weight_that_is_left_out_keeps_every_bit(name, dtype, options, backend):
    shapes = [(70, 70), (20, 3, 3), (70, 70)]
    params = weights(shapes, dtype)
    optimizer = build(name, params, skip_nonfinite="weight", backend=backend, **options)
    train(optimizer, params, 2)
    before = snapshot(optimizer)
    params[0].grad[69, 69], params[1].grad[0, 0, 0] = math.inf, math.nan
    optimizer.step()
    after = snapshot(optimizer)
    assert [[x == y for x, y in zip(*pair, strict=True)] for pair in zip(before, after, strict=True)] == [
        [True, True, False]
    ] * 2
    assert not optimizer.step_skipped and optimizer.skipped_steps == 0


def test_a_weight_that_is_left_out_has_no_part_in_the_global_norm():
    ours, theirs = weights(SHAPES), weights(SHAPES)
    optimizers = (
        fusestep.SGD(ours, max_grad_norm=1, skip_nonfinite="weight"),
        fusestep.SGD(theirs, max_grad_norm=1),
    )
    set_gradients(ours, 0), set_gradients(theirs, 0)
    ours[1].grad[0], theirs[1].grad = math.inf, None
    for each in optimizers:
        each.step()
    assert snapshot(optimizers[0]) == snapshot(optimizers[1])
    assert optimizers[0].grad_norm == optimizers[1].grad_norm


@pytest.mark.parametrize("name", WITH_SUMS)
@pytest.mark.parametrize("bad_step", [8, 15])
def test_a_weight_that_is_left_out_does_not_make_the_step_size_jump(name, bad_step):
    sizes = []
    for how in ("weight", True):
        params = weights([(64, 64), (8,)])
        optimizer = build(name, params, skip_nonfinite=how, d0=1e-6)
        for step in range(25):
            for p in params:
                p.grad = p.detach() - 1
            params[0].grad[0, 0] *= math.nan if step == bad_step else 1
            optimizer.step()
        sizes.append(float(optimizer.param_groups[0]["d"]))
    assert sizes[0] < 2 * sizes[1]


def test_a_step_in_which_every_weight_is_left_out_counts_as_skipped_and_has_no_norm():
    params = weights(SHAPES)
    optimizer = build("AdamW", params, skip_nonfinite="weight", skip_spikes=6)
    train(optimizer, params, 3)
    before = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    train(optimizer, params, 1, scale=math.nan)
    assert (snapshot(optimizer), optimizer.state_dict()["param_groups"]) == before
    assert optimizer.step_skipped and optimizer.skipped_steps == 1


def test_the_limit_is_saved_and_does_not_hinder_a_peers_checkpoint():
    params = weights(SHAPES)
    optimizer, resumed = fusestep.AdamW(params, max_grad_norm_per_weight=0.5), fusestep.AdamW(params)
    train(optimizer, params, 1)
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.param_groups[0]["max_grad_norm_per_weight"] == 0.5
    optimizer.load_state_dict(torch.optim.AdamW([{"params": params, "wd_scale": 2.0}]).state_dict())
    assert optimizer.param_groups[0]["max_grad_norm_per_weight"] == 0.5


def test_a_replaced_optimizer_takes_the_options_in_mid_run():
    params = weights(SHAPES)
    with fusestep.patch_torch():
        optimizer = torch.optim.AdamW(params)
    optimizer.track_norms, optimizer.skip_spikes = True, 6.0
    train(optimizer, params, 1, scale=math.nan)
    assert optimizer.step_skipped and optimizer.norms.grad.isnan().all()


def test_sparse_gradients():
    ours, theirs = weights([(50, 8), (50, 8)]), weights([(50, 8), (50, 8)])
    for params in (ours, theirs):
        sum(
            torch.nn.functional.embedding(torch.tensor([3, 7, 3]), p, sparse=True).sum() for p in params
        ).backward()
    ours[1].grad, theirs[1].grad = ours[1].grad * math.nan, None
    theirs[0].grad /= theirs[0].grad.to_dense().norm() + 1e-6
    fusestep.SGD(ours, lr=1.0, max_grad_norm_per_weight=1, skip_nonfinite="weight").step()
    torch.optim.SGD(theirs, lr=1.0).step()
    assert movement_error(ours, theirs, weights([(50, 8), (50, 8)])) < 1e-6


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_in_backward_with_accumulation_they_give_the_ordinary_steps_bits(name):
    runs = []
    for in_backward in (False, True):
        params = weights(SHAPES)
        optimizer = build(name, params, max_grad_norm_per_weight=0.5, skip_nonfinite="weight")
        if in_backward:
            optimizer.step_in_backward()
        for i, poison in enumerate((1, 1, math.nan, 1, 1, 1)):
            with optimizer.accumulate(i % 2 == 0):
                (params[0].square().sum() * poison + params[1].sin().sum()).backward()
            if i % 2:
                optimizer.step(), optimizer.zero_grad()
        runs.append(snapshot(optimizer))
    assert runs[0] == runs[1] and params[0].isfinite().all()


def with_norms(optimizer, norms):
    """Steps on gradients of these norms. Returns which steps were skipped."""
    (p,), skipped = optimizer.param_groups[0]["params"], []
    for norm in norms:
        before, p.grad = p.item(), torch.full_like(p, norm)
        optimizer.step()
        assert optimizer.step_skipped == (p.item() == before)
        skipped.append(bool(optimizer.step_skipped))
    return skipped


def noisy_norms(count):
    generator = torch.Generator().manual_seed(0)
    norms = torch.randn(count, generator=generator).mul(0.4).exp()
    norms[[20, 70, 150]], norms[[5, 90]], norms[100] = 9, math.nan, math.inf
    norms[250:] *= 30  # a lasting change
    return norms.tolist()


def test_spikes_are_those_of_the_definition_and_a_lasting_change_is_accepted():
    norms, history, expected = noisy_norms(330), [], []
    for norm in norms:
        recent = history[-128:]
        spike = len(recent) >= 64 and norm > statistics.mean(recent) + 3 * statistics.stdev(recent)
        expected.append(spike or not math.isfinite(norm))
        history += [norm] * math.isfinite(norm)
    optimizer = fusestep.SGD(weights([(1,)], torch.float64), skip_spikes=3)
    assert with_norms(optimizer, norms) == expected
    assert optimizer.skipped_steps == sum(expected)
    assert not expected[20] and expected[70] and expected[250] and sum(expected[-30:]) < 3


def through_a_file(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = fusestep.SGD(weights([(1,)], torch.float64), skip_spikes=3)
    with_norms(resumed, [100.0] * 70)  # a history that the load must replace
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return resumed


@pytest.mark.parametrize("resume", [through_a_file, copy.deepcopy])
@pytest.mark.parametrize("stop", [0, 40, 149])
def test_a_resume_keeps_the_history(stop, resume):
    norms, optimizer = noisy_norms(260), fusestep.SGD(weights([(1,)], torch.float64), skip_spikes=3)
    with_norms(optimizer, norms[:stop])
    resumed = resume(optimizer)
    assert with_norms(resumed, norms[stop:]) == with_norms(optimizer, norms[stop:])
    assert "fusestep_grad_norms" not in optimizer.torch_state_dict()["param_groups"][0]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flat", [False, True])
def test_so_does_distributed_checkpoint(flat, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as sd

    models = [torch.nn.ParameterList(weights([(1,)], torch.float64)) for _ in range(2)]
    old, new = (fusestep.AdamW(model.parameters(), skip_spikes=3) for model in models)
    options = sd.StateDictOptions(flatten_optimizer_state_dict=flat)
    with_norms(old, noisy_norms(260)[:70])
    dcp.save(
        {"optimizer": sd.get_optimizer_state_dict(models[0], old, options=options)}, checkpoint_id=tmp_path
    )
    saved = {"optimizer": sd.get_optimizer_state_dict(models[1], new, options=options)}
    dcp.load(saved, checkpoint_id=tmp_path)
    sd.set_optimizer_state_dict(models[1], new, saved["optimizer"], options=options)
    assert new.state_dict()["param_groups"][0]["fusestep_grad_norms"] == pytest.approx(
        [x for x in noisy_norms(260)[:70] if math.isfinite(x)]
    )


def test_a_spike_does_not_lower_the_loss_scale_and_is_judged_unscaled():
    (p,) = weights([(1,)])
    optimizer, scaler = (
        fusestep.SGD([p], skip_spikes=6),
        fusestep.amp.GradScaler("cpu", 1.0, growth_interval=8),
    )
    for norm in [1.0, 1.1] * 40 + [50.0]:
        p.grad = scaler.scale(torch.full((1,), norm))
        scaler.step(optimizer), scaler.update()
    assert optimizer.step_skipped and optimizer.skipped_steps == 1 and scaler.get_scale() == 2**10


@pytest.mark.parametrize("how", [True, "weight", "scaler", "scaler and hook"])
def test_a_run_that_has_stopped_learning_warns_once_and_names_the_weight(how):
    params = weights(SHAPES)
    scaler = fusestep.amp.GradScaler("cpu", dynamic=False, enabled="scaler" in str(how))
    named = list(zip(("first", "second", "third"), params, strict=True))
    optimizer = fusestep.AdamW(named, skip_nonfinite=False if scaler.is_enabled() else how)
    if how == "scaler and hook":
        optimizer.register_step_post_hook(lambda *_: None)

    def run(pattern):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for bad in pattern:
                for p in params:
                    p.grad = scaler.scale(torch.full_like(p, math.nan if bad and p is params[1] else 1))
                scaler.step(optimizer), scaler.update()
        return [str(each.message) for each in caught]

    assert run(([True] * 40 + [False]) * 2) == []
    (message,) = run([True] * 90)
    assert "not learning" in message and message.endswith("not finite for parameter 'second'.")
    assert len(run([False] * 10 + [True] * 60)) == 1
    assert optimizer.skipped_steps == (0 if how == "weight" else 230)


@pytest.mark.parametrize(
    "options",
    [
        *(dict(max_grad_norm_per_weight=x) for x in (0, -1.0, math.nan, True, "big")),
        *(dict(skip_spikes=x) for x in (0, -1.0, math.nan, True)),
        dict(skip_nonfinite="weights"),
        dict(track_norms="yes"),
    ],
)
def test_bad_values_are_refused(options):
    with pytest.raises(ValueError, match=f"Invalid {next(iter(options))}"):
        fusestep.AdamW(weights(SHAPES), **options)


def test_a_bad_limit_in_mid_run_and_spikes_in_backward_are_refused():
    params = weights(SHAPES)
    optimizer = fusestep.AdamW(params, max_grad_norm_per_weight=1.0, skip_spikes=6)
    train(optimizer, params, 1)
    before, optimizer.param_groups[0]["max_grad_norm_per_weight"] = snapshot(optimizer), -1.0
    with pytest.raises(ValueError, match="Invalid max_grad_norm_per_weight"):
        optimizer.step()
    assert snapshot(optimizer) == before
    with pytest.raises(ValueError, match="skip_spikes needs all gradients"):
        optimizer.step_in_backward()
