import contextlib
import itertools
import json
import multiprocessing
import os
import re
import time
import types
from functools import partial
from typing import get_args
from unittest import mock

import pytest
import torch
from helpers import build, snapshot, train, weights

import fusestep
from fusestep.backends import reference
from fusestep.cli import contenders, exercises, full, workers
from fusestep.cli.main import main
from fusestep.cli.workers import Check, Verdict
from fusestep.formats.state import STATE_FORMATS
from fusestep.formats.weights import WeightFormat
from fusestep.runtime.streaming import streaming_limit

CPU = torch.device("cpu")


@pytest.mark.slow
def test_check_passes_here(capsys):
    assert main(["check"]) == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report
    assert "cpu tensors use the llvm backend" in report


@pytest.mark.slow
def test_check_notices_a_wrong_update(capsys, monkeypatch):
    monkeypatch.setattr(fusestep.SGD, "rule", staticmethod(lambda w, g, state, h: w - h.lr * g))
    assert main(["check"]) == 1
    assert re.search(r"WRONG .*SGD", capsys.readouterr().out)


@pytest.mark.slow
def test_check_reports_an_exception_and_goes_on(capsys, monkeypatch):
    monkeypatch.setattr(fusestep.SGD, "step", mock.Mock(side_effect=OSError("no kernel")))
    assert main(["check"]) == 1
    assert re.search(r"(?s)FAILED [^\n]*SGD.*OSError: no kernel\nok .*AdamW", capsys.readouterr().out)


@pytest.mark.slow
def test_the_full_check_writes_its_report(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(full, "_PROCESSES", 1)  # each takes seconds to start
    path = tmp_path / "report.txt"
    only = "speed: AdamW, bf16 master24|against torch: SGD|graph: Lamb|^Lion, fp32|^Lars.*int4"
    arguments = ["--device", "cpu", "--parameters", "50000", "--only", only, "--report", str(path)]
    assert main(["check", "--full", *arguments]) == 0
    report = path.read_text()
    assert report in capsys.readouterr().out and torch.__version__ in report
    assert re.search(r"ok +speed: .*x as fast as torch AdamW fused; .*% of a copy's", report)
    assert re.search(r"skipped +CUDA graph: Lamb", report) and "4 ok, 1 skipped" in report


def test_the_full_check_has_every_optimizer_in_every_format():
    _, rest = full.plan(CPU, 50000, None)
    formats = {*get_args(WeightFormat), *STATE_FORMATS}
    for name in fusestep.names():
        assert formats <= {
            word for each in rest if each.name.startswith(f"{name}, ") for word in each.name.split()
        }


@pytest.mark.slow
def test_no_failure_stops_the_full_check(tmp_path, monkeypatch):
    path = tmp_path / "report.txt"
    reads = f"Verdict('ok' if 'status 7' in open({str(path)!r}).read() else 'LATE')"
    checks = [
        Check("crashes", partial(os._exit, 7)),
        Check("reads", partial(eval, reads, {"Verdict": Verdict})),
        Check("raises", partial(int, "no number")),
    ]
    monkeypatch.setattr(full, "_PROCESSES", 1)
    assert full.run([], checks, CPU, path) == 1
    report = path.read_text()
    assert re.search(r"(?s)CRASHED +crashes.*\nok +reads.*FAILED +raises.*ValueError", report)


def test_the_full_check_ends_when_its_time_is_up(monkeypatch):
    clock, others = itertools.count(step=0.1), set(multiprocessing.active_children())
    monkeypatch.setattr(workers, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    checks = [Check("hangs", partial(time.sleep, 1e6)), Check("late", partial(Verdict, "ok"))]
    assert [verdict.word for _, verdict in workers.run_all(checks, 1, 1.0)] == ["TIMEOUT", "NOT RUN"]
    assert set(multiprocessing.active_children()) <= others


def test_the_full_check_notices_a_wrong_kernel(monkeypatch):
    (check,) = full.plan(CPU, 50000, re.compile("^AdamW, fp32"))[1]
    monkeypatch.setitem(reference._OPS, "div", lambda x, y: x / y * 1.001)
    assert check.run().word == "WRONG"


@pytest.mark.parametrize("faulty", [False, True])
def test_the_checks_of_streams_and_graphs_with_a_simulated_gpu(faulty, monkeypatch):
    """The fault is a step that is lost: a replay that does nothing, or a kernel that ran too early."""
    step, captured = fusestep.AdamW.step, []

    @contextlib.contextmanager
    def capture(graph):
        with mock.patch.object(fusestep.AdamW, "step", lambda self: captured.append(self)):
            yield

    def stream(_):
        return mock.patch.object(fusestep.AdamW, "step", (lambda self: None) if faulty else step)

    graph = types.SimpleNamespace(replay=lambda: faulty or step(captured[0]))
    stand_ins = dict(CUDAGraph=lambda: graph, graph=capture, stream=stream)
    stand_ins |= dict.fromkeys(("Stream", "synchronize", "set_sync_debug_mode"), mock.Mock())
    for name, each in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, each)
    for check in (exercises._on_a_lagging_stream, exercises._in_a_graph):
        assert check("AdamW", {}, CPU).word == ("WRONG" if faulty else "ok")


@pytest.mark.parametrize("name", fusestep.names())
def test_the_full_check_moves_every_optimizers_weights(name):
    """A weight that stays where it is would make the comparison 0 / 0."""
    run = exercises._Run(name, {"backend": "reference"}, CPU, shapes=exercises._SHAPES)
    for moved, start in zip(run.trained(), run.start, strict=True):
        assert 1e-5 < (moved - start).abs().mean() < 1


@pytest.mark.parametrize(
    "arguments",
    [["--only", "AdamW"], ["--only", "nothing", "--full"], ["--report", "no/such/x", "--full"]],
)
def test_a_bad_argument_of_check_is_named_before_any_work(arguments, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(["check", *arguments])
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1] and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_demo_gives_the_loss_of_torch_in_less_memory(capsys):
    assert main(["demo", "--steps", "3"]) == 0
    rows = [line.split()[-4:] for line in capsys.readouterr().out.splitlines() if "AdamW" in line]
    losses, sizes = ([float(row[i]) for row in rows] for i in (0, 3))
    assert losses[0] < 5  # an untrained model has ln(256)
    assert losses[2] == pytest.approx(losses[0], abs=2e-4)
    assert losses[3] == pytest.approx(losses[0], rel=0.01)
    assert sizes[3] < 0.46 * sizes[0]


@pytest.mark.slow
def test_bench_writes_a_table_json_and_a_chart(capsys, tmp_path):
    files = ["--json", str(tmp_path / "out.json"), "--chart", str(tmp_path / "out.svg")]
    assert (
        main(["bench", "--parameters", "50000", "--rounds", "1", "--only", "^AdamW$|lamb|int4", *files]) == 0
    )
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [each["case"] for each in results] == ["AdamW", "AdamW, bf16 stochastic + int4", "Lamb"]
    assert results[0]["ours"]["bytes_per_parameter"] == pytest.approx(16, abs=0.01)
    assert "timm Lamb" in capsys.readouterr().out
    assert "timm Lamb" in (tmp_path / "out.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["formats", "growth", "awkward", "low-rank"])
def test_the_other_suites_run(suite, capsys):
    cases = {"formats": "^SGD, fp32", "growth": "AdamW, more parameters", "awkward": "SGD, sparse rows"}
    only = cases.get(suite, "whole model")
    assert main(["bench", "--suite", suite, "--parameters", "50000", "--rounds", "1", "--only", only]) == 0
    assert only.lstrip("^") in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [
        ["--only", "nothing"],
        ["--only", "("],
        ["--rounds", "0"],
        ["--json", "no/such/x"],
        ["--chart", "x.txt"],
    ],
)
def test_a_bad_argument_is_named_before_any_work(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_model_is_as_large_as_it_says():
    sizes = [torch.Size(shape).numel() for shape in contenders.Setting(torch.device("cpu")).model]
    assert 50e6 <= sum(sizes) < 58e6


@pytest.mark.parametrize(
    ("name", "options", "passes"),
    [
        ("AdamW", dict(state_format="int4"), 1),
        ("AdamW", dict(max_grad_norm=1.0, caution=True), 3),
        ("Prodigy", {}, 2),
        ("CAME", dict(state_format="int8"), 4),
        ("Lamb", dict(state_format="int4"), 3),
    ],
)
def test_the_streaming_limit_has_the_steps_passes_and_changes_nothing(name, options, passes):
    params = weights([(70, 70), (5,)], torch.bfloat16)
    optimizer = build(name, params, **options)
    train(optimizer, params, 2)
    before = snapshot(optimizer)
    limits = [streaming_limit(optimizer, every_pass) for every_pass in (False, True)]
    for limit in limits:
        limit.step()
    assert [limit.passes for limit in limits] == [1, passes] and snapshot(optimizer) == before


@pytest.mark.parametrize(("dtype", "state_format"), [(torch.float32, "fp32"), (torch.bfloat16, "int8")])
def test_the_streaming_loop_reads_the_gradient_and_writes_every_large_tensor(dtype, state_format):
    (p,) = weights([(70, 96)], dtype)
    optimizer = build("AdamW", [p], state_format=state_format)
    train(optimizer, [p], 1)
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}
    large = {key: x for key, x in {"weight": p, **optimizer.state[p]}.items() if x.ndim}
    bits = {key: x.detach().view(integers[x.itemsize]) for key, x in large.items()}
    before = {key: x.clone() for key, x in bits.items()}
    odd = p.grad.view(integers[dtype.itemsize]) & 1
    streaming_limit(optimizer, mask=1).step()
    assert len(bits) == (3 if dtype == torch.float32 else 6) and 0.4 < odd.float().mean() < 0.6
    for key, x in bits.items():
        assert ((x ^ before[key]) == (1 if key.endswith("scale") else odd)).all(), key
