"""Our Trainer and accelerate resume from their own checkpoints, compared on every rank."""

import contextlib
import functools
import os
from unittest import mock

import accelerate
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState, PartialState
from spread import held, whole
from test_ranks_checkpoint import NARROW
from torch.distributed.tensor import DTensor
from wrapped_models import Model, batch

import fusestep
from fusestep.amp.wrappers import unwrapped
from fusestep.compat.accelerate import save_state
from fusestep.compat.transformers import Trainer

FORMATS = {"default": {}, "narrow": NARROW}
FSDP = {"fsdp, one file": "FULL_STATE_DICT", "fsdp, folder": "SHARDED_STATE_DICT"}
WAYS = ["plain ddp", "shard_state", *FSDP]


class Hosted(Model):
    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__()
        del self.spare
        self.bfloat16()

    def forward(self, x):
        return {"loss": super().forward(x).float()}


@contextlib.contextmanager
def launched():
    """As by torchrun. accelerate ignores an FSDP plugin on CPUs, so its state is made to take one."""

    def with_plugin(state, *args, init=AcceleratorState.__init__, fsdp_plugin=None, **kwargs):
        init(state, *args, **kwargs)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = accelerate.DistributedType.FSDP

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")
    with mock.patch.dict(os.environ, variables), mock.patch.object(AcceleratorState, "__init__", with_plugin):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def options_for(mesh, how, formats):
    return FORMATS[formats] | (dict(shard_state=mesh, shard_min_bytes=64) if how == "shard_state" else {})


def bits(optimizer, how, formats):
    """They also show that the host has set up what the test is about."""
    optimizer = unwrapped(optimizer)
    key = "weight_master32" if formats == "default" else "exp_avg_int8"
    stored = [state[key] for state in optimizer.state.values() if key in state]
    assert any(isinstance(x, DTensor) for x in stored) == (how != "plain ddp") and stored
    return held(optimizer)


def trainer_run(mesh, how, formats, path, seed, resume=None, save_weights="model"):
    fsdp = dict(fsdp=True, fsdp_config={"state_dict_type": FSDP[how]}) if how in FSDP else {}
    with launched():
        args = transformers.TrainingArguments(
            path,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            learning_rate=0.01,
            weight_decay=0.1,
            use_cpu=True,
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **fsdp,
        )
        data = [{"x": row} for step in range(6) for row in batch(step, dtype=torch.bfloat16)]
        choice = fusestep.AdamW, options_for(mesh, how, formats)
        trainer = Trainer(
            Hosted(seed), args, train_dataset=data, optimizer_cls_and_kwargs=choice, save_weights=save_weights
        )
        trainer.train(resume_from_checkpoint=resume and str(resume))
        if save_weights != "model":
            trainer.save_model(path / "final")
            return {
                key: whole(x)
                for key, x in fusestep.master_state_dict(trainer.model, trainer.optimizer).items()
            }
        dist.barrier()
        return bits(trainer.optimizer, how, formats)


def trainer_resumes(mesh, how, formats, path):
    run = functools.partial(trainer_run, mesh, how, formats)
    return run(path, seed=0) == run(path / "resumed", seed=1, resume=path / "checkpoint-2")


@pytest.mark.parametrize("formats", FORMATS)
@pytest.mark.parametrize("how", WAYS)
def test_our_trainer_resumes_with_the_same_bits(ranks, tmp_path, how, formats):
    assert ranks.run(trainer_resumes, "4", how, formats, tmp_path) == [True] * 4
    assert (tmp_path / "checkpoint-2/optimizer_0").is_dir() == (how == "fsdp, folder")


@pytest.mark.parametrize("how", ["shard_state", "fsdp, folder"])
def test_our_trainer_saves_whole_masters(ranks, tmp_path, how):
    wanted = ranks.run(trainer_run, "4", how, "default", tmp_path, 0, None, "master")[1]
    saved = safetensors.torch.load_file(tmp_path / "final/model.safetensors")
    torch.testing.assert_close(saved, wanted, rtol=0, atol=0)


def trainer_changes_its_way(mesh, path):
    trainer_run(mesh, "shard_state", "default", path, seed=0)
    unbroken = trainer_run(mesh, "plain ddp", "default", path / "unbroken", seed=0)
    return unbroken == trainer_run(mesh, "plain ddp", "default", path / "resumed", 1, path / "checkpoint-2")


def test_what_our_trainer_saves_under_shard_state_loads_without_it(ranks, tmp_path):
    assert ranks.run(trainer_changes_its_way, "4", tmp_path) == [True] * 4


def accelerate_run(mesh, how, formats, path, resume, save=accelerate.Accelerator.save_state):
    with launched():
        plugin = None
        if how in FSDP:
            plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=FSDP[how])
        # Otherwise DDP rearranges its buckets after a run's first step, and so the order of its sums.
        fixed = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)
        accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin, kwargs_handlers=[fixed])
        model = Hosted(seed=int(resume))
        optimizer = fusestep.AdamW(model.parameters(), lr=0.01 + resume, **options_for(mesh, how, formats))
        model, optimizer = accelerator.prepare(model, optimizer)
        for step in range(2 * resume, 4):
            if step == 2:
                accelerator.load_state(path) if resume else save(accelerator, path)
            accelerator.backward(model(batch(step, dist.get_rank(), torch.bfloat16))["loss"])
            optimizer.step()
            optimizer.zero_grad()
        return bits(optimizer, how, formats)


def accelerate_resumes(mesh, how, formats, path):
    run = functools.partial(accelerate_run, mesh, how, formats, path)
    unbroken = run(False, save_state) if how == "shard_state" else run(False)
    return unbroken == run(True)


@pytest.mark.parametrize("formats", FORMATS)
@pytest.mark.parametrize("how", WAYS)
def test_accelerate_resumes_with_the_same_bits(ranks, tmp_path, how, formats):
    assert ranks.run(accelerate_resumes, "4", how, formats, tmp_path) == [True] * 4
    assert (tmp_path / "optimizer_0").is_dir() == (how == "fsdp, folder")


def accelerates_own_save(mesh, path):
    with pytest.raises(RuntimeError, match=r"fusestep\.compat\.accelerate\.save_state"):
        accelerate_run(mesh, "shard_state", "default", path, False)


def test_accelerates_own_save_under_shard_state_is_refused_with_the_way_out(ranks, tmp_path):
    ranks.run(accelerates_own_save, "4", tmp_path)
    assert not (tmp_path / "optimizer.bin").exists()
