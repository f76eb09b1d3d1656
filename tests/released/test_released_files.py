"""What a release has saved opens whole, and goes on as it did there."""

import pickle
from pathlib import Path

import pytest
import samples
import torch

import fusestep

V1 = Path(__file__).with_name("v1")
OUTCOMES = torch.load(V1 / "outcomes.pt", weights_only=True)
PICKLED = [name for name in OUTCOMES if name not in (*samples.FOLDERS, "decorated")]
# Muon iterates in bf16, and a model's bf16 products differ between processors.
LIMITS = {"Muon": 2**-6, "decorated": 2**-6}
# Random roundings may differ from the release's, so narrow state is held to its format's error.
LIMITS |= {"int8": 0.05, "adamax": 0.05, "narrow": 0.05, "muon_experts": 0.05, "int4_amsgrad": 0.5}


def assert_as_recorded(name, optimizer, go_on=lambda optimizer: samples.advance(optimizer, samples.AFTER)):
    recorded = OUTCOMES[name]
    torch.testing.assert_close(samples.decoded(optimizer), recorded["loaded"], rtol=0, atol=0)
    error = (samples.masters(go_on(optimizer)) - recorded["later"]).abs().sum()
    movement = (recorded["later"] - recorded["loaded"]["masters"]).abs().sum()
    assert error / movement < LIMITS.get(name, 1e-5)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", samples.FOLDERS)
def test_a_distributed_checkpoint(name):
    assert_as_recorded(name, samples.load_folder(*samples.build_run(name), V1 / name))


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_optimizer(name):
    optimizer = pickle.loads((V1 / "optimizers.pickle").read_bytes())[name]
    optimizer.load_state_dict(optimizer.state_dict())
    assert_as_recorded(name, optimizer)


def test_a_pickled_decorated_model_with_its_optimizer_and_scaler():
    model, optimizer, scaler = torch.load(V1 / "decorated.pt", weights_only=False)
    assert [p.dtype for p in model.parameters()][1:3] == [torch.bfloat16, torch.float32]
    assert isinstance(scaler, fusestep.amp.GradScaler) and not scaler.dynamic
    assert_as_recorded(
        "decorated", optimizer, lambda _: samples.train_decorated(model, _, scaler, samples.AFTER)
    )
