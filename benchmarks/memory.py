"""The peak memory of each phase of a fine-tuning run, on distilgpt2. It needs Linux and transformers.

`python benchmarks/memory.py` prints resident MiB above a process that holds the model and has run it once.
Training, and each way to load, gets a fresh process. A library that is not installed is left out.
"""

import argparse
import contextlib
import gc
import importlib
import importlib.util
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from tabulate import tabulate
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from transformers import GPT2LMHeadModel

MODEL = "distilbert/distilgpt2"
TOKENS = 2  # so that activations play no part
INT8 = dict(weight_format="stochastic", state_format="int8")
CONTENDERS = {
    "torch": ("torch.optim.AdamW", {}),
    "torch-fused": ("torch.optim.AdamW", dict(fused=True)),
    "bitsandbytes": ("bitsandbytes.optim.AdamW8bit", {}),
    "torchao": ("torchao.optim.AdamW8bit", {}),
    "default": ("fusestep.AdamW", {}),
    "bf16": ("fusestep.AdamW", dict(weight_format="stochastic", state_format="bf16")),
    "int8": ("fusestep.AdamW", INT8),
    "int4": ("fusestep.AdamW", INT8 | dict(state_format="int4")),
}


def resident(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class Run:
    """A model in this process, and the phases measured on it: MiB before, at the peak, and after."""

    def __init__(self, dtype=torch.bfloat16):
        self.model = GPT2LMHeadModel.from_pretrained(MODEL, dtype=dtype)
        for p in self.model.parameters():
            p.data = p.data.clone()  # it may be a part of the mapped file
        self.backward()
        self.model.zero_grad()
        gc.collect()
        self.start, self.phases = resident(), {}

    def build(self, contender, **more):
        path, options = CONTENDERS[contender]
        module, _, name = path.rpartition(".")
        return getattr(importlib.import_module(module), name)(self.model.parameters(), **options | more)

    def backward(self):
        tokens = torch.arange(TOKENS)[None]
        self.model(tokens, labels=tokens).loss.backward()

    def step(self, optimizer):
        self.backward()
        optimizer.step()
        optimizer.zero_grad()

    @contextlib.contextmanager
    def phase(self, name):
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
        before = resident()
        yield
        gc.collect()
        self.phases[name] = [round(x - self.start) for x in (before, resident("VmHWM"), resident())]


def train(contender, folder):
    run = Run()
    with run.phase("first step"):
        optimizer = run.build(contender)
        run.step(optimizer)
    with run.phase("step"):
        run.step(optimizer)
    with run.phase("torch.save"):
        torch.save(optimizer.state_dict(), folder / f"{contender}.pt")
    with run.phase("dcp.save"):
        dcp.save(
            {"optimizer": get_optimizer_state_dict(run.model, optimizer)}, checkpoint_id=folder / contender
        )
    return run.phases


def load_file(contender, folder, source=None):
    run = Run()
    with run.phase(f"load {source}'s file into {contender}" if source else "torch.load"):
        optimizer = run.build(contender)
        optimizer.load_state_dict(torch.load(folder / f"{source or contender}.pt"))
    return run.phases


def load_folder(contender, folder):
    run = Run()
    with run.phase("dcp.load"):
        optimizer = run.build(contender)
        template = {"optimizer": get_optimizer_state_dict(run.model, optimizer)}
        dcp.load(template, checkpoint_id=folder / contender)
        set_optimizer_state_dict(run.model, optimizer, template["optimizer"])
    return run.phases


def convert_folder(contender, folder, source):
    run = Run()
    with run.phase(f"load_distributed_checkpoint, {source} into {contender}"):
        optimizer = run.build(contender)
        optimizer.load_distributed_checkpoint(run.model, folder / source)
    return run.phases


def change_format():
    run = Run()
    run.step(optimizer := run.build("default"))
    run.backward()
    optimizer.param_groups[0].update(INT8)
    with run.phase("a step that converts default to int8, with its gradients"):
        optimizer.step()
    return run.phases


def decorate():
    import fusestep

    run = Run(torch.float32)
    optimizer = run.build("default")
    with run.phase("decorate, above the fp32 model"):
        fusestep.amp.decorate(run.model, optimizer)
    return run.phases


def swap_in_the_average():
    run = Run()
    run.step(optimizer := run.build("int8", ema_decay=0.999))
    with run.phase("ema_weights, int8"), optimizer.ema_weights():
        pass
    return run.phases


def step_in_backward():
    run = Run()
    optimizer = run.build("int8")
    optimizer.step_in_backward()
    run.step(optimizer)
    with run.phase("a step in backward, int8"):
        run.step(optimizer)
    return run.phases


def in_a_fresh_process(function, *args):
    """It is forked from one that has only imported torch and transformers."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *args).result()


def compare(contender, folder):
    phases = in_a_fresh_process(train, contender, folder)
    for load in (load_file, load_folder):
        try:
            phases |= in_a_fresh_process(load, contender, folder)
        except (Exception, dcp.CheckpointException) as error:
            print(f"{contender} fails in {load.__name__}: {error!r:.200}", flush=True)
    row = {"AdamW": contender, "between steps": phases["step"][2]}
    row |= {name: peak for name, (_, peak, _) in phases.items()}
    return row | {"file": round((folder / f"{contender}.pt").stat().st_size / 2**20)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=list(CONTENDERS), help=", ".join(CONTENDERS))
    chosen = parser.parse_args().contenders
    chosen = [name for name in chosen if importlib.util.find_spec(CONTENDERS[name][0].partition(".")[0])]
    # Otherwise glibc keeps some freed tensors of up to 32 MiB, by chance, and hides what a phase needs.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 17)
    multiprocessing.set_forkserver_preload(
        ["transformers.models.gpt2.modeling_gpt2", "torch.distributed.checkpoint.state_dict"]
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(tabulate([compare(each, folder) for each in chosen], "keys", "github"), flush=True)
        others = [(load_file, "int8", folder, "bitsandbytes")] * ("bitsandbytes" in chosen)
        if "default" in chosen:
            others += [(convert_folder, each, folder, "default") for each in ("default", "int8")]
            others += [(change_format,), (decorate,), (swap_in_the_average,), (step_in_backward,)]
        rows = [(name, *sizes) for each in others for name, sizes in in_a_fresh_process(*each).items()]
        print(f"\n{tabulate(rows, ['fusestep', 'before', 'peak', 'after'], 'github')}")


if __name__ == "__main__":
    main()
