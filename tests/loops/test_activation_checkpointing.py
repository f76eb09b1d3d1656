import functools

import pytest
import torch
from helpers import movement_error, snapshot
from loop_models import batch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, set_checkpoint_early_stop

import fusestep

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

reentrant = functools.partial(checkpoint, use_reentrant=True)
non_reentrant = functools.partial(checkpoint, use_reentrant=False)
KEEP_PRODUCTS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


def nested(outer, inner):
    return lambda block, x: outer(lambda y: inner(block, y), x)


def without_early_stop(block, x):
    with set_checkpoint_early_stop(False):
        return non_reentrant(block, x)


WAYS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "no early stop": without_early_stop,
    "selective": functools.partial(non_reentrant, context_fn=KEEP_PRODUCTS),
    "nested": nested(non_reentrant, non_reentrant),
    "nested reentrant": nested(reentrant, reentrant),
    "nested mixed": nested(reentrant, non_reentrant),
}


def plain(block, x):
    return block(x)


def make(tied=False):
    torch.manual_seed(0)
    blocks = nn.ModuleList(
        nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Dropout(0.2), nn.Linear(64, 64)) for _ in range(3)
    )
    if tied:
        blocks[2][0].weight = blocks[0][0].weight
    return blocks


def loss_of(blocks, way, step):
    x = batch(step).requires_grad_()
    for block in blocks:
        x = way(block, x)
    return x.square().mean()


def train(way, in_backward, tied=False, passes=1, hold=False, cls=fusestep.AdamW, **options):
    blocks = make(tied)
    optimizer = cls(blocks.parameters(), lr=0.01, **options)
    if in_backward:
        optimizer.step_in_backward()
    for step in range(3):
        loss = loss_of(blocks, way, step)
        for i in range(passes):
            with optimizer.accumulate(hold or i < passes - 1):
                loss.backward(retain_graph=i < passes - 1)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_checkpointing_changes_no_bit(way, in_backward):
    assert snapshot(train(WAYS[way], in_backward)) == snapshot(train(plain, False))


@pytest.mark.parametrize("way", WAYS)
def test_a_tied_weight_is_right_or_refused(way):
    expected = snapshot(train(plain, False, tied=True))
    assert snapshot(train(WAYS[way], False, tied=True)) == expected
    assert snapshot(train(WAYS[way], True, tied=True, hold=True)) == expected
    if way in ("reentrant", "nested reentrant", "nested mixed"):
        with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="use_reentrant=False"):
            train(WAYS[way], True, tied=True)
    else:
        assert snapshot(train(WAYS[way], True, tied=True)) == expected


@pytest.mark.parametrize("way", [plain, reentrant, non_reentrant])
def test_a_retained_graph_accumulates(way):
    assert snapshot(train(way, True, passes=2)) == snapshot(train(plain, False, passes=2))
    early, ordinary = (
        train(*each, passes=2, cls=fusestep.SGD, momentum=0.9).param_groups[0]["params"]
        for each in ((way, True), (plain, False))
    )
    assert movement_error(early, ordinary, list(make().parameters())) < 1e-5


@pytest.mark.parametrize("way", [plain, reentrant, non_reentrant])
def test_a_retained_graph_cannot_run_again_after_the_update(way):
    blocks = make()
    optimizer = fusestep.AdamW(blocks.parameters())
    optimizer.step_in_backward()
    loss = loss_of(blocks, way, 0)
    loss.backward(retain_graph=True)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation|accumulate\(\)"):
        loss.backward()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("in_backward", [False, True])
def test_autograd_refuses_a_graph_from_before_the_step(in_backward):
    blocks = make()
    optimizer = fusestep.AdamW(blocks.parameters())
    if in_backward:
        optimizer.step_in_backward()
    stale = loss_of(blocks, plain, 1)
    loss_of(blocks, plain, 0).backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("detach", [torch.Tensor.detach, lambda w: w.data, lambda w: w > 0])
@pytest.mark.parametrize("way", [reentrant, non_reentrant])
def test_recomputing_from_a_weight_that_has_moved_raises(way, detach):
    early, late = nn.Linear(64, 64), nn.Linear(64, 64)
    optimizer = fusestep.AdamW([*early.named_parameters("early"), *late.named_parameters("late")])
    optimizer.step_in_backward()
    hidden = way(lambda x: (early(x) + detach(late.bias)).sin(), batch(0).requires_grad_())
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match=r"recomputing.*'late\.bias'"):
        late(hidden).sum().backward()


@pytest.mark.parametrize("way", [reentrant, non_reentrant])
def test_hooks_and_metadata_may_read_a_weight_that_has_moved(way):
    early, late = nn.Linear(64, 64), nn.Linear(64, 64)
    optimizer = fusestep.AdamW([*early.parameters(), *late.parameters()])
    handle, seen = optimizer.step_in_backward(), []
    early.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.clone()))

    def block(x):
        return early(x.to(late.bias.dtype).type_as(late.bias)).sin() + torch.zeros_like(late.bias)

    late(way(block, batch(0).requires_grad_())).sum().backward()
    assert len(handle.updated) == 4
    optimizer.step()
    assert torch.equal(seen[0], early.bias)
