"""A state machine takes one of our optimizers and its peer through whatever users do to one."""

import copy
import io
import pickle

import pytest
import torch
from helpers import USUAL, peer, raw, ready
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import fusestep

# With a round decay, g + λw of bf16 values can cancel to its last bit, which Adam then blows up.
DECAYS = [0, 0.2917]
# The peers that count steps for each weight, with options that a run may change.
CHANGES = {
    "SGD": dict(momentum=[0, 0.5, 0.9], dampening=[0, 0.5], maximize=[0, 1, False], weight_decay=DECAYS),
    "Adam": dict(betas=[(0.5, 0.9), [0.9, 0.99]], eps=[1e-3, 0.0], maximize=[True, 0], weight_decay=DECAYS),
    "AdamW": dict(betas=[(0.8, 0.95)], maximize=[True, False], weight_decay=DECAYS),
    "Adamax": dict(betas=[(0.5, 0.9)], maximize=[True, False]),
    "NAdam": dict(decoupled_weight_decay=[True, False], weight_decay=DECAYS),
    "RMSprop": dict(alpha=[0.5, 0.9], maximize=[True, False]),
    "Adadelta": dict(rho=[0.5, 0.9], weight_decay=DECAYS),
    "AdamP": dict(nesterov=[True, False], weight_decay=DECAYS),
    "CAME": dict(weight_decay=DECAYS, clip_threshold=[0.5, 1.0]),
}
STATE_ERRORS = {"fp32": 1e-5, "bf16": 2**-7, "scaled_fp16": 2**-9, "int8": 0.06, "int4": 0.5}
WEIGHT_ERRORS = {"master32": 2**-23, "master24": 2**-15, "stochastic": 2**-7, "nearest": 2**-7}
FORMATS = st.fixed_dictionaries(
    dict(state_format=st.sampled_from(list(STATE_ERRORS)), weight_format=st.sampled_from(list(WEIGHT_ERRORS)))
)
BAD_OPTIONS = {
    "NaN": dict(lr=float("nan")),
    "infinite": dict(lr=float("inf")),
    "whose multiplier": dict(lr_multiplier=0.5),
    "not of a group": dict(skip_nonfinite=True),
    "text": dict(caution="no"),
}
WHICH = st.integers(0, 5)
PHASES = [Phase.generate]  # add Phase.shrink to study a failure
SHAPES = [(64, 65), (7,), (66, 64), (3, 5)]


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def everything(optimizer):
    states = [{k: raw(x) for k, x in optimizer.state.get(p, {}).items()} for p in params_of(optimizer)]
    return list(map(raw, params_of(optimizer))), states


class Users(RuleBasedStateMachine):
    """After each action the two must agree. The peer then takes our values, so that errors do not add up."""

    name = limit = None

    def random(self, shape, scale=1.0):
        return (scale * torch.randn(shape, generator=self.generator)).to(self.dtype)

    def new_weights(self, shapes):
        values = [self.random(shape, 0.1) for shape in shapes]
        return [torch.nn.Parameter(x.clone()) for x in values], [
            torch.nn.Parameter(x.float()) for x in values
        ]

    @initialize(dtype=st.sampled_from([torch.float32, torch.bfloat16]), formats=FORMATS)
    def build(self, dtype, formats):
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(0)
        self.movement, self.edited = {}, set()  # by the peer's weights
        ours, theirs = self.new_weights(SHAPES[:2])
        self.ours = fusestep.create(self.name, ours, **USUAL[self.name], **formats)
        self.theirs = peer(self.name)(theirs, **USUAL[self.name])
        self.step([True] * 6)

    def pick(self, which):
        """Each optimizer, with the same weight of each."""
        return [(each, (params := params_of(each))[which % len(params)]) for each in (self.ours, self.theirs)]

    def slots(self, which):
        """Those of the peer's that have the weight's shape."""
        optimizer, q = self.pick(which)[1]
        state = optimizer.state.get(q, {})
        return sorted(key for key, x in state.items() if torch.is_tensor(x) and x.shape == q.shape)

    @rule(present=st.lists(st.booleans(), min_size=6, max_size=6))
    def step(self, present):
        for p, q, has in zip(params_of(self.ours), params_of(self.theirs), present, strict=False):
            p.grad = self.random(p.shape) if has else None
            q.grad = p.grad.to(torch.float32, copy=True) if has else None
        before = {q: q.detach().clone() for q in params_of(self.theirs) if q.grad is not None}
        self.ours.step()
        if self.limit:
            torch.nn.utils.clip_grad_norm_(params_of(self.theirs), self.limit)
        self.theirs.step()
        self.movement = {q: (q - old).abs().mean() for q, old in before.items()}

    @rule()
    def step_all(self):
        self.step([True] * 6)

    @rule(formats=FORMATS)
    def add_group(self, formats):
        if (count := len(params_of(self.ours))) < len(SHAPES):
            ours, theirs = self.new_weights(SHAPES[count : count + 1])
            options = USUAL[self.name] | {"lr": 0.02}  # after a load, ours has other defaults
            self.ours.add_param_group({"params": ours, **options, **formats, "lr": "2e-2"})  # as from YAML
            self.theirs.add_param_group({"params": theirs, **options})

    @rule(which=WHICH, data=st.data())
    def change_option(self, which, data):
        changes = CHANGES[self.name] | {"lr": [0.0, 0.05, 0.003]}
        key = data.draw(st.sampled_from(sorted(changes)))
        value = data.draw(st.sampled_from(changes[key]))
        for each in (self.ours, self.theirs):
            each.param_groups[which % len(each.param_groups)][key] = value

    @rule(limit=st.sampled_from([None, 10.0, 1e6]))
    def change_clipping(self, limit):
        self.ours.max_grad_norm = self.limit = limit

    @rule()
    def evaluate_an_average(self):
        twin = copy.deepcopy(self.ours)
        twin.ema_decay, p = 0.5, params_of(twin)[0]
        p.grad = torch.ones_like(p)
        twin.step()
        before, x = everything(twin), torch.ones(p.shape[-1])
        with torch.autocast("cpu", torch.float16):
            torch.nn.functional.linear(x, p)
            with twin.ema_weights():
                assert torch.equal(
                    torch.nn.functional.linear(x, p), torch.nn.functional.linear(x, p.detach())
                )
        assert everything(twin) == before

    @rule(which=WHICH, formats=FORMATS)
    def change_formats(self, which, formats):
        self.ours.param_groups[which % len(self.ours.param_groups)].update(formats)
        self.ours.load_state_dict(self.ours.state_dict())

    @rule(which=WHICH, slot=WHICH, how=st.sampled_from(["read", "scale", "assign", "rows"]))
    def edit_state(self, which, slot, how):
        for key in (keys := self.slots(which))[slot % max(len(keys), 1) :][:1]:
            for optimizer, p in self.pick(which):
                state = optimizer.state[p]
                if how == "scale":
                    state[key].data.mul_(4)
                elif how == "rows":
                    state[key][::2] = 0.25
                elif how == "assign":
                    state[key] = torch.full(p.shape, 0.5)
                assert state[key].shape == p.shape
            self.edited |= {p} if how != "read" else set()

    @rule(which=WHICH, everyone=st.booleans())
    def reset_state(self, which, everyone):
        (_, p), (_, q) = self.pick(which)
        for optimizer, weight in ((self.ours, p), (self.theirs, q)):
            optimizer.state.clear() if everyone else optimizer.state.pop(weight, None)
        for p, q in zip(params_of(self.ours), params_of(self.theirs), strict=True):
            q.data.copy_(self.ours.master_weight(p))  # the low bits have gone with the state

    @rule(which=WHICH)
    def prune(self, which):
        for _, p in self.pick(which):
            p.data[::2] = 0

    @rule(which=WHICH, rows=st.sampled_from([3, 64, 80]))
    def resize(self, which, rows):
        if self.name == "CAME":  # its row statistics would need a resize of their own
            return
        keys, resized = self.slots(which), []
        for optimizer, p in self.pick(which):
            chosen = torch.arange(rows) % len(p)
            group = next(each for each in optimizer.param_groups if any(x is p for x in each["params"]))
            resized.append(torch.nn.Parameter(p.data[chosen]))
            group["params"] = [resized[-1] if x is p else x for x in group["params"]]
            if state := optimizer.state.pop(p, None):
                state.update({key: state[key][chosen] for key in keys})
                optimizer.state[resized[-1]] = state
        self.edited.add(resized[1])
        resized[1].data.copy_(self.ours.master_weight(resized[0]))

    @rule(duplicate=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]))
    def copy(self, duplicate):
        self.ours = duplicate(self.ours)

    @rule(formats=FORMATS, source=st.sampled_from(["ours", "decoded", "theirs"]))
    def save_and_load(self, formats, source):
        saves = {"ours": self.ours.state_dict, "decoded": self.ours.torch_state_dict}
        file = io.BytesIO()
        torch.save(saves.get(source, self.theirs.state_dict)(), file)
        groups = [{"params": group["params"]} for group in self.ours.param_groups]
        self.ours = ready(fusestep.create(self.name, groups, lr=0.7, max_grad_norm=self.limit, **formats))
        self.ours.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        if source != "ours":  # a peer's checkpoint has no low bits
            for p, q in zip(params_of(self.ours), params_of(self.theirs), strict=True):
                q.data.copy_(p)

    @rule(which=WHICH, fault=st.sampled_from(["state", "checkpoint", *BAD_OPTIONS]))
    def make_a_mistake(self, which, fault):
        broken = copy.deepcopy(self.ours)
        p = params_of(broken)[which % len(params_of(broken))]
        p.grad, saved = torch.ones_like(p), broken.state_dict()
        if fault in BAD_OPTIONS:
            for group in broken.param_groups:
                group.update(BAD_OPTIONS[fault])
        elif fault == "state":
            broken.state[p][next(iter(broken.slots))] = torch.ones(2, 2, 2)
        saved["param_groups"][-1]["params"].append(99)
        before = everything(broken)
        with pytest.raises(ValueError):
            broken.load_state_dict(saved) if fault == "checkpoint" else broken.step()
        assert everything(broken) == before

    def check_weight(self, p, q, group):
        master, error = (
            self.ours.master_weight(p),
            WEIGHT_ERRORS[group["weight_format"]] * (p.dtype != q.dtype),
        )
        excess = (master - q).abs() - (error + 2e-6) * q.abs() - 2e-6 * q.abs().max().clamp(min=0.1)
        # A step rounds an edited slot before it uses it. Otherwise both have started from the same state.
        movement = self.movement.pop(q, None)
        allowed = STATE_ERRORS[group["state_format"]] * movement if movement and q in self.edited else 0
        assert excess.clamp(min=0).mean() <= allowed
        self.edited -= {q} if movement is not None else set()
        return master

    @invariant()
    def they_agree(self):
        decoded = self.ours.torch_state_dict()["state"]
        groups = [group for group in self.ours.param_groups for _ in group["params"]]
        for i, (p, q, group) in enumerate(
            zip(params_of(self.ours), params_of(self.theirs), groups, strict=True)
        ):
            q.data.copy_(self.check_weight(p, q, group))
            for key, theirs in self.theirs.state.get(q, {}).items():
                if key == "step":
                    assert decoded[i][key] == theirs
                elif torch.is_tensor(theirs) and theirs.ndim:
                    ours = decoded[i][key]
                    # Two roundings may lie between: that of a load or an edit, and that of the step.
                    assert (ours - theirs).abs().max() <= 2 * STATE_ERRORS[
                        group["state_format"]
                    ] * theirs.abs().max()
                    theirs.copy_(ours)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.halved
def test_ours_and_its_peer_agree_after_every_action(name, examples=8):
    options = dict(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    machine = type(f"Users_{name}", (Users,), {"name": name})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=25, phases=PHASES, **options)
    )
