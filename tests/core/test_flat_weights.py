"""DeepSpeed's ZeRO replaces each group's weights by one flat tensor, and steps one group at a time."""

import pytest
import torch
from helpers import build, movement_error, set_gradients, train, weights

import fusestep
from fusestep.runtime.weights.plan import Planner

SHAPES = [[(4, 5), (3, 7)], [(2, 9), (6, 2)]]
ELEMENTWISE = {
    *("ASGD", "AdEMAMix", "AdaBelief", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Adan", "Adopt"),
    *("BertAdam", "LaProp", "Lion", "NAdam", "RAdam", "RMSprop", "RMSpropTF", "Rprop", "SGD", "SparseAdam"),
    *("RAdamScheduleFree", "SGDScheduleFree", "ScheduleFreeAdamW", "SignSGD"),
    *("GaLoreAdamW", "APOLLOAdamW"),  # in groups without a rank
}


def flattened(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


class Flattening:
    def __init__(self, name, **options):
        self.groups = [weights(shapes) for shapes in SHAPES]
        self.optimizer = build(name, [{"params": params} for params in self.groups], **options)
        self.flats = [flattened(params).requires_grad_() for params in self.groups]
        for group, flat in zip(self.optimizer.param_groups, self.flats, strict=True):
            group["params"] = [flat]

    def step(self, number):
        every = self.optimizer.param_groups
        for group, params, flat in zip(every, self.groups, self.flats, strict=True):
            set_gradients(params, number)
            flat.grad = flattened(p.grad for p in params)
            self.optimizer.param_groups = [group]
            try:
                self.optimizer.step()
            finally:
                self.optimizer.param_groups = every

    def assert_refused(self, message):
        with pytest.raises(ValueError, match=f"{message}.*DeepSpeed.*flat pieces"):
            self.step(0)
        assert torch.equal(flattened(self.flats), flattened(map(flattened, self.groups)))


@pytest.mark.parametrize("name", ["GaLoreAdamW", "APOLLOAdamW"])
def test_a_low_rank_group_is_refused(name):
    wrapper = Flattening(name, max_grad_norm=None)
    wrapper.optimizer.param_groups[0].update(
        build(name, weights([(3, 3)])).param_groups[0], params=wrapper.flats[:1]
    )
    wrapper.assert_refused("needs norms or sums of whole weights")


@pytest.mark.parametrize("name", fusestep.names())
def test_a_rule_gives_the_update_of_whole_weights_or_is_refused(name, monkeypatch):
    wrapper = Flattening(name, max_grad_norm=None)
    if name not in ELEMENTWISE:
        wrapper.assert_refused("needs norms or sums of whole weights")
        return
    wrapper.step(0)
    with monkeypatch.context() as patch:
        patch.setattr(Planner, "plan", lambda *_: pytest.fail("a weight was planned again"))
        wrapper.step(1)
    for shapes, flat in zip(SHAPES, wrapper.flats, strict=True):
        whole = weights(shapes)
        train(build(name, whole, rank=None, max_grad_norm=None), whole, 2)
        assert movement_error([flat], [flattened(whole)], [flattened(weights(shapes))]) < 1e-6


@pytest.mark.parametrize(
    "options",
    [
        *(dict(max_grad_norm=1.0), dict(skip_nonfinite=True), dict(ema_decay=0.9), dict(caution=True)),
        *(dict(track_norms=True), dict(max_grad_norm_per_weight=1.0), dict(skip_spikes=6.0)),
    ],
)
def test_options_that_span_weights_are_refused(options):
    Flattening("AdamW", **options).assert_refused("needs")


def test_schedule_free_cannot_show_its_average_in_the_flat_copies():
    wrapper = Flattening("ScheduleFreeAdamW")
    wrapper.step(0)
    with pytest.raises(ValueError, match="flat pieces"):
        wrapper.optimizer.eval()


@pytest.mark.parametrize(
    "replace", [lambda p: torch.nn.Parameter(p.detach()[:3]), lambda p: p.detach().clone()]
)
def test_a_pruned_vector_or_a_master_copy_is_no_flat_piece(replace):
    optimizer = build("Lamb", weights([(6,)]))
    params = optimizer.param_groups[0]["params"] = [replace(*weights([(6,)]))]
    train(optimizer, params, 1)
    assert optimizer.state[params[0]]["step"] == 1


def test_a_long_flat_tensor_takes_the_bytes_that_int8_promises():
    optimizer = fusestep.AdamW(weights([(300, 300), (300,)]), state_format="int8")
    (flat,) = optimizer.param_groups[0]["params"] = [torch.zeros(90300, requires_grad=True)]
    train(optimizer, [flat], 1)
    assert sum(x.nbytes for x in optimizer.state[flat].values()) < 2.13 * flat.numel()
