"""Lightning callbacks, for logging norms, for schedule-free optimizers and for stepping in backward."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from ..optimizers.schedule_free import ScheduleFreeOptimizer
from ..runtime.optimizer import Optimizer
from .logs import norms_to_log, skips_to_log

__all__ = ["LogNorms", "ScheduleFree", "StepInBackward"]


class LogNorms(pl.Callback):
    """A Lightning callback that logs each layer's gradient, weight and update norm, and the skipped steps.

    It follows `log_every_n_steps`, and turns `track_norms` on for only those steps.

    Examples:
        >>> import lightning
        >>> from fusestep.compat.lightning import LogNorms
        >>> trainer = lightning.Trainer(callbacks=[LogNorms()])
    """

    def __init__(self) -> None:
        self._optimizers: list[Optimizer] = []
        self._step = 0  # Lightning's count of steps before this batch
        self._restore = contextlib.ExitStack()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Finds the optimizers."""
        self._optimizers = [each for each in trainer.optimizers if isinstance(each, Optimizer)]
        if not self._optimizers:
            raise TypeError("the LogNorms callback needs a fusestep optimizer")
        for each in self._optimizers:
            self._restore.callback(setattr, each, "track_norms", each.track_norms)

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        """Tracks the norms if this batch belongs to a step that is logged."""
        self._step, every = trainer.global_step, vars(trainer)["log_every_n_steps"]
        logged = bool(every) and (_logged_steps(trainer) + 1) % every == 0
        for each in self._optimizers:
            if each.track_norms != logged:
                each.track_norms = logged

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any) -> None:
        """Logs, if this batch has ended such a step."""
        if trainer.global_step == self._step or not self._optimizers[0].track_norms:
            return
        for i, each in enumerate(self._optimizers):
            suffix = f"/{i}" if len(self._optimizers) > 1 else ""
            counts = {key + suffix: float(x) for key, x in skips_to_log(each).items()}
            pl_module.log_dict(counts | norms_to_log(each, pl_module), on_step=True, on_epoch=False)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Gives `track_norms` its own value back."""
        self._restore.close()


def _logged_steps(trainer: pl.Trainer) -> int:
    """The count that `log_every_n_steps` goes by. `global_step` differs with several optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


class ScheduleFree(pl.Callback):
    """A Lightning callback that calls a schedule-free optimizer's `train()` and `eval()`.

    The model then holds the averaged weights for validation, in every checkpoint, and after `fit()`.

    Examples:
        >>> import lightning
        >>> from fusestep.compat.lightning import ScheduleFree
        >>> trainer = lightning.Trainer(callbacks=[ScheduleFree()])
    """

    def __init__(self) -> None:
        self._optimizers: list[ScheduleFreeOptimizer] = []

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Forgets the optimizers of an earlier `fit()`, since other weights may now be loaded."""
        self._optimizers = []

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Finds the optimizers, and makes each checkpoint hold their average."""
        self._optimizers = [each for each in trainer.optimizers if isinstance(each, ScheduleFreeOptimizer)]
        if not self._optimizers:
            raise TypeError("the ScheduleFree callback needs one of fusestep's schedule-free optimizers")
        # `on_save_checkpoint` would not do: it runs after the weights are read, and not for `weights_only`.
        vars(trainer)["save_checkpoint"] = functools.partial(self._save_checkpoint, trainer)

    def _save_checkpoint(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self._eval()
        type(trainer).save_checkpoint(trainer, *args, **kwargs)

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        """Moves to the point at which gradients are taken, if the model holds the average."""
        for optimizer in self._optimizers:
            optimizer.train()

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Moves to the average."""
        self._eval()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Moves to the average."""
        self._eval()

    def _eval(self) -> None:
        for optimizer in self._optimizers:
            optimizer.eval()


class StepInBackward(pl.Callback):
    """A Lightning callback that makes the optimizer step in backward, which saves the gradients' memory.

    It follows `accumulate_grad_batches`, and refuses `gradient_clip_val`.

    Examples:
        >>> import lightning
        >>> from fusestep.compat.lightning import StepInBackward
        >>> trainer = lightning.Trainer(callbacks=[StepInBackward()])
    """

    def __init__(self) -> None:
        self._fit, self._backward = contextlib.ExitStack(), contextlib.ExitStack()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Refuses a set-up that needs all gradients at once, then starts."""
        if not pl_module.automatic_optimization:
            raise ValueError("with manual optimization, call optimizer.step_in_backward() yourself")
        if trainer.gradient_clip_val:
            raise ValueError(
                "gradient_clip_val acts after backward, when StepInBackward has used and freed the "
                "gradients. Drop one of the two"
            )
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._fit.callback(self._optimizer(trainer).step_in_backward(scaler).remove)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        """Holds the update back, unless this is a step's last micro-batch."""
        self._backward.enter_context(
            self._optimizer(trainer).accumulate(trainer.fit_loop._should_accumulate())
        )

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Ends the micro-batch."""
        self._backward.close()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Goes back to the ordinary step."""
        self._backward.close()
        self._fit.close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: Any) -> None:
        """Goes back to the ordinary step."""
        self.on_train_end(trainer, pl_module)

    @staticmethod
    def _optimizer(trainer: pl.Trainer) -> Optimizer:
        optimizer = trainer.optimizers[0]
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"StepInBackward needs a fusestep optimizer, not {type(optimizer).__name__}")
        return optimizer
