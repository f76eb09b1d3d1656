"""The step on many ranks.

python benchmarks/distributed.py            times steps under FSDP2, on CPU ranks joined by gloo
python benchmarks/distributed.py --table    computes the traffic of a 70B model, and runs nothing
"""

import argparse
import collections
import datetime
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import fusestep
from fusestep.cli import machine, measure, peers
from fusestep.cli.contenders import transformer
from fusestep.runtime.explain import plans_of
from fusestep.runtime.params import ParamList
from fusestep.runtime.ranks.shards import local
from fusestep.runtime.traffic import traffic


class Weights(nn.Module):
    """Only weights: the step does not depend on what a model does with them."""

    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(0.02 * torch.randn(shape) for shape in shapes)

    def forward(self, loss):
        return loss + sum(weight.square().sum() for weight in self.weights)


def sharded_weights(shapes, mesh):
    """Weights and gradients as FSDP2 leaves them after a backward pass, with one unit for each layer."""
    layers = [shapes[:1], *(shapes[i : i + 12] for i in range(1, len(shapes), 12))]
    model = nn.Sequential(*map(Weights, layers))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model(torch.zeros(())).backward()
    return list(model.parameters())


def slowest_rank(step):
    dist.barrier()
    start = time.perf_counter()
    step()
    seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def count_collectives(step):
    with torch.autograd.profiler.profile() as profile:
        step()
    return sum(event.name().startswith("c10d::") for event in profile.kineto_results.events())


def compare(name, ours, peer_name, theirs, rounds):
    steps = ours.step, theirs.step
    for step in steps * 2:
        step()
    times = [], []
    for turn in range(rounds):
        for i in (turn % 2, 1 - turn % 2):
            times[i].append(slowest_rank(steps[i]))
    medians = [1000 * statistics.median(each) for each in times]
    return name, peer_name, *medians, measure.ratio(times[1], times[0]), *map(count_collectives, steps)


def state_bytes(shapes, **options):
    """The most that any rank has allocated."""
    params = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = fusestep.AdamW(params, **options)
    optimizer.step()
    tensors = [local(x) for state in optimizer.state.values() for x in state.values()]
    size = torch.tensor(sum(x.untyped_storage().nbytes() for x in tensors))
    dist.all_reduce(size, dist.ReduceOp.MAX)
    return size.item(), count_collectives(optimizer.step)


def run_rank(rank, args, directory):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store, timeout = dist.FileStore(f"{directory}/store", args.ranks), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=args.ranks, timeout=timeout)
    mesh, shapes = init_device_mesh("cpu", (args.ranks,)), transformer(args.parameters)

    params = sharded_weights(shapes, mesh)
    contests = [("AdamW", "torch, fused", torch.optim.AdamW, {"fused": True})]
    if peers.installed("timm"):
        contests.append(("Lamb", "timm", peers.peer("Lamb"), {}))
    rows = [
        compare(
            name, fusestep.create(name, params, lr=1e-5), label, peer(params, lr=1e-5, **its), args.rounds
        )
        for name, label, peer, its in contests
    ]
    count = sum(p.numel() for p in params)
    del params
    (whole, _), (part, calls) = state_bytes(shapes), state_bytes(shapes, shard_state=mesh)

    if rank == 0:
        print(f"{machine.processor()}, torch {torch.__version__}, {args.ranks} ranks of one thread, gloo")
        print(f"FSDP2, {count:,} fp32 parameters in {len(shapes)} tensors, median of {args.rounds} rounds\n")
        headers = ["step", "peer", "ours, ms", "peer, ms", "speed", "our collectives", "peer's collectives"]
        print(tabulate(rows, headers, tablefmt="github", floatfmt=".2f"))
        if not peers.installed("timm"):
            print("\nLamb was left out, because timm is not installed.")
        print(
            f"\nAdamW with shard_state: at most {part:,} of {whole:,} bytes of state on a rank, which is "
            f"{part / whole * args.ranks:.3f} of 1/{args.ranks}; {calls} collectives in a step"
        )
    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # a late thread of gloo would abort Python's shutdown


def llama_70b():
    width, keys, hidden, vocabulary = 8192, 1024, 28672, 128256
    layer = [(width, width), (keys, width), (keys, width), (width, width)]
    layer += [(hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return [(vocabulary, width), *layer * 80, (width,), (vocabulary, width)]


def planned(name, mesh, fsdp, dtype=torch.float32, **options):
    """Rank 0's bytes of state, and its collectives."""
    params = []
    for shape in llama_70b():
        weight = torch.empty(shape, dtype=dtype, device="meta")
        if fsdp:
            rows = weight.chunk(mesh.size())[0]
            weight = DTensor.from_local(rows, mesh, [Shard(0)], shape=weight.shape, stride=weight.stride())
        params.append(nn.Parameter(weight))
    groups = params
    if name == "Muon":  # the embedding, the head and the norms go to AdamW
        hidden = [p for p in params[1:-1] if p.ndim == 2]
        others = [params[0], params[-1], *(p for p in params if p.ndim == 1)]
        groups = [{"params": hidden}, {"params": others, "use_muon": False}]
    optimizer = fusestep.create(name, groups, lr=1e-3, **options, **({} if fsdp else {"shard_state": mesh}))
    opt = optimizer._view()
    plans = plans_of(opt, ParamList(opt.groups).params)
    return sum(plan.state_bytes for _, plan in plans), traffic(opt, plans)


def size(count):
    for unit, name in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if count >= unit:
            return f"{count / unit:.3g} {name}"
    return f"{count} B"


def table():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    compact = dict(dtype=torch.bfloat16, weight_format="master24", state_format="int8")
    cases = [(f"FSDP2, {name}", name, True, {}) for name in ("AdamW", "Lamb", "Adafactor", "CAME", "Muon")]
    cases.insert(1, ("FSDP2, AdamW, `master24`, `int8`", "AdamW", True, compact))
    cases.append(("`shard_state`, AdamW, `master24`, `int8`", "AdamW", False, compact))
    rows = collections.defaultdict(list)
    for ranks in (8, 64, 1024):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        mesh = init_device_mesh("cpu", (ranks,))
        for label, name, fsdp, options in cases:
            state, calls = planned(name, mesh, fsdp, **options)
            kinds = collections.Counter(call.collective for call in calls)
            described = ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "none"
            rows[label].append((label, ranks, size(state), described, size(sum(x.size for x in calls))))
        dist.destroy_process_group()
    count = sum(torch.Size(shape).numel() for shape in llama_70b())
    print(f"Computed, not measured: rank 0, {count:,} parameters in {len(llama_70b())} tensors\n")
    headers = ["Set-up", "Ranks", "State", "Collectives per step", "Bytes put in"]
    print(tabulate([row for each in rows.values() for row in each], headers, tablefmt="github", intfmt=","))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--parameters", type=int, default=50_000_000)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    if min(args.ranks, args.parameters, args.rounds) < 1:
        parser.error("--ranks, --parameters and --rounds are at least 1")
    if args.table:
        return table()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run_rank, (args, directory), args.ranks)


if __name__ == "__main__":
    main()
