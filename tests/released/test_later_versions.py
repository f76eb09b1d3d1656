"""Files of format versions 2 and 3 open whole, and go on as the run that saved them did."""

import pickle
from pathlib import Path

import pytest
import torch
from samples import AFTER, advance, masters
from samples_from_v2 import RUNS, WAYS, build_run, values

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
V2, V3 = map(Path(__file__).with_name, ("v2", "v3"))
each_version = pytest.mark.parametrize("version", [V2, V3], ids=lambda folder: folder.name)
# A later release may draw other random roundings, so narrow state is held to its format's error.
LIMITS = {"int8": 0.05, "int4": 0.5}


def assert_as_recorded(version, name, model, optimizer):
    recorded = torch.load(version / "outcomes.pt", weights_only=True)[name]
    torch.testing.assert_close(values(name, model, optimizer), recorded["loaded"], rtol=0, atol=0)
    error = (masters(advance(optimizer, AFTER)) - recorded["later"]).abs().sum()
    movement = (recorded["later"] - recorded["loaded"]["masters"]).abs().sum()
    assert error / movement < LIMITS.get(name, 1e-5)


@each_version
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", RUNS)
def test_a_saved_run(name, way, version):
    _, load = WAYS[way]
    assert_as_recorded(version, name, *load(*build_run(name), version / name / way))


def test_a_pickle_with_the_last_setting_that_version_2_gained():
    """The other pickles were written before `expert_mesh`, which commit 0f8413a has. All else is the same."""
    assert_as_recorded(V2, "averaged", *pickle.loads((V2 / "averaged/with_expert_mesh.pickle").read_bytes()))


@each_version
@pytest.mark.parametrize("name", RUNS)
def test_a_folder_by_our_own_call(name, version):
    model, optimizer = build_run(name)
    model.load_state_dict(torch.load(version / name / "file.pt", weights_only=True)["model"])
    optimizer.load_distributed_checkpoint(model, version / name / "folder")
    assert_as_recorded(version, name, model, optimizer)


def test_the_samples_hold_what_version_2_has_changed():
    _, saved = torch.load(V2 / "default/whole.pt", weights_only=True)
    assert saved["param_groups"][0]["fusestep_version"] == 2
    low_bits = saved["state"]["0"]["weight_master32"]
    assert low_bits.dtype == torch.int32 and low_bits.min() < 0 < low_bits.max()


def test_the_samples_hold_both_ranges_of_int8():
    for number, version in ((2, V2), (3, V3)):
        saved = torch.load(version / "int8/file.pt", weights_only=True)["optimizer"]
        assert saved["param_groups"][0]["fusestep_version"] == number
        assert (saved["state"][0]["exp_avg_sq_int8_scale"].view(torch.int16) & 1 == (number == 3)).all()
