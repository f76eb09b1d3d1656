"""A program that knows nothing of fusestep: a plain loop under FSDP2. It takes a folder."""

import atexit
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.optim import AdamW


def main(folder, load, save):
    """Trains from the checkpoint `load`, if any, to the sixth step, and saves the third as `save`."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 129), torch.nn.Tanh(), torch.nn.Linear(129, 4))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    if load:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / load)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for step in range(3 if load else 0, 6):
        if step == 3:
            before = model[0].weight.full_tensor()
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=folder / save)
        torch.manual_seed(10 * step + dist.get_rank())
        model(torch.randn(8, 64)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    movement = (model[0].weight.full_tensor() - before).detach()
    torch.save((sorted(optimizer.state[model[0].weight]), movement), folder / f"{save}{dist.get_rank()}.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(Path(sys.argv[1]), *sys.argv[2:])
    dist.barrier()
    dist.destroy_process_group()
    # Exits without Python's shutdown, which a late thread of gloo would abort.
    atexit._run_exitfuncs()
    os._exit(0)
