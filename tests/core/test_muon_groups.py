"""`muon_groups` on adapters, on models inside other models, and on checkpoints with another grouping."""

import copy

import peft
import pytest
import torch
import transformers
from helpers import movement_error, peer, set_gradients, snapshot, train, weights
from manual import blocks
from torch import nn

import fusestep

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def llama():
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes))


class Plain(nn.Module):
    """A language model that does not name its head."""

    def __init__(self):
        super().__init__()
        self.embed_tokens, self.positions = nn.Embedding(99, 32), nn.Embedding(16, 32)
        self.q_proj, self.lm_head = nn.Linear(32, 32), nn.Linear(32, 99)


def for_muon(model):
    return [name for group in fusestep.muon_groups(model) if group["use_muon"] for name, _ in group["params"]]


def hidden(model):
    """Both test models have "_proj" in the name of each hidden matrix, and of nothing else."""
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad and p.ndim == 2]
    return [name for name, _ in trained if "_proj" in name]


ADAPTERS = {
    "lora": lambda ends: peft.LoraConfig(target_modules=["q_proj", *ends]),
    "dora": lambda ends: peft.LoraConfig(target_modules=["q_proj", *ends], use_dora=True),
    "tokens": lambda ends: peft.LoraConfig(
        target_modules=["q_proj"], trainable_token_indices={"embed_tokens": [1, 2, 3]}
    ),
    "copies": lambda ends: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=ends),
    "loha": lambda ends: peft.LoHaConfig(target_modules=["q_proj", "lm_head"]),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("base", [llama, Plain])
def test_pefts_adapters_of_embeddings_and_heads_go_to_adamw(base, adapter):
    ends = ["embed_tokens", "lm_head"] + ["positions"] * (base is Plain)
    model = peft.get_peft_model(base(), ADAPTERS[adapter](ends))
    assert for_muon(model) == hidden(model) != []
    assert any(p.ndim == 2 for _, p in fusestep.muon_groups(model)[1]["params"])


def test_handwritten_adapters_of_embeddings_and_heads_go_to_adamw():
    class LowRank(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer, (rows, columns) = layer.requires_grad_(False), layer.weight.shape
            self.down, self.up = nn.Linear(columns, 4, bias=False), nn.Linear(4, rows, bias=False)

    model = Plain()
    for name, layer in list(model.named_children()):
        setattr(model, name, LowRank(layer))
    assert for_muon(model) == ["q_proj.down.weight", "q_proj.up.weight"]


WRAPPERS = {
    "compiled": torch.compile,
    "data parallel": nn.DataParallel,
    "named as by PEFT": lambda lm: nn.ModuleDict({"original_module": lm}),
    "value head": lambda lm: nn.ModuleDict({"policy": lm, "value": nn.Linear(32, 2)}),
    "teacher": lambda lm: nn.ModuleDict({"student": lm, "teacher": copy.deepcopy(lm).requires_grad_(False)}),
    "two models": lambda lm: nn.Sequential(nn.Sequential(lm), copy.deepcopy(lm)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("base", [llama, Plain])
def test_the_head_of_a_model_inside_another_goes_to_adamw(base, wrapper):
    model = WRAPPERS[wrapper](base())
    assert for_muon(model) == hidden(model) != []


def test_a_wrapper_does_not_hide_the_head_that_a_model_names():
    inner = llama()
    inner.late_proj = nn.Linear(32, 32)
    assert for_muon(nn.Sequential(inner)) == ["0." + name for name in hidden(inner)]


def test_a_hidden_layer_as_wide_as_the_table_of_positions_is_long_is_no_head():
    body = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 32, bias=False))
    assert for_muon(nn.Sequential(body, nn.Linear(32, 5))) == ["0.1.weight"]


@pytest.mark.filterwarnings("error")
def test_experts_with_the_shape_of_a_convolution_are_still_matrices_of_their_own():
    model = nn.Sequential(conv := nn.Conv1d(8, 3, 12, bias=False))
    conv.weight, model.experts = weights([(3, 8, 12)] * 2)
    theirs = [nn.Parameter(x.detach().clone()) for x in (conv.weight.flatten(1), *model.experts)]
    set_gradients(model.parameters(), 0)
    for p, grad in zip(theirs, (conv.weight.grad.flatten(1), *model.experts.grad), strict=True):
        p.grad = grad
    fusestep.Muon(fusestep.muon_groups(model), lr=0.02).step()
    peer("Muon")(theirs, lr=0.02).step()
    expected = theirs[0].view(3, 8, 12), torch.stack(theirs[1:])
    assert movement_error([conv.weight, model.experts], expected, weights([(3, 8, 12)] * 2)) < 2**-6


def test_a_checkpoint_with_the_head_among_the_matrices_resumes_by_the_manuals_recipe():
    model = WRAPPERS["value head"](Plain())
    named = list(model.named_parameters())
    matrices = ("policy.q_proj.weight", "policy.lm_head.weight")
    groups = [
        {"params": [each for each in named if (each[0] in matrices) == use], "use_muon": use}
        for use in (True, False)
    ]
    whole = fusestep.Muon(groups)
    train(whole, list(model.parameters()), 2)
    twin, saved = copy.deepcopy(model), copy.deepcopy(whole.state_dict())
    with pytest.raises(ValueError, match="group"):
        fusestep.Muon(fusestep.muon_groups(twin)).load_state_dict(saved)

    (recipe,) = [
        block for block in blocks("reference/matrix-optimizers.md", "python") if "param_names" in block
    ]
    exec(recipe, scope := {"fusestep": fusestep, "model": twin, "saved": saved})
    train(whole, list(model.parameters()), 2, first=2)
    train(scope["optimizer"], list(twin.parameters()), 2, first=2)
    assert snapshot(scope["optimizer"]) == snapshot(whole)


@pytest.mark.parametrize(
    ("key", "meant", "value"),
    [
        ("adamw_lr", "lr", 3e-4),
        ("adamw_wd", "weight_decay", 0.0),
        ("betas", "adamw_betas", (0.9, 0.95)),
        ("eps", "adamw_eps", 1e-10),
    ],
)
def test_an_option_that_the_adamw_group_would_ignore_raises(key, meant, value):
    rest = {"params": [nn.Parameter(torch.ones(4))], "use_muon": False}
    with pytest.raises(ValueError, match=f"does not read '{key}'. Name it '{meant}'"):
        fusestep.Muon([{**rest, key: value}])

    optimizer = fusestep.Muon([{**rest, meant: value}])
    assert fusestep.Muon(optimizer.param_groups).param_groups[0][meant] == value
    saved = optimizer.state_dict()
    saved["param_groups"][0][key] = value  # an earlier release kept such a key
    optimizer.load_state_dict(saved)
