"""The code of the page on many devices runs on four ranks."""

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from manual import run_page
from torch.distributed import init_device_mesh
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

IMPORTED = (init_device_mesh, get_state_dict, set_state_dict, fully_shard, DistributedDataParallel)


def page(_, folder):
    given = {each.__name__: each for each in IMPORTED}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        names = run_page("many-devices.md", dist=dist, dcp=dcp, device_type="cpu", **given)
    return [float(state["step"]) for state in names["optimizer"].state.values()]


def test_its_code_runs(ranks, tmp_path):
    assert ranks.run(page, "4", tmp_path) == [[1.0] * 6] * 4
