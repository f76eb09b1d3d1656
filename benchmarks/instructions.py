"""Counts the instructions for each element in the main loops of the assembled GPU kernels. It needs no GPU.

    python benchmarks/instructions.py [--arch 90] [--opcodes] [--listing] [--only REGEX]

The main loop is the one that loads 128 bits at a time, with no mask. The count is of one iteration along its
usual path, which leaves out the calls that division and square root make for extreme arguments.
"""

import argparse
import math
import re
import subprocess
import tempfile
import types
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from tabulate import tabulate
from triton.backends.compiler import GPUTarget

import fusestep
from fusestep import backends
from fusestep.backends.job import ITEM_BYTES
from fusestep.backends.triton import compiler
from fusestep.backends.triton.render import render
from fusestep.backends.triton.tiling import kind_of, tiling
from fusestep.rule.ir import BLOCK_SIZE, Level

# The weights' dtype and AdamW's options. With none, it is the gradients' norm.
CASES = {
    "fp32": (torch.float32, {}),
    "master32": (torch.bfloat16, dict(weight_format="master32")),
    "stochastic + bf16": (torch.bfloat16, dict(weight_format="stochastic", state_format="bf16")),
    "master24 + int8": (torch.bfloat16, dict(weight_format="master24", state_format="int8")),
    "stochastic + int4": (torch.bfloat16, dict(weight_format="stochastic", state_format="int4")),
    "norm of fp32": (torch.float32, None),
    "norm of bf16": (torch.bfloat16, None),
    "norm of fp16": (torch.float16, None),
}


class Instruction(NamedTuple):
    address: int
    guarded: bool
    opcode: str
    text: str

    @property
    def target(self):
        return int(re.findall(r"0x\w+", self.text)[-1], 16) if self.opcode.startswith("BRA") else None


class Count(NamedTuple):
    iteration: list[Instruction]
    elements: int  # of one thread, in one iteration
    moved: float  # bytes for each element
    registers: int
    spilled: int  # bytes, anywhere in the kernel


def element_pass(dtype, options):
    """The kind and the last pass of what would be launched. No kernel runs."""
    found = []

    def prepare(backend, jobs, device):
        found.extend(jobs)
        return types.SimpleNamespace(atomic=False, run=lambda memory, phase: None)

    weight = torch.zeros(64, 512, dtype=dtype)
    weight.grad = torch.zeros_like(weight)
    with mock.patch.object(backends, "prepare", prepare):
        fusestep.AdamW([weight], **({"max_grad_norm": 1} if options is None else options)).step()
    job = next(each for each in found if each.program.results) if options is None else found[-1]
    return kind_of(job), job.program.passes[-1]


def dump(kernel, flag):
    tools = Path(triton.__file__).parent / "backends/nvidia/bin"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        command, env = [tools / "cuobjdump", flag, path], {"PATH": str(tools)}  # it runs nvdisasm
        return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout


def main_loop(kernel):
    """The instructions of one iteration."""
    lines = re.findall(r"/\*(\w{4,})\*/\s+(@\S+ )?(\S+)(.*?);", dump(kernel, "-sass"))
    code = [Instruction(int(at, 16), bool(guard), op, guard + op + rest) for at, guard, op, rest in lines]

    def between(start, stop):
        return [each for each in code if start <= each.address < stop]

    loops = [between(x.target, x.address + 1) for x in code if x.target is not None and x.target < x.address]
    wide = [loop for loop in loops if any(re.match(r"LDG.*\.128", x.opcode) and not x.guarded for x in loop)]
    iteration, resume = [], 0
    for each in min(wide, key=len):
        if each.address >= resume:
            iteration.append(each)
            skipped = between(each.address + 1, each.target or 0)
            if skipped and (not each.guarded or any(x.opcode.startswith("CALL") for x in skipped)):
                resume = each.target
    return iteration


def uses_fp64(opcode):
    return opcode.startswith(("DADD", "DMUL", "DFMA", "DSETP")) or "F64" in opcode


def count(name, arch):
    kind, pass_ = element_pass(*CASES[name])
    source = render(kind, pass_)
    kernel = compiler.build(source, GPUTarget("cuda", arch, 32))
    moved = sum(
        ITEM_BYTES[x.storage] / (BLOCK_SIZE if x.level == Level.BLOCK else 2 if x.storage == "u4" else 1)
        for x in (*pass_.loads, *(buffer for buffer, _ in pass_.stores))
        if x.level in (Level.ELEMENT, Level.BLOCK)
    )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump(kernel, "-res-usage")).groups())
    elements = math.prod(tiling(kind, pass_).chunk) // (32 * source.warps)
    return Count(main_loop(kernel), elements, moved, registers, stack)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arch", type=int, default=90, help="90 is an H100, and 89 an RTX 4090")
    parser.add_argument("--only", default="", metavar="REGEX", help="count the cases whose name matches")
    parser.add_argument("--opcodes", action="store_true", help="also break each count down")
    parser.add_argument("--listing", action="store_true", help="also print each loop")
    args, rows = parser.parse_args(), []
    for name in filter(re.compile(args.only).search, CASES):
        iteration, elements, moved, registers, stack = count(name, args.arch)
        fp64 = sum(uses_fp64(each.opcode) for each in iteration)
        rows.append((name, len(iteration) / elements, fp64 / elements, moved, elements, registers, stack))
        if args.listing:
            print(name, *(each.text for each in iteration), sep="\n    ")
        if args.opcodes:
            opcodes = Counter(each.opcode.split(".")[0] for each in iteration).most_common()
            print(f"{name}:", ", ".join(f"{opcode} {n / elements:.2f}" for opcode, n in opcodes))
    print(f"sm_{args.arch}, Triton {triton.__version__}")
    headers = [
        "case",
        "instructions",
        "in fp64",
        "bytes",
        "elements an iteration",
        "registers",
        "spilled bytes",
    ]
    print(tabulate(rows, headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()
