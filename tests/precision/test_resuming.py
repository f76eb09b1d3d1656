"""What a resume keeps: all that a folder holds, the weights' low bits, and the caller's checkpoint."""

import copy
import json
import sys

import optimi
import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import build, raw, snapshot, train, weights
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import fusestep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SHAPES = [(70, 67), (5,)]
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)
WHOLE = StateDictOptions(full_state_dict=True)


def run(dtype=torch.bfloat16, seed=0, name="AdamW", **options):
    model = nn.ParameterList(weights(SHAPES, dtype, seed))
    return model, build(name, model.parameters(), **options)


def go_on(model, optimizer, steps=2, first=0):
    train(optimizer, [p for p in model if p.requires_grad], steps, first)
    optimizer.zero_grad()
    return snapshot(optimizer), [{**group, "params": None} for group in optimizer.param_groups]


def through_a_folder(options):
    def resume(source, target, path):
        dcp.save({"optimizer": get_optimizer_state_dict(*source, options=options)}, checkpoint_id=path)
        saved = {"optimizer": get_optimizer_state_dict(*target, options=options)}
        dcp.load(saved, checkpoint_id=path)
        set_optimizer_state_dict(*target, saved["optimizer"], options=options)

    return resume


def as_a_stateful(source, target, path):
    dcp.save({"optimizer": source[1]}, checkpoint_id=path)
    dcp.load({"optimizer": target[1]}, checkpoint_id=path)


def by_our_call(source, target, path):
    dcp.save({"optimizer": get_optimizer_state_dict(*source)}, checkpoint_id=path)
    target[1].load_distributed_checkpoint(target[0], path)


def in_memory(options):
    def resume(source, target, path):
        set_optimizer_state_dict(*target, get_optimizer_state_dict(*source, options=options), options=options)

    return resume


WAYS = {
    "folder": through_a_folder(None),
    "flattened folder": through_a_folder(FLAT),
    "folder of whole tensors": through_a_folder(WHOLE),
    "stateful": as_a_stateful,
    "our call": by_our_call,
    "whole": in_memory(WHOLE),
    "flattened": in_memory(FLAT),
}
# The options of the run that is saved, and of the one that resumes it.
CHANGES = {
    "nothing": (dict(ema_decay=0.5, state_format="int8"),) * 2,
    "flags": (dict(caution=True, amsgrad=True), {}),
    "no flag": ({}, dict(caution=True, amsgrad=True)),
    "a new average": ({}, dict(ema_decay=0.5)),
    "formats": (dict(state_format="int8", weight_format="master24"), dict(state_format="int4")),
}


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(  # torch's unflattening raises for an option that only the new optimizer has
    ("way", "change"), [(x, y) for x in WAYS for y in CHANGES if (x, y) != ("flattened", "no flag")]
)
def test_distributed_checkpoint_resumes_as_load_state_dict_does(way, change, frozen, tmp_path):
    if way == "flattened" and change in ("a new average", "formats") and torch.__version__ < "2.10":
        pytest.skip("this torch's unflattening raises for state that only the new optimizer has")
    old, new = CHANGES[change]
    source, target, expected = run(**old), run(**new), run(**new)
    torch.optim.lr_scheduler.ConstantLR(source[1], 0.5)
    go_on(*source)
    for model, _ in (source, target, expected):
        model.load_state_dict(source[0].state_dict())
        model[0].requires_grad_(not frozen)
    expected[1].load_state_dict(source[1].state_dict())
    WAYS[way](source, target, tmp_path)
    assert target[1].param_groups[0]["initial_lr"] == 0.01 and target[1].state[target[0][0]]["step"] == 2
    for model, _ in (target, expected):
        model.requires_grad_(True)
    ours, theirs = go_on(*target, first=2), go_on(*expected, first=2)
    assert ours[0] == theirs[0] and json.dumps(ours[1], sort_keys=True) == json.dumps(
        theirs[1], sort_keys=True
    )


@pytest.mark.parametrize("way", WAYS)
def test_every_way_tells_of_an_average_that_is_not_loaded(way, tmp_path):
    source, target = run(ema_decay=0.5), run()
    go_on(*source)
    with pytest.warns(UserWarning, match="pass ema_decay"):
        WAYS[way](source, target, tmp_path)
    assert "weight_ema" not in target[1].state[target[0][0]]


@pytest.mark.parametrize("way", ["folder", "flattened folder"])
def test_plain_dcp_load_takes_the_peers_folder_and_refuses_anothers(way, tmp_path):
    model = nn.ParameterList(weights(SHAPES))
    theirs = torch.optim.AdamW(model.parameters(), lr=0.5)
    go_on(model, theirs)
    target, expected = (run(torch.float32, state_format="int8") for _ in range(2))
    expected[1].load_state_dict(theirs.state_dict())
    WAYS[way]((model, theirs), target, tmp_path / "ours")
    assert go_on(*target) == go_on(*expected)
    with pytest.raises(ValueError, match="another optimizer's"):
        WAYS[way]((model, theirs), run(torch.float32, name="Lamb"), tmp_path / "other")


def test_an_option_that_the_program_takes_out_of_the_template_is_not_loaded(tmp_path):
    source, target = run(lr=0.5), run(lr=0.25)
    dcp.save({"optimizer": get_optimizer_state_dict(*source)}, checkpoint_id=tmp_path)
    saved = {"optimizer": get_optimizer_state_dict(*target)}
    del saved["optimizer"]["param_groups"][0]["lr"]
    dcp.load(saved, checkpoint_id=tmp_path)
    set_optimizer_state_dict(*target, saved["optimizer"])
    assert target[1].param_groups[0]["lr"] == 0.25


def test_an_outermost_flattened_template_that_lacks_keys_is_refused(tmp_path):
    source, target = run(ema_decay=0.5), run(ema_decay=0.5)
    go_on(*source)
    dcp.save(get_optimizer_state_dict(*source, options=FLAT), checkpoint_id=tmp_path)
    target[0][0].requires_grad_(False)
    with pytest.raises(dcp.CheckpointException, match="load_distributed_checkpoint"):
        dcp.load(get_optimizer_state_dict(*target, options=FLAT), checkpoint_id=tmp_path)
    target[1].load_distributed_checkpoint(target[0], tmp_path, key="")
    assert snapshot(target[1])[1] == snapshot(source[1])[1]


def test_no_checkpoint_is_written_while_the_model_holds_the_average():
    model, optimizer = run(ema_decay=0.5)
    go_on(model, optimizer)
    with optimizer.ema_weights():
        for save in (
            optimizer.state_dict,
            optimizer.torch_state_dict,
            lambda: get_state_dict(model, optimizer),
        ):
            with pytest.raises(RuntimeError, match=r"state_dict\(\) cannot run inside ema_weights"):
                save()


# Low bits.


def masters(model, optimizer):
    return [optimizer.master_weight(p) for p in model]


def load(target, model_state, state, model_first):
    if model_first:
        target[0].load_state_dict(model_state)
    target[1].load_state_dict(state)
    target[0].load_state_dict(model_state)


@pytest.mark.parametrize("model_first", [False, True])
@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
@pytest.mark.parametrize("weight_format", ["master32", "master24"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_wide_weights_go_on_from_the_masters(dtype, weight_format, wide, model_first):
    source, target, expected = run(dtype, weight_format=weight_format), run(wide, 1), run(wide, 1)
    go_on(*source)
    go_on(*target)  # its step is planned already
    load(expected, fusestep.master_state_dict(*source), source[1].torch_state_dict(), True)
    load(target, source[0].state_dict(), source[1].state_dict(), model_first)
    assert not torch.equal(target[0][0], expected[0][0])
    assert all(map(torch.equal, masters(*target), expected[0]))
    assert go_on(*target, first=2)[0] == go_on(*expected, first=2)[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masters_that_were_loaded_do_not_get_their_low_bits_twice(dtype):
    source, target, expected = run(dtype), run(torch.float32, 1), run(torch.float32, 1)
    go_on(*source)
    load(expected, fusestep.master_state_dict(*source), source[1].torch_state_dict(), True)
    load(target, fusestep.master_state_dict(*source), source[1].state_dict(), False)
    assert go_on(*target, first=2)[0] == go_on(*expected, first=2)[0]


def test_low_bits_outlast_set_state_dict_a_second_save_and_decorate():
    source, between, target = run(), run(torch.float32, 1), run(torch.float32, 2)
    go_on(*source)
    model_state, state = get_state_dict(*source)
    set_state_dict(*between, model_state_dict=model_state, optim_state_dict=state)
    load(target, between[0].state_dict(), between[1].state_dict(), True)
    assert go_on(*fusestep.amp.decorate(*target), first=2)[0] == go_on(*source, first=2)[0]


@pytest.mark.parametrize("model_first", [False, True])
@pytest.mark.parametrize(
    ("dtype", "into", "weight_format", "bits"),
    [
        (torch.bfloat16, torch.bfloat16, "master32", 23),
        (torch.bfloat16, torch.bfloat16, "master24", 15),
        (torch.bfloat16, torch.float32, "master32", 23),
        (torch.float16, torch.float16, "master32", 22),
    ],
)
def test_kahan_sums_become_low_bits(dtype, into, weight_format, bits, model_first):
    model = nn.ParameterList(weights(SHAPES, dtype))
    theirs = optimi.StableAdamW(model.parameters(), lr=1e-4, weight_decay=0, eps=1e-2, triton=False)
    go_on(model, theirs, 3)
    exact = [p.double() + theirs.state[p]["kahan_comp"].double() for p in model]
    target = run(into, 1, "StableAdamW", weight_format=weight_format)
    load(target, model.state_dict(), theirs.state_dict(), model_first)
    for _ in range(2):  # before and after a step that moves nothing
        for master, x, p in zip(masters(*target), exact, model, strict=True):
            assert (master - x).abs().sum() < 2**-bits * x.abs().sum() < (p - x).abs().sum() / 4
        target[1].param_groups[0]["lr"] = 0.0
        go_on(*target, 1)
    assert "weight_compensation" not in target[1].state[target[0][0]]


def test_low_bits_become_kahan_sums():
    model, optimizer = run(name="StableAdamW")
    go_on(model, optimizer)
    theirs = optimi.StableAdamW(model.parameters(), lr=1e-2, triton=False)
    theirs.load_state_dict(optimizer.torch_state_dict())
    assert theirs.param_groups[0]["kahan_sum"]
    for p in model:
        assert raw(theirs.state[p]["kahan_comp"]) == raw((optimizer.master_weight(p) - p).bfloat16())


# The caller's checkpoint.


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("mmap", [False, True])
def test_a_loaded_checkpoint_and_the_run_never_change_each_other(mmap, backend, tmp_path):
    source, first, second = (run(state_format="int8", backend=backend) for _ in range(3))
    go_on(*source)
    torch.save(source[1].state_dict(), tmp_path / "optimizer.pt")
    saved = torch.load(tmp_path / "optimizer.pt", mmap=mmap)
    before = copy.deepcopy(saved["state"])
    load(first, source[0].state_dict(), saved, True)
    go_on(*first, first=2)
    torch.testing.assert_close(saved["state"], before, rtol=0, atol=0)
    load(second, source[0].state_dict(), saved, True)
    for state in saved["state"].values():
        for x in state.values():
            x.zero_()
    expected = go_on(*source, first=2)
    assert go_on(*second, first=2) == expected and snapshot(first[1]) == expected[0]


def test_a_load_moves_no_tensor_of_another_optimizer():
    source, target = run(), run()
    go_on(*source)
    addresses = [x.data_ptr() for x in source[1].state[source[0][0]].values()]
    target[1].load_state_dict(source[1].state_dict())
    assert [x.data_ptr() for x in source[1].state[source[0][0]].values()] == addresses


def peak_rise(action):
    def status(key):
        with open("/proc/self/status") as lines:
            return next(int(line.split()[1]) << 10 for line in lines if line.startswith(key))

    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("way", ["file", "folder", "our call"])
def test_resuming_holds_the_state_once(way, tmp_path):
    # glibc gives blocks of over 32 MiB back to the system at once.
    model = nn.ParameterList([torch.ones(3000, 3000) for _ in range(6)])
    optimizer, size = fusestep.SGD(model.parameters(), momentum=0.9), 6 * model[0].nbytes
    for p in model:
        p.grad = p.detach().clone()
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=tmp_path)
    optimizer.state.clear()

    def resume():
        if way == "file":
            saved = torch.load(tmp_path / "optimizer.pt")
            optimizer.load_state_dict(saved)
        elif way == "folder":
            saved = {"optimizer": get_optimizer_state_dict(model, optimizer)}
            dcp.load(saved, checkpoint_id=tmp_path)
            set_optimizer_state_dict(model, optimizer, saved["optimizer"])
        else:
            saved = optimizer.load_distributed_checkpoint(model, tmp_path)
        del saved
        optimizer.step()

    assert 0.9 * size < peak_rise(resume) < 1.6 * size
    assert optimizer.state[model[5]]["momentum_buffer"][0, 0] == pytest.approx(1.9)
