"""The code of the pages on multi-GPU training runs on several ranks."""

import subprocess
import sys

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from manual import blocks, build_model, run_page
from torch.distributed import init_device_mesh
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import fusestep


def reference_page(_, folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = fully_shard(build_model(), mesh=mesh)
    optimizer = fusestep.AdamW(model.parameters())
    for p in model.parameters():
        p.grad = p.detach().clone()
    optimizer.step()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        dcp.save({"optimizer": get_state_dict(model, optimizer)[1]}, checkpoint_id="saved")
        optimizer = fusestep.AdamW(model.parameters())
        run_page("reference/distributed.md", dist=dist, mesh=mesh, model=model, optimizer=optimizer)
    return [float(state["step"]) for state in optimizer.state.values()]


def test_the_reference_runs(ranks, tmp_path):
    assert ranks.run(reference_page, "4", tmp_path) == [[1.0] * 6] * 4


@pytest.mark.slow
def test_the_guide_is_a_script_for_torchrun(tmp_path):
    # torch's gloo threads can abort Python's own shutdown.
    (tmp_path / "train.py").write_text("\n".join([*blocks("guides/multi-gpu.md", "python"), "os._exit(0)"]))
    (command,) = blocks("guides/multi-gpu.md", "sh")
    arguments = [sys.executable, "-m", "torch.distributed.run", *command.split()[1:]]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "checkpoint" / ".metadata").exists()
