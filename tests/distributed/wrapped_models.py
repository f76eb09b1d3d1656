"""A small model under each of torch's parallel wrappers. This runs on the ranks."""

import torch
from spread import OWN_DATA
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


class Model(nn.Module):
    """`up` and `down` are large enough for narrow state, `head` leaves ranks empty, `spare` is unused."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(35), nn.Linear(35, 128), nn.Linear(128, 35)
        self.head, self.spare = nn.Linear(35, 1), nn.Linear(3, 4)

    def forward(self, x):
        return self.head(self.down(self.up(self.norm(x)).tanh())).square().mean()


def model(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return Model().to(dtype)


def batch(step, rank=0, dtype=torch.float32):
    return torch.randn(6, 35, generator=torch.Generator().manual_seed(100 * step + rank)).to(dtype)


def wrap(module, mesh, how):
    """The wrapped model, and the options that its optimizer takes."""
    if how in ("ddp", "plain ddp"):
        wrapped = DistributedDataParallel(
            module, process_group=mesh.get_group(), find_unused_parameters=True, gradient_as_bucket_view=True
        )
        return wrapped, dict(shard_state=mesh, shard_min_bytes=64) if how == "ddp" else {}
    if "tp" in how:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(module, mesh["tp"] if mesh.ndim == 2 else mesh, plan, **OWN_DATA)
    if how != "tp":
        options = {
            "offload": dict(offload_policy=CPUOffloadPolicy(pin_memory=False)),
            "mixed": dict(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
        }.get(how, {})
        for each in (module.up, module.down, module):
            fully_shard(each, mesh=mesh["dp"] if how == "fsdp+tp" else mesh, **options)
    return module, {}


def data_rank(mesh, how):
    """Ranks of one tensor-parallel group see the same batch."""
    return 0 if how == "tp" else mesh.get_local_rank("dp") if how == "fsdp+tp" else mesh.get_rank()
