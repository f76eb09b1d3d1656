"""What our Muon has beyond torch's: kernels, stacks, and one optimizer for a whole model."""

import copy

import pytest
import torch
from helpers import movement_error, set_gradients, train, weights
from torch import nn

import fusestep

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
        torch.optim.Muon(theirs, 0.02),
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
    train(torch.optim.Muon(theirs, 0.02 * min(1, shape[0] / shape[1]) ** 0.5, weight_decay=0), theirs, 5)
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

    train(torch.optim.Muon([twin[1].weight], 0.02), list(twin.parameters()), 10)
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
