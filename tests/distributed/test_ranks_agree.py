"""Spread weights move as they would in one process."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import build, planned, raw, weights
from spread import SHAPES, Twins, collectives, every_placement, held, local, piece, spread, whole
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import fusestep
from fusestep.rule import NewtonSchulz, Opaque, Slot, amax, call, ema, total
from fusestep.runtime.ranks import collectives as transport
from fusestep.runtime.step.agreement import SENT_BYTES
from fusestep.runtime.traffic import traffic

STRIDED = (_StridedShard(0, split_factor=2), Shard(0))


def plain(shapes):
    return [(shape, None) for shape in shapes]


def by_rows(shapes):
    return [(shape, (Shard(0),)) for shape in shapes]


def any_placement(mesh, name):
    shapes = SHAPES if mesh.ndim == 1 else [(1,), (13,), (1, 9), (7, 5), (2, 3, 7)]
    Twins(mesh, name, every_placement(mesh, shapes)).train(3).assert_close()


@pytest.mark.parametrize("mesh", ["3", "2x2"])
@pytest.mark.parametrize("name", fusestep.names())
@pytest.mark.halved
def test_every_optimizer_on_every_placement(ranks, name, mesh):
    ranks.run(any_placement, mesh, name)


def sharded_state(mesh, name):
    twins = Twins(mesh, name, plain([*SHAPES, (3, 2), (6, 4)]), shard_state=mesh, shard_min_bytes=32).train(3)
    twins.assert_close()
    return held(twins.ours)[0]


@pytest.mark.parametrize("mesh", ["2", "3"])
@pytest.mark.parametrize("name", fusestep.names())
@pytest.mark.halved
def test_shard_state_equals_one_process_and_replicas_stay_identical(ranks, name, mesh):
    first, *others = ranks.run(sharded_state, mesh, name)
    assert all(each == first for each in others)


def switching_modes(mesh):
    sharding = dict(shard_state=mesh, shard_min_bytes=0)
    for cases, options in ((by_rows([(7, 5), (2,)]), {}), (plain([(7, 5), (2,)]), sharding)):
        twins = Twins(mesh, "ScheduleFreeAdamW", cases, **options).train(3)
        for mode in ("eval", "train"):
            before = held(twins.ours)
            getattr(twins.ours, mode)()
            getattr(twins.alone, mode)()
            assert held(twins.ours) != before
            twins.assert_same_bits()


def test_schedule_free_switches_modes_on_shards(ranks):
    ranks.run(switching_modes, "3")


def on_the_reference_backend(mesh, name):
    cases = every_placement(mesh, [(2,), (1, 5), (2, 4, 3)])
    Twins(mesh, name, cases, backend="reference").train(2).assert_close()


@pytest.mark.parametrize("name", ["Lamb", "CAME", "AdamP", "Muon"])
def test_the_reference_backend(ranks, name):
    ranks.run(on_the_reference_backend, "3", name)


@pytest.mark.parametrize("name", ["Lamb", "CAME", "Muon"])
def test_a_mesh_whose_dimensions_differ_in_size(ranks, name):
    ranks.run(any_placement, "1x3", name)


def test_a_mesh_of_one_rank(ranks):
    for name in ("Lamb", "Muon"):
        ranks.run(any_placement, "1", name)
        ranks.run(sharded_state, "1", name)


def in_a_format(mesh, name, dtype, weight_format, state_format):
    options = dict(weight_format=weight_format, state_format=state_format, seed=3)
    if mesh.ndim == 1:
        shapes = [(67, 64), (2, 2100)]
        Twins(mesh, name, by_rows(shapes), dtype, **options).train(3).assert_same_bits()
        twins = Twins(mesh, name, plain(shapes), dtype, shard_state=mesh, shard_min_bytes=0, **options)
    else:
        placements = [(Shard(0), Shard(1)), (Replicate(), Shard(1)), (Shard(1), Shard(1)), STRIDED]
        twins = Twins(mesh, name, [((35, 128), each) for each in placements], dtype, **options)
    twins.train(3).assert_same_bits()
    for param, twin in twins.pairs():
        master = twins.ours.master_weight(param)
        assert raw(local(master)) == raw(piece(twins.alone.master_weight(twin), master))


@pytest.mark.parametrize(
    ("mesh", "name", "dtype", "weight_format", "state_format"),
    [
        ("3", "AdamW", torch.bfloat16, "master24", "int8"),
        ("3", "Lion", torch.bfloat16, "stochastic", "bf16"),
        ("3", "SGD", torch.float16, "master32", "scaled_fp16"),
        ("2x2", "SGD", torch.bfloat16, "stochastic", "int4"),
        ("2x2", "Muon", torch.bfloat16, "nearest", "int8"),
    ],
)
def test_formats_give_the_bits_of_one_process(ranks, mesh, name, dtype, weight_format, state_format):
    ranks.run(in_a_format, mesh, name, dtype, weight_format, state_format)


def rounding_off_the_blocks(mesh):
    cases = [((7, 45), (Shard(1),)), ((3, 5, 11), (Shard(1),)), ((101,), (Shard(0),))]
    Twins(mesh, "SGD", cases, torch.bfloat16, weight_format="stochastic").train(3).assert_same_bits()


def test_stochastic_rounding_goes_by_the_global_index(ranks):
    ranks.run(rounding_off_the_blocks, "2")


def odd_weights(mesh):
    def odd():
        convolution, transposed, empty, large = weights([(5, 3, 2, 2), (6, 7), (0, 4), (8, 50)])
        values = [convolution.to(memory_format=torch.channels_last), transposed.T, empty, large]
        values += [*weights([(5, 3)], torch.float64), *weights([(4,)], torch.complex64)]
        return [torch.nn.Parameter(x.detach()) for x in values]

    ours, alone = odd(), odd()
    optimizers = build("SGD", ours, shard_state=mesh, shard_min_bytes=0), build("SGD", alone)
    for bucket_bytes in (1, 600, 1 << 20):
        for a, b in zip(ours, alone, strict=True):
            a.grad, b.grad = a.detach().sin(), b.detach().sin()
        with mock.patch.object(transport, "BUCKET_BYTES", bucket_bytes):
            for optimizer in optimizers:
                optimizer.step()
        assert list(map(raw, ours)) == list(map(raw, alone))


def test_shard_state_gathers_any_layout_and_dtype_in_any_buckets(ranks):
    ranks.run(odd_weights, "2")


def decorated(mesh):
    def run(**options):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 7), torch.nn.LayerNorm(7))
        model, optimizer = fusestep.amp.decorate(model, build("SGD", model.parameters(), **options))
        for _ in range(2):
            optimizer.minimize(model(torch.randn(3, 6)).pow(3).sum())
        return [(raw(p), raw(optimizer.master_weight(p))) for p in model.parameters()]

    assert run(shard_state=mesh, shard_min_bytes=20) == run()


def test_decorate_with_shard_state(ranks):
    ranks.run(decorated, "2")


class Peaks(fusestep.Optimizer):
    """A user's rule with maxima, which no optimizer of ours takes."""

    slots = {"peak": Slot(per="column")}

    @staticmethod
    def rule(w, g, state, h):
        state.peak = ema(state.peak, amax(-abs(g), "column"), 0.5)
        return w - h.lr * (g / amax(abs(g)) + state.peak + total(g, "row"))


def with_maxima(mesh):
    twins = Twins(mesh, "SGD", every_placement(mesh, [(2, 7)]))
    twins.ours, twins.alone = (Peaks(each, {"lr": 0.1}) for each in (twins.params, twins.wholes))
    twins.train(2).assert_close()
    for poisoned in range(2):
        twins.set_gradients(0)
        param = twins.params[2]
        param.data = spread(twins.initial[2], mesh, [Shard(0)])
        if mesh.get_local_rank() == poisoned:
            local(param.grad)[0, 0] = math.nan
        twins.ours.step()
        assert local(param).isnan().all()


def test_maxima_span_ranks_and_pass_nan_on(ranks):
    ranks.run(with_maxima, "3")


def mixed_meshes(mesh, name, **options):
    """Weights on a mesh, on each of its dimensions alone, and on no mesh."""
    twins = Twins(mesh, name, [((7, 5), STRIDED), ((5,), (Replicate(), Shard(0))), *plain([(5, 3)] * 3)])
    for i, axis in ((2, "dp"), (3, "tp")):
        twins.params[i] = torch.nn.Parameter(spread(twins.wholes[i], mesh[axis], [Shard(0)]))
    twins.ours, twins.alone = (build(name, each, **options) for each in (twins.params, twins.wholes))
    return twins


def clipping(mesh):
    twins = mixed_meshes(mesh, "SGD", max_grad_norm=0.5).train(2)
    twins.assert_close()
    norms = [twins.ours.grad_norm.item()]
    assert norms[0] == pytest.approx(twins.alone.grad_norm.item(), rel=1e-12)
    for order in (2, 1, 3, math.inf):
        twins.set_gradients(0)
        expected = torch.nn.utils.clip_grad_norm_(twins.wholes, 0.1, order)
        norms.append(twins.ours.clip_grad_norm_(0.1, order).item())
        assert norms[-1] == pytest.approx(expected.item(), rel=1e-6)
        for param, twin in twins.pairs():
            torch.testing.assert_close(local(param.grad), piece(twin.grad, param), rtol=1e-6, atol=0)
    # Even if replicas have drifted apart, all ranks must clip alike.
    twins.params[-1].grad += dist.get_rank()
    return [*norms, twins.ours.clip_grad_norm_(1).item()]


def test_the_norm_is_global_counts_replicas_once_and_is_the_same_on_all_ranks(ranks):
    first, *others = ranks.run(clipping, "2x2")
    assert all(each == first for each in others)


def skipping(mesh, how):
    options = dict(skip_nonfinite=how == "option")
    if mesh.ndim == 2:
        twins = mixed_meshes(mesh, "Lamb", **options)
    else:
        twins = Twins(mesh, "Lamb", plain([(5, 3), (2,)]), shard_state=mesh, shard_min_bytes=16, **options)
    scaler = fusestep.amp.GradScaler("cpu", init_scale=1024.0, enabled=how != "option")

    def step(number, poisoned=None):
        twins.set_gradients(number)
        for param in twins.params:
            local(param.grad).mul_(scaler.scale(torch.ones(())))
        if poisoned is not None and dist.get_rank() == poisoned % mesh.size():
            local(twins.params[poisoned].grad).view(-1)[-1] = math.nan if poisoned % 2 else math.inf
        if how == "unscale":
            scaler.unscale_(twins.ours)
        scaler.step(twins.ours)
        scaler.update()

    for poisoned in range(len(twins.params)):
        before = held(twins.ours)
        step(poisoned, poisoned)
        assert twins.ours.step_skipped
        assert held(twins.ours) == before
        step(poisoned)
        twins.alone.step()
        assert not twins.ours.step_skipped
    twins.assert_close()
    assert how == "option" or scaler.get_scale() == 1024 / 2 ** len(twins.params)


@pytest.mark.parametrize("mesh", ["3", "2x2"])
@pytest.mark.parametrize("how", ["option", "scaler", "unscale"])
def test_an_inf_on_one_rank_skips_the_step_on_all(ranks, mesh, how):
    ranks.run(skipping, mesh, how)


def partial_gradients(mesh):
    splits = [
        *[((Replicate(), Replicate()), (Replicate(), Partial()))] * 3,
        ((Shard(0), Replicate()), (Shard(0), Partial("avg"))),
        ((Replicate(), Replicate()), (Partial(), Partial())),
        ((Shard(0), Shard(1)), (Replicate(), Partial())),
        ((Replicate(), Shard(0)), (Replicate(), Shard(1))),
    ]
    twins = Twins(mesh, "SGD", [((5, 3), weight) for weight, _ in splits])

    def set_gradients(step, count):
        twins.set_gradients(step)
        for (param, twin), (_, placements) in zip(twins.pairs(), splits[:count], strict=False):
            part = local(spread(twin.grad, mesh, [Replicate() if x.is_partial() else x for x in placements]))
            for place, each in zip(mesh.get_coordinate(), placements, strict=True):
                if each.is_partial():
                    part = part * (0.25, 0.75)[place] * (2 if each.reduce_op == "avg" else 1)
            param.grad = DTensor.from_local(part, mesh, placements, shape=twin.shape, stride=twin.stride())

    for step in range(2):
        set_gradients(step, len(splits))
        before = [raw(local(p.grad)) for p in twins.params]
        twins.ours.step()
        twins.alone.step()
        assert [raw(local(p.grad)) for p in twins.params] == before
    twins.assert_close()

    set_gradients(2, len(splits))
    expected = torch.nn.utils.clip_grad_norm_(twins.wholes, 0.1)
    assert twins.ours.clip_grad_norm_(0.1).item() == pytest.approx(expected.item(), rel=1e-6)
    for param, twin in twins.pairs():
        torch.testing.assert_close(whole(param.grad), twin.grad)

    set_gradients(3, 3)
    with collectives() as calls:
        twins.ours.step()
    assert calls == [("all-reduce", SENT_BYTES)] * mesh.ndim + [("all-reduce", 3 * 15 * 4)]


def test_gradients_that_are_partial_or_split_in_another_way(ranks):
    ranks.run(partial_gradients, "2x2")


def one_step_of(twins):
    twins.train(1).set_gradients(1)
    with collectives() as calls:
        twins.ours.step()
    twins.alone.step()
    assert sorted(calls) == sorted(traffic(*planned(twins.ours)))
    # Whatever sends single weights' values first compares the ranks, once for each of their groups.
    groups = transport.rank_groups(plan.geometry.shard.mesh for _, plan in planned(twins.ours)[1])
    checks = len(groups) if calls else 0
    assert calls[:checks] == [("all-reduce", SENT_BYTES)] * checks
    return [name for name, _ in calls[checks:]]


def counted(mesh, name, placements):
    options = dict(shard_state=mesh, shard_min_bytes=0) if placements is None else {}
    few, many = (
        one_step_of(Twins(mesh, name, [((7, 5), placements), ((6, 9), placements)] * count, **options))
        for count in (1, 5)
    )
    assert few == many
    return few


@pytest.mark.parametrize(
    ("mesh", "placements", "name", "expected"),
    [
        ("2", (Shard(0),), "AdamW", []),
        ("2", (Shard(0),), "Lars", ["all-reduce"]),
        ("2", (Shard(0),), "Lamb", ["all-reduce"] * 2),  # the gradients' norm, then the trust ratios
        ("2", (Shard(0),), "Adafactor", ["all-reduce"] * 3),
        ("2", (Shard(0),), "CAME", ["all-reduce"] * 5),
        ("2", (Shard(0),), "Muon", ["all-to-all"] * 2),
        ("2", None, "AdamW", ["all-gather"]),
        ("2", None, "Lamb", ["all-reduce", "all-reduce", "all-gather"]),
        ("2x2", STRIDED, "AdamW", []),
        ("2x2", STRIDED, "Lars", ["all-reduce"] * 2),
        ("2x2", (Replicate(), Shard(0)), "Lars", ["all-reduce"]),
        ("2x2", (Replicate(), Shard(0)), "Muon", ["all-to-all"] * 3),
    ],
)
def test_collectives_do_not_grow_with_the_tensors_and_are_as_explained(
    ranks, mesh, placements, name, expected
):
    assert ranks.run(counted, mesh, name, placements)[0] == expected


def shared_lines(mesh):
    return one_step_of(mixed_meshes(mesh, "Lamb"))


def test_meshes_that_share_a_dimension_share_its_collectives(ranks):
    assert ranks.run(shared_lines, "2x2")[0] == ["all-reduce"] * 4


def orthogonalisations(mesh, cases, bucket_bytes, options):
    options = options | (dict(shard_state=mesh, shard_min_bytes=400) if cases[0][1] is None else {})
    twins = Twins(mesh, "Muon", cases, **options)
    with mock.patch.object(transport, "BUCKET_BYTES", bucket_bytes):
        twins.train(1).set_gradients(1)
        with mock.patch.object(
            NewtonSchulz, "__call__", autospec=True, side_effect=NewtonSchulz.__call__
        ) as spy:
            twins.ours.step()
    twins.alone.step()
    twins.assert_same_bits()
    return [tuple(matrix.shape) for call in spy.call_args_list for matrix in call.args[1]]


@pytest.mark.parametrize("bucket_bytes", [1 << 27, 300])
@pytest.mark.parametrize(
    ("mesh", "placements"),
    [("3", (Shard(0),)), ("3", None), ("2x2", STRIDED), ("2x2", (Replicate(), Shard(0)))],
)
def test_muon_orthogonalises_each_matrix_once_with_the_work_balanced(ranks, mesh, placements, bucket_bytes):
    shapes = [(8, 8)] * 9 + [(16, 8), (8, 16), (8, 24), (24, 8), (8, 40)]
    done = ranks.run(orthogonalisations, mesh, [(shape, placements) for shape in shapes], bucket_bytes, {})
    assert sorted(shape for each in done for shape in each) == sorted(shapes)
    assert len({sum(map(math.prod, each)) for each in done}) == 1


def test_muon_leaves_experts_on_their_ranks(ranks):
    run = functools.partial(ranks.run, orthogonalisations)
    stack = dict(matrix_view="stack")
    assert run("3", [((4, 5, 6), (Shard(0),))], 1 << 27, stack) == [[(5, 6)] * 2, [(5, 6)] * 2, []]
    done = run("2x2", [((3, 5, 6), (Shard(1), Shard(0)))] * 2, 1 << 27, stack)
    assert done == [[(5, 6)] * 2, [(5, 6)]] * 2


RANDOM_DECAY = dict(weight_decay=0.5, stochastic_weight_decay=True)


def with_options(mesh, name, shapes, options):
    Twins(mesh, name, every_placement(mesh, shapes), **options).train(5).assert_close()
    Twins(mesh, name, plain(shapes), shard_state=mesh, shard_min_bytes=0, **options).train(5).assert_close()


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("SOAP", [(7, 5), (2, 9), (3, 2, 4), (5,)], dict(precondition_frequency=2, precondition_1d=True)),
        ("Kron", [(7, 5), (3, 2, 4), (5,)], dict(preconditioner_update_probability=0.5, **RANDOM_DECAY)),
        ("Muon", [(8, 5), (8, 3, 2)], dict(split_rows=[1, 7])),
        ("Muon", [(8, 5), (3, 4, 9)], dict(split_rows=2, ns_method="gram", matrix_view="stack")),
    ],
)
def test_refreshes_and_pieces_of_matrices(ranks, name, shapes, options):
    ranks.run(with_options, "3", name, shapes, options)


def state_share(mesh, name):
    block = [(96, 32), (96,), (32, 32), (32,), (128, 32), (128,), (32, 128), (32,)]
    twins = Twins(mesh, name, plain([(1001, 32), *block * 2]), shard_state=mesh, shard_min_bytes=1024)
    twins.train(1)
    ours, alone = (
        sum(local(x).untyped_storage().nbytes() for state in each.state.values() for x in state.values())
        for each in (twins.ours, twins.alone)
    )
    return ours / alone * mesh.size()


@pytest.mark.parametrize("mesh", ["2", "3", "4"])
def test_shard_state_leaves_each_rank_its_share(ranks, mesh):
    assert all(0.95 < share < 1.05 for share in ranks.run(state_share, mesh, "AdamW"))


def replaced(mesh):
    twins = Twins(mesh, "Lars", by_rows([(4, 4), (6,)])).train(1)
    param, state = twins.params[0], twins.ours.state[twins.params[0]]
    # The same local shape with another meaning: only the placements tell the two apart.
    state["momentum_buffer"] = state["momentum_buffer"].redistribute(placements=[Shard(1)])
    twins.train(1, first=1).assert_close()
    twins.ours.state[param]["momentum_buffer"] = whole(twins.ours.state[param]["momentum_buffer"])
    twins.train(1, first=2).assert_close()
    loss = (param * param).sum()
    twins.train(1, first=3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_state_may_be_replaced_by_any_split_and_autograd_sees_the_step(ranks):
    ranks.run(replaced, "2")


class Whitening(fusestep.Optimizer):
    """Two stops, of which the first has no tensor for an argument, and bf16 beside fp32 in one message."""

    slots = {"gram": Opaque(lambda shape, group: torch.eye(shape[0]))}

    @staticmethod
    def rule(w, g, state, h):
        ramp = call(lambda step: torch.arange(15.0).view(1, 3, 5) * step, state.step)
        state.gram = call(lambda old, x: old + x @ x.mT, state.gram, g * ramp)
        flipped = call(lambda x: x.flip(1), g * ramp, dtype=torch.bfloat16)
        return w - 1e-3 * (flipped + call(torch.matmul, state.gram, g * ramp))


def with_a_users_calls(mesh):
    for case in every_placement(mesh, [(3, 5)]):
        twins = Twins(mesh, "SGD", [case])
        twins.ours, twins.alone = (Whitening(each, {}) for each in (twins.params, twins.wholes))
        twins.train(3).assert_same_bits()


@pytest.mark.parametrize("mesh", ["2", "2x2"])
def test_a_users_calls_give_the_bits_of_one_process(ranks, mesh):
    ranks.run(with_a_users_calls, mesh)
