"""Our Trainer's optimizer, as `optim` and `optim_args` choose it, and the weights that it saves."""

from functools import partialmethod

import optimi
import pytest
import torch
import transformers
import trl
from helpers import movement_error, raw
from test_trainer import gpt2, make, trained  # noqa: F401
from transformers.training_args import OptimizerNames

import fusestep
from fusestep.amp.wrappers import unwrapped
from fusestep.compat.option_text import parsed
from fusestep.compat.trainer_choice import choose
from fusestep.compat.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:.*offloads all state")
USUAL_ADAM = dict(adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-8)
ON_A_CPU = {
    "adafactor": USUAL_ADAM,
    "sgd": USUAL_ADAM | {"optim_args": "momentum=0.9, nesterov=true"},
    "adagrad": USUAL_ADAM | {"optim_args": "lr_decay=0.1,eps=1e-4"},
    "rmsprop": USUAL_ADAM | {"optim_args": "centered=True,eps=1e-4"},
    "schedule_free_adamw": {"optim_args": "r=0.5"},
    "schedule_free_radam": {"max_steps": 12},
    "schedule_free_sgd": USUAL_ADAM,
    "stable_adamw": {},
    "ademamix": {"optim_args": "beta3=0.99,alpha=2"},
    "lion_32bit": {"adam_epsilon": 1e-8},
    "adamw_8bit": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("optim", ON_A_CPU)
def test_a_name_trains_as_it_does_in_the_stock_trainer(make, optim, monkeypatch):  # noqa: F811
    monkeypatch.setattr(
        optimi.StableAdamW, "__init__", partialmethod(optimi.StableAdamW.__init__, triton=False)
    )
    ours, theirs = (
        trained(make(cls, optim=optim, **ON_A_CPU[optim])) for cls in (Trainer, transformers.Trainer)
    )
    getattr(theirs.optimizer, "eval", lambda: None)()
    error = movement_error(*(list(each.parameters()) for each in (ours.model, theirs.model, gpt2())))
    # Adafactor and Lion blow up the gradient of attention's key bias, which is only rounding error.
    assert error < {"adamw_8bit": 0.05, "adafactor": 2e-3, "lion_32bit": 2e-3}.get(optim, 1e-4)


def test_every_name_is_served_or_refused(tmp_path):
    args, refused = transformers.TrainingArguments(tmp_path, use_cpu=True), set()
    for args.optim in OptimizerNames:
        try:
            cls, options, _ = choose(args, None)
        except ValueError as error:
            assert "no optimizer for" in str(error)
            refused.add(args.optim.value.partition("_")[0])
            continue
        formats = cls([torch.ones(1)], **options).defaults
        low_rank = args.optim.startswith(("galore", "apollo"))
        wanted = {"8bit": ("int8", "stochastic"), "4bit": ("int4", "stochastic")}
        assert (formats["state_format"], formats["weight_format"]) == wanted.get(
            args.optim.value.removesuffix("_layerwise")[-4:],
            ("fp32", "stochastic" if low_rank else "master32"),
        )
    assert refused == {
        "galore",
        "lomo",
        "adalomo",
        "grokadamw",
        "adamw",
    }  # galore_adafactor, adamw_anyprecision


def test_a_paged_name_offloads_and_says_how_not_to(make, recwarn):  # noqa: F811
    with pytest.warns(UserWarning, match="add offload_state=false to optim_args"):
        assert make(optim="paged_adamw_8bit").create_optimizer().param_groups[0]["offload_state"]
    for changes in (
        dict(optim="paged_adamw_8bit", optim_args="offload_state=false"),
        dict(optim="adamw_8bit"),
    ):
        assert "offload_state" not in make(**changes).create_optimizer().param_groups[0]
    assert not any("offload" in str(each.message) for each in recwarn)


def test_optim_args_are_read_as_values():
    text = " state_format=int8, betas=(0.9, 0.95),eps=1e-6,caution=true,"
    text += "ema_decay=None,matrix_view='stack:2x3x4',"
    wanted = dict(state_format="int8", betas=(0.9, 0.95), eps=1e-6, caution=True, ema_decay=None)
    assert parsed(text) == wanted | {"matrix_view": "stack:2x3x4"} and parsed(None) == {}


@pytest.mark.parametrize(
    ("changes", "extra", "message"),
    [
        *(
            ({"optim_args": text}, {}, "is not like")
            for text in ("int8", "a=1,a=2", "a=b c", "a=f(1)", "a=1)(b=2")
        ),
        ({"optim_args": "optimizer=Adm"}, {}, "no optimizer named 'Adm'"),
        ({"optim_args": "optimizer=Lamb", "optim": "sgd"}, {}, "both choose"),
        ({"optim_args": "weight_decay=0.1"}, {}, "would override"),
        ({"optim_args": "t_alpha=5", "optim": "ademamix"}, {}, "t_alpha and t_beta3 differ"),
        ({"optim_args": "state_fromat=int8"}, {}, "state_fromat"),
        ({}, {"save_weights": "ema"}, "needs an EMA"),
        ({}, {"save_weights": "best"}, "Invalid save_weights"),
    ],
)
def test_nothing_is_ignored(make, changes, extra, message):  # noqa: F811
    with pytest.raises((ValueError, TypeError), match=message):
        make(extra=extra, **changes).create_optimizer()


@pytest.mark.parametrize("base", [transformers.Seq2SeqTrainer, trl.DPOTrainer])
@pytest.mark.parametrize("by_code", [False, True])
def test_a_trainer_that_does_not_pass_the_choice_on(base, by_code, tmp_path):
    from unchanged import with_trainers

    class Mine(Trainer, base):
        pass

    options = dict(
        use_cpu=True, bf16=False, optim_args="state_format=int8" + ",optimizer=lamb" * (not by_code)
    )
    extra = {"optimizer_cls_and_kwargs": (fusestep.Lamb, {})} if by_code else {}
    if base is trl.DPOTrainer:
        extra |= dict(args=trl.DPOConfig(tmp_path, **options), ref_model=gpt2(), **with_trainers.pairs())
    else:
        extra |= dict(args=transformers.Seq2SeqTrainingArguments(tmp_path, **options))
    optimizer = Mine(gpt2(), **extra).create_optimizer()
    assert type(optimizer) is fusestep.Lamb and optimizer.param_groups[0]["state_format"] == "int8"


@pytest.mark.parametrize("weights", ["master", "ema"])
def test_the_saved_model_has_the_fp32_weights_and_checkpoints_keep_the_models(make, weights, tmp_path):  # noqa: F811
    changes = dict(optim_args="ema_decay=0.5", save_strategy="steps", save_steps=6)
    trainer = trained(make(model=gpt2(torch.bfloat16), extra={"save_weights": weights}, **changes))
    trainer.save_model(tmp_path / "final")
    wanted = fusestep.master_state_dict(trainer.model, unwrapped(trainer.optimizer), ema=weights == "ema")
    for folder, state in (("final", wanted), ("checkpoint-6", trainer.model.state_dict())):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder).state_dict()
        assert {key: raw(x) for key, x in loaded.items()} == {key: raw(x) for key, x in state.items()}
    assert trainer.model.dtype == torch.bfloat16
    assert any(not torch.equal(x, x.bfloat16().float()) for x in wanted.values())


def test_beside_an_explicit_class_leftover_optim_args_only_warn(make):  # noqa: F811
    extra = {"optimizer_cls_and_kwargs": (fusestep.AdamW, {"seed": 2})}
    with pytest.warns(UserWarning, match=r"no place for \['rank', 'seed'\]"):
        optimizer = make(extra=extra, optim_args="rank=64,seed=1,state_format=bf16").create_optimizer()
    assert (optimizer.defaults["seed"], optimizer.defaults["state_format"]) == (2, "bf16")


@pytest.mark.parametrize("weights", ["master", "ema"])
def test_the_best_model_comes_with_its_own_low_bits_and_average(make, weights, tmp_path):  # noqa: F811
    best = dict(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    best |= dict(save_strategy="steps", eval_strategy="steps", save_steps=2, eval_steps=2)
    saved = []
    for name, changes in (("best", best), ("stopped", {"max_steps": 2})):
        usual = dict(optim_args="ema_decay=0.5", lr_scheduler_type="constant")
        trainer = trained(
            make(model=gpt2(torch.bfloat16), extra={"save_weights": weights}, **usual, **changes)
        )
        trainer.save_model(tmp_path / name)
        saved.append((tmp_path / name / "model.safetensors").read_bytes())
    assert saved[0] == saved[1]
