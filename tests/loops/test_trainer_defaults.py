"""What our Trainer makes of the `TrainingArguments` that the user has left alone."""

import inspect

import pytest
import schedulefree
import transformers
import trl
from helpers import movement_error, peer
from test_trainer import DATA, bits, gpt2, logged, trained

import fusestep
from fusestep.compat.trainer_choice import choose
from fusestep.compat.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:.*meant for AdamW")

OWN_RATES = {
    **dict.fromkeys(("Prodigy", "DAdaptAdam", "Adadelta", "Lars", "SGDScheduleFree"), 1.0),
    "ProdigyPlusScheduleFree": 1.0,
    **dict.fromkeys(("ASGD", "Adagrad", "RowWiseAdagrad", "Adafactor"), 1e-2),
    **dict.fromkeys(("SGD", "Lamb", "Muon", "MuSGD"), 1e-3),
    "NorMuon": 2e-2,
    "TransformersAdafactor": None,
}


@pytest.fixture
def arguments(tmp_path):
    def arguments(cls=transformers.TrainingArguments, **changes):
        quiet = dict(use_cpu=True, bf16=False, disable_tqdm=True, save_strategy="no", logging_steps=1)
        return cls(tmp_path, **quiet | {"max_steps": 6} | changes)

    return arguments


@pytest.fixture
def make(arguments):
    def make(cls=Trainer, model=None, extra=None, **changes):
        return cls(model or gpt2(), arguments(**changes), train_dataset=DATA, **extra or {})

    return make


def distance(ours, theirs):
    return movement_error(*(list(each.parameters()) for each in (ours.model, theirs.model, gpt2())))


@pytest.mark.parametrize("name", fusestep.names())
def test_a_class_keeps_its_betas_and_epsilon_and_a_rate_that_is_not_on_adamws_scale(arguments, name):
    cls, options, _ = choose(arguments(optim_args=f"optimizer={name}"), None)
    own = {key: x.default for key, x in inspect.signature(cls).parameters.items()}
    assert options.pop("lr") == OWN_RATES.get(name, 5e-5)
    assert options.pop("max_grad_norm") == 1.0 and options.pop("adamw_lr", 5e-5) == 5e-5
    assert options == {key: own[key] for key in options}
    assert choose(arguments(optim_args=f"optimizer={name}", learning_rate=0.3), None).options["lr"] == 0.3


def test_only_the_beta_that_is_set_changes(arguments):
    assert choose(arguments(adam_beta1=0.5), (fusestep.Lion, {})).options["betas"] == (0.5, 0.99)
    assert choose(arguments(adam_beta2=0.5), (fusestep.SOAP, {})).options["betas"] == (0.95, 0.5)


def test_the_default_rate_of_trls_arguments_is_a_default_too(arguments):
    args = arguments(trl.SFTConfig)
    assert choose(args, (fusestep.Prodigy, {})).options["lr"] == 1
    assert choose(args, (fusestep.AdamW, {})).options["lr"] == args.learning_rate != 5e-5


@pytest.mark.filterwarnings("error")
def test_a_rate_that_may_have_been_typed_is_not_replaced_without_a_word(arguments):
    with pytest.warns(UserWarning, match="Lamb keeps its own lr=0.001"):
        choose(arguments(learning_rate=5e-5), (fusestep.Lamb, {}))
    assert choose(arguments(), (fusestep.Lamb, {"lr": 5e-5})).options["lr"] == 5e-5
    assert choose(arguments(), (fusestep.Muon, {"adjust_lr_fn": "match_rms_adamw"})).options["lr"] == 5e-5
    assert choose(arguments(), (fusestep.Prodigy, {})).options["lr"] == 1


@pytest.mark.parametrize("optim", ["sgd", "adagrad", "adafactor", "schedule_free_sgd", "stable_adamw"])
def test_a_name_gets_the_stock_trainers_defaults(arguments, optim):
    _, theirs = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments(optim=optim))
    ours = choose(arguments(optim=optim), None).options
    shared = theirs.keys() & {"lr", "betas", "eps", "relative_step", "scale_parameter"}
    assert "lr" in shared and all(ours[key] == theirs[key] for key in shared)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Prodigy", "DAdaptAdam", "Adadelta"])
def test_a_class_with_no_rate_to_tune_trains(make, name):
    losses = logged(trained(make(optim_args=f"optimizer={name}", max_steps=40)), "loss")
    assert sum(losses[-2:]) < 0.9 * sum(losses[:2])


@pytest.mark.parametrize("name", ["Lamb", "Lars"])
def test_no_weight_decay_does_not_turn_the_trust_ratio_off(make, name):
    model = gpt2()
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == adapts], "always_adapt": adapts}
        for adapts in (True, False)
    ]
    ready_made = {"optimizers": (peer(name)(groups, weight_decay=0), None)}
    theirs = trained(make(transformers.Trainer, model, ready_made))
    assert distance(trained(make(optim_args=f"optimizer={name}")), theirs) < 1e-3


@pytest.mark.parametrize(
    "changes",
    [
        dict(optim="schedule_free_adamw", lr_scheduler_type="constant"),
        dict(optim_args="optimizer=SGDScheduleFree"),
    ],
)
def test_a_warm_up_may_be_a_share_of_the_run(make, changes):
    none, share, count = (bits(trained(make(warmup_steps=each, **changes))) for each in (0, 0.4, 3))
    assert share == count != none


def test_a_schedule_free_class_gets_no_second_schedule(make):
    model = gpt2()
    ready_made = {"optimizers": (schedulefree.AdamWScheduleFree(model.parameters(), 1e-2), None)}
    theirs = trained(make(transformers.Trainer, model, ready_made, lr_scheduler_type="constant"))
    theirs.optimizer.eval()
    chosen = dict(optim_args="optimizer=ScheduleFreeAdamW", learning_rate=1e-2)
    assert distance(trained(make(**chosen)), theirs) < 1e-3
    assert logged(trained(make(**chosen, lr_scheduler_type="cosine")), "learning_rate")[-1] < 1e-3


@pytest.mark.parametrize(("options", "last"), [("", 5e-5 / 6), (",t_total=6", 5e-5)])
def test_bertadam_gets_trainers_schedule_only_if_it_has_none(make, options, last):
    rates = logged(trained(make(optim_args="optimizer=BertAdam" + options)), "learning_rate")
    assert rates[-1] == pytest.approx(last)


@pytest.mark.parametrize(
    "changes",
    [
        dict(optim="adafactor", optim_args="relative_step=True"),
        dict(optim="adafactor", optim_args="relative_step=True,lr=None"),
        dict(optim_args="optimizer=TransformersAdafactor"),
    ],
)
def test_adafactors_relative_step_trains_and_resumes(make, changes, tmp_path):
    model = gpt2()
    optimizer = transformers.Adafactor(model.parameters())
    ready_made = {"optimizers": (optimizer, transformers.optimization.AdafactorSchedule(optimizer))}
    theirs = trained(make(transformers.Trainer, model, ready_made))
    ours = trained(make(**changes, save_strategy="steps", save_steps=3))
    assert distance(ours, theirs) < 2e-3
    rate = 1e-2 * gpt2().transformer.wte.weight.square().mean().sqrt().item()
    assert logged(ours, "learning_rate")[0] == pytest.approx(rate, rel=1e-4)
    assert bits(trained(make(**changes), resume_from_checkpoint=str(tmp_path / "checkpoint-3"))) == bits(ours)


@pytest.mark.parametrize(
    ("options", "name", "value"),
    [
        ("TransformersAdafactor,relative_step=True", "learning_rate", 0.1),
        ("TransformersAdafactor", "warmup_steps", 2),
        ("TransformersAdafactor", "lr_scheduler_type", "cosine"),
        ("Rprop", "warmup_steps", 0.1),
    ],
)
def test_a_rate_or_schedule_that_the_class_would_ignore_is_refused(arguments, options, name, value):
    with pytest.raises(ValueError, match=f"sets {name}, which .* has no place for"):
        choose(arguments(optim_args=f"optimizer={options}", **{name: value}), None)


def test_arguments_changed_after_the_constructor_count(make):
    trainer = make(optim_args="optimizer=Prodigy")
    trainer.args.learning_rate = 0.5  # as a hyperparameter search does
    assert trainer.create_optimizer().defaults["lr"] == 0.5
