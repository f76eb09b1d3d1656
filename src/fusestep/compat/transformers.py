"""A `Trainer` that steps with a fusestep optimizer. It needs transformers and accelerate."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import os
import warnings
from typing import Any, Literal, get_args

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ..amp.masters import master_state_dict
from ..amp.wrappers import unwrapped
from ..extend import one_of
from ..optimizers.factored import TransformersAdafactor
from ..optimizers.muon import MuonLike
from ..optimizers.musgd import MuSGD
from ..optimizers.routing import muon_groups
from ..optimizers.schedule_free import ScheduleFreeOptimizer
from ..runtime import integration, persistence
from ..runtime.optimizer import Optimizer, StepInBackward
from . import trainer_low_rank
from .logs import norms_to_log, skips_to_log
from .option_text import parsed
from .trainer_choice import choose, is_set

__all__ = ["Trainer"]

if not all(hasattr(transformers.Trainer, name) for name in ("_clip_grad_norm", "_get_grad_norm")):
    raise ImportError(
        f"the Trainer of transformers {transformers.__version__} has no place to take over its clipping. "
        "Install transformers 5.27, or pass optimizer_cls_and_kwargs to transformers.Trainer"
    )

Weights = Literal["model", "master", "ema"]
_CHOICE = "optimizer_cls_and_kwargs"


def _has_own_schedule(optimizer: Optimizer) -> bool:
    """True for the schedule-free classes, BertAdam with `t_total`, and Adafactor with `relative_step`."""
    group = optimizer.param_groups[0]
    built_in = group.get("t_total", -1) != -1 or group.get("relative_step", False)
    return built_in or isinstance(optimizer, ScheduleFreeOptimizer)


def _can_take_over(optimizer: Optimizer, saved: dict[str, Any]) -> bool:
    """Whether a checkpoint on the CPU becomes the optimizer's state as it is, and so needs no more memory."""
    if any(optimizer.state.values()) or persistence.shards_state(optimizer):
        return False
    return all(
        all(own[name] == group.get(name) for name in ("state_format", "weight_format"))
        and all(param.is_cpu for param in own["params"])
        for own, group in zip(optimizer.param_groups, saved.get("param_groups", ()), strict=False)
    )


def _prepare_in_place(prepare: Any, optimizer: Any, device_placement: object = None) -> Any:
    """accelerate would copy all state to the device. Ours goes where it belongs by itself."""
    return prepare(optimizer, device_placement=False)


class Trainer(transformers.Trainer):
    """Hugging Face's `Trainer`, with a fusestep optimizer that is set up from the `TrainingArguments`.

    It clips gradients inside the optimizer's step, and logs the norm from before the clipping. To combine it
    with another subclass of Trainer, such as TRL's `SFTTrainer`, inherit from both, this one first.

    `optim=` picks the optimizer, as in the stock Trainer, and `optim_args` gives it options, as in
    `"state_format=int8"`. With `"optimizer=Lamb"` among them, they pick any fusestep class. Such a class
    keeps its own betas and epsilon unless the arguments change them, and its own learning rate too if that is
    not on AdamW's scale.

    Args:
        *args: As for `transformers.Trainer`.
        step_in_backward: Updates each parameter during the last backward pass of a step, and frees its
            gradient. It needs `max_grad_norm=0`.
        save_weights: What `save_model()` writes: the `"model"` as it is, or in fp32 its `"master"` weights or
            their `"ema"`. Checkpoints always hold the model as it is, so that they resume exactly.
        **kwargs: As for `transformers.Trainer`. `optimizer_cls_and_kwargs` picks the class from code. A
            learning rate, betas or epsilon given there or in `optim_args` wins over the `TrainingArguments`;
            weight decay and gradient clipping come only from those.

    Examples:
        >>> from transformers import TrainingArguments
        >>> from fusestep.compat.transformers import Trainer
        >>> trainer = Trainer(model, TrainingArguments("out", optim="adamw_8bit", learning_rate=1e-5))
    """

    def __init__(
        self, *args: Any, step_in_backward: bool = False, save_weights: Weights = "model", **kwargs: Any
    ) -> None:
        one_of("save_weights", save_weights, get_args(Weights))
        # Seq2SeqTrainer and most of TRL's trainers do not take `optimizer_cls_and_kwargs`.
        passes_on = _CHOICE in inspect.signature(super().__init__).parameters
        explicit = None if passes_on else kwargs.pop(_CHOICE, None)
        super().__init__(*args, **kwargs)
        if explicit is not None:
            if self.optimizer is not None:
                raise ValueError(f"optimizers and {_CHOICE} both choose the optimizer. Drop one")
            self.optimizer_cls_and_kwargs = explicit
        by_name = self.optimizer is None and self.optimizer_cls_and_kwargs is None
        layerwise = by_name and trainer_low_rank.is_layerwise(self.args)
        step_in_backward = step_in_backward or layerwise
        accelerator: Any = self.accelerator
        accelerator.prepare_optimizer = functools.partial(_prepare_in_place, accelerator.prepare_optimizer)
        self._in_backward, self._saved_weights = step_in_backward, save_weights
        self._handle: StepInBackward | None = None
        self._norm: Tensor | None = None
        self._logs_norms: bool | None = None  # the user's `track_norms`, from the first step of `train()` on
        self._like_stock = False  # whether `optim=` picked the optimizer
        plugin = getattr(self.accelerator.state, "fsdp_plugin", None)
        if self.is_deepspeed_enabled or (self.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) != 2):
            raise ValueError(
                "DeepSpeed and FSDP1 show an optimizer flat pieces of the weights, so its norms would be "
                "wrong. Use FSDP2 or DDP"
            )
        # Under a layerwise name the stock Trainer never clips, so its default asks for nothing.
        clips = self.args.max_grad_norm > 0 and (not layerwise or is_set(self.args, "max_grad_norm"))
        if step_in_backward and clips:
            raise ValueError(
                "gradient clipping needs all gradients at once, and step_in_backward frees each early. "
                "Pass max_grad_norm=0 to TrainingArguments. To clip each parameter by its own norm, add "
                "max_grad_norm_per_weight=1.0 to optim_args"
            )
        if step_in_backward and self.accelerator.scaler is not None:
            raise ValueError(
                "fp16=True uses a dynamic loss scale, which needs all gradients before any weight moves. "
                "With step_in_backward, use bf16=True"
            )
        if self.optimizer is not None:
            self._check_average(self._ours().defaults)
            if self.args.optim_args:
                warnings.warn("optim_args has no effect, since the optimizer came ready-made", stacklevel=2)
        if save_weights != "model" and self.args.load_best_model_at_end and self.args.save_only_model:
            raise ValueError(
                f"save_weights={save_weights!r} needs the best step's optimizer. Drop save_only_model"
            )

    def _check_average(self, options: dict[str, Any]) -> None:
        if self._saved_weights == "ema" and options.get("ema_decay") is None:
            raise ValueError("save_weights='ema' needs an EMA, as from optim_args='ema_decay=0.999'")

    def _ours(self, optimizer: object = None) -> Optimizer:
        """The fusestep optimizer inside accelerate's wrapper; by default, this Trainer's."""
        optimizer = optimizer or self.optimizer
        if (ours := unwrapped(optimizer)) is None:
            raise TypeError(f"this Trainer needs a fusestep optimizer, not {type(optimizer).__name__}")
        return ours

    def create_optimizer(self, model: Any = None) -> Any:
        """Builds the optimizer, over Trainer's usual groups with and without weight decay."""
        if self.optimizer is not None:
            return self.optimizer
        model = self.model if model is None else model
        # Not in the constructor, because a hyperparameter search changes the arguments for each trial.
        cls, options, self._like_stock = choose(self.args, self.optimizer_cls_and_kwargs)
        self._check_average(options)
        if issubclass(cls, MuonLike | MuSGD):
            options.setdefault("params", self._with_decay(muon_groups(model), model))
        elif trainer_low_rank.group_keys(cls) and "params" not in options:
            options["params"] = self._low_rank_groups(cls, model, trainer_low_rank.take_keys(cls, options))
        given, self.optimizer_cls_and_kwargs = self.optimizer_cls_and_kwargs, (cls, options)
        try:
            optimizer = super().create_optimizer(model)
        finally:
            self.optimizer_cls_and_kwargs = given
        names = {id(param): name for name, param in model.named_parameters()}
        decayed = set(self.get_decay_parameter_names(model))
        for group in optimizer.param_groups:
            group.setdefault("param_names", [names.get(id(param), "?") for param in group["params"]])
            # Lamb and Lars drop their trust ratio where there is no decay, and Trainer's default is none.
            if "always_adapt" in group.keys() - options.keys() and decayed.issuperset(group["param_names"]):
                group["always_adapt"] = True
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Builds the scheduler. By default it adds no decay to an optimizer that has its own schedule."""
        optimizer, ours = optimizer or self.optimizer, self._ours(optimizer)
        for group in ours.param_groups:
            if 0 < group.get("warmup_steps", 0) < 1:  # a share of the run
                group["warmup_steps"] = math.ceil(group["warmup_steps"] * num_training_steps)
            if group["lr"] is None:  # `relative_step` reads no rate, but every scheduler needs a number
                group["lr"] = 0.0
        wanted = self._like_stock or is_set(self.args, "lr_scheduler_type")
        if self.lr_scheduler is None and _has_own_schedule(ours) and not wanted:
            warmup = self.args.get_warmup_steps(num_training_steps)
            self.lr_scheduler = transformers.get_constant_schedule_with_warmup(optimizer, warmup)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def _get_learning_rate(self) -> float:
        """The rate to log. With `relative_step` the optimizer works it out, and not the scheduler."""
        optimizer = self._ours()
        if isinstance(optimizer, TransformersAdafactor) and optimizer.param_groups[0]["relative_step"]:
            group = next(group for group in optimizer.param_groups if group["params"])
            return optimizer._get_lr(group, optimizer.state.get(group["params"][0], {}))
        return super()._get_learning_rate()

    def _low_rank_groups(self, cls: type, model: nn.Module, keys: dict[str, Any]) -> list[dict[str, Any]]:
        if self._like_stock:
            return trainer_low_rank.stock_groups(cls, self.args, model, keys, parsed(self.args.optim_args))
        return self._with_decay(trainer_low_rank.groups(self.args, model, keys), model)

    def _with_decay(self, groups: list[dict[str, Any]], model: nn.Module) -> list[dict[str, Any]]:
        """Each named group, split into the weights that Trainer decays and the others."""
        decayed = set(self.get_decay_parameter_names(model))
        return [
            group | {"params": params, "weight_decay": self.args.weight_decay if decays else 0.0}
            for group in groups
            for decays in (True, False)
            if (params := [(name, p) for name, p in group["params"] if (name in decayed) == decays])
        ]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Trains, as `transformers.Trainer` does."""
        try:
            result = super().train(*args, **kwargs)
        finally:
            if self._handle is not None:
                self._handle.remove()
                self._handle = None
            if self._logs_norms is not None:
                self._ours().track_norms, self._logs_norms = self._logs_norms, None
        self._show_average()
        return result

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """One micro-batch. When stepping in backward, only the last of a step moves the weights."""
        optimizer = self._ours()
        if self._logs_norms is None:
            self._logs_norms = optimizer.track_norms
        # Only a step that may be logged pays.
        if (
            tracks := self._may_log() and (self._logs_norms or self._needs_tracking())
        ) != optimizer.track_norms:
            optimizer.track_norms = tracks
        if not self._in_backward:
            return super().training_step(*args, **kwargs)
        if self._handle is None or not integration.steps_in_backward(optimizer):
            if self._handle is not None:  # auto_find_batch_size or model_init has built a new optimizer
                self._handle.remove()
            self._handle = optimizer.step_in_backward()
        with optimizer.accumulate(not self.accelerator.sync_gradients):
            return super().training_step(*args, **kwargs)

    def _needs_tracking(self) -> bool:
        """In backward, only that gives the gradient norm. It is not worth the memory that SGD1 would lose."""
        optimizer, accumulates = self._ours(), self.args.gradient_accumulation_steps > 1
        return self._in_backward and not (
            accumulates and any(map(optimizer.micro_batch_rules, optimizer.param_groups))
        )

    def _may_log(self) -> bool:
        """Whether the step under way may be logged, and so needs its norm."""
        step = self.state.global_step + 1
        if self.args.logging_strategy == "epoch" or (step == 1 and self.args.logging_first_step):
            return True
        return self.args.logging_strategy == "steps" and step % self.state.logging_steps == 0

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        optimizer = self._ours()
        if self._in_backward or optimizer.max_grad_norm == self.args.max_grad_norm:
            return None  # the step clips, or the gradients are gone
        return self._fused_clip(self.args.max_grad_norm)  # a ready-made optimizer may not clip so

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """Leaves the norm to `log`, since the step has yet to take it."""
        optimizer = self._ours()
        integration.forget_grad_norm(optimizer)  # a scaler may skip the step, and leave an old norm there
        known = self._in_backward or optimizer.track_norms or optimizer.max_grad_norm is not None
        if grad_norm is None and not known and self._may_log():
            grad_norm = self._fused_clip(math.inf)
        self._norm = grad_norm

    def _fused_clip(self, max_norm: float) -> Tensor:
        self.accelerator.unscale_gradients()
        return self._ours().clip_grad_norm_(max_norm)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Logs, with the last step's norms and the count of skipped steps beside its loss."""
        if "loss" in logs and self.optimizer is not None:
            norm = self._ours().grad_norm if self._norm is None else self._norm
            if norm is not None:
                logs["grad_norm"] = norm.item()
            elif self.accelerator.optimizer_step_was_skipped:
                logs["grad_norm"] = math.inf
            logs |= skips_to_log(self._ours())
            if self._logs_norms and self.model is not None:
                logs |= norms_to_log(self._ours(), self.model)
        super().log(logs, start_time)

    def _show_average(self) -> None:
        """Trainer switches a schedule-free optimizer to its averaged weights only to evaluate them."""
        if self.optimizer is not None and isinstance(optimizer := self._ours(), ScheduleFreeOptimizer):
            optimizer.eval()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the weights that `save_weights` names; with a schedule-free optimizer, its averaged ones."""
        self._show_average()
        if _internal_call or self._saved_weights == "model" or self.optimizer is None:
            super().save_model(output_dir, _internal_call)
            return
        model: Any = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        weights = master_state_dict(model, self._ours(), ema=self._saved_weights == "ema")
        weights = persistence.gathered_state_dict(weights, keep=self.args.should_save)
        if not self.args.should_save:
            return
        output_dir = str(output_dir or self.args.output_dir)
        self._save(output_dir, state_dict=weights)
        if isinstance(model, transformers.PreTrainedModel):  # `from_pretrained` casts to the config's dtype
            config = copy.deepcopy(model.config)
            config.dtype = torch.float32
            config.save_pretrained(output_dir)
        if self.args.push_to_hub:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Gathers the state first: under `shard_state`, the rank that writes holds only its own rows."""
        with persistence.saving_whole(self._ours(), keep=self.args.should_save):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Maps the file, where Trainer would hold all of it in memory, or even on each device."""
        paths = [os.path.join(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if not (checkpoint and all(map(os.path.isfile, paths))):
            return super()._load_optimizer_and_scheduler(checkpoint)
        read = functools.partial(torch.load, map_location="cpu", weights_only=True)
        saved = read(paths[0], mmap=not _can_take_over(self._ours(), read(paths[0], mmap=True)))
        owners: tuple[Any, ...] = self.optimizer, self.lr_scheduler
        for owner, state in zip(owners, (saved, read(paths[1])), strict=True):
            owner.load_state_dict(state)

    def _load_best_model(self) -> None:
        self._show_average()  # the checkpoint holds the average, so a later eval() must not move it
        super()._load_best_model()
        if self._saved_weights != "model":  # the low bits and the average must be that step's too
            self._load_optimizer_and_scheduler(self.state.best_model_checkpoint)
