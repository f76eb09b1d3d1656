"""A long vector has blocks where every rank's piece is whole blocks, and bf16 state where it is not."""

import pytest
import torch
from helpers import build, raw, train, weights
from spread import Twins, whole
from torch.distributed.tensor import Shard

LONG = [((65536,), (Shard(0),))]


def in_whole_blocks(mesh, state_format):
    Twins(mesh, "AdamW", LONG, state_format=state_format).train(2).assert_same_bits()


@pytest.mark.parametrize("state_format", ["int8", "int4"])
def test_pieces_of_whole_blocks_have_the_bits_of_one_process(ranks, state_format):
    ranks.run(in_whole_blocks, "2", state_format)


def in_cut_blocks(mesh, state_format):
    twins = Twins(mesh, "AdamW", LONG, state_format=state_format)
    train(twins.alone, twins.wholes, 2)
    twins.ours.load_state_dict(twins.alone.state_dict())
    in_bf16 = build("AdamW", weights([(65536,)]), state_format="bf16")
    in_bf16.load_state_dict(twins.alone.torch_state_dict())
    for key, expected in in_bf16.state_dict()["state"][0].items():
        assert raw(whole(twins.ours.state[twins.params[0]][key])) == raw(expected)
    twins.train(1, first=2)
    assert twins.ours.state[twins.params[0]]["exp_avg"].dtype == torch.bfloat16


@pytest.mark.parametrize("state_format", ["int8", "int4"])
def test_ranks_that_would_cut_blocks_load_them_into_bf16(ranks, state_format):
    ranks.run(in_cut_blocks, "3", state_format)
