"""Sparse gradients, against torch's optimizers and against our own dense step."""

import copy
import random

import pytest
import torch
from helpers import movement_error, peer, raw, snapshot, weights
from sparse_runs import FORMATS, OPTIONS, sparse_gradient, sparse_run
from torch import nn

import fusestep
from fusestep import backends
from fusestep.backends.llvm.sort import sort

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")
BACKENDS = ["llvm", "torch", "reference"]
SHAPES = [(50, 64), (90, 7), (30, 3, 5), (41,), (9, 1100)]


def error_against_peer(name, shapes, options, dtype=torch.float32, own=(), **gradient):
    ours, theirs = weights(shapes, dtype), weights(shapes, dtype)
    sparse_run(fusestep.create(name, ours, **options, **dict(own)), **gradient)
    sparse_run(peer(name)(theirs, **options), **gradient)
    return max(
        movement_error(*([x] for x in each))
        for each in zip(ours, theirs, weights(shapes, dtype), strict=True)
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", OPTIONS)
def test_rows_equal_the_peers(name, backend):
    assert error_against_peer(name, SHAPES, OPTIONS[name], own={"backend": backend}) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("sparse_dim", [2, 3])
def test_gradients_that_name_entries_within_rows(name, sparse_dim, backend):
    own = {"backend": backend}
    assert error_against_peer(name, [(6, 5, 7)], OPTIONS[name], own=own, sparse_dim=sparse_dim) < 1e-5


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}, torch.float32),
        ("SGD", {"lr": 0.1, "maximize": True}, torch.complex64),
        ("Adagrad", {"lr": 0.1, "maximize": True, "eps": 0}, torch.float64),
        ("SparseAdam", {"lr": 0.1, "maximize": True, "betas": (0.5, 0.7), "eps": 0.1}, torch.float64),
    ],
)
def test_other_options_and_dtypes(name, options, dtype):
    assert error_against_peer(name, SHAPES, options, dtype) < 1e-5


def test_row_wise_adagrad_on_dense_gradients_with_decay():
    options = OPTIONS["RowWiseAdagrad"] | {"weight_decay": 0.1}
    assert error_against_peer("RowWiseAdagrad", SHAPES, options, dense=True) < 1e-5
    optimizer = fusestep.RowWiseAdagrad(params := weights([(50, 64)]), weight_decay=0.1)
    with pytest.raises(RuntimeError, match="weight_decay option is not compatible"):
        sparse_run(optimizer)
    sparse_run(optimizer, dense=True)
    assert optimizer.state[params[0]]["sum"].shape == (50, 1)


@pytest.fixture
def programs(monkeypatch):
    """Of the jobs that get prepared."""
    seen, prepare = [], backends.prepare

    def recording(backend, jobs, device):
        seen.extend(job.program for job in jobs)
        return prepare(backend, jobs, device)

    monkeypatch.setattr(backends, "prepare", recording)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "weight_format", "state_format"), FORMATS)
def test_picked_rows_get_the_dense_steps_bits_in_every_format(
    dtype, weight_format, state_format, backend, programs
):
    """Each row's first step is compared, after which the dense optimizer's moments would decay."""
    shapes, options = [(70, 64), (100, 45)], dict(weight_format=weight_format, state_format=state_format)
    ours, whole = (
        fusestep.SparseAdam(weights(shapes, dtype), 0.01, **options, backend=backend) for _ in range(2)
    )
    sparse_run(whole, 2, dense=True)
    sparse_run(ours, 2, dense=True)
    pairs = list(zip(*(x.param_groups[0]["params"] for x in (ours, whole)), strict=True))
    before = [{"": p.detach().clone(), **copy.deepcopy(dict(ours.state[p]))} for p, _ in pairs]
    programs.clear()
    for p, q in pairs:
        rows = torch.randperm(len(p), generator=torch.Generator().manual_seed(0))[:23]
        p.grad = torch.sparse_coo_tensor(rows[None], p.detach()[:23].sin(), p.shape)
        q.grad = p.grad.to_dense()
    ours.step()
    assert programs and all(each.picks for each in programs)
    whole.step()
    for (p, q), old in zip(pairs, before, strict=True):
        named = q.grad.abs().sum(1) > 0
        for key in old.keys() - {"step"}:
            x, y = (p, q) if not key else (ours.state[p][key], whole.state[q][key])
            assert raw(x[named]) == raw(y[named]) != raw(old[key][named]) or key.endswith("scale"), key
            assert raw(x[~named]) == raw(old[key][~named]), key


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "weight_format", "state_format"), FORMATS[1:4])
def test_visiting_every_row_gives_the_same_bits(dtype, weight_format, state_format, backend, programs):
    options = dict(weight_format=weight_format, state_format=state_format, backend=backend)
    runs = []
    for average in ({}, {"ema_decay": 0.9}):
        programs.clear()
        runs.append(
            snapshot(sparse_run(fusestep.SparseAdam(weights([(70, 64)], dtype), **options, **average)))
        )
        assert programs[-1].picks == (not average)
    assert runs[0][0] == runs[1][0] and runs[0][1][0].items() <= runs[1][1][0].items()


@pytest.mark.parametrize("name", OPTIONS)
def test_a_transposed_table(name):
    ours, theirs = weights([(20, 9)]), weights([(20, 9)])
    ours[0].data = ours[0].data.t().contiguous().t()
    sparse_run(fusestep.create(name, ours, **OPTIONS[name]))
    sparse_run(peer(name)(theirs, **OPTIONS[name]))
    assert movement_error(ours, theirs, weights([(20, 9)])) < 1e-5


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.parametrize("options", [{"caution": True}, {"ema_decay": 0.5}, {"max_grad_norm": 0.1}])
def test_common_options_equal_the_dense_step(name, options):
    runs = [fusestep.create(name, weights(SHAPES), **OPTIONS[name], **options) for _ in range(2)]
    ours, theirs = (sparse_run(x, dense=bool(i)).param_groups[0]["params"] for i, x in enumerate(runs))
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-6
    if "max_grad_norm" in options:
        assert runs[0].grad_norm.item() == pytest.approx(runs[1].grad_norm.item(), rel=1e-6)


def test_an_entry_of_zero_is_named_and_a_missing_one_is_not():
    runs = []
    for cls in (fusestep.SparseAdam, torch.optim.SparseAdam):
        (p,) = weights([(4, 3)])
        optimizer = cls([p], **({"ema_decay": 0.5} if cls is fusestep.SparseAdam else {}))
        for indices, values in (([[0, 1, 2], [0, 1, 2]], [1.0, 2, 3]), ([[0, 1], [0, 1]], [0.0, -0.0])):
            p.grad = torch.sparse_coo_tensor(indices, values, p.shape)
            optimizer.step()
        runs.append([p])
    assert movement_error(*runs, weights([(4, 3)])) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_sparse_and_dense_gradients_take_turns(backend):
    """The table has as many rows as the summed gradient, so that either would fit the other's task."""
    ours, theirs = weights([(9, 4)]), weights([(9, 4)])
    optimizers = fusestep.Adagrad(ours, backend=backend), torch.optim.Adagrad(theirs)
    for step in range(6):
        for (p,), optimizer in zip((ours, theirs), optimizers, strict=True):
            grad = sparse_gradient(p, step, count=1)
            p.grad = grad.to_dense() if step % 3 == 1 else grad
            optimizer.step()
    assert movement_error(ours, theirs, weights([(9, 4)])) < 1e-5


def test_a_count_that_wavers_builds_nothing(programs):
    optimizer = fusestep.SparseAdam(params := weights([(5000, 4)]))
    for step, count in enumerate([1000, 700, 1050, 900, 1000]):
        params[0].grad = sparse_gradient(params[0], step, count=count)
        optimizer.step()
    assert len(programs) == 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"ema_decay": 0.9}])
@pytest.mark.parametrize("bad", [-1, 50, 2**40])
def test_an_index_out_of_range_raises_before_any_write(bad, options, backend):
    params = weights([(7,), (50, 8)])
    optimizer = sparse_run(fusestep.SGD(params, backend=backend, **options), 1)
    before = snapshot(optimizer)
    params[1].grad = torch.sparse_coo_tensor([[3, bad, 1]], torch.ones(3, 8), (50, 8), check_invariants=False)
    with pytest.raises(IndexError, match=f"parameter 1 of group 0 has index {bad} in dimension 0"):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_a_table_that_shrank_under_its_gradient_is_refused():
    optimizer = sparse_run(fusestep.SGD(params := weights([(50, 8)])), 2)
    params[0].data = params[0].data[:10].clone()
    with pytest.raises(ValueError, match="but its gradient is"):
        optimizer.step()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", OPTIONS)
def test_a_gradient_that_is_not_finite_skips_the_step(name, backend):
    params = weights([(50, 8)])
    optimizer = sparse_run(fusestep.create(name, params, skip_nonfinite=True, backend=backend), 1)
    before = snapshot(optimizer)
    # Each value is finite, and their sum is not.
    params[0].grad = torch.sparse_coo_tensor([[3, 3]], torch.full((2, 8), 3e38), (50, 8))
    optimizer.step()
    assert optimizer.step_skipped and snapshot(optimizer) == before


@pytest.mark.parametrize("way", ["ours", "torch's", "unscale and clip", "in backward"])
def test_an_embedding_under_a_loss_scaler(way):
    runs = []
    for ours in (True, False):
        torch.manual_seed(0)
        model = nn.Embedding(40, 6, sparse=True)
        start = [model.weight.detach().clone()]
        optimizer = (fusestep if ours else torch.optim).SparseAdam(model.parameters(), lr=0.1, eps=0.1)
        scaler = torch.amp.GradScaler("cpu")
        if ours and way != "torch's":
            scaler = fusestep.amp.GradScaler("cpu", dynamic=way != "in backward")
        if ours and way == "in backward":
            optimizer.step_in_backward(scaler)
        for _ in range(4):
            scaler.scale(model(torch.randint(40, (30,))).sin().sum()).backward()
            if way == "unscale and clip":
                scaler.unscale_(optimizer)
                if ours:
                    optimizer.clip_grad_norm_(1.0)
                else:
                    model.weight.grad /= model.weight.grad.to_dense().norm()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        runs.append([model.weight])
    assert movement_error(*runs, start) < 1e-5


def test_many_duplicates_of_a_bf16_row_are_summed_in_fp32():
    (p,) = weights([(3, 8)], torch.bfloat16)
    p.data.zero_()
    p.grad = torch.sparse_coo_tensor([[1] * 4096], p.new_ones(1, 1).expand(4096, 8), p.shape)
    fusestep.SGD([p], lr=1).step()
    assert p.tolist() == [[0] * 8, [-4096] * 8, [0] * 8]


def test_a_step_allocates_nothing_of_the_tables_size():
    optimizer = sparse_run(fusestep.SparseAdam(weights([(100_000, 16)]), max_grad_norm=1.0), 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        sparse_run(optimizer, 2, count=100)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100_000


def test_checkpoints_pass_between_torchs_sparse_adam_and_ours():
    plain = sparse_run(torch.optim.SparseAdam(weights(SHAPES), lr=0.01), 9)
    params = weights(SHAPES)
    first = sparse_run(torch.optim.SparseAdam(params, lr=0.01), 3)
    second, third = fusestep.SparseAdam(params), torch.optim.SparseAdam(params)
    second.load_state_dict(first.state_dict())
    third.load_state_dict(sparse_run(second, 3, first=3).torch_state_dict())
    sparse_run(third, 3, first=6)
    assert movement_error(params, plain.param_groups[0]["params"], weights(SHAPES)) < 1e-5


def test_a_subclass_with_its_own_rule_still_gets_every_row():
    class Shrinking(fusestep.SGD):
        @staticmethod
        def rule(w, g, state, h):
            return w / 2 - h.lr * g

    sparse_run(Shrinking(params := weights([(50, 4)]), lr=0.0), 1)
    assert torch.equal(params[0], weights([(50, 4)])[0] / 2)


@pytest.mark.parametrize("seed", range(20))
def test_the_native_sort_is_torchs(seed):
    rng = random.Random(seed)
    limit, count = rng.choice([1, 2, 2048, 2049, 10**6, 2**45]), rng.choice([0, 1, 5, 3000])
    keys = torch.randint(limit, (2 * count,), generator=torch.Generator().manual_seed(seed))[::2]
    assert all(map(torch.equal, sort(keys, limit), keys.sort(stable=True)))
