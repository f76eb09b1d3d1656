"""The comparison of platforms reaches every kind of kernel, and can fail."""

from unittest import mock

import bits
import pytest
import torch

from fusestep.backends.llvm import launch, pool, render, sort
from fusestep.rule.ir import Level


@pytest.fixture
def record(tmp_path, monkeypatch, threads):
    """The path of what two of the cases give here."""
    names = ["bfloat16 master32, fp32 state", "products in fp32"]
    monkeypatch.setattr(bits, "CASES", {name: bits.CASES[name] for name in names})
    bits.main(["write", path := str(tmp_path / "bits.pt")])
    return path


def test_a_platform_agrees_with_itself(record, capsys):
    assert bits.main(["compare", record]) == 0
    assert "2 of 2 cases agree" in capsys.readouterr().out


def test_one_bit_of_any_tensor_fails_the_comparison(record, capsys):
    case = "bfloat16 master32, fp32 state"
    platform, results = torch.load(record)
    assert {"weight 0", "exp_avg 0", "exp_avg_sq 1", "step 1"} < results[case].keys()
    for name, x in results[case].items():
        bits.as_bytes(x)[-1, 0] ^= 1
        torch.save((platform, results), record)
        bits.as_bytes(x)[-1, 0] ^= 1
        assert bits.main(["compare", record]) == 1
        assert f"{case}: 1 of {x.numel()} entries of {name} differ\n" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_product_beyond_its_tolerance_fails_the_comparison(factor, record, capsys):
    platform, results = torch.load(record)
    results["products in fp32"]["movement 0"] *= factor
    torch.save((platform, results), record)
    assert bits.main(["compare", record]) == 1
    assert "movement 0 is off by" in capsys.readouterr().out


def test_a_fallback_fails_the_comparison(record, monkeypatch):
    monkeypatch.setattr(pool._torch, "c_function", lambda name: None)
    monkeypatch.setattr(pool._torch, "openmp_function", lambda name: None)
    monkeypatch.setattr(pool, "_on_threads", pool._on_threads.__wrapped__)
    with pytest.raises(UserWarning, match="several threads"):
        bits.main(["compare", record])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Most of")
def test_the_cases_reach_every_kind_of_kernel(monkeypatch):
    monkeypatch.setattr(launch, "_work", mock.Mock(wraps=launch._work))
    monkeypatch.setattr(sort, "sort", mock.Mock(wraps=sort.sort))
    for name, case in bits.CASES.items():
        assert all(x.isfinite().all() for x in bits.run(case).values()), name
    programs, _, variants, _ = zip(*(call.args for call in launch._work.call_args_list), strict=True)
    passes = [(program, each) for program in programs for each in program.passes]
    reductions = [x for _, each in passes for x in each.reductions]

    renderers = {render._renderer(*each) for each in passes}
    assert renderers == {render.Rows, render.Strips, render.TinyMatrices}
    assert {x.result.level for x in reductions} >= {Level.TENSOR, Level.MATRIX, Level.ROW, Level.COLUMN}
    assert {x.op for x in reductions} == {"sum", "max"}
    assert {program.lanes for program in programs} == {Level.TENSOR, Level.BATCH_AXIS, Level.ROW_AXIS}
    for feature in ("global_sums", "stops", "picks"):
        assert any(getattr(program, feature) for program in programs), feature
    assert any(variant.short_rows for variant in variants)
    assert {bool(variant.line) for variant in variants if variant.reordered} == {False, True}
    assert sort.sort.called
