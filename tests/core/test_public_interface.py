"""What a user's class can do beyond its rule, and the names that it may use."""

import pytest
import torch
from helpers import build, raw, set_gradients, snapshot, train, weights

import fusestep
from fusestep import extend
from fusestep.rule import MOMENTS, Slot, adam_update, decay, descend, moments, norm


def define(rule, slots=None):
    return type("Mine", (fusestep.Optimizer,), dict(rule=staticmethod(rule), slots=slots or {}))


def to_anchor(w, g, state, h):
    return state.anchor


class Anchored(fusestep.Optimizer, family="Anchor", non_negative=["eps"], clip_epsilon=1.0):
    """AdamW that remembers the weight before each step."""

    slots = {**MOMENTS, "anchor": Slot(narrowest="fp32")}

    def __init__(self, params, betas=(0.9, 0.999), eps=1e-8, exact=False, **options):
        defaults = dict(lr=1e-2, betas=betas, eps=eps, weight_decay=1e-2, exact=exact, undone=False)
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w, g, state, h):
        state.anchor = w
        shrink, g = decay(w, g, h, decoupled=True)
        update = adam_update(*moments(g, state, *h.betas), state, h.lr, h.betas, h.eps)
        return descend(w, g, h, update, shrink=shrink)

    def check_group(self, group):
        extend.check_betas(group)

    def check_weight(self, param, group, label):
        if param.ndim > 2:
            raise ValueError(f"{label} has too many dimensions")

    def check_sparse(self, group, label):
        pass

    def check_step(self):
        if self.param_groups[0]["undone"]:
            raise RuntimeError("undone")

    def slots_for(self, group):
        return self.slots | ({"exp_avg": Slot(narrowest="fp32")} if group["exact"] else {})

    def to_peer(self, group, states, settings):
        extend.count_in_group(group, states)
        group["limit"] = settings["max_grad_norm"]


def test_the_shared_maths_is_adamw_and_sparse_gradients_can_be_taken():
    ours, theirs = weights([(5, 7)]), weights([(5, 7)])
    optimizer = Anchored(ours)
    for step in range(3):
        set_gradients(ours, step)
        ours[0].grad = ours[0].grad.to_sparse()
        optimizer.step()
    train(fusestep.AdamW(theirs, 1e-2), theirs, 3)
    assert raw(ours[0]) == raw(theirs[0])


def test_the_checks_see_defaults_groups_checkpoints_and_weights():
    params = weights([(2,), (2, 2, 2)])
    optimizer = Anchored(params[:1])
    saved = optimizer.torch_state_dict()
    saved["param_groups"][0]["betas"] = (0.9, 1.5)
    for refused in (
        lambda: Anchored(params, betas=(0.9, 1.5)),
        lambda: Anchored([{"params": params, "betas": (0.9, 1.5)}]),
        lambda: optimizer.load_state_dict(saved),
    ):
        with pytest.raises(ValueError, match="beta parameter at index 1"):
            refused()
    with pytest.raises(ValueError, match="epsilon"):
        optimizer.add_param_group({"params": params[1:], "eps": -1})
    with pytest.raises(ValueError, match="parameter 1 of group 0 has too many"):
        train(Anchored(params), params, 1)


def test_slots_follow_an_option_also_when_it_changes():
    params = weights([(64, 64)] * 2)
    optimizer = Anchored([{"params": params[:1]}, {"params": params[1:], "exact": True}], state_format="bf16")
    for expected in ([torch.bfloat16, torch.float32], [torch.float32] * 2):
        train(optimizer, params, 1)
        assert [optimizer.state[p]["exp_avg"].dtype for p in params] == expected
        optimizer.param_groups[0]["exact"] = True


def test_a_second_rule_is_no_step_and_touches_only_its_groups_weights_with_state():
    params = weights([(3,)] * 3)
    optimizer = Anchored([{"params": params[:2]}, {"params": params[2:]}])
    train(optimizer, params[1:], 1)
    optimizer.apply_rule(to_anchor, "undo", optimizer.param_groups[:1], then={"undone": True})
    assert [raw(p) == raw(q) for p, q in zip(params, weights([(3,)] * 3), strict=True)] == [True, True, False]
    assert [group["undone"] for group in optimizer.param_groups] == [True, False]
    assert optimizer.state[params[1]]["step"] == 1 and params[0] not in optimizer.state
    with pytest.raises(RuntimeError, match="undone"):
        optimizer.step()
    with pytest.raises(ValueError, match="param_groups"):
        optimizer.apply_rule(to_anchor, "undo", [dict(optimizer.param_groups[0])])
    with pytest.raises(fusestep.rule.RuleError, match="no gradient"):
        optimizer.apply_rule(lambda w, g, state, h: w - g, "descend")


def test_the_peers_layout_and_the_family():
    params = weights([(3,)])
    optimizer = Anchored(params, max_grad_norm=2.0)
    train(optimizer, params, 2)
    saved = optimizer.torch_state_dict()
    assert (saved["param_groups"][0]["step"], saved["param_groups"][0]["limit"]) == (2, 2.0)
    other = Anchored(params)
    other.load_state_dict(saved)
    assert snapshot(other) == snapshot(optimizer)

    class Inheriting(Anchored):
        pass

    class Redefining(Anchored):
        rule = staticmethod(to_anchor)

    families = [cls(params).defaults["fusestep_optimizer"] for cls in (Anchored, Inheriting, Redefining)]
    assert families == ["Anchor", "Anchor", "Redefining"]


def test_every_class_of_ours_keeps_its_family():
    families = {name: build(name, weights([(2, 2)])).defaults for name in fusestep.names()}
    renamed = {name: family for name, x in families.items() if (family := x["fusestep_optimizer"]) != name}
    assert renamed == {"AdamW": "Adam"}


def test_attributes_of_a_users_class_are_not_taken_for_keywords():
    class Mine(fusestep.Optimizer):
        family, clip_epsilon, counts_steps = "mine", 1e9, False

        def __init__(self, params):
            super().__init__(params, {}, max_grad_norm=1.0)
            self.slots = {"last": Slot()}

        @staticmethod
        def rule(w, g, state, h):
            state.last = g
            return w - g

    w = torch.zeros(1)
    w.grad = torch.full((1,), 4.0)
    optimizer = Mine([w])
    optimizer.step()
    assert w.item() == pytest.approx(-1) and optimizer.state[w].keys() == {"last", "step"}
    assert optimizer.defaults["fusestep_optimizer"] == "Mine"


NAMES = """number weight grad matrix master state option setting result result0 scratch scratch0
partial_result0 old_m former inverse_scale grad_square_sum clip_epsilon order start factor gate rows parameter
size0 m_int8 lr0 keys items step_size""".split()  # noqa: SIM905


def run_named(slot, option, **options):
    """Two steps, a resume into a fresh optimizer, and two more."""

    def rule(w, g, state, h):
        setattr(state, slot, getattr(h, option) * getattr(state, slot) + g)
        return w - h.lr * getattr(state, slot) / norm(g)

    cls, params = define(rule, {slot: Slot()}), weights([(64, 65)], torch.bfloat16)
    optimizer, resumed = (
        cls(params, {"lr": 0.5, option: x}, max_grad_norm=9.0, **options) for x in (0.5, 0.1)
    )
    train(optimizer, params, 2)
    resumed.load_state_dict(optimizer.state_dict())
    train(resumed, params, 2, first=2)
    return resumed.master_weight(params[0])


@pytest.mark.parametrize("name", NAMES)
def test_a_name_that_the_runtime_uses_too_works_for_a_slot_and_an_option(name):
    assert raw(run_named(name, name)) == raw(run_named("plain", "plain"))


@pytest.mark.parametrize("name", ["step", "_group", "_real", "_wrap", "a:b"])
def test_such_a_name_works_for_an_option(name):
    assert raw(run_named("plain", name)) == raw(run_named("plain", "plain"))


@pytest.mark.parametrize("name", ["step", "weight_master32", "weight_master24", "_values"])
def test_the_other_names_of_slots_are_refused(name):
    with pytest.raises(ValueError, match=f"cannot be named '{name}'"):
        run_named(name, "plain")


@pytest.mark.parametrize(
    "name", ["seed", "max_grad_norm", "backend", "lr_multiplier", "state_format", "params", "matrix_view"]
)
def test_the_other_names_of_options_are_refused(name):
    with pytest.raises((ValueError, fusestep.rule.RuleError), match=name):
        run_named("plain", name)


def test_a_slot_may_not_have_the_key_of_another_slots_codes():
    def rule(w, g, state, h):
        state.m, state.m_int8 = g, state.m
        return w - state.m_int8

    cls, params = define(rule, {"m": Slot(), "m_int8": Slot()}), weights([(64, 64)])
    train(cls(params, {}), params, 2)
    with pytest.raises(ValueError, match="cannot be named 'm_int8'"):
        train(cls(params, {}, state_format="int8"), params, 1)


def test_a_users_own_step_key_in_a_group_is_kept():
    params = weights([(2,)])
    optimizer, other = (fusestep.SGD([{"params": params, "step": n}], momentum=0.5) for n in (7, 0))
    train(optimizer, params, 1)
    other.load_state_dict(optimizer.state_dict())
    assert other.param_groups[0]["step"] == 7 and "step" not in other.state[params[0]]
