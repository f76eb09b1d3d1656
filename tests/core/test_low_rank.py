"""GaLore and APOLLO beside galore-torch and apollo-torch, in groups that have a rank."""

import copy
import io
import math

import pytest
import torch
from helpers import LOW_RANK, movement_error, peer, set_gradients, snapshot, train, weights
from test_step_memory import Allocations
from torch import nn

import fusestep
from fusestep.cli import peers

GALORE, APOLLO = LOW_RANK
# Alike ones share a batch. The last is narrower than the rank.
SHAPES = [(43, 17), (17, 43), (43, 17), (20, 20), (3, 30)]
GROUP = dict(rank=4, update_proj_gap=4, scale=0.5, proj_type="std")
GROUPS = {GALORE: GROUP, APOLLO: GROUP | dict(proj="random", scale_type="channel")}
OPTIONS = dict(lr=1e-2, weight_decay=0.1, no_deprecation_warning=True)
CASES = [
    (GALORE, {}, {}),
    (GALORE, dict(proj_type="left"), dict(betas=(0.7, 0.8), eps=1e-2, correct_bias=False)),
    (GALORE, dict(proj_type="right", update_proj_gap=1), {}),
    (GALORE, dict(proj_type="reverse_std", rank=2), {}),
    (GALORE, dict(proj_type="full"), dict(eps=0.1)),  # off its diagonal, a new projection is rounding noise
    (APOLLO, {}, {}),
    (APOLLO, dict(update_proj_gap=1), dict(betas=(0.7, 0.8), eps=1e-2, correct_bias=False, scale_front=True)),
    (APOLLO, dict(rank=1, scale_type="tensor", scale=128.0), {}),  # APOLLO-Mini
    (APOLLO, dict(proj_type="reverse_std", scale_type="tensor"), dict(disable_nl=True)),
    (APOLLO, dict(proj="svd"), {}),
]


def made(cls, name, params, group=(), **options):
    """The first weight is in a group without a rank."""
    groups = [{"params": params[:1]}, {"params": params[1:], **GROUPS[name], **dict(group)}]
    return cls(groups, **OPTIONS | options)


def ours(name, params, group=(), **options):
    return made(getattr(fusestep, name), name, params, group, **options)


def start(dtype=torch.float32):
    return weights([(9, 5), *SHAPES], dtype)


def run(optimizer, params, steps, first=0):
    """The gradients' size jumps, so that APOLLO's limit on growth both acts and rests."""
    for step in range(first, first + steps):
        train(optimizer, params, 1, step, scale=1 + 3 * (step % 3))


def worst_error(params, others, initial):
    return max(movement_error([p], [q], [x]) for p, q, x in zip(params, others, initial, strict=True))


@pytest.mark.parametrize(
    ("name", "group", "options", "backend"),
    [(*case, "llvm") for case in CASES]
    + [(name, {}, {}, backend) for name in LOW_RANK for backend in ("torch", "reference")],
)
def test_weights_and_state_equal_the_peers_across_renewals(name, group, options, backend):
    params, others = start(), start()
    optimizer = ours(name, params, group, **options, backend=backend)
    other = made(peer(name), name, others, group, **options)
    run(optimizer, params, 10)
    run(other, others, 10)
    assert worst_error(params, others, start()) < 1e-5
    for p, q in zip(params[1:], others[1:], strict=True):
        state, theirs = dict(optimizer.state[p]), dict(other.state[q])
        matrices = [state.pop(key) for key in ("projector_left", "projector_right") if key in state]
        expected = theirs.pop("projector").ortho_matrix
        torch.testing.assert_close(matrices, expected if isinstance(expected, list) else [expected])
        theirs.pop("seed", None)
        theirs["step"] = torch.tensor(theirs["step"])
        torch.testing.assert_close(state, theirs, check_dtype=False, rtol=1e-4, atol=1e-4)


def through_a_file(checkpoint, weights_only):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


@pytest.mark.parametrize(
    ("name", "group", "options", "steps"), [(*case, 6) for case in CASES] + [(*CASES[5], n) for n in (0, 4)]
)
def test_checkpoints_go_both_ways(name, group, options, steps):
    others = start()
    other = made(peer(name), name, others, group, **options)
    run(other, others, steps)
    params, back, initial = (copy.deepcopy(others) for _ in range(3))
    optimizer = ours(name, params, dict(rank=3, update_proj_gap=7, scale=2.0), **options)
    optimizer.load_state_dict(through_a_file(other.state_dict(), weights_only=False))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict(), weights_only=True))
    returned = made(peer(name), name, back, group, **options)
    returned.load_state_dict(through_a_file(optimizer.torch_state_dict(), weights_only=False))
    for each, its in ((other, others), (optimizer, params), (returned, back)):
        run(each, its, 7, steps)
    assert worst_error(params, others, initial) < 1e-5
    assert worst_error(back, others, initial) < 1e-5


@pytest.mark.parametrize("name", LOW_RANK)
def test_bf16_weights_train_as_the_peers_fp32_ones_and_exchange_checkpoints(name):
    params, initial = start(torch.bfloat16), [p.detach().float() for p in start(torch.bfloat16)]
    others = [nn.Parameter(x.clone()) for x in initial]
    optimizer, other = ours(name, params), made(peer(name), name, others)
    for step in range(6):
        set_gradients(params, step)
        for p, q in zip(params, others, strict=True):
            q.grad = p.grad.float()
        optimizer.step()
        other.step()
    assert worst_error(map(optimizer.master_weight, params), others, initial) < 1e-5
    narrow = made(peer(name), name, params)
    narrow.load_state_dict(optimizer.torch_state_dict())
    train(narrow, params, 1)
    optimizer.load_state_dict(narrow.state_dict())
    theirs = narrow.state[params[1]]["exp_avg"]
    assert theirs.dtype == torch.bfloat16 and torch.equal(
        optimizer.state[params[1]]["exp_avg"], theirs.float()
    )


def test_correct_eps_gives_torchs_adam_on_the_projection():
    params, others, options = start(), start(), dict(lr=1e-2, eps=0.3, weight_decay=0)
    optimizer = ours(GALORE, params, **options)
    for group in optimizer.param_groups:
        group["correct_eps"] = True
    projector = peers.load("galore_torch.galore_projector.GaLoreProjector")(4, update_proj_gap=4, scale=0.5)
    low = nn.Parameter(torch.zeros(43, 4))
    adam = torch.optim.Adam([others[0], low], **options)
    for step in range(6):
        train(optimizer, params, 1, step)
        others[0].grad, low.grad = params[0].grad, projector.project(params[1].grad, step)
        adam.step()
        others[1].data += projector.project_back(low.data)
        low.data.zero_()
    assert worst_error(params[:2], others[:2], start()[:2]) < 1e-5


def test_neither_takes_the_others_checkpoint_nor_does_adamw():
    for source, target in (LOW_RANK, LOW_RANK[::-1]):
        params = start()
        train(other := made(peer(source), source, params), params, 1)
        for optimizer in (
            ours(target, params),
            fusestep.AdamW([{"params": params[:1]}, {"params": params[1:]}]),
        ):
            with pytest.raises(ValueError, match="another optimizer's"):
                optimizer.load_state_dict(other.state_dict())


@pytest.mark.parametrize("name", LOW_RANK)
@pytest.mark.parametrize(("view", "as_matrices"), [("flatten", (1, 6, 35)), ("stack", (6, 5, 7))])
def test_a_kernel_is_one_matrix_and_a_stack_is_many(name, view, as_matrices):
    (p,) = weights([(6, 5, 7)])
    others, initial = [nn.Parameter(x.clone()) for x in p.detach().view(as_matrices)], p.detach().clone()
    options = {"disable_nl": True} if name == APOLLO else {}  # the limit is on the whole weight
    optimizer = getattr(fusestep, name)(
        [{"params": [p], "matrix_view": view, **GROUPS[name]}], **OPTIONS, **options
    )
    each_alone = [peer(name)([{"params": [q], **GROUPS[name]}], **OPTIONS, **options) for q in others]
    for step in range(6):
        train(optimizer, [p], 1, step)
        for other, q, grad in zip(each_alone, others, p.grad.view(as_matrices), strict=True):
            q.grad = grad
            other.step()
    assert movement_error([p], [torch.stack(others).view(p.shape)], [initial]) < 1e-5


@pytest.mark.parametrize("name", LOW_RANK)
def test_the_state_is_small_and_a_step_has_no_large_temporary_but_its_scratch(name):
    rows, columns, rank = 1024, 1280, 8
    params = weights([(rows, columns)] * 2, torch.bfloat16)
    group = {"params": params, "rank": rank, "proj_type": "std"}
    optimizer = getattr(fusestep, name)([group], weight_format="stochastic", max_grad_norm=1.0)
    with pytest.MonkeyPatch.context() as patch:  # a real one would take a second
        patch.setattr(torch.linalg, "svd", lambda x, **_: (x[:, :, :rows], None, x))
        train(optimizer, params, 1)
    with Allocations() as step:
        optimizer.step()
    *small, scratch = sorted(step.sizes)
    assert scratch < 4.01 * rows * columns and sum(small) < 0.1 * scratch
    held = sum(x.untyped_storage().nbytes() for x in optimizer.state[params[0]].values())
    assert 0 < held - 4 * rank * (2 * columns + rows) <= 16


@pytest.mark.parametrize("name", LOW_RANK)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_raises_nothing_halfway_and_shows(name, bad):
    params = start()
    train(ours(name, params), params, 1, scale=bad)
    assert all(p.isnan().all() for p in params)


@pytest.mark.parametrize(
    ("name", "group", "message"),
    [
        *((GALORE, {"rank": bad}, "Invalid rank") for bad in (0, 2.5, None, "4", True)),
        (GALORE, {"update_proj_gap": 0}, "Invalid update_proj_gap"),
        *((GALORE, {"scale": bad}, "Invalid scale") for bad in (-1, math.nan, "1")),
        (GALORE, {"proj_type": "up"}, "Invalid proj_type"),
        (GALORE, {"params": weights([(5,)])}, "parameter 0 of group 1 is no matrix"),
        (APOLLO, {"proj": "SVD"}, "Invalid proj"),
        (APOLLO, {"scale_type": "row"}, "Invalid scale_type"),
        (APOLLO, {"proj_seed": -1}, "Invalid proj_seed"),
        (APOLLO, {"proj_type": "full"}, "Invalid proj_type"),
        (APOLLO, {"proj_type": "left"}, "projects the channels of parameter 0 of group 1 away"),
    ],
)
def test_bad_groups_are_refused_before_anything_moves(name, group, message):
    params = start()
    with pytest.raises(ValueError, match=message):
        train(ours(name, params, group), params + group.get("params", []), 1)
    assert all(map(torch.equal, params, start()))


def test_a_group_that_has_forgotten_its_rank_is_refused():
    with pytest.raises(ValueError, match=r"has \['update_proj_gap'\], but no 'rank'"):
        fusestep.GaLoreAdamW([{"params": start(), "update_proj_gap": 5}])


@pytest.mark.parametrize("name", LOW_RANK)
def test_another_rank_in_mid_run_is_refused_until_the_state_is_dropped(name):
    params = start()
    train(optimizer := ours(name, params), params, 2)
    before, optimizer.param_groups[1]["rank"] = snapshot(optimizer), 2
    with pytest.raises(ValueError, match=r"'exp_avg' of shape \(43, 4\), where \(43, 2\)"):
        optimizer.step()
    assert snapshot(optimizer) == before
    optimizer.state.clear()
    optimizer.step()
    assert optimizer.state[params[1]]["exp_avg"].shape == (43, 2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 16), nn.LayerNorm(16)
        self.attn, self.mlp, self.frozen = nn.Linear(16, 16), nn.Linear(16, 32), nn.Linear(16, 16)
        self.router, self.conv = nn.Linear(16, 4, bias=False), nn.Conv1d(2, 8, 3, bias=False)
        self.experts, self.head = nn.Parameter(torch.zeros(2, 16, 32)), nn.Linear(16, 50, bias=False)
        self.frozen.requires_grad_(False)


def names_in(group):
    return [name for name, _ in group["params"]]


def test_low_rank_groups_give_the_rank_to_hidden_matrices_that_gain_from_it():
    model = Model()
    plain, low = fusestep.low_rank_groups(model, 4, scale=2.0)
    assert names_in(low) == ["experts", "attn.weight", "mlp.weight", "conv.weight"]
    assert {*names_in(plain), *names_in(low)} == {n for n, p in model.named_parameters() if p.requires_grad}
    optimizer = fusestep.APOLLOAdamW([plain, low])
    train(optimizer, [p for p in model.parameters() if p.requires_grad], 1)
    assert optimizer.state[model.experts]["exp_avg"].shape == (2, 4, 32)
    assert optimizer.param_groups[1].items() >= {"rank": 4, "scale": 2.0, "update_proj_gap": 200}.items()
    assert "APOLLOAdamW, rank 4" in optimizer.explain()


def test_low_rank_groups_take_names_and_refuse_to_find_nothing():
    assert names_in(fusestep.low_rank_groups(Model(), 4, ["att", "^mlp"])[1]) == ["attn.weight", "mlp.weight"]
    assert names_in(fusestep.low_rank_groups(Model(), 4, "mlp")[1]) == ["mlp.weight"]
    for rank, names in ((16, None), (4, ["q_proj"])):
        with pytest.raises(ValueError, match="no trainable hidden matrix"):
            fusestep.low_rank_groups(Model(), rank, names)
