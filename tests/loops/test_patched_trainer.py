"""The stock Trainer under `patch_torch`, for each `optim` name, against the same run without us."""

import functools
import sys

import pytest
from helpers import movement_error

import fusestep

transformers = pytest.importorskip("transformers")
from test_other_packages import no_compiler  # noqa: E402, F401
from test_trainer import gpt2, logged, make, trained  # noqa: E402, F401

pytestmark = pytest.mark.filterwarnings("error:fusestep", "ignore:.*pin_memory", "ignore:Paged optimizers")
# Those that need a device or a package that we do not replace, or that test_trainer_low_rank.py runs.
OTHERS = ("galore", "apollo", "lomo", "grok", "anyprecision", "xla", "npu")
NAMES = [x.value for x in transformers.training_args.OptimizerNames if not any(y in x.value for y in OTHERS)]


def limit(optim):
    if optim.endswith("8bit"):  # two quantizers
        return 0.1 if "lion" in optim else 0.05
    # These blow up the gradient of attention's key bias, which is only rounding error.
    return 5e-3 if any(name in optim for name in ("adafactor", "lion", "rmsprop", "adagrad")) else 1e-4


def error(ours, theirs):
    return movement_error(*(list(each.parameters()) for each in (ours.model, theirs.model, gpt2())))


@pytest.mark.slow
@pytest.mark.parametrize("optim", NAMES)
def test_it_resumes_the_originals_checkpoint_and_follows_its_run(make, optim, tmp_path, monkeypatch, capsys):  # noqa: F811
    options = dict(optim=optim, max_steps=8 if "radam" in optim else 4, save_strategy="steps", save_steps=2)
    try:
        cls, _ = transformers.Trainer.get_optimizer_cls_and_kwargs(make(transformers.Trainer, **options).args)
    except ImportError as missing:
        pytest.skip(str(missing))
    if optim == "stable_adamw":  # or it asks for a GPU
        monkeypatch.setattr(sys.modules[cls.__module__], "_default_to_triton", lambda _: False)
    stock = functools.partial(make, transformers.Trainer, **options)
    theirs = trained(stock())
    with fusestep.patch_torch():
        resumed = trained(stock(save_strategy="no"), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        fresh = trained(stock(save_strategy="no"))
    assert capsys.readouterr().err.count("fusestep has replaced") == 2
    for ours in (resumed, fresh):
        optimizer = ours.optimizer.optimizer
        assert isinstance(optimizer, cls) and isinstance(optimizer, fusestep.Optimizer)
        assert logged(ours, "learning_rate") == pytest.approx(logged(theirs, "learning_rate"))
        if "4bit" in optim:  # too coarse to follow each other, so both are held against fp32 state
            exact = trained(stock(optim="adamw_torch", save_strategy="no"))
            assert error(ours, exact) < 1.1 * error(theirs, exact)
        else:
            assert error(ours, theirs) < limit(optim)
        if "8bit" in optim and cls.__module__.startswith("bitsandbytes"):  # Trainer exempts embeddings
            layers = ours.model.transformer
            states = (optimizer.state[each.weight].values() for each in (layers.wte, layers.h[0].mlp.c_fc))
            assert [any(x.dtype.itemsize == 1 for x in its) for its in states] == [False, True]
