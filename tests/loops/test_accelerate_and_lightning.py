import copy
import gc

import lightning.pytorch as pl
import pytest
import schedulefree
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from helpers import movement_error, snapshot
from loop_models import holds_no_gradient, mlp, regression
from torch.utils.data import DataLoader

import fusestep
from fusestep.compat.lightning import LogNorms, ScheduleFree, StepInBackward

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)

FORMATS = [
    (torch.float32, {}),
    (torch.bfloat16, dict(state_format="int8")),
    (torch.bfloat16, dict(state_format="int8", weight_format="stochastic")),
]


def loss_of(model, batch):
    return (model(batch[0]).float() - batch[1].float()).square().mean()


def schedule(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=20)


def assert_follows(ours, theirs):
    """Each is a model and its losses."""
    assert ours[1] == pytest.approx(theirs[1], rel=1e-5)
    assert movement_error(*(list(m.parameters()) for m in (ours[0], theirs[0], mlp()))) < 1e-4


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    AcceleratorState._reset_state(True)
    yield
    AcceleratorState._reset_state(True)


def accelerate_run(
    cls=fusestep.AdamW,
    dtype=torch.float32,
    clip=0.5,
    early=False,
    save=None,
    load=None,
    scaler=None,
    **options,
):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    if scaler:  # accelerate builds one only for a GPU
        accelerator.scaler = scaler
    model = mlp(dtype)
    inner = cls(model.parameters(), **options)
    loader = DataLoader(regression(dtype=dtype), batch_size=8)
    model, optimizer, loader, scheduler = accelerator.prepare(model, inner, loader, schedule(inner))
    if early:
        inner.step_in_backward()
    if load:
        accelerator.load_state(load)
    losses, skipped = [], []
    for epoch in range(bool(load), 2):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = loss_of(model, batch)
                if early:
                    with inner.accumulate(not accelerator.sync_gradients):
                        accelerator.backward(loss)
                else:
                    accelerator.backward(loss * (torch.inf if scaler and len(losses) in (0, 6) else 1))
                if clip and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                losses.append(loss.item())
                skipped.append(accelerator.optimizer_step_was_skipped)
        if save and not epoch:
            accelerator.save_state(save)
    return model, losses, inner, skipped


def test_accelerate_follows_torchs_adamw():
    theirs = accelerate_run(torch.optim.AdamW)
    assert_follows(accelerate_run(), theirs)
    assert_follows(accelerate_run(clip=None, max_grad_norm=0.5), theirs)
    assert accelerate_run(clip=None)[1] != pytest.approx(theirs[1], rel=1e-5)  # the clipping matters


@pytest.mark.parametrize("scaler", [torch.amp.GradScaler, fusestep.amp.GradScaler])
def test_accelerate_sees_a_step_that_the_scaler_skips(scaler):
    ours = accelerate_run(clip=None, scaler=scaler("cpu"))
    theirs = accelerate_run(torch.optim.AdamW, clip=None, scaler=torch.amp.GradScaler("cpu"))
    assert ours[3] == theirs[3] and set(ours[3]) == {True, False}
    assert_follows(ours, theirs)


def test_accelerate_steps_in_backward_unless_it_clips():
    assert snapshot(accelerate_run(clip=None, early=True)[2]) == snapshot(accelerate_run(clip=None)[2])
    with pytest.raises(RuntimeError, match="too late"):
        accelerate_run(early=True)


@pytest.mark.parametrize(("dtype", "options"), FORMATS)
def test_accelerate_resumes_on_the_same_bits(tmp_path, dtype, options):
    whole = accelerate_run(dtype=dtype, save=tmp_path, **options)
    assert snapshot(accelerate_run(dtype=dtype, load=tmp_path, **options)[2]) == snapshot(whole[2])


class Module(pl.LightningModule):
    def __init__(self, cls=fusestep.AdamW, **options):
        super().__init__()
        self.layers, self.losses, self.cls, self.options = mlp(), [], cls, options

    def training_step(self, batch):
        loss = loss_of(self.layers, batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        self.inner = self.cls(self.parameters(), **self.options)
        return [self.inner], [{"scheduler": schedule(self.inner), "interval": "step"}]


def fit(module, checkpoint=None, **changes):
    arguments = dict(max_epochs=2, accelerator="cpu", accumulate_grad_batches=2, gradient_clip_val=0.5)
    quiet = dict(
        logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
    )
    trainer = pl.Trainer(**arguments | quiet | changes)
    trainer.fit(module, DataLoader(regression(), batch_size=8), ckpt_path=checkpoint, weights_only=True)
    return module, module.losses, trainer


def test_lightning_follows_torchs_adamw():
    theirs = fit(Module(torch.optim.AdamW))
    assert_follows(fit(Module()), theirs)
    assert_follows(fit(Module(max_grad_norm=0.5), gradient_clip_val=None), theirs)


def test_lightning_clips_under_a_loss_scaler():
    def run(cls):
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))
        return fit(Module(cls), plugins=[plugin])

    ours, theirs = run(fusestep.AdamW), run(torch.optim.AdamW)
    assert ours[1] == pytest.approx(theirs[1], rel=2**-10)  # the forward pass is in fp16


@pytest.mark.parametrize(("dtype", "options"), FORMATS)
def test_lightning_resumes_on_the_same_bits(tmp_path, dtype, options):
    precision = "bf16-true" if dtype == torch.bfloat16 else "32-true"
    fit(Module(**options), max_epochs=1, precision=precision)[2].save_checkpoint(tmp_path / "half.ckpt")
    whole = fit(Module(**options), precision=precision)[0]
    resumed = fit(Module(**options), tmp_path / "half.ckpt", precision=precision)[0]
    assert resumed.layers[0].weight.dtype == dtype
    assert snapshot(resumed.inner) == snapshot(whole.inner)


def test_lightning_steps_in_backward():
    freed = []

    class Watched(Module):
        def on_before_optimizer_step(self, optimizer):
            freed.append(all(map(holds_no_gradient, self.parameters())))

    early = fit(Watched(), gradient_clip_val=None, callbacks=[StepInBackward()])[0]
    assert snapshot(early.inner) == snapshot(fit(Module(), gradient_clip_val=None)[0].inner)
    assert freed == [True] * 6
    assert not any(p._post_accumulate_grad_hooks for p in early.parameters())

    sgd1 = fit(Module(fusestep.SGD), gradient_clip_val=None, callbacks=[StepInBackward()])
    assert_follows(sgd1, fit(Module(torch.optim.SGD), gradient_clip_val=None))


def test_lightning_steps_in_backward_under_a_static_scale_only():
    def run(dynamic, callbacks):
        scaler = fusestep.amp.GradScaler("cpu", 64.0, dynamic=dynamic)
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        return snapshot(fit(Module(), gradient_clip_val=None, plugins=[plugin], callbacks=callbacks)[0].inner)

    assert run(False, [StepInBackward()]) == run(False, [])
    with pytest.raises(ValueError, match="dynamic scaler"):
        run(True, [StepInBackward()])


@pytest.mark.parametrize("others", [[], [StepInBackward]])
def test_lightning_logs_the_norms_of_logged_steps_only(others, tmp_path):
    class Logger(pl.loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            rows[step] = metrics, module.layers[0].weight.norm().item()

    rows, module = {}, Module(skip_nonfinite="weight")
    callbacks = [LogNorms(), *(each() for each in others)]
    *_, trainer = fit(
        module, callbacks=callbacks, logger=Logger(tmp_path), log_every_n_steps=2, gradient_clip_val=None
    )
    assert list(rows) == list(range(1, trainer.global_step, 2)) and len(rows) > 1
    for metrics, norm in rows.values():
        assert metrics["weight_norm/layers.0.weight"] == pytest.approx(norm) and metrics["skipped_steps"] == 0
        assert metrics["grad_norm/layers.0.weight"] > 0 and metrics["update_norm/layers.0.weight"] > 0
    assert not module.inner.track_norms


class ByHand(Module):
    def on_train_start(self):
        self.optimizers().step_in_backward()


def test_lightnings_clipping_is_never_silently_lost():
    with pytest.raises(ValueError, match="gradient_clip_val"):
        fit(Module(), callbacks=[StepInBackward()])
    with pytest.raises(RuntimeError, match=r"too late.*Gradient clipping"):
        fit(ByHand(), accumulate_grad_batches=1)


def test_lightnings_wrapper_serves_every_method():
    class Manual(Module):
        automatic_optimization = False

        def on_train_start(self):
            pl.core.optimizer.LightningOptimizer(self.inner).step_in_backward()
            gc.collect(0)  # the wrapper is gone

        def training_step(self, batch, index):
            optimizer = self.optimizers()
            with optimizer.accumulate(index % 2 == 0 and index < 4):
                self.manual_backward(loss_of(self.layers, batch) / 2)
            if index % 2 or index == 4:
                assert holds_no_gradient(self.layers[0].weight)
                optimizer.step()
                optimizer.zero_grad()
                self.lr_schedulers().step()
                assert not optimizer.step_skipped and optimizer.grad_norm is None
                assert torch.equal(optimizer.master_weight(self.layers[0].bias), self.layers[0].bias)
                assert len(optimizer.state_dict()["state"]) == 4 and "AdamW" in optimizer.explain()

    manual = fit(Manual(), gradient_clip_val=None, accumulate_grad_batches=1)[0]
    assert snapshot(manual.inner) == snapshot(fit(Module(), gradient_clip_val=None)[0].inner)


class Averaging(Module):
    """Validates, and has no scheduler."""

    def __init__(self, cls=fusestep.ScheduleFreeAdamW, **options):
        super().__init__(cls, lr=0.02, **options)
        self.validated = {}

    def configure_optimizers(self):
        self.inner = self.cls(self.parameters(), **self.options)
        return self.inner

    def val_dataloader(self):
        return DataLoader(regression(), batch_size=64)

    def validation_step(self, batch):
        self.validated[self.global_step] = copy.deepcopy(list(self.parameters()))


def checkpoints(folder, **options):
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)
    return dict(enable_checkpointing=True, callbacks=[ScheduleFree(), saver], gradient_clip_val=None)


@pytest.mark.parametrize("weights_only", [False, True])
def test_lightning_validates_saves_and_ends_on_the_schedule_free_average(tmp_path, weights_only):
    model, averages = mlp(), [None]
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.02)
    for batch in DataLoader(regression(), batch_size=8):
        optimizer.train()
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.eval()
        averages.append(copy.deepcopy(list(model.parameters())))

    saving = checkpoints(tmp_path, every_n_train_steps=2, save_weights_only=weights_only)
    module = fit(Averaging(), max_epochs=1, accumulate_grad_batches=1, val_check_interval=3, **saving)[0]
    saved = torch.load(tmp_path / "step=4.ckpt", weights_only=True)["state_dict"].values()
    for step, seen in ((3, module.validated[3]), (4, saved), (5, module.parameters())):
        assert movement_error(list(seen), averages[step], list(mlp().parameters())) < 1e-5


@pytest.mark.parametrize("name", ["ScheduleFreeAdamW", "RAdamScheduleFree", "SGDScheduleFree"])
@pytest.mark.parametrize(("dtype", "options"), FORMATS[::2])
def test_lightning_resumes_a_schedule_free_run_on_the_same_bits(tmp_path, name, dtype, options):
    def run(folder, checkpoint=None):
        module = Averaging(getattr(fusestep, name), **options)
        precision = "bf16-true" if dtype == torch.bfloat16 else "32-true"
        fit(module, checkpoint, max_epochs=3, precision=precision, **checkpoints(folder))
        return snapshot(module.inner)

    assert run(tmp_path) == run(tmp_path / "again", tmp_path / "step=6.ckpt")


def test_a_schedule_free_class_and_its_callback_need_each_other():
    with pytest.raises(RuntimeError, match=r"compat\.lightning\.ScheduleFree"):
        fit(Averaging())
    with pytest.raises(TypeError, match="schedule-free"):
        fit(Module(), callbacks=[ScheduleFree()])
