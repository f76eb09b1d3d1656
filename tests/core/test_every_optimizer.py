"""The properties that every optimizer has. A new export joins these tests by itself."""

import copy
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import MUONS, USUAL, build, movement_error, raw, ready, set_gradients, snapshot, train, weights

import fusestep
from fusestep.backends.llvm import jit

SHAPES = [(37,), (43, 17)]
LARGE = [(70_001,), (300, 1_100), (13, 17)]  # several tiles, in rows and in columns


@pytest.fixture(params=fusestep.names())
def name(request):
    return request.param


def trained(name, shapes=SHAPES, steps=3, **options):
    params = weights(shapes)
    optimizer = build(name, params, **options)
    train(optimizer, params, steps)
    return optimizer, params


def tolerance(name):
    return 4 * 2**-8 if name in MUONS else 1e-5


def test_names_lists_every_exported_optimizer():
    exported = {name for name in fusestep.__all__ if hasattr(getattr(fusestep, name), "slots")}
    assert set(fusestep.names()) == exported - {"Optimizer", "AdamWScheduleFree"}
    assert len(fusestep.names()) == 44
    assert type(fusestep.create("AdamWScheduleFree", weights(SHAPES))) is fusestep.ScheduleFreeAdamW


def test_same_bits_on_any_number_of_threads(name, threads):
    # Matrix products are torch's, whose BLAS sums in another order on another number of threads.
    options = {"ns_steps": 0} if name in MUONS else {"max_precondition_dim": 1} if name == "SOAP" else {}
    options |= (
        {"preconditioner_update_probability": 0, "memory_save_mode": "all_diag"} if name == "Kron" else {}
    )
    start, results = weights(LARGE), []
    set_gradients(start, 0)
    for count in (1, 2, 7):
        params = copy.deepcopy(start)
        optimizer = build(name, params, rank=None, max_grad_norm=1.0, **options)
        for p, source in zip(params, start, strict=True):
            p.grad = source.grad
        threads(count)
        optimizer.step()
        optimizer.step()
        threads(1)
        results.append((snapshot(optimizer), raw(optimizer.grad_norm)))
    assert results[0] == results[1] == results[2]


def test_many_tiles_agree_with_the_reference(name):
    shapes = [(130, 1_030)]
    ours, theirs = (trained(name, shapes, 2, backend=backend)[1] for backend in ("llvm", "reference"))
    assert movement_error(ours, theirs, weights(shapes)) < tolerance(name)


def test_two_optimizers_step_at_once_from_other_threads(name):
    shapes, together = [(70_001,), (43, 17)], threading.Barrier(2)

    def run(wait):
        params = weights(shapes)
        optimizer = build(name, params)
        set_gradients(params, 0)
        for _ in range(4):
            wait()
            optimizer.step()
        return snapshot(optimizer)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, [lambda: together.wait(60)] * 2)
    assert first == second == run(lambda: None)


@pytest.mark.parametrize("backend", ["llvm", "reference"])
def test_clipping_equals_torchs_and_writes_no_gradient(name, backend):
    ours, theirs = weights(SHAPES), weights(SHAPES)
    optimizer = build(name, ours, max_grad_norm=20.0, backend=backend)
    other = build(name, theirs, max_grad_norm=None)
    for step, scale in enumerate([3.0, 0.1, 30.0, 1.0, 0.5, 9.0]):  # the norm is about 28 times this
        set_gradients(ours, step, scale)
        set_gradients(theirs, step, scale)
        optimizer.step()
        assert [raw(p.grad) for p in ours] == [raw(p.grad) for p in theirs]
        # In float64, since GaLore's SVD magnifies the last bit of an fp32 norm, which differs by processor.
        norm = torch.nn.utils.get_total_norm([p.grad.double() for p in theirs])
        torch.nn.utils.clip_grads_with_norm_(theirs, 20.0, norm)
        other.step()
        assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
    assert movement_error(ours, theirs, weights(SHAPES)) < tolerance(name)


@pytest.mark.parametrize("backend", ["llvm", "reference"])
def test_a_skipped_step_leaves_every_byte(name, backend):
    params = weights(SHAPES)
    optimizer = build(name, params, skip_nonfinite=True, backend=backend)
    for step, bad in enumerate([torch.nan, torch.inf, -torch.inf]):  # the very first step too
        before = snapshot(optimizer)
        set_gradients(params, step)
        params[step % 2].grad.view(-1)[-1] = bad
        optimizer.step()
        assert optimizer.step_skipped and snapshot(optimizer) == before
        train(optimizer, params, 1, step)
        assert not optimizer.step_skipped
    assert snapshot(optimizer) == snapshot(trained(name, backend=backend)[0])


GUARD = 7.5
# Each makes a (6, 5, 3, 3) view in a buffer of guard values.
LAYOUTS = {
    "dense, at an odd offset": lambda buffer: buffer[33:303].view(6, 5, 3, 3),
    "channels_last": lambda buffer: buffer[32:302].view(6, 3, 3, 5).permute(0, 3, 1, 2),
    "transposed": lambda buffer: buffer[32:302].view(3, 3, 5, 6).permute(3, 2, 1, 0),
    "with gaps": lambda buffer: buffer[31:1291].view(6, 7, 5, 6)[:, 1:6, 1:4, ::2],
}


def guarded(layout, values):
    buffer = torch.full((1_400,), GUARD)
    return buffer, LAYOUTS[layout](buffer).copy_(values)


@pytest.mark.slow
def test_any_mix_of_layouts_gives_the_dense_result_and_touches_nothing_else(name):
    order = list(LAYOUTS)
    # Weight, gradient and state: all alike, and then all different.
    mixes = [(each,) * 3 for each in order] + [tuple((order * 2)[i : i + 3]) for i in range(4)]
    shapes = [(6, 5, 3, 3)] * len(mixes)
    ours, theirs = weights(shapes), weights(shapes)
    optimizer, other = build(name, ours, backend="llvm"), build(name, theirs, backend="reference")
    for each, params in ((optimizer, ours), (other, theirs)):
        train(each, params, 1)
    placed = []

    def place(layout, values):
        buffer, view = guarded(layout, values)
        placed.append((layout, buffer, view))
        return view

    for p, (weight, _, state) in zip(ours, mixes, strict=True):
        p.data = place(weight, p.detach())
        optimizer.state[p].update(
            {k: place(state, x) for k, x in optimizer.state[p].items() if x.shape == p.shape}
        )
    strides = [p.stride() for p in ours]
    for step in (1, 2):
        set_gradients(theirs, step)
        for p, q, (_, gradient, _) in zip(ours, theirs, mixes, strict=True):
            p.grad = place(gradient, q.grad)
        optimizer.step()
        other.step()
    assert [p.stride() for p in ours] == strides
    for mix, *one in zip(mixes, ours, theirs, weights(shapes), strict=True):
        assert movement_error(*([x] for x in one)) < tolerance(name), mix
    for layout, buffer, view in placed:
        view.fill_(GUARD)
        assert (buffer == GUARD).all(), layout


@pytest.mark.parametrize("backend", ["llvm", "reference"])
def test_empty_tensors_and_empty_groups(name, backend):
    params = weights([(0,), *SHAPES, (0, 3), (3, 0)])
    options = {"precond_lr": 0.0} if name == "Kron" else {}  # its probes depend on a weight's number
    optimizer = build(name, params, backend=backend, **options)
    optimizer.add_param_group({"params": []})
    expected = trained(name, backend=backend, **options)[1]
    for step in range(3):
        set_gradients(params[1:3], step)
        for p in (params[0], *params[3:]):
            p.grad = torch.zeros_like(p)
        optimizer.step()
    assert all(map(torch.equal, params[1:3], expected))
    assert all(x.isfinite().all() for state in optimizer.state.values() for x in state.values())


def test_a_weight_without_a_gradient_rests_and_keeps_its_own_count(name):
    params, alone = weights([(43, 17), (43, 17)]), weights([(43, 17)])
    optimizer, other = (build(name, each, max_grad_norm=None) for each in (params, alone))
    joined = any(slot.per in ("group", "optimizer") for slot in optimizer.slots.values())
    for step in range(6):
        set_gradients(params, step)
        if joined:  # the other weight would have a say in the step size
            params[1].grad = None
        if step % 3 == 1:
            train(other, alone, 1, step)
        else:
            params[0].grad = None
        optimizer.step()
        assert torch.equal(params[0], alone[0])


def test_lr_multiplier_equals_a_larger_lr(name):
    lr = USUAL[name]["lr"]
    multiplied, larger = trained(name, lr=lr, lr_multiplier=4.0), trained(name, lr=4 * lr)
    assert snapshot(multiplied[0]) == snapshot(larger[0])


def test_a_tensor_lr_is_read_at_every_step(name):
    results = []
    for lr in (2**-7, torch.tensor(2**-7), torch.tensor([2**-7], dtype=torch.float64)):
        optimizer, params = trained(name, lr=lr)
        for group in optimizer.param_groups:
            group["lr"] = lr.fill_(2**-9) if torch.is_tensor(lr) else 2**-9
        train(optimizer, params, 2, 3)
        results.append(snapshot(optimizer))
    assert results[0] == results[1] == results[2]


def test_new_numbers_compile_nothing(name, monkeypatch):
    optimizer, params = trained(name, apply_lr_multiplier=True)
    unchanged = copy.deepcopy((optimizer, params))
    monkeypatch.setattr(jit, "link", lambda *_: pytest.fail("a kernel was compiled"))
    for factor, group in itertools.product((0.9, 0.0), optimizer.param_groups):
        group.update({key: group[key] * 0.9 for key in ("lr", "momentum", "b1", "alpha") if key in group})
        group.update({key: tuple(0.9 * x for x in group[key]) for key in ("betas", "etas") if key in group})
        group.update(lr_multiplier=0.5, **{key: factor for key in ("weight_decay",) if key in group})
        train(optimizer, params, 1, 3)
        train(*unchanged, 1, 3)
    assert snapshot(optimizer) != snapshot(unchanged[0])


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_continues_alike_and_apart(name, duplicate):
    optimizer, params = trained(name, max_grad_norm=1.0)
    twin, copies = duplicate((optimizer, params))
    before = snapshot(optimizer)
    train(twin, copies, 2, 3)
    assert snapshot(optimizer) == before
    train(optimizer, params, 2, 3)
    assert snapshot(optimizer) == snapshot(twin)


def test_a_checkpoint_resumes_exactly_and_shares_no_memory(name):
    optimizer, params = trained(name)
    copies = copy.deepcopy(params)
    twin = build(name, copies, lr=0.5)
    twin.load_state_dict(optimizer.state_dict())
    train(twin, copies, 2, 3)
    train(optimizer, params, 2, 3)
    assert snapshot(optimizer) == snapshot(twin)


def test_the_constructor_creates_no_state_and_step_is_the_bases(name):
    optimizer = build(name, weights(SHAPES))
    assert isinstance(optimizer, torch.optim.Optimizer) and not optimizer.state
    assert type(optimizer).step is fusestep.Optimizer.step
    assert not hasattr(optimizer, "_init_group")  # dynamo would intercept it
    assert not hasattr(optimizer, "_step_supports_amp_scaling")


def test_an_old_graph_notices_the_step(name):
    params = weights([(43, 17)])
    loss = params[0].square().sum()
    train(build(name, params), params, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_options_are_refused_by_name(name):
    params = weights([(2, 2)])
    with pytest.raises(TypeError, match="no_such_option"):
        build(name, params, no_such_option=1)
    with pytest.raises(ValueError, match="max_grad_norm"):
        build(name, [{"params": params, "max_grad_norm": 3.0}])
    defaults = build(name, params).defaults
    numbers = [key for key, x in defaults.items() if type(x) in (int, float, tuple)]
    for key in set(numbers) - {"max_lr_snapshot"} - {key for key in numbers if key.startswith("fusestep")}:
        for bad in (float("nan"), "true"):
            bad = (bad,) * len(defaults[key]) if isinstance(defaults[key], tuple) else bad
            spelled = {"lr": "lr|learning rate", "eps": "eps", "betas": "beta", "etas": "eta"}.get(key, key)
            with pytest.raises((TypeError, ValueError), match=spelled):
                build(name, params, **{key: bad})


def test_create_takes_any_letter_case(name):
    optimizer = ready(fusestep.create(name.lower(), weights([(2, 2)]), **USUAL[name] | {"lr": 0.25}))
    assert type(optimizer) is getattr(fusestep, name) and optimizer.defaults["lr"] == 0.25
