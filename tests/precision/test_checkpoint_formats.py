"""Checkpoints: exact resumes, conversion between formats, and refusals that change nothing."""

import copy
import itertools
import subprocess
import sys
from pathlib import Path

import every_format
import pytest
import torch
from every_format import advance, restore, samples, start
from helpers import LOW_RANK, USUAL, build, peer, raw, ready, snapshot, train, weights

import fusestep


def contents(saved):
    states = saved["optimizer"]["state"].values()
    return list(map(raw, saved["weights"])), [{k: (x.dtype, raw(x)) for k, x in s.items()} for s in states]


@pytest.mark.slow
def test_a_new_process_goes_on_with_the_same_bits(tmp_path):
    run = start()
    torch.save(advance(*run, range(3)), tmp_path / "in.pt")
    command = [sys.executable, every_format.__file__, "resume", tmp_path / "in.pt", tmp_path / "out.pt"]
    subprocess.run(command, check=True)
    assert contents(torch.load(tmp_path / "out.pt", weights_only=True)) == contents(
        advance(*run, range(3, 6))
    )


@pytest.mark.parametrize("weights_first", [False, True])
def test_either_load_order_is_exact_and_shares_no_memory(weights_first):
    run = start()
    resumed = restore(advance(*run, range(3)), weights_first)
    assert contents(advance(*resumed, range(3, 6))) == contents(advance(*run, range(3, 6)))


LIMITS = [1e-5, 0.01, 0.05, 0.5, 0.5, 0.01]  # for `every_format.PAIRS`


def test_a_file_of_version_1_loads_whole_and_goes_on_as_recorded():
    saved = torch.load(Path(__file__).with_name("checkpoint_v1.pt"), weights_only=True)
    assert {group["fusestep_version"] for group in saved["optimizer"]["param_groups"]} == {1}
    run = restore(saved)
    assert contents(advance(*run, ())) == contents(saved)
    start = samples(*run)
    advance(*run, range(3, 6))
    # The roundings may differ from those of the release, so each pair of formats has its own error.
    error = (samples(*run) - saved["after_three_more_steps"]).abs().mean(1)
    assert (error / (saved["after_three_more_steps"] - start).abs().mean(1) < torch.tensor(LIMITS)).all()


# The largest error of a first moment, as a share of the largest value.
ERRORS = {"fp32": 0, "bf16": 2**-7, "scaled_fp16": 2**-10, "int8": 1.01 / 127, "int4": 1.01 / 7}


@pytest.mark.parametrize("old, new", list(itertools.permutations(ERRORS, 2)))
def test_state_is_converted_to_the_constructors_format(old, new):
    params = weights([(59, 70)])
    source, target, native = (fusestep.AdamW(params, state_format=each) for each in (old, new, new))
    train(source, params, 2)
    train(native, params, 1)
    target.load_state_dict(source.state_dict())
    layouts = [{k: (x.dtype, x.shape) for k, x in each.state[params[0]].items()} for each in (target, native)]
    assert layouts[0] == layouts[1] and target.param_groups[0]["state_format"] == new
    before, after = (each.torch_state_dict()["state"][0] for each in (source, target))
    for slot in ("exp_avg", "exp_avg_sq"):
        share = ERRORS[new] if slot == "exp_avg" else {"int8": 2**-4, "int4": 0.5}.get(new, ERRORS[new])
        assert (after[slot] - before[slot]).abs().max() <= share * before[slot].abs().max()


@pytest.mark.parametrize(
    "old, new, bound",
    [
        ("master32", "master24", 2**-15),
        ("master24", "master32", 0),
        ("master32", "stochastic", 2**-8),
        ("nearest", "master32", 0),
    ],
)
def test_weights_are_converted_to_the_constructors_format(old, new, bound):
    (p,) = weights([(59, 70)], torch.bfloat16)
    source, target = (fusestep.AdamW([p], weight_format=each) for each in (old, new))
    train(source, [p], 2)
    target.load_state_dict(source.state_dict())
    master = source.master_weight(p)
    assert ((target.master_weight(p) - master).abs() <= bound * master.abs()).all()
    assert f"weight_{old}" not in target.state[p]


DAMAGE = {
    "has 'state' and 'param_groups'": lambda s: s.pop("state"),
    "number of parameter groups": lambda s: s["param_groups"].pop(),
    "doesn't match the size": lambda s: s["param_groups"][5]["params"].append(9),
    "in none of its groups": lambda s: s["state"].update({9: {}}),
    "Upgrade fusestep": lambda s: s["param_groups"][5].update(fusestep_version=4),
    "no fusestep has written": lambda s: s["param_groups"][5].update(fusestep_version="1"),
    "another optimizer's": lambda s: s["param_groups"][5].update(fusestep_optimizer="Lamb"),
    "Invalid learning rate": lambda s: s["param_groups"][5].update(lr=-1.0),
    "beta parameter at index 1": lambda s: s["param_groups"][5].update(betas=(0.9, 1.0)),
    "Invalid epsilon": lambda s: s["param_groups"][5].update(eps=-1e-8),
    "weight_decay": lambda s: s["param_groups"][5].update(weight_decay="high"),
    "damaged.*TypeError": lambda s: s["param_groups"][5].update(params=5),
    "for ..9.., which are in none": lambda s: s["state"].update({"9": s["state"].pop(5)}),
    "for ..weight0.,": lambda s: s.update(state={f"weight{i}": x for i, x in s["state"].items()}),
    "is a list": lambda s: s["state"].update({5: [1]}),
    "'step' of dtype": lambda s: s["state"][5].update(step=torch.tensor(1j)),
    "Invalid betas": lambda s: s["param_groups"][5].update(betas=(0.9,)),
    "lacks ..exp_avg_sq": lambda s: s["state"][1].pop("exp_avg_sq"),
    "lacks ..step": lambda s: s["state"][5].pop("step"),
    "no 'exp_avg_int8_scale'": lambda s: s["state"][2].pop("exp_avg_int8_scale"),
    "'exp_avg_int4' of shape": lambda s: s["state"][4].update(
        exp_avg_int4=s["state"][4]["exp_avg_int4"][:-1]
    ),
    "'weight_master24' of shape": lambda s: s["state"][3].update(weight_master24=torch.zeros(3).char()),
    "'exp_avg_int8' of dtype": lambda s: s["state"][2].update(exp_avg_int8=torch.zeros(59, 70)),
    "'exp_avg' of dtype": lambda s: s["state"][1].update(exp_avg=torch.zeros(59, 70).char()),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(message):
    saved = advance(*start(), range(2))["optimizer"]
    saved["param_groups"][0]["lr"] = 0.5
    DAMAGE[message](saved)
    params, optimizer = start()
    before = (
        copy.deepcopy(advance(params, optimizer, range(1))["optimizer"]["param_groups"]),
        snapshot(optimizer),
    )
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert (optimizer.state_dict()["param_groups"], snapshot(optimizer)) == before


@pytest.mark.parametrize("state_format", ERRORS)
@pytest.mark.parametrize("name", ["AdamW", "CAME", "RMSprop"])
def test_a_negative_second_moment_or_scale_is_refused_in_every_format(name, state_format):
    params = weights([(59, 70)])
    optimizer = build(name, params, state_format=state_format)
    train(optimizer, params, 2)
    saved, before = optimizer.state_dict(), snapshot(optimizer)
    squares = tuple(key for key, slot in optimizer.slots.items() if slot.kind == "square")
    keys = [key for key in saved["state"][0] if key.startswith(squares) or key.endswith("_scale")]
    keys = [key for key in keys if saved["state"][0][key].is_floating_point()]
    assert keys
    for key in keys:
        damaged = copy.deepcopy(saved)
        damaged["state"][0][key].view(-1)[:2] = torch.tensor([torch.nan, -1.0])
        with pytest.raises(ValueError, match=f"negative values in '{key}'"):
            optimizer.load_state_dict(damaged)
        assert snapshot(optimizer) == before


@pytest.mark.parametrize("name", fusestep.names())
def test_every_class_takes_keys_as_text_and_refuses_any_entry_that_is_text(name):
    params = weights([(5, 7)])
    source, target = build(name, params), build(name, params)
    train(source, params, 2)
    saved = source.state_dict()
    target.load_state_dict(saved | {"state": {"0": saved["state"][0]}})
    assert snapshot(target) == snapshot(source)
    for key in saved["state"][0]:
        with pytest.raises(ValueError):
            target.load_state_dict(saved | {"state": {0: saved["state"][0] | {key: "text"}}})
    assert snapshot(target) == snapshot(source)


def test_a_peers_checkpoint_loads_only_into_its_own_class():
    names = [name for name in fusestep.names() if name not in ("AdEMAMix", "BertAdam")]
    if not hasattr(torch.optim, "Muon"):
        names.remove("Muon")
    accepted = set()
    for source in names:
        params = weights([(5, 7)])
        groups = build(source, params).param_groups if source in LOW_RANK else ()
        groups = [{key: x for key, x in group.items() if "fusestep" not in key} for group in groups]
        theirs = ready(peer(source)(groups or params, **USUAL[source]))
        train(theirs, params, 1)
        for target in names:
            try:
                build(target, params).load_state_dict(theirs.state_dict())
            except ValueError:
                continue
            accepted.add((source, target))
    # These have the target's state, with the same meaning, and no option that it lacks.
    alike = {("Adam", "AdamW"), ("AdamW", "Adam"), ("RAdam", "Adam"), ("RAdam", "AdamW")}
    alike |= {("SparseAdam", name) for name in ("Adam", "AdamW", "RAdam")} | {("RAdam", "SparseAdam")}
    assert accepted == {(name, name) for name in names} | alike
