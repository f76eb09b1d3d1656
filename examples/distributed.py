"""Trains a small model on many ranks with Lamb and 8-bit state, and keeps a resharding checkpoint.

    torchrun --standalone --nproc-per-node=2 examples/distributed.py --checkpoint=saved
    torchrun --standalone --nproc-per-node=3 examples/distributed.py --checkpoint=saved --parallel=ddp

The second command carries on from the first. Ranks use GPUs over NCCL if there are any, and otherwise
CPUs over gloo.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusestep


def train(args: argparse.Namespace, device: torch.device) -> None:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    report = print if dist.get_rank() == 0 else lambda *_: None

    torch.manual_seed(0)
    teacher = nn.Linear(64, 10, device=device)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10)).to(device)
    if args.parallel == "fsdp":
        # The weights become DTensors, and their state is split in the same way.
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
        sharding = {}
    else:
        # The weights stay whole on every rank, and only the state is split.
        model = nn.parallel.DistributedDataParallel(model)
        sharding = {"shard_state": mesh}
    optimizer = fusestep.Lamb(model.named_parameters(), lr=0.05, state_format="int8", **sharding)
    report(optimizer.explain())

    def snapshot(step: int) -> dict:
        weights, state = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": state, "step": step}

    first = 0
    if args.checkpoint and (args.checkpoint / ".metadata").exists():
        saved = snapshot(0)
        dcp.load(saved, checkpoint_id=args.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        first = saved["step"]

    for step in range(first, first + args.steps):
        torch.manual_seed(1 + step * mesh.size() + dist.get_rank())
        x = torch.randn(64, 64, device=device)
        loss = nn.functional.mse_loss(model(x), teacher(x).detach())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == first or (step + 1) % 10 == 0:
            report(f"step {step + 1}: loss {loss.item():.4f}, gradient norm {optimizer.grad_norm.item():.4f}")

    if args.checkpoint:
        dcp.save(snapshot(first + args.steps), checkpoint_id=args.checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parallel", choices=["fsdp", "ddp"], default="fsdp")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=None)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--checkpoint", type=Path, help="a directory to resume from and to save to")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device)
    dist.barrier()
    dist.destroy_process_group()
    if device.type == "cpu":
        # torch keeps a DTensor's gloo threads alive, and one that is late aborts Python's shutdown.
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
