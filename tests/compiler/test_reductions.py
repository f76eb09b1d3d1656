"""Reductions that the runtime asks for, and no rule can spell."""

import pytest
import torch

from fusestep import backends
from fusestep.backends import reference
from fusestep.backends.batched import tiles
from fusestep.backends.samples import Samples
from fusestep.rule import ir, passes
from fusestep.rule.ir import Buffer, Level

CPU = torch.device("cpu")


def reduced(x, op):
    return ir.node("reduce", x, dtype="f64", level=Level.TENSOR, attr=op)


@pytest.mark.parametrize("op", ["sum", "max"])
@pytest.mark.parametrize("source", ["state", "a sum", "a constant"])
def test_a_reduction_over_no_axis_is_its_value(source, op, backend, monkeypatch):
    monkeypatch.setattr(tiles, "DEVICE_TILE", 4096)
    widest = reference.widest_float(CPU)
    weight, state = Buffer("weight", "", "f32", Level.ELEMENT), Buffer("state", "x", "f32", Level.TENSOR)
    total = reduced(ir.load(weight), "sum")
    x = {
        "state": ir.cast(ir.load(state), "f64"),
        "a sum": ir.node("neg", total),
        "a constant": ir.const(-2.5, "f64"),
    }[source]
    program = passes.split(((state, ir.load(state)),), (reduced(x, op), total))
    # Small jobs share a tile, and the large one has several. Neither may show in a result.
    samples = Samples(program, 0, [(1, 1, 70), (1, 1, 70), (1, 1, 3), (1, 1, 20_000)])
    memory = samples.memory(next(samples.contents()))
    for job in samples.jobs:
        for place, _ in (job.numbers, job.results):
            memory.tensors[place] = memory.tensors[place].to(widest)
    backends.prepare(backends.choose_validated(backend, samples.jobs, CPU), samples.jobs, CPU).run(
        memory, None
    )
    (result,) = (r.result for each in program.passes if each.level == Level.TENSOR for r in each.reductions)
    (summed,) = set(program.results) - {result}
    for job in samples.jobs:
        found, own, whole = (job.tensor(each, memory.tensors).item() for each in (result, state, summed))
        assert found == {"state": own, "a sum": -whole, "a constant": -2.5}[source]
