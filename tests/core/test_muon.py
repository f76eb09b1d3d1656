"""What Muon and its relatives have beyond torch's: kernels, stacks, and one optimizer for a whole model."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from helpers import movement_error, peer, set_gradients, timm_optim, train, weights
from torch import nn

import fusestep
from fusestep.rule import NewtonSchulz, newton_schulz

BACKENDS = ["llvm", "reference"]
TOLERANCE = 4 * 2**-8  # a few bf16 steps


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("view", "shape", "layout", "matrices"),
    [
        ("flatten", (6, 5, 3, 3), torch.contiguous_format, (1, 6, 45)),
        ("flatten", (6, 5, 3, 3), torch.channels_last, (1, 6, 45)),
        ("flatten", (40, 3, 2), torch.contiguous_format, (1, 40, 6)),
        ("stack", (3, 19, 7), torch.contiguous_format, (3, 19, 7)),
        ("stack", (2, 2, 7, 19), torch.channels_last, (4, 7, 19)),
    ],
)
def test_a_larger_weight_moves_as_its_matrices_do_in_torch(view, shape, layout, matrices, backend):
    (ours,), (start,) = weights([shape]), weights([shape])
    ours.data = ours.data.contiguous(memory_format=layout)
    theirs = [nn.Parameter(x.clone()) for x in start.detach().reshape(matrices)]
    optimizer, other = (
        fusestep.Muon([ours], 0.02, matrix_view=view, backend=backend),
        peer("Muon")(theirs, 0.02),
    )
    for step in range(10):
        set_gradients([ours], step)
        for p, grad in zip(theirs, ours.grad.reshape(matrices), strict=True):
            p.grad = grad.clone()
        optimizer.step()
        other.step()
    assert movement_error([ours], [torch.stack(theirs).view(shape)], [start]) < TOLERANCE


@pytest.mark.parametrize("shape", [(7, 19), (19, 7)])
def test_spectral_unclamped_scales_by_the_root_of_rows_over_columns(shape):
    ours, theirs, start = (weights([shape]) for _ in range(3))
    train(fusestep.Muon(ours, 0.02, weight_decay=0, adjust_lr_fn="spectral_unclamped"), ours, 5)
    # torch's default has the same scale, but never below 1.
    train(peer("Muon")(theirs, 0.02 * min(1, shape[0] / shape[1]) ** 0.5, weight_decay=0), theirs, 5)
    assert movement_error(ours, theirs, start) < TOLERANCE


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.randn(1, 4, 8))
        self.words = nn.Embedding(11, 8)
        self.conv = nn.Conv2d(3, 8, 3)
        self.norm = nn.LayerNorm((4, 8))
        self.hidden = nn.Linear(8, 16)
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.head = nn.Linear(16, 11, bias=False)


def routing(model):
    return {group["use_muon"]: [name for name, _ in group["params"]] for group in fusestep.muon_groups(model)}


def test_muon_groups_sends_only_hidden_matrices_to_muon():
    others = [
        "pos_embed",
        "words.weight",
        "conv.bias",
        "norm.weight",
        "norm.bias",
        "hidden.bias",
        "head.weight",
    ]
    assert routing(Model()) == {True: ["conv.weight", "hidden.weight"], False: others}
    assert routing(nn.Linear(3, 4)) == {False: ["weight", "bias"]}


def test_muon_groups_asks_the_model_for_its_head():
    model = Model()
    model.get_output_embeddings = lambda: model.hidden
    assert routing(model)[True] == ["conv.weight", "head.weight"]


def test_a_head_tied_to_the_embedding_is_listed_once():
    model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 8, bias=False), nn.Linear(8, 11, bias=False))
    model[2].weight = model[0].weight
    assert routing(model) == {True: ["1.weight"], False: ["0.weight"]}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_whole_model_moves_as_under_torchs_two_optimizers(backend):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 11))
    twin, start = copy.deepcopy(model), copy.deepcopy(model)
    options = dict(lr=0.02, adamw_betas=(0.7, 0.8), adamw_eps=1e-2, backend=backend)
    optimizer = fusestep.Muon(fusestep.muon_groups(model), **options)
    train(optimizer, list(model.parameters()), 10)

    def rest(each):
        return [p for p in each.parameters() if p is not each[1].weight]

    train(peer("Muon")([twin[1].weight], 0.02), list(twin.parameters()), 10)
    train(torch.optim.AdamW(rest(twin), 0.02, (0.7, 0.8), 1e-2, 0.1), list(twin.parameters()), 10)
    assert movement_error([model[1].weight], [twin[1].weight], [start[1].weight]) < TOLERANCE
    assert movement_error(rest(model), rest(twin), rest(start)) < 1e-5
    assert {tuple(line.split()[:2]) for line in optimizer.explain().splitlines()} >= {
        ("0", "Muon"),
        ("1", "AdamW"),
    }


def test_a_vector_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match=r"'bias' has shape \(4,\).*muon_groups"):
        fusestep.Muon(nn.Linear(3, 4).named_parameters())


def test_a_table_of_coefficients_equals_timms():
    options = dict(lr=0.02, weight_decay=0.1, nesterov=True, adjust_lr_fn="original")
    for table, steps in (("polar_express", 5), ("quintic", 7), ([(3.0, -3.0, 1.0), (1.5, -0.5, 0.0)], 4)):
        ours, theirs, start = (weights([(43, 17), (17, 43)]) for _ in range(3))
        for cls, params in ((fusestep.Muon, ours), (timm_optim("muon").Muon, theirs)):
            train(cls(params, ns_coefficients=table, ns_steps=steps, **options), params, 10)
        assert movement_error(ours, theirs, start) < TOLERANCE
    for name, rows in timm_optim("muon")._COEFFICIENTS.items():
        assert NewtonSchulz(name, 5).coefficients == tuple(rows)


def with_spectrum(values, columns, seed=0):
    u, v = (
        torch.linalg.qr(x.detach())[0]
        for x in weights([(len(values),) * 2, (columns, len(values))], torch.float64, seed)
    )
    return (u * values @ v.T)[None]


SPECTRA = {
    "flat": torch.linspace(1, 2, 96),
    "ill-conditioned": torch.logspace(0, -6, 96),
    "one large": torch.cat([torch.ones(1), torch.full((95,), 1e-2)]),
    "rank-deficient": torch.cat([torch.linspace(1, 2, 5), torch.zeros(91)]),
}


@pytest.mark.parametrize("table", ["original", "polar_express"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_gram_iteration_equals_the_plain_one_and_stays_in_its_range(spectrum, table):
    x = with_spectrum(SPECTRA[spectrum], 384)
    for steps in (0, 1, 2, 3, 5, 8):
        plain, gram = (NewtonSchulz(table, steps, method=method) for method in ("plain", "gram"))
        for each in (x, x.mT):
            torch.testing.assert_close(gram(each), plain(each), rtol=0, atol=1e-9)
    plain, gram = (NewtonSchulz(table, 5, method=method) for method in ("plain", "gram"))
    exact = torch.linalg.svdvals(plain(x.bfloat16().double()))[0]
    usual, ours = (torch.linalg.svdvals(each(x.bfloat16()).double())[0] for each in (plain, gram))
    assert ours.max() < max(usual.max(), exact.max()) + 2**-7
    assert ours.min() > min(usual.min(), exact.min()) - TOLERANCE


@pytest.mark.parametrize(
    ("table", "dtype"),
    [
        ("original", torch.bfloat16),
        *itertools.product(["original", "quintic", "polar_express"], [None, torch.float16]),
    ],
)
def test_no_spectrum_takes_the_gram_iteration_out_of_range_in_any_devices_type(table, dtype, monkeypatch):
    if dtype:
        monkeypatch.setattr(newton_schulz, "_gram_dtype", mock.Mock(return_value=dtype))
    torch.manual_seed(0)
    values = torch.rand(2000, 1, 4) ** (8 * torch.rand(2000, 1, 1))
    u, v = (torch.linalg.qr(torch.randn(2000, rows, 4))[0] for rows in (4, 12))
    u[::2] = torch.eye(4)  # here no rounding errors cancel
    x = (u * values @ v.mT).bfloat16()
    usual, ours = (
        torch.linalg.svdvals(NewtonSchulz(table, 5, method=each)(x).double()) for each in ("plain", "gram")
    )
    assert ours.max() < usual.max() + 2**-8


@pytest.mark.parametrize("method", ["plain", "gram"])
@pytest.mark.parametrize("shape", [(2, 19, 45), (2, 45, 19), (1, 16, 16)])
def test_a_symmetric_product_in_strips_equals_the_whole_one(shape, method, monkeypatch):
    x = weights([shape], torch.float64)[0].detach()
    iteration = NewtonSchulz("original", 5, method=method)
    whole = iteration(x)
    monkeypatch.setattr(newton_schulz, "_STRIP", 8)
    torch.testing.assert_close(iteration(x), whole, rtol=0, atol=1e-12)


def test_muon_with_the_gram_method_moves_as_torchs():
    ours, theirs, start = (weights([(43, 17), (17, 43), (9, 9)]) for _ in range(3))
    train(fusestep.Muon(ours, 0.02, ns_method="gram"), ours, 10)
    train(peer("Muon")(theirs, 0.02), theirs, 10)
    assert 0 < movement_error(ours, theirs, start) < 2 * TOLERANCE


@pytest.mark.parametrize("adjust_lr_fn", ["original", "match_rms_adamw"])
@pytest.mark.parametrize(("split", "sizes"), [(3, [12] * 3), ([24, 6, 6], [24, 6, 6])])
def test_split_rows_moves_each_piece_as_a_matrix_of_its_own(split, sizes, adjust_lr_fn):
    ours, start = weights([(36, 10)] * 2), weights([(36, 10)] * 2)
    theirs = [nn.Parameter(x.clone()) for p in start for x in p.detach().split(sizes)]
    optimizer = fusestep.Muon([{"params": ours, "split_rows": split}], 0.02, adjust_lr_fn=adjust_lr_fn)
    other = peer("Muon")(theirs, 0.02, adjust_lr_fn=adjust_lr_fn)
    for step in range(10):
        set_gradients(ours, step)
        for p, grad in zip(theirs, (x for w in ours for x in w.grad.split(sizes)), strict=True):
            p.grad = grad.clone()
        optimizer.step()
        other.step()
    assert movement_error([torch.cat(ours)], [torch.cat(theirs)], [torch.cat(start)]) < TOLERANCE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(split_rows=5), "does not fit the 36 rows"),
        (dict(split_rows=[30, 5]), "does not fit the 36 rows"),
        (dict(split_rows=0), "Invalid split_rows"),
        (dict(ns_method="fast"), "Invalid ns_method"),
        (dict(ns_coefficients="polar"), "polar_express"),
        (dict(ns_coefficients=[(1, 2, 3), (1, 2)]), "Invalid ns_coefficients"),
        (dict(matrix_view="stack:"), "Invalid matrix_view"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fusestep.Muon(weights([(36, 10)]), **options)


def test_new_options_are_in_a_checkpoint_only_when_set_and_come_back_from_it():
    params, options = (
        weights([(36, 10)]),
        dict(ns_method="gram", split_rows=[30, 6], ns_coefficients=[(1.5, -0.5, 0)]),
    )
    fresh = fusestep.Muon(params)
    assert not fresh.state_dict()["param_groups"][0].keys() & {"ns_method", "split_rows"}
    fresh.load_state_dict(fusestep.Muon(params, **options).state_dict())
    assert fresh.param_groups[0].items() >= options.items()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = weights([(3, 40, 64)])[0]
        self.conv = nn.Conv1d(4, 6, 3, bias=False)
        self.conv.weight = weights([(6, 4, 3)])[0]


@pytest.mark.parametrize("name", ["Muon", "NorMuon", "AdaMuon"])
def test_muon_groups_gives_each_expert_its_own_matrix_and_flattens_convolutions(name):
    model, start = Experts(), Experts()
    theirs = [nn.Parameter(x.detach().clone()) for x in (*model.up, model.conv.weight.flatten(1))]
    optimizer, other = (
        fusestep.create(name, fusestep.muon_groups(model), lr=0.02),
        peer(name)(theirs, lr=0.02),
    )
    for step in range(10):
        set_gradients(model.parameters(), step)
        for p, grad in zip(theirs, (*model.up.grad, model.conv.weight.grad.flatten(1)), strict=True):
            p.grad = grad.clone()
        optimizer.step()
        other.step()
    assert movement_error([model.up], [torch.stack(theirs[:3])], [start.up]) < TOLERANCE
    assert movement_error([model.conv.weight], [theirs[3].view(6, 4, 3)], [start.conv.weight]) < TOLERANCE


def test_experts_keep_the_keys_that_older_checkpoints_have():
    def keys(groups, **options):
        train(
            optimizer := fusestep.Muon(groups(model := Experts()), state_format="int8", **options),
            [model.up],
            1,
        )
        return set(optimizer.state[model.up]), set(optimizer.param_groups[0]) - {"param_names"}

    assert keys(fusestep.muon_groups) == keys(nn.Module.parameters)
    assert keys(fusestep.muon_groups, matrix_view="stack") == keys(nn.Module.parameters, matrix_view="stack")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "NorMuon",
            dict(adamw_lr=0.03, adamw_betas=(0.7, 0.8), adamw_wd=0.2, adamw_eps=1e-2, weight_decay=0.1),
        ),
        ("NorMuon", dict(adamw_wd=0.2, weight_decouple=False)),
        ("AdaMuon", dict(conv_mode="batched", nesterov=True, fallback_lr_scale=0.5, weight_decay=0.1)),
        ("AdaMuon", dict(conv_mode="batched", adjust_lr_fn="rms_to_rms")),
    ],
)
def test_relatives_move_a_whole_model_as_their_peers_do(name, options):
    torch.manual_seed(0)
    models = [Model() for _ in range(3)]
    models[0].conv = nn.Conv2d(16, 24, 3)
    models[1:] = copy.deepcopy(models[0]), copy.deepcopy(models[0])
    for cls, model in zip((getattr(fusestep, name), peer(name)), models, strict=False):
        groups = [
            group | {"params": [p for _, p in group["params"]]} for group in fusestep.muon_groups(model)
        ]
        train(cls(groups, **options), [p for p in model.parameters() if p.requires_grad], 10)
    for group in fusestep.muon_groups(models[0]):
        for key, _ in group["params"]:
            error = movement_error(*([model.get_parameter(key)] for model in models))
            assert error < (TOLERANCE if group["use_muon"] else 1e-5), key


@pytest.mark.parametrize("name", ["Muon", "NorMuon", "AdaMuon"])
def test_what_a_scheduler_that_cycles_momentum_changes(name):
    optimizer = fusestep.create(name, fusestep.muon_groups(Model()))
    before = [dict(group) for group in optimizer.param_groups]
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10, max_momentum=0.6, base_momentum=0.5)
    for group, old in zip(optimizer.param_groups, before, strict=True):
        changed = {key for key in old.keys() - {"params", "lr"} if group[key] != old[key]}
        assert changed == {"betas" if name == "AdaMuon" else "momentum"}
