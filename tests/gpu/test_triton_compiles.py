"""The kernels compile for an H100 and an MI300, and the machine code is what it should be. No GPU needed."""

import contextlib
import functools
import itertools
import re
import runpy
import subprocess
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from helpers import weights
from triton.backends.compiler import GPUTarget
from triton_runs import BF16, EXTRAS, FORMATS, FP32, FP64, schedules

import fusestep
from fusestep.backends.triton import compiler
from fusestep.rule import maths

pytestmark = pytest.mark.slow  # each kernel takes seconds to compile

SM_90, GFX942 = GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)
build = functools.cache(compiler.build)


@pytest.fixture(autouse=True)
def not_interpreted(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def sources(name, shape=(64, 512), dtype=FP32, gaps=False, **options):
    params = weights([shape], dtype)
    if gaps:
        params[0].data = params[0].data[:, ::2]
    return [grid.source for each in schedules(name, params, **options) for grid in each.grids]


def compiled(target, *args, **options):
    kernels = [build(source, target) for source in sources(*args, **options)]
    for kernel in kernels:
        assert kernel.asm["cubin" if target is SM_90 else "hsaco"].startswith(b"\x7fELF")
        # Sums would not repeat bit for bit.
        assert not re.search(r"tt\.atomic", kernel.asm["ttir"])
    assert any(kernel.name == "fusestep_element" for kernel in kernels)
    return kernels


def stack(kernel, folder):
    """Bytes of stack for each thread. Spills go there, and only the cubin shows them."""
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    text = subprocess.check_output([tool, "-res-usage", folder / "kernel.cubin"], text=True)
    return int(re.search(r"STACK:(\d+)", text)[1])


@pytest.mark.parametrize("name", fusestep.names())
@pytest.mark.halved
def test_every_optimizer_compiles_for_sm_90_with_vector_loads(name):
    for kernel in compiled(SM_90, name):
        assert kernel.name != "fusestep_element" or re.search(r"ld\.global\S*\.v4\.b32", kernel.asm["ptx"])


@pytest.mark.parametrize(("dtype", "weight_format", "state_format"), [(FP32, "nearest", "fp32"), *FORMATS])
def test_adamw_moves_128_bits_rounds_as_ieee_and_does_not_spill(dtype, weight_format, state_format, tmp_path):
    kernel = compiled(SM_90, "AdamW", dtype=dtype, weight_format=weight_format, state_format=state_format)[-1]
    ptx = kernel.asm["ptx"]
    assert re.search(r"^\s*ld\.global\S*\.v4\.b32", ptx, re.MULTILINE)  # with no predicate before it
    assert re.search(r"st\.global\S*\.v4\.b32", ptx)
    assert "div.rn.f32" in ptx and "sqrt.rn.f32" in ptx
    assert not re.search(r"\.local|\.ftz|\.approx|div\.full|fma\.|(add|sub|mul)\.f32", ptx)
    assert stack(kernel, tmp_path) == 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", dict(shape=(100, 65), state_format="int4")),
        ("AdamW", dict(dtype=BF16, **EXTRAS)),
        ("Lion", dict(gaps=True, dtype=BF16)),
        ("Lars", dict(shape=(9000,), dtype=FP64)),
        ("Adafactor", dict(shape=(600, 3, 3))),
    ],
)
def test_other_layouts_compile_for_sm_90(name, options):
    compiled(SM_90, name, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", dict(dtype=BF16, weight_format="master24", state_format="int4")),
        ("Adafactor", {}),
        ("Lars", {}),
        ("BertAdam", dict(gaps=True, schedule="warmup_cosine", t_total=10, warmup=0.1)),
    ],
)
def test_a_spread_compiles_for_gfx942(name, options):
    code = compiled(GFX942, name, **options)[-1].asm["amdgcn"]
    assert options.get("gaps") or re.search(r"_load_dwordx4 v", code)
    assert re.search(r"\.vgpr_spill_count:\s+0\b", code)


class Wavy(fusestep.Optimizer):
    @staticmethod
    def rule(w, g, state, h):
        def waves(x, y):
            return x % y + x // y + maths.floor(x) + maths.tanh(x) + maths.atan2(x, y)

        return waves(w, g) * waves(state.step, h.lr)


@pytest.mark.parametrize("target", [SM_90, GFX942], ids=["sm_90", "gfx942"])
def test_the_functions_that_no_optimizer_of_ours_needs_compile(target):
    compiled(target, functools.partial(Wavy, defaults={"lr": 0.1}))


@pytest.fixture(scope="module")
def instructions():
    return types.SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks/instructions.py"))


@pytest.mark.skipif(triton.__version__ != "3.9.0", reason="each version of Triton has its own counts")
@pytest.mark.parametrize(("case", "most"), [("master24 + int8", 70.1), ("stochastic + int4", 75)])
def test_block_formats_keep_to_their_instructions(case, most, instructions):
    count = instructions.count(case, 90)
    assert 40 < len(count.iteration) / count.elements <= most and not count.spilled
    assert sum(each.opcode == "MUFU.RSQ" for each in count.iteration) == count.elements  # one root for each


def test_a_norm_takes_one_fp64_instruction_an_element_where_those_are_slow(instructions):
    count = instructions.count("norm of bf16", 89)
    assert [x.opcode for x in count.iteration if instructions.uses_fp64(x.opcode)] == [
        "DFMA"
    ] * count.elements


def test_no_products_come_in_pairs_on_sm_100(instructions):
    """Triton 3.6's assembler would fuse a pair with the sum after it."""
    kernel = build(sources("AdamW")[-1], GPUTarget("cuda", 100, 32))
    assert "add.rn.f32x2" in kernel.asm["ptx"] and not re.search(r"mul\S*\.f32x2", kernel.asm["ptx"])
    assert "FFMA2" not in instructions.dump(kernel, "-sass")


def test_a_barrier_parts_loads_from_stores_of_the_same_buffer():
    """All threads load the step count, and one stores it. The interpreter has no threads to show a race."""
    for kernel in compiled(SM_90, "AdamW", dtype=BF16, weight_format="master24", state_format="int8"):
        text = kernel.asm["ttgir"].replace("st.global", "tt.store")  # the scales' stores are assembly
        events = re.findall(r"tt\.load|tt\.store|\.barrier", text)
        assert "tt.store" in events
        assert ("tt.load", "tt.store") not in itertools.pairwise(events)


def test_a_compiled_kernel_is_launched_with_its_grid_stream_and_arguments(monkeypatch):
    """Through Triton's own launch code, down to a stand-in for the driver."""
    launch = mock.Mock()
    utils = types.SimpleNamespace(
        load_binary=lambda *_: ("module", "function", 0, 0, 1024),
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
    )
    stand_in = types.SimpleNamespace(
        get_current_target=lambda: SM_90,
        get_current_device=lambda: 7,
        launcher_cls=lambda *_: launch,
        utils=utils,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", stand_in)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(compiler, "_loaded", compiler._loaded.__wrapped__)
    compiler.runner(sources("AdamW")[-1], 12, torch.device("cuda", 7))("a", "b", "c", "d", stream=34)
    args = launch.call_args.args
    assert (args[:5], args[-4:]) == ((12, 1, 1, 34, "function"), ("a", "b", "c", "d"))
