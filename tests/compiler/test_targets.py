"""Kernels for processors other than this one."""

import ctypes
import platform
import re
import runpy
import subprocess
import sys

import pytest
import torch
from helpers import build, planned, raw, train, weights

from fusestep import _torch
from fusestep.backends.llvm import jit, layouts, pool, sort
from fusestep.backends.llvm.kernel import Variant
from fusestep.backends.llvm.render import render
from fusestep.backends.llvm.target import OVERRIDE, Target, host
from fusestep.rule import ir, maths
from fusestep.rule.passes import split
from fusestep.rule.value import Value
from fusestep.runtime.launch import native

TARGETS = {
    "baseline x86-64": Target("x86_64-unknown-linux-gnu", "x86-64"),
    "AVX2": Target("x86_64-unknown-linux-gnu", "x86-64-v3", vectors="avx2"),
    "AVX-512": Target("x86_64-unknown-linux-gnu", "x86-64-v4", vectors="avx512"),
    "AArch64": Target("aarch64-unknown-linux-gnu", "generic"),
    "Windows": Target("x86_64-pc-windows-msvc", "x86-64-v3", vectors="avx2"),
}
# Between them: every format, every kind of reduction, and every function that our optimizers take.
CASES = [
    ("AdamW", torch.bfloat16, {"weight_format": "master24", "state_format": "int8"}),
    ("AdamW", torch.float16, {"weight_format": "stochastic", "state_format": "int4"}),
    ("Lion", torch.float16, {"weight_format": "nearest", "state_format": "scaled_fp16"}),
    ("BertAdam", torch.bfloat16, {"state_format": "bf16", "schedule": "warmup_cosine", "t_total": 9}),
    ("AdEMAMix", torch.float64, {"t_alpha_beta3": 9}),
    ("NAdam", torch.float32, {}),
    ("CAME", torch.float32, {}),
]


def called_symbols(assembly):
    names = re.findall(r"^\s+(?:callq?|jmpq?|bl?)\s+\*?([A-Za-z_]\w*)", assembly, re.MULTILINE)
    names += re.findall(r"movabsq\s+\$([A-Za-z_][\w@]*)", assembly)  # Windows calls through a register
    return set(names) - set(re.findall(r"^([\w@]+):", assembly, re.MULTILINE))


def system_symbols(target):
    return {"yield_thread", "__chkstk"} if target == "Windows" else {"yield_thread"}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_kernels_call_nothing_but_the_functions_that_we_bind(target):
    called = called_symbols(jit.assembly(pool.WORKER, TARGETS[target]))
    for name, dtype, options in CASES:
        optimizer = build(name, weights([(70, 70)], dtype), **options)
        ((_, plan),) = planned(optimizer)[1]
        program = plan.program(dtype)
        called |= called_symbols(jit.assembly(render(program, Variant(TARGETS[target])), TARGETS[target]))
    ((_, plan),) = planned(build("CAME", weights([(40, 3, 3)], torch.float16), weight_format="stochastic"))[1]
    stack = plan.fitted(plan.program(torch.float16), "llvm")
    texts = [render(stack, Variant(TARGETS[target], matrix=(3, 3)))]
    texts += [layouts.module_text(size, line) for size in (1, 2, 4, 8) for line in (0, 9)]
    texts.append(sort._module_text())
    called = called.union(*(called_symbols(jit.assembly(text, TARGETS[target])) for text in texts))
    assert {"pow", "cos"} <= called and called - {*jit.MATH_SYMBOLS} == system_symbols(target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_native_checks_call_only_torch_and_python(target):
    called = called_symbols(jit.assembly(native.module_text(_torch.tensor_layout()), TARGETS[target]))
    assert called == {*native._PYTHON, *(f"aoti_torch_get_{name}" for name in native._GETTERS)}


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_on_windows_the_linker_is_given_the_systems_functions(monkeypatch):
    class Library:
        """Every function has its own name for an address."""

        def __init__(self, name):
            self.name = name

        def __getattr__(self, function):
            return f"{self.name}.{function}"

        __getitem__ = __getattr__

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(ctypes, "CDLL", Library)
        bound = runpy.run_module(jit.__name__)["_SYSTEM"]
    assert bound.keys() == system_symbols("Windows") and bound["__chkstk"] == "ntdll.__chkstk"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "suffix"), [("f32", "f"), ("f64", "")])
def test_the_other_functions_of_rules_call_only_those_that_we_bind(target, dtype, suffix):
    buffer = ir.Buffer("weight", "", dtype, ir.Level.ELEMENT)
    x = Value(ir.load(buffer), dtype)
    result = x % 8 + 3 // x + maths.floor(x) + maths.tanh(x) + maths.atan2(x, 2)
    text = render(split(((buffer, result._node),)), Variant(TARGETS[target]))
    called = called_symbols(jit.assembly(text, TARGETS[target]))
    assert {name + suffix for name in ("fmod", "tanh", "atan2")} <= called <= {*jit.MATH_SYMBOLS}


@pytest.mark.parametrize("target", ["AVX2", "AArch64"])
@pytest.mark.parametrize(
    ("name", "dtype", "shape", "exact"),
    [
        ("RowWiseAdagrad", torch.float32, (70, 64), False),
        ("RowWiseAdagrad", torch.float64, (300, 5), False),
        ("Lamb", torch.float64, (70, 64), False),
        ("Lamb", torch.float32, (70, 64), True),  # it squares fp32 values in fp64
    ],
)
def test_a_sum_is_fused_only_with_a_product_that_is_exact(target, name, dtype, shape, exact):
    ((_, plan),) = planned(build(name, weights([shape], dtype)))[1]
    program = plan.fitted(plan.program(dtype), "llvm")
    variant = Variant(TARGETS[target], matrix=(1, shape[1])) if program.lanes else Variant(TARGETS[target])
    assembly = jit.assembly(render(program, variant), TARGETS[target])
    assert bool(re.search(r"\bv?(fml[as]|fn?m(add|sub))", assembly)) == exact


@pytest.mark.parametrize(("dtype", "state_format"), [(torch.float16, "fp32"), (torch.float32, "scaled_fp16")])
def test_fp16_is_converted_by_the_processors_instructions(dtype, state_format):
    optimizer = build("AdamW", weights([(70, 70)], dtype), weight_format="nearest", state_format=state_format)
    ((_, plan),) = planned(optimizer)[1]
    text = render(plan.program(dtype), Variant(TARGETS["AVX2"]))
    assembly = jit.assembly(text, TARGETS["AVX2"])
    assert "vcvtph2ps" in assembly and "vcvtps2ph" in assembly


FAR_APART = """
import ctypes, mmap, os, sys, torch, fusestep
from fusestep.backends.llvm import jit
if sys.argv[1] == "as on Windows":
    jit._has_jitlink = lambda target: False
torch.set_num_threads(1)
def step(cls, dtype):
    w = torch.ones(64, 128, dtype=dtype)
    w.grad = torch.ones_like(w)
    cls([w], lr=0.1, backend="llvm").step()
def address(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
step(fusestep.SGD, torch.float32)
wall, above = mmap.mmap(-1, 3 << 30, flags=mmap.MAP_PRIVATE), []
while address(page := mmap.mmap(-1, mmap.PAGESIZE)) > address(wall):
    above.append(page)
for free_pages in range(5):  # so that some of a kernel's sections fit above the wall, and the rest below
    if not (child := os.fork()):
        for page in sorted(above, key=address)[:free_pages]:
            page.close()
        step(fusestep.AdamW, torch.bfloat16)
        os._exit(0)
    print(os.waitpid(child, 0)[1], end=" ", flush=True)
"""


@pytest.mark.skipif(platform.system() != "Linux", reason="arranges Linux's address space")
@pytest.mark.parametrize("way", ["as here", "as on Windows"])
@pytest.mark.slow
def test_free_memory_that_lies_gigabytes_apart_does_not_abort_the_linker(way):
    result = subprocess.run([sys.executable, "-c", FAR_APART, way], capture_output=True, text=True)
    assert result.stdout.split() == ["0"] * 5, result.stderr


def test_an_unresolved_symbol_is_an_exception(capfd):
    text = "declare void @nowhere()\ndefine void @f() {\ncall void @nowhere()\nret void\n}"
    with pytest.raises(RuntimeError):
        jit.link(text, ["f"], host())


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")
@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v3"])
@pytest.mark.slow
def test_the_kernels_of_older_processors_give_the_same_bits(cpu, monkeypatch):
    def run():
        results = []
        for name, dtype, options in CASES:
            params = weights([(70, 70), (20, 544), (20, 40, 3, 3)], dtype)
            params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
            train(build(name, params, **options), params, 3)
            results += map(raw, params)
        return results

    here = run()
    monkeypatch.setenv(OVERRIDE, cpu)
    assert host().cpu == cpu
    assert run() == here


def test_a_processor_that_cannot_be_run_is_refused(monkeypatch):
    assert native.native()  # built first, or this process would keep Python's checks
    monkeypatch.setenv(OVERRIDE, "pentium")
    params = weights([(3,)])
    with pytest.raises(ValueError, match=OVERRIDE):
        train(build("SGD", params), params, 1)
