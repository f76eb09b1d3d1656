"""The package as a user gets it: outside the checkout, with no compiler on the PATH."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from manual import ROOT, blocks

import fusestep

PROGRAM = """
import shutil, sys, torch, fusestep
assert fusestep.__file__.startswith(sys.argv[1]), fusestep.__file__
assert not shutil.which("cc") and "triton" not in sys.modules
w = torch.ones(100_000)
w.grad = torch.ones(100_000)
fusestep.SGD([w], lr=0.25, backend="llvm").step()
print(w.unique().tolist())
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_a_wheel_built_from_a_git_url_installs_and_steps(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *command)

    pip = [sys.executable, "-m", "pip"]
    run(
        *pip,
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "-w",
        tmp_path,
        f"git+{source.as_uri()}",
    )
    (wheel,) = tmp_path.glob(f"fusestep-{fusestep.__version__}-py3-none-any.whl")
    assert "fusestep/py.typed" in zipfile.ZipFile(wheel).namelist()
    run(*pip, "install", "--no-deps", "--no-index", "--target", site, wheel)

    environment = {**os.environ, "PATH": "", "PYTHONPATH": str(site)}
    for program, output in ((PROGRAM, "[0.75]\n"), (blocks("README.md", "python")[0], "")):
        assert run(sys.executable, "-c", program, site, cwd=tmp_path, env=environment) == output
