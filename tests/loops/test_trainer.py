import pytest
import torch
import transformers
from helpers import LOW_RANK, WITHOUT_DECAY, movement_error, raw, snapshot
from loop_models import holds_no_gradient

import fusestep
from fusestep.amp.wrappers import unwrapped
from fusestep.compat.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*pin_memory")

# Seven batches, so each epoch ends with a step of a single micro-batch.
TOKENS = torch.randint(64, (14, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
SMALL = {"weight_format": "stochastic", "state_format": "int8"}


def gpt2(dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=64, n_positions=8, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).to(dtype)


@pytest.fixture
def make(tmp_path):
    def make(cls=Trainer, model=None, extra=None, **changes):
        arguments = dict(
            max_steps=6,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=3e-3,
            adam_beta1=0.8,
            adam_beta2=0.95,
            adam_epsilon=1e-5,
            weight_decay=0.1,
            max_grad_norm=1.5,
            warmup_steps=2,
            lr_scheduler_type="cosine",
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        args = transformers.TrainingArguments(tmp_path, **arguments | changes)
        return cls(model or gpt2(), args, train_dataset=DATA, eval_dataset=DATA[:2], **extra or {})

    return make


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_follows(ours, theirs, tolerance=1e-4):
    for key in ("loss", "grad_norm", "learning_rate"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=tolerance / 10)
    models = ours.model, theirs.model, gpt2()
    assert movement_error(*(list(each.parameters()) for each in models)) < tolerance


def bits(trainer):
    return snapshot(unwrapped(trainer.optimizer))


def test_every_route_follows_torchs_adamw(make, monkeypatch):
    theirs = trained(make(transformers.Trainer))
    assert min(logged(theirs, "grad_norm")) > 1.5  # so every step clips
    choice = fusestep.AdamW, dict(lr=3e-3, betas=(0.8, 0.95), eps=1e-5)
    assert_follows(trained(make(transformers.Trainer, extra={"optimizer_cls_and_kwargs": choice})), theirs)

    monkeypatch.delattr("accelerate.Accelerator.clip_grad_norm_")
    assert_follows(trained(make()), theirs)
    model = gpt2()
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    ready_made = {"optimizers": (fusestep.AdamW(groups, **choice[1]), None)}
    assert_follows(trained(make(model=model, extra=ready_made)), theirs)


@pytest.mark.parametrize(
    "changes", [dict(logging_steps=2, logging_first_step=True), dict(logging_strategy="epoch")]
)
def test_without_clipping_the_norm_is_still_logged_and_stepping_in_backward_changes_no_bit(make, changes):
    changes = changes | dict(max_grad_norm=0, gradient_checkpointing=True)
    theirs, ours = trained(make(transformers.Trainer, **changes)), trained(make(**changes))
    early, freed = make(extra={"step_in_backward": True}, **changes), []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            freed.append(all(map(holds_no_gradient, model.parameters())))

    early.add_callback(Watch)
    early.train()
    assert_follows(ours, theirs)
    assert_follows(early, theirs)
    assert bits(early) == bits(ours)
    assert freed == [True] * 6
    assert not any(p._post_accumulate_grad_hooks for p in early.model.parameters())


def test_the_clipping_and_the_norm_are_of_unscaled_gradients(make):
    ours = make()
    ours.accelerator.scaler = torch.amp.GradScaler("cpu")  # as fp16=True gives on a GPU
    assert_follows(trained(ours), trained(make(transformers.Trainer)))


@pytest.mark.parametrize("in_backward", [False, True])
def test_each_weights_norms_and_the_skipped_steps_are_logged(make, in_backward):
    changes = dict(max_grad_norm=0, logging_steps=3, optim_args="track_norms=True,skip_nonfinite=weight")
    ours, tracked, expected = make(extra={"step_in_backward": in_backward}, **changes), [], []

    class Watch(transformers.TrainerCallback):
        def on_optimizer_step(self, *_, model, optimizer, **__):
            tracked.append(unwrapped(optimizer).norms is not None)
            expected.append(model.transformer.ln_f.weight.norm().item())

    ours.add_callback(Watch)
    ours.train()
    assert tracked == [False, False, True] * 2 and unwrapped(ours.optimizer).track_norms
    assert logged(ours, "weight_norm/transformer.ln_f.weight") == pytest.approx(expected[2::3])
    grads = [logged(ours, f"grad_norm/{name}") for name, _ in ours.model.named_parameters()]
    assert torch.tensor(grads).norm(dim=0).tolist() == pytest.approx(logged(ours, "grad_norm"))
    assert logged(ours, "skipped_steps") == [0, 0]


def test_sgd1_under_trainer(make):
    sgd = {"optimizer_cls_and_kwargs": (fusestep.SGD, {"momentum": 0.9})}
    changes = dict(max_grad_norm=0, learning_rate=0.1, adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-8)
    early, ordinary = (
        trained(make(extra=sgd | {"step_in_backward": way}, **changes)) for way in (True, False)
    )
    assert movement_error(*(list(m.parameters()) for m in (early.model, ordinary.model, gpt2()))) < 1e-5
    assert not logged(early, "grad_norm")  # it would take a copy of every gradient
    tracked = trained(make(extra=sgd | {"step_in_backward": True}, optim_args="track_norms=True", **changes))
    assert logged(tracked, "grad_norm") == pytest.approx(logged(ordinary, "grad_norm"), rel=1e-5)


@pytest.mark.parametrize(
    ("cls", "dtype", "choice", "extra"),
    [
        (Trainer, torch.float32, (fusestep.AdamW, {}), {}),
        (Trainer, torch.bfloat16, (fusestep.AdamW, SMALL), {"step_in_backward": True}),
        (transformers.Trainer, torch.bfloat16, (fusestep.AdamW, {"state_format": "int8"}), {}),
        (Trainer, torch.float32, (fusestep.ScheduleFreeAdamW, {}), {}),
    ],
)
def test_a_resumed_run_ends_on_the_same_bits(make, tmp_path, cls, dtype, choice, extra):
    def start():
        changes = dict(save_strategy="steps", save_steps=3, max_grad_norm=0 if extra else 1.5)
        return make(cls, gpt2(dtype), extra | {"optimizer_cls_and_kwargs": choice}, **changes)

    whole = trained(start())
    resumed = trained(start(), resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert bits(resumed) == bits(whole)
    assert any("exp_avg_int8" in state for state in bits(whole)[1]) == (dtype == torch.bfloat16)


def test_a_checkpoint_of_torchs_adamw_resumes(make, tmp_path):
    theirs = trained(make(transformers.Trainer, save_strategy="steps", save_steps=3))
    assert_follows(trained(make(), resume_from_checkpoint=str(tmp_path / "checkpoint-3")), theirs)


def test_schedule_free_ends_on_its_average_and_keeps_the_best_model(make, tmp_path):
    choice = {"optimizer_cls_and_kwargs": (fusestep.ScheduleFreeAdamW, {})}
    ours = trained(make(extra=choice, max_grad_norm=0))
    options = dict(lr=3e-3, betas=(0.8, 0.95), eps=1e-5)
    extra = {"optimizer_cls_and_kwargs": (fusestep.ScheduleFreeAdamW, options)}
    stock = trained(make(transformers.Trainer, extra=extra, max_grad_norm=0))
    assert bits(ours) != bits(stock)
    stock.evaluate()
    assert bits(ours) == bits(stock)

    changes = dict(save_strategy="steps", eval_strategy="steps", save_steps=4, eval_steps=4)
    best = trained(make(extra=choice, load_best_model_at_end=True, greater_is_better=True, **changes))
    saved = transformers.GPT2LMHeadModel.from_pretrained(best.state.best_model_checkpoint)
    assert list(map(raw, best.model.parameters())) == list(map(raw, saved.parameters()))


@pytest.mark.parametrize(
    "name", [name for name in fusestep.names() if hasattr(getattr(fusestep, name), "eval")]
)
def test_every_schedule_free_class_ends_on_its_average(make, name):
    choice = {"optimizer_cls_and_kwargs": (getattr(fusestep, name), {})}
    trainer = trained(make(extra=choice, adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-8))
    assert not any(group["train_mode"] for group in trainer.optimizer.param_groups)


@pytest.mark.parametrize("name", fusestep.names())
def test_every_optimizer_takes_the_training_arguments(make, name):
    cls = getattr(fusestep, name)
    decay = 0.0 if name in WITHOUT_DECAY else 0.1
    changes = dict(adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-8, weight_decay=decay)
    if name == "Rprop":  # it follows no schedule
        changes |= dict(warmup_steps=0, lr_scheduler_type="constant")
    options = {"rank": 8} if name in LOW_RANK else {}
    optimizer = make(extra={"optimizer_cls_and_kwargs": (cls, options)}, **changes).create_optimizer()
    assert type(optimizer) is cls and optimizer._engine.settings.max_grad_norm == 1.5
    groups = {name: group for group in optimizer.param_groups for name in group["param_names"]}
    assert groups.keys() == dict(gpt2().named_parameters()).keys()
    matrix, bias = groups["transformer.h.0.mlp.c_fc.weight"], groups["transformer.h.0.mlp.c_fc.bias"]
    assert (matrix["lr"], matrix["weight_decay"], bias["weight_decay"]) == (3e-3, decay, 0)
    assert bias["lr"] == 3e-3 and (matrix.get("rank"), bias.get("rank")) == (options.get("rank"), None)
    if name.endswith(("Muon", "MuSGD")):
        assert (
            matrix["use_muon"] and not bias["use_muon"] and not groups["transformer.wte.weight"]["use_muon"]
        )


@pytest.mark.parametrize(
    ("cls", "given", "expected"),
    [
        (fusestep.AdamW, {"eps": 0.5, "lr": 1.0}, dict(betas=(0.8, 0.95), eps=0.5, lr=1.0)),
        (fusestep.AdEMAMix, {}, dict(betas=(0.8, 0.95, 0.9999), eps=1e-5)),
        (fusestep.Adan, {}, dict(betas=(0.8, 0.92, 0.95), eps=1e-5)),
        (fusestep.BertAdam, {}, dict(b1=0.8, b2=0.95, e=1e-5)),
        (fusestep.Muon, {}, dict(adamw_betas=(0.8, 0.95), adamw_eps=1e-5, eps=1e-7)),
        (fusestep.NorMuon, {"adamw_lr": 0.5}, dict(adamw_betas=(0.8, 0.95), adamw_eps=1e-5, adamw_lr=0.5)),
    ],
)
def test_betas_and_epsilon_reach_their_place(make, cls, given, expected):
    optimizer = make(extra={"optimizer_cls_and_kwargs": (cls, given)}).create_optimizer()
    assert {name: optimizer.defaults[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("extra", "changes", "message"),
    [
        ({"step_in_backward": True}, {}, "max_grad_norm=0"),
        ({"optimizer_cls_and_kwargs": (fusestep.AdamW, {"weight_decay": 0.1})}, {}, "override.*weight_decay"),
        ({"optimizer_cls_and_kwargs": (fusestep.SGD, {})}, {}, "adam_beta1, which SGD has no place for"),
        ({"optimizer_cls_and_kwargs": (torch.optim.AdamW, {})}, {}, "needs a fusestep optimizer"),
        ({"optimizers": (torch.optim.SGD([torch.zeros(1)]), None)}, {}, "needs a fusestep optimizer"),
        ({}, {"optim": "lomo"}, "no optimizer for optim='lomo'"),
    ],
)
def test_what_would_be_ignored_is_refused(make, extra, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(extra=extra, **changes).create_optimizer()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(gradient_accumulation_steps=1), "use fusestep.compat.transformers.Trainer"),
        (dict(gradient_accumulation_steps=1, max_grad_norm=0), "use fusestep.compat.transformers.Trainer"),
        (dict(max_grad_norm=0), r"second gradient"),
    ],
)
def test_the_stock_trainer_cannot_step_in_backward_wrongly(make, changes, message):
    model = gpt2()
    optimizer = fusestep.AdamW(model.parameters())
    optimizer.step_in_backward()
    with pytest.raises(RuntimeError, match=message):
        make(transformers.Trainer, model, {"optimizers": (optimizer, None)}, **changes).train()
