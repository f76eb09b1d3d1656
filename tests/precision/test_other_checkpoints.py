"""Checkpoints that other code has written or touched, and values that none can hold."""

import copy
import io

import bitsandbytes
import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import build, movement_error, raw, snapshot, timm_optim, train, weights
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import fusestep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SHAPES = [(70, 67), (5,)]  # bitsandbytes keeps the small one in 32 bits
BITSANDBYTES = {
    "Adam8bit": ("Adam", dict(weight_decay=0.5, betas=(0.8, 0.9))),
    "AdamW8bit": ("AdamW", dict(eps=0.1)),
    "AdamW32bit": ("AdamW", {}),
    "SGD8bit": ("SGD", dict(momentum=0.8, weight_decay=0.5)),
    "RMSprop8bit": ("RMSprop", dict(alpha=0.9)),
    "Adagrad8bit": ("Adagrad", {}),
    "Lion8bit": ("Lion", dict(weight_decay=0.5)),
    "AdEMAMix8bit": ("AdEMAMix", dict(betas=(0.8, 0.9, 0.95), t_alpha=20, t_beta3=20, weight_decay=0.5)),
    "LAMB8bit": ("Lamb", {}),
    "LARS8bit": ("Lars", dict(momentum=0.8)),
}


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def bitsandbytes_run(kind):
    params = weights(SHAPES)
    optimizer = getattr(bitsandbytes.optim, kind)(params, lr=0.01, **BITSANDBYTES[kind][1])
    train(optimizer, params, 5)
    return optimizer, params, through_a_file(optimizer.state_dict())


@pytest.mark.parametrize("kind", BITSANDBYTES)
def test_a_run_moves_over_from_bitsandbytes(kind):
    theirs, params, saved = bitsandbytes_run(kind)
    ours, start = copy.deepcopy(params), copy.deepcopy(params)
    optimizer = fusestep.create(BITSANDBYTES[kind][0], ours, lr=0.7)
    optimizer.load_state_dict(saved)
    if kind.startswith(("LAMB", "LARS")):  # their trust ratios are not timm's, so only the state can agree
        state = theirs.state[params[0]]
        expected = bitsandbytes.functional.dequantize_blockwise(
            state["state1"], absmax=state["absmax1"], code=state["qmap1"], blocksize=256
        )
        torch.testing.assert_close(next(iter(optimizer.state[ours[0]].values())), expected)
        assert optimizer.param_groups[0]["lr"] == 0.01
        return
    train(optimizer, ours, 1, 5)
    train(theirs, params, 1, 5)
    assert movement_error(ours, params, start) < 1e-5


def test_bitsandbytes_checkpoint_goes_into_narrow_state_and_only_into_its_own_class():
    for kind, (name, _) in BITSANDBYTES.items():
        _, params, saved = bitsandbytes_run(kind)
        for target in fusestep.names():
            optimizer = build(
                target, params[:1] + weights([(5,)]) if target != "Muon" else params, state_format="int8"
            )
            if target == name or {target, name} == {"Adam", "AdamW"}:
                optimizer.load_state_dict(saved)
                train(optimizer, params[:1], 1)
            else:
                with pytest.raises(ValueError, match=r"another optimizer's|number of parameter groups"):
                    optimizer.load_state_dict(saved)


@pytest.mark.parametrize("key", ["state2", "qmap1", "absmax2"])
def test_a_truncated_checkpoint_of_bitsandbytes_is_refused(key):
    _, params, saved = bitsandbytes_run("Lion8bit" if key == "qmap1" else "AdamW8bit")
    state = saved["state"][1 if key == "state2" else 0]
    del state.get("__bnb_optimizer_quant_state__", state)[key]
    optimizer = fusestep.create("Lion" if key == "qmap1" else "AdamW", params)
    with pytest.raises(ValueError, match=r"damaged|no scale"):
        optimizer.load_state_dict(saved)
    assert not optimizer.state


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_a_wrappers_own_keys_are_kept(state_format):
    lookahead, theirs = timm_optim("lookahead").Lookahead, weights(SHAPES)
    source = lookahead(torch.optim.AdamW(theirs), k=2)
    train(source, theirs, 3)
    source.state["swarm"] = {"size": 3}
    ours, start = copy.deepcopy(theirs), copy.deepcopy(theirs)
    inner = fusestep.AdamW(ours, state_format=state_format)
    wrapper = lookahead(inner, k=2)
    wrapper.load_state_dict(
        source.state_dict() | {"state": {**source.state_dict()["state"], "swarm": {"size": 3}}}
    )
    for saved in (inner.torch_state_dict(), inner.state_dict()):
        assert saved["state"]["swarm"] == {"size": 3} and "lookahead_slow_buff" in saved["state"][0]
    inner.load_state_dict(through_a_file(inner.state_dict()))
    train(wrapper, ours, 3, 3)
    train(source, theirs, 3, 3)
    assert movement_error(ours, theirs, start) < (1e-5 if state_format == "fp32" else 0.05)


IMPOSSIBLE = {
    "step count of -1": dict(step=torch.tensor(-1.0)),
    "step count of nan": dict(step=torch.tensor(torch.nan)),
    "step count of inf": dict(step=torch.inf),
    "step count of 1.5": dict(step=1.5),
    "negative values in 'exp_avg_sq'": dict(exp_avg_sq=-torch.ones(5)),
    "does not fit 16 bits": dict(weight_master32=torch.full((5,), 1 << 15, dtype=torch.int32)),
}


@pytest.mark.parametrize("message", IMPOSSIBLE)
def test_an_impossible_value_is_refused_and_changes_nothing(message):
    params = weights(SHAPES, torch.bfloat16)
    optimizer = fusestep.AdamW(params)
    train(optimizer, params, 2)
    saved, before = copy.deepcopy(optimizer.state_dict()), snapshot(optimizer)
    saved["state"][0]["exp_avg"].zero_()
    saved["state"][1].update(IMPOSSIBLE[message])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert snapshot(optimizer) == before


def overshoot(optimizer, params):
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: -0.1)


RUNS = {
    "a flag set while a weight is idle": lambda optimizer, _: optimizer.param_groups[0].update(amsgrad=True),
    "options out of the constructor's range": lambda optimizer, _: optimizer.param_groups[0].update(
        weight_decay=-1
    ),
    "a schedule past its end": overshoot,
    "a deleted slot": lambda optimizer, params: optimizer.state[params[1]].pop("exp_avg"),
    "NaN in the state": lambda optimizer, params: optimizer.state[params[1]]["exp_avg_sq"].fill_(torch.nan),
    "only a wrapper's key": lambda optimizer, params: optimizer.state.update({params[1]: {"seen": 3}}),
}


@pytest.mark.parametrize("run", RUNS)
def test_our_own_checkpoint_always_loads(run):
    params = weights(SHAPES)
    optimizer = fusestep.AdamW(params)
    train(optimizer, params, 1)
    RUNS[run](optimizer, params)
    params[1].grad = None
    optimizer.step()
    twins = copy.deepcopy(params)
    resumed = fusestep.AdamW(twins)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, params, 1)
    train(resumed, twins, 1)
    assert snapshot(resumed) == snapshot(optimizer)


def test_version_1_may_lack_the_slot_of_a_flag_and_nothing_else():
    params = weights(SHAPES)
    optimizer = fusestep.AdamW(params)
    train(optimizer, params, 1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0].update(amsgrad=True, fusestep_version=1)
    optimizer.load_state_dict(saved)
    assert not optimizer.state[params[0]]["max_exp_avg_sq"].any()
    del saved["state"][0]["exp_avg"]
    with pytest.raises(ValueError, match="lacks"):
        optimizer.load_state_dict(saved)


def model_and(make, steps=0):
    model = nn.ParameterList(weights(SHAPES))
    optimizer = make(model.parameters())
    train(optimizer, list(model), steps)
    optimizer.zero_grad()
    return model, optimizer


PEERS = {
    "AdamW": lambda params: torch.optim.AdamW(params, lr=0.1, amsgrad=True),
    "SGD": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9, dampening=0.5),
    "Lamb": lambda params: timm_optim("lamb").Lamb(params, lr=0.1),  # it counts steps in the group
}


@pytest.mark.parametrize("way", ["whole", "folder", "flattened folder"])
@pytest.mark.parametrize("name", PEERS)
def test_a_peers_distributed_checkpoint_loads_into_an_optimizer_with_other_options(name, way, tmp_path):
    theirs, source = model_and(PEERS[name], 3)
    torch.optim.lr_scheduler.ConstantLR(source, 0.5)
    ours, target = model_and(
        lambda params: fusestep.create(name, params, **{"momentum": 0.1} if name == "SGD" else {})
    )
    ours.load_state_dict(theirs.state_dict())
    options = StateDictOptions(full_state_dict=way == "whole", flatten_optimizer_state_dict="flat" in way)
    saved, start = get_optimizer_state_dict(theirs, source, options=options), copy.deepcopy(list(theirs))
    if way == "whole":
        set_optimizer_state_dict(ours, target, copy.deepcopy(saved), options=options)
    else:
        dcp.save({"app": {"optim": saved}}, checkpoint_id=tmp_path)
        with pytest.raises(ValueError, match=r"no optimizer under the key 'optimizer'.*\['app'\]"):
            target.load_distributed_checkpoint(ours, tmp_path)
        assert not target.state
        target.load_distributed_checkpoint(ours, tmp_path, "app.optim")
    assert target.param_groups[0]["initial_lr"] == 0.1
    train(target, list(ours), 2, 3)
    train(source, list(theirs), 2, 3)
    assert movement_error(list(ours), list(theirs), start) < 1e-5


class OwnPlanner(dcp.DefaultLoadPlanner):
    """It sets itself up, so it reads only the template's keys."""

    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        self.original_state_dict, self.metadata, self.is_coordinator = state_dict, metadata, is_coordinator
        self.state_dict, self.mappings = dcp.default_planner.flatten_state_dict(state_dict)


@pytest.mark.parametrize(("name", "options"), [("AdamW", {"amsgrad": True}), ("SGD", {"momentum": 0.9})])
def test_a_slot_that_the_new_optimizers_template_lacks_is_not_dropped_silently(name, options, tmp_path):
    model, source = model_and(lambda params: fusestep.create(name, params, **options), 2)
    dcp.save({"optimizer": get_optimizer_state_dict(model, source)}, checkpoint_id=tmp_path)
    target = fusestep.create(name, model.parameters())
    saved = {"optimizer": get_optimizer_state_dict(model, target)}
    dcp.load(saved, checkpoint_id=tmp_path, planner=OwnPlanner())
    with pytest.raises(ValueError, match="load_distributed_checkpoint"):
        set_optimizer_state_dict(model, target, saved["optimizer"])
    target.load_distributed_checkpoint(model, tmp_path)
    assert snapshot(target) == snapshot(source)


def test_a_folder_with_other_weights_is_refused(tmp_path):
    model, source = model_and(fusestep.AdamW, 1)
    dcp.save({"optimizer": get_optimizer_state_dict(model, source)}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=r"state for \['1'\]"):
        fusestep.AdamW([model[0]]).load_distributed_checkpoint(model, tmp_path)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its unflattening raises for a key that was not saved")
def test_a_slot_that_was_read_does_not_disturb_a_flattened_load():
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    (model, source), (other, target) = (
        model_and(lambda x: fusestep.AdamW(x, state_format="int8"), n) for n in (3, 1)
    )
    expected = raw(source.state[model[0]]["exp_avg"])
    assert raw(target.state[other[0]]["exp_avg"]) != expected
    set_optimizer_state_dict(
        other, target, get_optimizer_state_dict(model, source, options=options), options=options
    )
    assert raw(target.state[other[0]]["exp_avg"]) == expected
