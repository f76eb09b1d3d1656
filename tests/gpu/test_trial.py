"""No kernel touches a user's tensors before its trial, and a right one always passes it."""

import collections
import dataclasses
import errno
import functools
import itertools
import math
import random
import re
import warnings
from unittest import mock

import pytest
import torch
import triton
from helpers import build, raw, snapshot, train, weights
from random_rules import optimizer_class, random_rule
from triton_runs import BF16, EXTRAS, FORMATS, FP32, FP64, jobs_of, trained

import fusestep
from fusestep import backends, rule
from fusestep.backends import reference, trial
from fusestep.backends.samples import Samples
from fusestep.backends.triton import compiler, launch, schedule, trial_cache, validation
from fusestep.backends.triton.tiling import kind_of
from fusestep.rule import Value, ir
from fusestep.rule.lowering import lowered

CPU = torch.device("cpu")
SHAPES = [(37,)]


@pytest.fixture
def device(device_with_trials, monkeypatch, tmp_path):
    """A device that nothing has been tried on, and where "auto" picks Triton."""
    monkeypatch.setattr(compiler, "cache_folder", lambda: str(tmp_path))
    monkeypatch.setattr(validation, "_validated", collections.defaultdict(set))
    monkeypatch.setattr(backends, "_failures", {})
    monkeypatch.setitem(backends._COMPILED, device_with_trials, "triton")
    monkeypatch.setattr(schedule, "sources_of", schedule.sources_of.__wrapped__)
    monkeypatch.setattr(validation, "sources_of", schedule.sources_of)
    return device_with_trials


@pytest.fixture
def trials(monkeypatch):
    monkeypatch.setattr(validation, "trial", mock.Mock(wraps=validation.trial))
    return validation.trial


def plant(monkeypatch, pattern, replacement, maker="render"):
    """Makes kernels wrong, by an edit of their text."""
    right = getattr(schedule, maker)

    def wrong(*args):
        source = right(*args)
        return dataclasses.replace(source, text=re.sub(pattern, replacement, source.text))

    monkeypatch.setattr(schedule, maker, wrong)


def plant_a_wrong_sign(monkeypatch):
    plant(monkeypatch, r"(= v\d+) - (v\d+)\n", r"\1 + \2\n")


def in_a_new_process():
    validation._validated.clear()


def test_auto_warns_once_and_steps_with_torch_operations(device, monkeypatch):
    plant_a_wrong_sign(monkeypatch)
    with pytest.warns(RuntimeWarning, match=r'entries of .* wrong.*backend="torch"') as caught:
        first, second = (trained(name, SHAPES, device, "auto") for name in ("SGD", "AdamW"))
    assert len(caught) == 1
    for name, optimizer in (("SGD", first), ("AdamW", second)):
        assert snapshot(optimizer) == snapshot(trained(name, SHAPES, device, "torch"))
        assert re.search(r"(?s)torch on .*because Triton's kernels failed.* wrong", optimizer.explain())
    assert backends.choose("auto", torch.device(device))[0] == "torch"


def test_triton_raises_at_every_step_and_nothing_moves(device, monkeypatch, tmp_path):
    plant_a_wrong_sign(monkeypatch)
    params = weights(SHAPES, device=device)
    optimizer = build("SGD", params, backend="triton")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r'backend="triton" cannot be used.*entries of .* wrong'):
            train(optimizer, params, 1)
    assert raw(params[0]) == raw(weights(SHAPES)[0]) and not any(optimizer.state.values())
    assert not list(tmp_path.rglob("*/*"))


@pytest.mark.parametrize(
    ("name", "shape", "options", "fault", "message"),
    [
        ("SGD", (37,), {}, (r"tl.load\(skip\) == 0", "tl.load(skip) >= 0"), "to be skipped"),
        ("SGD", (37,), {}, (r"(tl.store\(.*), mask=\w+\)", r"\1)"), "outside its results"),
        ("SGD", (37,), {}, (r"(tl.store\(.*, mask=\w+)\)", r"\1 & False)"), "wrong"),  # the edge
        ("Lars", (37,), {}, (r"part < parts", "part < 1", "combine"), "result"),
        # One bit of the rounding's noise.
        ("Lion", (128, 32), dict(state_format="bf16"), (r">> 16\) & 65535", ">> 16) & 65407"), "exp_avg"),
    ],
)
@pytest.mark.slow
def test_the_trial_finds_small_faults(name, shape, options, fault, message, device, monkeypatch):
    plant(monkeypatch, *fault)
    with pytest.raises(RuntimeError, match=f"WrongResult.*{message}"):
        trained(name, [shape], device, **options)


@pytest.mark.slow
def test_the_trial_covers_the_sums_over_an_optimizer(device, monkeypatch):
    plant(monkeypatch, r"part < parts", "part < 1", "combine")
    with pytest.raises(RuntimeError, match=r"WrongResult.*result"):
        trained("Prodigy", SHAPES, device)


@pytest.mark.parametrize("remembered", [False, True])
def test_a_missing_compiler_is_named(remembered, device, monkeypatch):
    if remembered:
        trained("SGD", SHAPES, device)
        in_a_new_process()
    monkeypatch.setattr(launch, "runner", mock.Mock(side_effect=RuntimeError("Failed to find C compiler.")))
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler"):
        optimizer = trained("SGD", SHAPES, device, "auto")
    assert snapshot(optimizer) == snapshot(trained("SGD", SHAPES, device, "torch"))


def test_a_launch_that_fails_is_named(device, monkeypatch):
    monkeypatch.setattr(launch, "runner", lambda *_: mock.Mock(side_effect=RuntimeError("no kernel image")))
    with pytest.warns(RuntimeWarning, match="no kernel image"):
        trained("SGD", SHAPES, device, "auto")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_other_troubles_are_not_held_against_the_kernels(error, device, monkeypatch):
    monkeypatch.setattr(validation, "trial", mock.Mock(side_effect=error))
    with pytest.raises(error):
        trained("SGD", SHAPES, device, "auto")
    assert backends.choose("auto", torch.device(device)) == ("triton", None)


@pytest.mark.parametrize(
    "error",
    [
        # As the `driver.c` of Triton's two backends words them.
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("Triton Error [HIP]:  Code: 2, Messsage: out of memory"),
        RuntimeError("Triton Error [HIP]:  Code: 2, Messsage: hipErrorOutOfMemory"),
        RuntimeError("CUDA error: out of memory"),  # torch, outside its allocator
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        OSError(errno.ENOMEM, "Cannot allocate memory"),  # on starting the assembler
    ],
)
@pytest.mark.parametrize(("backend", "remembered"), [("auto", False), ("auto", True), ("triton", False)])
@pytest.mark.filterwarnings("error::RuntimeWarning:fusestep")
def test_a_kernel_that_finds_no_memory_is_loaded_at_the_next_step(
    error, backend, remembered, device, trials, monkeypatch
):
    trials.side_effect = lambda launcher, samples, device: launcher(samples.jobs, device)  # only loads them
    if remembered:
        trained("SGD", SHAPES, device, steps=1)
        in_a_new_process()
    params = weights(SHAPES, device=device)
    optimizer = build("SGD", params, backend=backend)
    with monkeypatch.context() as patch:
        patch.setattr(launch, "runner", mock.Mock(side_effect=error))
        with pytest.raises(torch.OutOfMemoryError, match=re.escape(str(error))):
            train(optimizer, params, 1)
    assert raw(params[0]) == raw(weights(SHAPES)[0]) and not any(optimizer.state.values())
    train(optimizer, params, 1)
    assert "triton on" in optimizer.explain()
    assert snapshot(optimizer) == snapshot(trained("SGD", SHAPES, device, steps=1))


def test_a_kernel_that_is_too_large_for_the_device_is_not_tried_again(device, monkeypatch):
    error = triton.runtime.errors.OutOfResources(300_000, 232_448, "shared memory")
    monkeypatch.setattr(launch, "runner", mock.Mock(side_effect=error))
    with pytest.warns(RuntimeWarning, match="shared memory"):
        trained("SGD", SHAPES, device, "auto")
    assert backends.choose("auto", torch.device(device))[0] == "torch"


def test_a_capture_is_not_held_against_the_kernels(device, monkeypatch):
    monkeypatch.setattr(launch, "capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="before the capture"):
        trained("SGD", SHAPES, device, "auto")
    assert backends.choose("auto", torch.device(device)) == ("triton", None)


def test_a_pass_is_remembered_by_device_triton_and_text(device, trials, monkeypatch):
    trials.return_value = None
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(trial_cache, "_hardware", lambda device: "another card, or driver"),
        lambda: monkeypatch.setattr(triton, "__version__", "9"),
        lambda: plant(monkeypatch, r"\Z", "\n"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            in_a_new_process()
            trained("SGD", SHAPES, device, steps=1)
        assert trials.call_count == count


def test_the_record_of_a_gpu_names_its_model_and_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(trial_cache, "_DRIVER_FILES", [tmp_path / "version", tmp_path / "absent"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.version, "cuda", None)  # or it would ask a real driver too
    paths = set()
    for model, driver in itertools.product(("H100", "H200"), ("570.1", "570.2")):
        monkeypatch.setattr(torch.cuda, "get_device_name", mock.Mock(return_value=model))
        (tmp_path / "version").write_text(driver)
        paths.add(trial_cache._path([], torch.device("cuda")))
    assert len(paths) == 4


@pytest.mark.parametrize("damage", ["a file for the folder", "a folder for the record", "a full disk"])
def test_a_cache_that_does_not_work_costs_only_another_trial(damage, device, trials, monkeypatch, tmp_path):
    trials.return_value = None
    trained("SGD", SHAPES, device, steps=1)
    (record,) = tmp_path.rglob("*/*")
    record.unlink()
    if damage == "a folder for the record":
        record.mkdir()
    elif damage == "a full disk":
        monkeypatch.setattr(type(record), "touch", mock.Mock(side_effect=OSError("No space left")))
    else:
        record.parent.rmdir()
        record.parent.write_bytes(b"\xff")
    in_a_new_process()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            assert "triton on" in trained("SGD", SHAPES, device, "auto", steps=1).explain()
    assert trials.call_count == 2


def test_a_trial_leaves_the_generator_alone_whatever_torchs_defaults(device, trials):
    params = weights(SHAPES, device=device)
    jobs, before = jobs_of("SGD", weights(SHAPES)), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(device), torch.device("meta"):
        assert validation.validate(jobs, params[0].device) is None
    assert trials.called and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["Lamb", "Adafactor", "AdamP"])
def test_a_trial_runs_every_kernel_that_the_weights_get(name, device, trials):
    trials.return_value = None
    for shape in [(3,), (50_000,), (2, 9000), (3000, 130), (3000, 5), (40, 20, 300), (900, 3, 3), (0, 5)]:
        in_a_new_process()
        jobs = jobs_of(name, [torch.empty(shape)])
        assert validation.validate(jobs, torch.device(device)) is None
        tried = [call.args[1].jobs for call in trials.call_args_list]
        ran = {grid.source for each in tried for grid in schedule.Schedule(each).grids}
        assert {grid.source for grid in schedule.Schedule(jobs).grids} <= ran, shape
    assert max(math.prod(job.extents) for each in tried for job in each) < 150_000


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("AdamW", (128, 32), BF16, dict(weight_format="master24", state_format="int8")),
        ("Adafactor", (5, 3, 3), FP32, {}),
        ("Muon", (9, 9), FP32, {}),
        ("Prodigy", (37,), FP32, {}),
    ],
)
@pytest.mark.slow
def test_right_kernels_pass(name, shape, dtype, options, device, trials):
    trained(name, [shape], device, dtype=dtype, steps=1, **options)
    assert trials.called


@pytest.mark.parametrize("reaches_the_host", [True, False])
def test_offloaded_state_gets_a_trial_of_its_own(reaches_the_host, device, trials, monkeypatch):
    jobs, where = jobs_of("SGD", weights(SHAPES)), weights(SHAPES, device=device)[0].device
    assert validation.validate(jobs, where) is None
    if device == "cpu":
        monkeypatch.setattr(trial, "pinned_empty", lambda count, dtype: torch.empty(count, dtype=dtype))
    if not reaches_the_host:  # its writes go to a copy
        memory = Samples.memory
        monkeypatch.setattr(
            Samples,
            "memory",
            lambda self, content, skip=None, host=None: memory(
                self, content, skip, None if host is None else host.to(where, copy=True)
            ),
        )
    failure = validation.validate([job._replace(offloaded=True) for job in jobs], where)
    assert trials.call_count == 2
    assert failure is None if reaches_the_host else "momentum_buffer wrong" in str(failure)


def test_right_kernels_pass_with_strides(device, trials):
    trained("Lion", [(3, 5, 7)], device, steps=1, place=lambda x: x.new_zeros(4, 6, 8)[1:, 1:, 1:])
    assert trials.call_args.args[1].jobs[0].ndim == 3


def try_on(backend, jobs):
    """The trial of a backend on the CPU, with small samples."""
    for kind in set(map(kind_of, jobs)):
        extents = [(1, 1, 300), (1, 1, 7)] if kind.shape_class == "line" else [(2, 5, 70), (1, 3, 7)]
        trial.trial(backend, Samples(kind.program, kind.ndim, extents), CPU)


def slightly_larger(x):
    return ir.node("mul", x, ir.const(1 + 2 * torch.finfo(FP32 if x.dtype == "f32" else FP64).eps, x.dtype))


def as_on_a_gpu(x):
    """An operation with every difference that the IR allows. Triton's interpreter shows none of them."""
    if x.op in ("exp", "log", "cos", "tanh", "atan2", "pow"):
        return slightly_larger(x)
    if x.op not in ("cast", "bitcast") or x.dtype != "i32" or x.args[0].dtype[0] != "f":
        return x
    real, usual = Value(x.args[0], x.args[0].dtype), Value(x)
    if x.op == "bitcast":
        return rule.where(real != real, 0x7FFF_FFFF, usual)._node
    saturated = rule.where(real >= 2**31, 2**31 - 1, rule.where(real < -(2**31), -(2**31), usual))
    return rule.where(real != real, 0, saturated)._node


def other_processor(jobs, device):
    """The reference backend, with a GPU's NaN, conversions, maths library and order of sums."""

    def changed(pass_):
        pass_ = lowered(pass_).rewritten(as_on_a_gpu)
        sums = (slightly_larger(each.value) for each in pass_.reductions)
        return pass_.with_roots([*(value for _, value in pass_.stores), *sums])

    program = jobs[0].program.with_passes(map(changed, jobs[0].program.passes))
    return reference.Launcher([job._replace(program=program) for job in jobs], device)


class Idle(reference.Launcher):
    """The reference backend, but it leaves the first weight as it was."""

    def __init__(self, jobs, device):
        super().__init__(jobs, device)
        self.job = jobs[0]

    def run(self, memory, phase):
        job = self.job
        (weight,) = (job.tensor(x, memory.tensors) for x in job.program.tensors if x.role == "weight")
        before = weight.clone()
        super().run(memory, phase)
        weight.copy_(before)


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize(("name", "extras"), [*((name, {}) for name in fusestep.names()), ("AdamW", EXTRAS)])
@pytest.mark.slow
@pytest.mark.halved
def test_no_false_alarm_and_no_blind_spot_in_any_format(name, extras, half):
    formats = [(FP32, "nearest", "fp32"), (FP64, "nearest", "fp32"), *FORMATS]
    for dtype, weight_format, state_format in formats[half::2]:
        options = dict(weight_format=weight_format, state_format=state_format)
        jobs = jobs_of(name, weights([(64, 64)], dtype), **options, **extras)
        try_on(other_processor, jobs)
        if dtype == FP32 or state_format == "int8":
            with pytest.raises(trial.WrongResult, match="of weight wrong"):
                try_on(Idle, [job for job in jobs if any(x.role == "weight" for x in job.program.written)])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_no_false_alarm_for_random_rules(seed):
    dtype, weight_format, state_format = FORMATS[seed]
    make = functools.partial(
        optimizer_class(random_rule(random.Random(seed)), "stack"), defaults={"beta": 0.7}
    )
    options = dict(weight_format=weight_format, state_format=state_format)
    try_on(other_processor, jobs_of(make, weights([(64, 64)], dtype), **options))


@pytest.mark.parametrize(("dtype", "weight_format", "state_format"), FORMATS)
@pytest.mark.slow
def test_no_false_alarm_where_made_up_values_give_nan(dtype, weight_format, state_format):
    class Roots(fusestep.Optimizer):
        slots = {"m": rule.Slot("signed")}

        @staticmethod
        def rule(w, g, state, h):
            state.m = state.m + rule.sqrt(g)
            return w - state.m

    options = dict(weight_format=weight_format, state_format=state_format)
    make = functools.partial(Roots, defaults={})
    try_on(other_processor, jobs_of(make, weights([(64, 64)], dtype), **options))
