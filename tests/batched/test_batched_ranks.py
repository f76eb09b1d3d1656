"""Real ranks, whose all-reduces and exchanges come between the torch backend's phases."""

import os

import pytest
import torch
from other_device import NothingWide, replace_everywhere
from rank_pool import Pool
from spread import Twins, every_placement
from torch.distributed.tensor import Shard

from fusestep.backends.batched import tiles

pytestmark = pytest.mark.slow  # it starts several processes


@pytest.fixture(scope="module")
def ranks():
    if not (hasattr(os, "fork") and torch.distributed.is_available()):
        pytest.skip("needs fork and torch.distributed")
    pool = Pool()
    yield pool
    pool.close()


def twins_of(mesh, name, cases, dtype=torch.float32, **options):
    """The process that has the whole weights uses the kernels."""
    twins = Twins(mesh, name, cases, dtype, backend="torch", **options)
    kernels = Twins(mesh, name, cases, dtype, backend="llvm", **options)
    twins.alone, twins.wholes = kernels.alone, kernels.wholes
    return twins


def any_placement(mesh, name):
    cases = every_placement(mesh, [(2,), (1, 5), (2, 4, 3)])
    twins = Twins(mesh, name, cases, backend="torch") if name == "Muon" else twins_of(mesh, name, cases)
    twins.train(2).assert_close()


@pytest.mark.parametrize("name", ["Lamb", "CAME", "AdamP", "Muon"])
def test_every_placement(ranks, name):
    ranks.run(any_placement, "3", name)


def sharded_state(mesh):
    cases = [((7, 5), None), ((2,), None), ((3, 2, 4), None)]
    twins_of(mesh, "Lamb", cases, shard_state=mesh, shard_min_bytes=0).train(2).assert_close()


def test_sharded_state(ranks):
    ranks.run(sharded_state, "2")


def short_shards(mesh):
    """One rank's rows are shorter than a block, or it has none."""
    cases = [((70, 63), (Shard(1),)), ((1, 4096), (Shard(0),)), ((1, 4100), (Shard(0),))]
    for case in cases:
        twins_of(mesh, "SGD", [case], torch.bfloat16, state_format="int4").train(2).assert_same_bits()


def test_a_shard_may_be_shorter_than_a_block(ranks):
    ranks.run(short_shards, "2")


def random_rounding(mesh, widest):
    cases = [
        ((7, 45), (Shard(1),)),
        ((3, 5, 11), (Shard(1),)),
        ((101,), (Shard(0),)),
        ((9, 128), (Shard(1),)),
    ]
    options = dict(weight_format="stochastic", lr=0.25, momentum=0)
    twins = twins_of(mesh, "SGD", cases, torch.bfloat16, **options)
    twins.set_gradients(0)
    twins.alone.step()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "DEVICE_TILE", 128)
        replace_everywhere(patch, "widest_float", lambda device: widest)
        with NothingWide() if widest == torch.float32 else torch.no_grad():
            twins.ours.step()
    for param, twin in twins.pairs():
        assert torch.equal(param.full_tensor(), twin)


@pytest.mark.parametrize("widest", [torch.float64, torch.float32])
def test_random_rounding_goes_by_the_global_index(ranks, widest):
    ranks.run(random_rounding, "2", widest)
