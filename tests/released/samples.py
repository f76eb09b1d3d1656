"""Runs that a release has saved, and the documented calls that resume them.

`python samples.py DIRECTORY` writes them with whichever fusestep is on the path. The files in `v1/` come
from commit aacf992. They stand for users' files, so they are never written again: a new format version
gets a directory of its own.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import fusestep
from fusestep.compat import torch_npu

BEFORE, AFTER = range(3), range(3, 6)


def pattern(shape, step):
    """Exact in every dtype, and owing nothing to torch's generator."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * (2 * step + 37) + step) % 251 - 125).reshape(shape) / 128


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def advance(optimizer, steps):
    for step in steps:
        for p in params_of(optimizer):
            grad = pattern(p.shape, step).to(p.dtype)
            if hasattr(p, "placements"):
                grad = dist.tensor.distribute_tensor(grad, p.device_mesh, p.placements, src_data_rank=None)
            p.grad = grad
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    return optimizer


def sampled(tensors):
    return torch.cat([x.detach().double().flatten()[:: 1 if x.numel() < 99 else 13] for x in tensors])


def masters(optimizer):
    return sampled(map(optimizer.master_weight, params_of(optimizer)))


def decoded(optimizer):
    """Every weight and every slot, by their values."""
    states = optimizer.torch_state_dict()["state"]
    slots = {f"{i}.{key}": sampled([torch.as_tensor(x)]) for i in states for key, x in states[i].items()}
    return slots | {"masters": masters(optimizer)}


def outcome(optimizer):
    return {"loaded": decoded(optimizer), "later": masters(advance(optimizer, AFTER))}


class Experts(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.experts = nn.Parameter(pattern((4, 32, 33), 100).to(dtype))
        self.bias = nn.Parameter(pattern((5,), 101).to(dtype))


def _muon(model):
    return fusestep.Muon(fusestep.muon_groups(model), lr=1e-2, state_format="int8")


def _plain(name, **options):
    return lambda model: fusestep.create(name, model.parameters(), lr=1e-2, **options)


FOLDERS = {
    "fp32": (torch.float32, _plain("AdamW")),
    "bf16": (torch.bfloat16, _plain("AdamW")),
    "bf16_fsdp": (torch.bfloat16, _plain("AdamW")),
    "int8": (torch.bfloat16, _plain("AdamW", weight_format="master24", state_format="int8")),
    "int4_amsgrad": (torch.float32, _plain("AdamW", state_format="int4", amsgrad=True)),
    "adamax": (torch.float32, _plain("Adamax", state_format="int8")),
    "muon_experts": (torch.bfloat16, _muon),
}


def build_run(name):
    dtype, make = FOLDERS[name]
    model = Experts(dtype)
    return model, make(model)


def save_folder(model, optimizer, path):
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)


def load_folder(model, optimizer, path):
    weights, state = get_state_dict(model, optimizer)
    saved = {"model": weights, "optimizer": state}
    dcp.load(saved, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    return optimizer


def _save_on_a_rank(rank, name, path, store):
    dist.init_process_group("gloo", init_method=f"file://{store}/store", rank=rank, world_size=2)
    dtype, make = FOLDERS[name]
    model = fully_shard(Experts(dtype), mesh=dist.init_device_mesh("cpu", (2,)))
    save_folder(model, advance(make(model), BEFORE), path)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # a late thread of gloo would abort Python's shutdown


def _optimizers():
    def weights(shape=(3, 5), dtype=torch.float32):
        return [nn.Parameter(pattern(shape, 100).to(dtype))]

    made = {}
    for name in fusestep.names():
        options = {"momentum": 0.9} if name in ("SGD", "SGDP", "Lars") else {}
        made[name] = fusestep.create(name, weights(), lr=1e-2, **options)
    made["ScheduleFreeAdamW"].train()
    for name in filter(lambda name: name.startswith("NpuFused"), torch_npu.__all__):
        made[name] = getattr(torch_npu, name)(weights(dtype=torch.float16), lr=0.5)
    narrow = dict(weight_format="master24", state_format="int8", seed=7, max_grad_norm=1.0)
    made["narrow"] = fusestep.AdamW(weights((59, 70), torch.bfloat16), lr=1e-2, **narrow)
    return {name: advance(optimizer, BEFORE) for name, optimizer in made.items()}


def train_decorated(model, optimizer, scaler, steps):
    for step in steps:
        scaler.scale(model(pattern((4, 6), step)).float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return optimizer


def _decorated():
    model = nn.Sequential(nn.Linear(6, 7), nn.LayerNorm(7), nn.Linear(7, 3))
    for i, p in enumerate(model.parameters()):
        p.data = pattern(p.shape, 100 + i) / 3
    run = (*fusestep.amp.decorate(model, fusestep.SGD(model.parameters(), lr=0.1, momentum=0.9)),)
    run += (fusestep.amp.GradScaler("cpu", 1024, dynamic=False),)
    train_decorated(*run, BEFORE)
    return run


def record(directory):
    directory.mkdir()
    outcomes = {}
    for name in FOLDERS:
        if name.endswith("fsdp"):
            with tempfile.TemporaryDirectory() as store:
                torch.multiprocessing.spawn(_save_on_a_rank, (name, directory / name, store), 2)
        else:
            model, optimizer = build_run(name)
            save_folder(model, advance(optimizer, BEFORE), directory / name)
        outcomes[name] = outcome(load_folder(*build_run(name), directory / name))

    optimizers = _optimizers()
    (directory / "optimizers.pickle").write_bytes(pickle.dumps(optimizers))
    outcomes |= {name: outcome(optimizer) for name, optimizer in optimizers.items()}

    run = _decorated()
    torch.save(run, directory / "decorated.pt")
    outcomes["decorated"] = {"loaded": decoded(run[1]), "later": masters(train_decorated(*run, AFTER))}
    torch.save(outcomes, directory / "outcomes.pt")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    record(Path(sys.argv[1]))
