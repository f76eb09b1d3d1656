"""`offload_state`. What needs a second device is in on_a_second_device.py, which gets its own process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import build, snapshot, train, weights
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils import backend_registration

import fusestep
from fusestep.cli import run
from fusestep.cli.main import main

SHAPES = [(70, 67), (5,)]


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot make a device in Python",
)
def test_on_a_second_device():
    tests = Path(__file__).with_name("on_a_second_device.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(tests)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def trained(**options):
    params = weights(SHAPES, torch.bfloat16)
    optimizer = build("AdamW", params, state_format="int8", **options)
    train(optimizer, params, 2)
    return optimizer


def test_it_does_nothing_for_weights_on_the_cpu():
    optimizer = trained(offload_state=True)
    assert snapshot(optimizer) == snapshot(trained()) and "offloaded" not in optimizer.explain()


def test_a_checkpoint_has_it_only_if_set_and_never_changes_it():
    on, off = trained(offload_state=True), trained(offload_state=False)
    saved_on, saved_off = on.state_dict(), off.state_dict()
    assert (
        saved_on["param_groups"][0]["offload_state"] and "offload_state" not in saved_off["param_groups"][0]
    )
    assert "offload_state" not in on.torch_state_dict()["param_groups"][0]
    saved_off["param_groups"][0]["offload_state"] = False
    on.load_state_dict(saved_off)
    off.load_state_dict(saved_on)
    assert on.param_groups[0]["offload_state"] and "offload_state" not in off.param_groups[0]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("saved_with", [False, True])
def test_a_folder_loads_with_the_other_choice(saved_with, flat, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    old, new = trained(offload_state=saved_with), trained(offload_state=not saved_with)
    old_model, new_model = (torch.nn.ParameterList(each.param_groups[0]["params"]) for each in (old, new))
    new.state[new_model[1]]["exp_avg"].zero_()
    dcp.save(get_optimizer_state_dict(old_model, old, options=options), checkpoint_id=tmp_path)
    template = get_optimizer_state_dict(new_model, new, options=options)
    dcp.load(template, checkpoint_id=tmp_path)
    set_optimizer_state_dict(new_model, new, template, options=options)
    assert snapshot(new) == snapshot(old) and new.param_groups[0].get("offload_state", False) != saved_with


@pytest.mark.parametrize("value", ["yes", "cpu", 2])
def test_it_takes_only_a_flag(value):
    with pytest.raises(ValueError, match="offload_state"):
        fusestep.AdamW(weights(SHAPES), offload_state=value)
    with pytest.raises(ValueError, match="offload_state"):
        fusestep.AdamW([{"params": weights(SHAPES), "offload_state": value}])


def test_a_rule_with_an_option_of_that_name_keeps_it():
    class Own(fusestep.Optimizer):
        @staticmethod
        def rule(w, g, state, h):
            return w - h.offload_state * g

    first, second = (Own(weights(SHAPES), {"lr": 0.0, "offload_state": x}) for x in (0.5, 3.0))
    first.load_state_dict(second.state_dict())
    assert first.param_groups[0]["offload_state"] == 3.0


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ([], {}),
        (["--offload-state"], {"offload_state": True}),
        (["--no-offload-state"], {"offload_state": False}),
    ],
)
def test_run_passes_the_choice_on(flags, wanted, monkeypatch):
    monkeypatch.setattr(run, "run", lambda program, options, only: options)
    assert main(["run", *flags, __file__]) == wanted
