"""No phase of a run holds more than its start or its end, and one bounded piece.

The bytes are those that torch's allocator hands out, as its profiler records them.
"""

import contextlib
import gc
import itertools
import tempfile
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import build, raw, set_gradients, snapshot, train, weights
from torch.autograd.profiler import profile, record_function
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import fusestep
from fusestep.runtime.weights.chunks import Lazy, fill

pytestmark = [
    pytest.mark.usefixtures("small_pieces"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]
BF16, SHAPES = torch.bfloat16, [(128, 256)] * 6
ONE = 128 * 256 * 4  # the bytes of one weight in fp32, and of 16 chunks
CHUNKS = ONE // 2
NARROW = dict(weight_format="stochastic", state_format="int8")


class Usage(NamedTuple):
    before: int
    peak: int
    after: int

    @property
    def extra(self):
        return self.peak - max(self.before, self.after)


@contextlib.contextmanager
def measured():
    """Fills a list with the `Usage` of each `phase()` inside. Only what is made inside is counted."""
    usages = []
    gc.collect()
    with profile(profile_memory=True) as recorded:
        yield usages
    events = sorted(recorded.kineto_results.events(), key=lambda each: each.start_ns())
    changes = [(each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]"]
    for each in (each for each in events if each.name() == "phase"):
        before = sum(size for time, size in changes if time < each.start_ns())
        sizes = [size for time, size in changes if each.start_ns() <= time <= each.end_ns()]
        usages.append(Usage(before, max(itertools.accumulate(sizes, initial=before)), before + sum(sizes)))


def phase():
    return record_function("phase")


def trained(shapes=SHAPES, dtype=BF16, **options):
    params = weights(shapes, dtype)
    optimizer = build("AdamW", params, **options)
    train(optimizer, params, 1)
    return torch.nn.ParameterList(params), optimizer


def test_the_measure_sees_a_temporary():
    with measured() as usages:
        kept = torch.empty(1000, dtype=torch.uint8)
        with phase():
            torch.empty(500, dtype=torch.uint8)
    assert usages == [(len(kept), 1500, 1000)]


@pytest.mark.parametrize("formats", [{}, NARROW])
def test_creating_stepping_and_saving(formats, tmp_path):
    with measured() as usages:
        params = weights(SHAPES, BF16)
        set_gradients(params, 0)
        with phase():
            optimizer = build("AdamW", params, max_grad_norm=1.0, **formats)
            optimizer.step()
        with phase():
            optimizer.step()
        with phase():
            torch.save(optimizer.state_dict(), tmp_path / "file")
        with phase():
            saved = get_optimizer_state_dict(torch.nn.ParameterList(params), optimizer)
            dcp.save(saved, checkpoint_id=tmp_path / "folder")
    assert len(usages) == 4 and max(each.peak for each in usages) < usages[0].after + CHUNKS


def test_a_file_is_loaded_one_tensor_at_a_time(tmp_path):
    model, old = trained()
    torch.save(old.state_dict(), tmp_path / "file")
    with measured() as usages:
        optimizer = build("AdamW", model)
        with phase():
            optimizer.load_state_dict(torch.load(tmp_path / "file"))
        loaded = snapshot(optimizer)
        with phase():
            optimizer.step()
    assert loaded[1][0]["step"] == raw(torch.tensor(1.0, dtype=torch.float64))
    assert usages[0].extra < ONE + CHUNKS and usages[1].peak < usages[0].after + CHUNKS


@pytest.mark.parametrize(
    ("old", "new"), [({}, NARROW), (NARROW, {}), ({}, dict(weight_format="master24", state_format="int4"))]
)
def test_a_checkpoint_is_converted_in_chunks_to_the_same_bits(old, new, monkeypatch):
    shapes = [(128, 250), (65536 + 40,)]
    model, source = trained(shapes, **old)
    chunked, whole = (build("AdamW", model, **new) for _ in range(2))
    with measured() as usages, phase():
        chunked.load_state_dict(source.state_dict())
    monkeypatch.undo()
    whole.load_state_dict(source.state_dict())
    assert usages[0].extra < CHUNKS / 2 and snapshot(chunked) == snapshot(whole)


@pytest.mark.slow
@pytest.mark.parametrize("formats", [{}, NARROW])
def test_bitsandbytes_checkpoint_is_decoded_in_chunks(formats):
    bnb = pytest.importorskip("bitsandbytes")
    params = weights([(256, 250)])
    theirs = bnb.optim.AdamW8bit(params)
    train(theirs, params, 1)
    optimizer, saved = build("AdamW", params, **formats), theirs.state_dict()
    with measured() as usages, phase():
        optimizer.load_state_dict(saved)
    assert usages[0].extra < CHUNKS
    state = theirs.state[params[0]]
    wanted = bnb.functional.dequantize_blockwise(
        state["state1"], absmax=state["absmax1"], code=state["qmap1"], blocksize=256
    )
    limit = wanted.abs().max().item() / 200 if formats else 1e-7
    torch.testing.assert_close(optimizer.state[params[0]]["exp_avg"], wanted, rtol=0, atol=limit)


def test_a_rank_decodes_only_its_piece_of_such_a_checkpoint():
    whole = torch.arange(300.0 * 40).view(300, 40)
    piece = (
        Lazy((300, 40), whole.dtype, lambda start, stop: whole[start:stop]).narrow(0, 7, 200).narrow(1, 3, 30)
    )
    assert torch.equal(fill(torch.empty(piece.shape), piece), whole[7:207, 3:33])


@pytest.mark.parametrize("formats", [{}, NARROW])
def test_a_folder_is_read_one_weight_at_a_time(formats, tmp_path):
    model, old = trained()
    dcp.save({"optimizer": get_optimizer_state_dict(model, old)}, checkpoint_id=tmp_path)
    with measured() as usages:
        optimizer = build("AdamW", model, **formats)
        for _ in range(2):  # the second time it has state
            with phase():
                optimizer.load_distributed_checkpoint(model, tmp_path)
    expected = build("AdamW", model, **formats)
    expected.load_state_dict(old.state_dict())
    # A weight's state is 2.5, and torch reads each tensor into a copy. The whole state is 15.
    assert max(each.extra for each in usages) < 4 * ONE and snapshot(optimizer) == snapshot(expected)


def test_a_damaged_folder_changes_nothing(tmp_path):
    model, optimizer = trained()
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=tmp_path)
    (file,) = tmp_path.glob("*.distcp")
    file.write_bytes(file.read_bytes()[:-ONE])
    optimizer.step()
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="damaged"):
        optimizer.load_distributed_checkpoint(model, tmp_path)
    assert snapshot(optimizer) == before


def test_a_template_that_the_caller_keeps_is_no_second_copy(tmp_path):
    model, old = trained()
    dcp.save(get_optimizer_state_dict(model, old), checkpoint_id=tmp_path)
    with measured() as usages:
        new_model, optimizer = trained()
        optimizer.step()
        with phase():
            template = get_optimizer_state_dict(new_model, optimizer)
            dcp.load(template, checkpoint_id=tmp_path)
            set_optimizer_state_dict(new_model, optimizer, template)
            loaded = snapshot(optimizer)
            optimizer.step()
    # torch reads each tensor into a copy, and keeps that while it reads the next.
    assert usages[0].peak < usages[0].before + 2 * ONE + CHUNKS and loaded[1] == snapshot(old)[1]


@pytest.mark.parametrize(("old", "new"), [("fp32", "int8"), ("int8", "fp32")])
def test_a_new_format_in_mid_run_converts_one_weight_at_a_time(old, new):
    with measured() as usages:
        _, optimizer = trained(state_format=old)
        optimizer.param_groups[0]["state_format"] = new
        with phase():
            optimizer.step()
    assert usages[0].extra < 1.5 * ONE  # all int8 state is 3.2


def test_a_step_that_is_refused_after_converting_leaves_the_run_as_it_was():
    runs = [trained()[1] for _ in range(2)]
    for optimizer in runs:
        optimizer.param_groups[0].update(NARROW)
    runs[0].param_groups[0]["lr"] = float("nan")
    with pytest.raises(ValueError, match="lr"):
        runs[0].step()
    runs[0].param_groups[0]["lr"] = runs[1].param_groups[0]["lr"]
    for optimizer in runs:
        optimizer.step()
    assert snapshot(runs[0]) == snapshot(runs[1])


@pytest.mark.parametrize("formats", [{}, NARROW])
def test_decorate_casts_one_weight_at_a_time(formats):
    with measured() as usages:
        model = torch.nn.ParameterList(weights(SHAPES))
        optimizer = build("AdamW", model, **formats)
        with phase():
            fusestep.amp.decorate(model, optimizer)
    assert usages[0].extra < ONE + CHUNKS


def test_decorate_refuses_bad_state_before_it_casts_anything():
    model, optimizer = trained(dtype=torch.float32)
    optimizer.state[model[-1]]["exp_avg"] = torch.ones(3)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="exp_avg"):
        fusestep.amp.decorate(model, optimizer)
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16, torch.complex64])
def test_the_average_is_swapped_in_without_a_copy_in_memory_and_survives_an_edit(dtype):
    with measured() as usages:
        model, optimizer = trained([*SHAPES, (), (0, 2), (3000,)], dtype, ema_decay=0.5)
        model[1].data = model[1].data.T.contiguous().T
        before = snapshot(optimizer)
        with phase(), optimizer.ema_weights():
            shown = list(map(raw, model[2:]))
            for p in model:
                p.data.zero_()
    assert usages[0].extra < CHUNKS and snapshot(optimizer) == before
    assert shown == [raw(optimizer.state[p]["weight_ema"].to(dtype)) for p in model[2:]]


def test_without_room_for_its_file_the_average_is_not_swapped_in(monkeypatch, tmp_path):
    _, optimizer = trained(ema_decay=0.5)
    before = snapshot(optimizer)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(OSError), optimizer.ema_weights():
        pytest.fail("the block has run")
    assert snapshot(optimizer) == before
    optimizer.step()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("formats", [{}, NARROW])
def test_our_trainer_saves_and_resumes(formats, tmp_path, monkeypatch):
    import transformers

    from fusestep.compat.transformers import Trainer

    def trainer(model, optimizer):
        args = transformers.TrainingArguments(tmp_path, use_cpu=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
        return Trainer(model, args, optimizers=(optimizer, scheduler))

    model, old = trained()
    new = build("AdamW", model, **formats)
    monkeypatch.setattr(torch, "load", mock.Mock(wraps=torch.load))
    saving, resuming = trainer(model, old), trainer(model, new)
    with measured() as usages:
        with phase():
            saving.accelerator.prepare(old)
            saving._save_optimizer_and_scheduler(tmp_path)
        with phase():
            resuming._load_optimizer_and_scheduler(tmp_path)
    expected = build("AdamW", model, **formats)
    expected.load_state_dict(old.state_dict())
    # The profiler counts a mapped file as allocated.
    mapped = (tmp_path / "optimizer.pt").stat().st_size if torch.load.call_args_list[1].kwargs["mmap"] else 0
    assert usages[0].peak < CHUNKS and usages[1].extra - mapped < (CHUNKS if formats else ONE + CHUNKS)
    assert bool(mapped) == bool(formats)
    assert snapshot(new) == snapshot(expected)
