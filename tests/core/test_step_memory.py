"""What a step allocates, beyond its state."""

import weakref

import pytest
import torch
from helpers import MUONS, build, train, weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusestep

# One of GPT-2's blocks. Scratch is in proportion to the number of blocks.
BLOCK = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), *[(768,)] * 5]


class Allocations(TorchDispatchMode):
    """Records the size of every new storage that torch makes."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        old = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for x in tree_leaves(result):
            if torch.is_tensor(x) and not x.is_meta and x.untyped_storage().data_ptr() not in old:
                self.sizes.append(x.untyped_storage().nbytes())
        return result


@pytest.fixture(scope="module")
def block():
    params = weights(BLOCK)
    for p in params:
        p.grad = p.detach().flip(0)
    return params


@pytest.mark.parametrize("name", fusestep.names())
def test_extra_memory_is_under_two_percent(name, block):
    """Everything that two steps allocate, summed as if nothing were freed, less the state."""
    # Matrix products would take seconds here, so they are left out.
    quick = {"ns_steps": 0} if name in MUONS else {"max_precondition_dim": 1} if name == "SOAP" else {}
    quick |= {"memory_save_mode": "all_diag"} if name == "Kron" else {}
    optimizer = build(name, block, rank=None, max_grad_norm=1.0, ema_decay=0.9, **quick)
    with Allocations() as first:
        optimizer.step()
    with Allocations() as second:
        optimizer.step()
    if name in (*MUONS, "Kron"):  # they take large matrices one at a time
        assert max(second.sizes) <= max(p.nbytes for p in block)
        return
    state = sum(x.nbytes for each in optimizer.state.values() for x in each.values())
    assert 0 < sum(first.sizes) - state < 0.02 * sum(p.nbytes for p in block)
    assert sum(second.sizes) < min(p.nbytes for p in block)


def test_the_optimizer_keeps_no_gradient_alive_and_is_freed_at_once():
    params = weights([(37,), (43, 17)])
    optimizer = fusestep.Lamb(params)
    train(optimizer, params, 2)
    grad, state = weakref.ref(params[0].grad), weakref.ref(optimizer.state[params[0]]["exp_avg"])
    optimizer.zero_grad()
    assert grad() is None
    del optimizer
    assert state() is None
