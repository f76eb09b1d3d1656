"""Trainer's names for GaLore and APOLLO, beside the stock Trainer with galore-torch and apollo-torch."""

import pytest
import torch
import transformers
from helpers import movement_error, snapshot
from loop_models import holds_no_gradient
from test_trainer import logged, make, trained  # noqa: F401

import fusestep
from fusestep.amp.wrappers import unwrapped
from fusestep.compat.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore::FutureWarning")
# An exact SVD of nearly equal gradients may differ in its signs, so GaLore gets a single decomposition.
GALORE = dict(optim_args="rank=2, scale=0.5", adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-8)
APOLLO = dict(optim_args="rank=4, update_proj_gap=2, scale=4")
# Under these names the stock Trainer cannot accumulate, and logs a schedule that it does not apply.
LAYERWISE = dict(gradient_accumulation_steps=1, max_grad_norm=1.0, lr_scheduler_type="constant")
NAMES = {
    "galore_adamw": GALORE,
    "galore_adamw_layerwise": GALORE | LAYERWISE | dict(optim_target_modules=r".*\.(q|up)_proj"),
    "apollo_adamw": APOLLO | dict(optim_target_modules="all-linear"),
    "apollo_adamw_layerwise": APOLLO | LAYERWISE,
}


def llama():
    torch.manual_seed(0)
    sizes = dict(
        vocab_size=64, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.model.norm.requires_grad_(False)  # it still counts for APOLLO's seeds
    return model


@pytest.fixture
def named(make):  # noqa: F811
    def named(cls, optim, **changes):
        usual = dict(optim=optim, optim_target_modules=["attn", "mlp"], weight_decay=0.0, max_grad_norm=0.1)
        return make(cls, llama(), **usual | NAMES.get(optim, GALORE) | changes)

    return named


def error(ours, theirs):
    return movement_error(*(list(each.parameters()) for each in (ours.model, theirs.model, llama())))


@pytest.mark.slow
@pytest.mark.parametrize("optim", NAMES)
def test_a_name_trains_as_in_the_stock_trainer_and_so_does_that_under_patch_torch(named, optim, capsys):
    ours, theirs = (trained(named(cls, optim)) for cls in (Trainer, transformers.Trainer))
    with fusestep.patch_torch():
        patched = trained(named(transformers.Trainer, optim))
    assert f"has replaced {optim[:6]}_torch" in capsys.readouterr().err
    for each in (ours, patched):
        assert logged(each, "loss") == pytest.approx(logged(theirs, "loss"), rel=1e-5)
        assert error(each, theirs) < 1e-4


@pytest.mark.slow
def test_the_8_bit_name_has_the_maths_of_galore_torchs_8_bit_class(named, monkeypatch):
    """Both keep the state of such small weights in fp32."""
    from bitsandbytes.optim.optimizer import Optimizer2State

    # galore-torch passes two arguments by position that bitsandbytes has dropped, and waits for a GPU.
    init = Optimizer2State.__init__
    monkeypatch.setattr(Optimizer2State, "__init__", lambda *args, **_: init(*args[:-2]))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    ours, theirs = (trained(named(cls, "galore_adamw_8bit")) for cls in (Trainer, transformers.Trainer))
    assert error(ours, theirs) < 1e-4
    assert {group["state_format"] for group in ours.optimizer.param_groups} == {"int8"}


@pytest.mark.slow
def test_a_layerwise_name_frees_gradients_accumulates_and_resumes(named, tmp_path):
    options = dict(gradient_accumulation_steps=2, save_strategy="steps", save_steps=3)
    whole, freed = named(Trainer, "apollo_adamw_layerwise", **options), []

    class Watching(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            freed.append(all(holds_no_gradient(p) for p in model.parameters()))

    whole.add_callback(Watching())
    trained(whole)
    resumed = named(Trainer, "apollo_adamw_layerwise", **options)
    trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert freed == [True] * 6
    assert snapshot(unwrapped(resumed.optimizer)) == snapshot(unwrapped(whole.optimizer))


@pytest.mark.slow
def test_the_stock_trainers_checkpoint_resumes(named, tmp_path):
    from galore_torch.galore_projector import GaLoreProjector

    theirs = trained(named(transformers.Trainer, "galore_adamw", save_strategy="steps", save_steps=3))
    with torch.serialization.safe_globals([GaLoreProjector]):
        ours = trained(named(Trainer, "galore_adamw"), resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert error(ours, theirs) < 1e-4


def test_a_class_that_is_picked_gets_the_targets_and_all_arguments(named):
    changes = dict(optim_args="optimizer=GaLoreAdamW, rank=2", weight_decay=0.1, adam_beta1=0.5)
    groups = (
        named(Trainer, "adamw_torch", optim_target_modules=["q_proj"], **changes)
        .create_optimizer()
        .param_groups
    )
    (low,) = [group for group in groups if "rank" in group]
    assert low["param_names"] == ["model.layers.0.self_attn.q_proj.weight"]
    assert (low["rank"], low["weight_decay"], low["betas"]) == (2, 0.1, (0.5, 0.999))


@pytest.mark.parametrize(
    ("optim", "changes", "message"),
    [
        ("galore_adafactor", {}, "no optimizer for optim='galore_adafactor'"),
        ("galore_adamw", dict(optim_target_modules=None), "does not say which weights"),
        ("galore_adamw", dict(optim_target_modules=["norm"]), "matches no nn.Linear"),
        (
            "galore_adamw",
            dict(optim_args="scale_type=tensor"),
            r"\['scale_type'\], which GaLoreAdamW does not",
        ),
        ("galore_adamw", dict(adam_beta1=0.5), r"\['adam_beta1'\], which the stock Trainer ignores"),
        ("apollo_adamw", dict(weight_decay=0.1), r"\['weight_decay'\].*optimizer=APOLLOAdamW"),
        ("galore_adamw_layerwise", dict(max_grad_norm=0.5), "Pass max_grad_norm=0"),
    ],
)
def test_what_cannot_be_served_is_named(named, optim, changes, message):
    with pytest.raises(ValueError, match=message):
        named(Trainer, optim, **changes).create_optimizer()
