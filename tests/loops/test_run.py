"""`python -m fusestep run`, on programs that know nothing of fusestep."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import movement_error

from fusestep.cli.main import main

PROGRAMS = Path(__file__).with_name("unchanged")
RUN = ["-m", "fusestep", "run"]
REPLACED, NOTHING = "fusestep has replaced torch.optim.", "has replaced no optimizer"


def python(*arguments, status=0, cwd=None, **variables):
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | variables, cwd=cwd, capture_output=True, text=True)
    assert process.returncode == status, process.stderr
    return process


@pytest.mark.slow
def test_the_stock_trainer_and_trls_resume_torchs_checkpoints_under_accelerate_launch(tmp_path):
    from accelerate.state import AcceleratorState

    names, program = ("Trainer", "SFTTrainer", "DPOTrainer"), PROGRAMS / "with_trainers.py"
    runpy.run_path(program)["main"](tmp_path)
    AcceleratorState._reset_state(reset_partial_state=True)
    theirs = [torch.load(tmp_path / f"{name}.pt") for name in names]
    said = python("-m", "accelerate.commands.launch", "--cpu", *RUN, program, tmp_path).stderr
    assert said.count(f"{REPLACED}AdamW") == 3 and NOTHING not in said
    for name, (module, start, wanted) in zip(names, theirs, strict=True):
        ours, _, found = torch.load(tmp_path / f"{name}.pt")
        assert module.startswith("torch.") and ours.startswith("fusestep.")
        assert movement_error(found, wanted, start) < 1e-4, name


@pytest.mark.slow
def test_the_process_that_lightning_starts_gets_ours_too(tmp_path):
    said = python(*RUN, "--state-format", "int8", PROGRAMS / "with_lightning.py", tmp_path).stderr
    (keys, first), (other_keys, second) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert "exp_avg_int8" in keys and keys == other_keys and torch.equal(first, second) and first.any()
    assert said.count(REPLACED) == 1 and "state_format=int8" in said and NOTHING not in said


@pytest.mark.slow
def test_fsdp2_under_torchrun_resumes_torchs_folder_in_another_format(tmp_path):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    python(*torchrun, PROGRAMS / "with_fsdp.py", tmp_path, "", "torch")
    said = python(
        *torchrun, *RUN, "--state-format=int8", PROGRAMS / "with_fsdp.py", tmp_path, "torch", "ours"
    )
    (_, wanted), (keys, found) = (torch.load(tmp_path / f"{name}1.pt") for name in ("torch", "ours"))
    assert "exp_avg_int8" in keys and (found - wanted).abs().sum() < 0.05 * wanted.abs().sum()
    assert said.stderr.count(REPLACED) == 1 and "bytes on this rank" in said.stderr


PLAIN = """
import os, sys
print(__name__, sys.argv[1:], sys.path[0] == os.getcwd(), end=" ")
print(os.environ["HIDDEN"], "torch" in sys.modules, sys.flags.dont_write_bytecode)
import fusestep, torch
w = torch.ones(64, 64, requires_grad=True)
w.sum().backward()
torch.optim.SGD([w], momentum=0.9).step()
sys.exit(3)
"""


@pytest.mark.slow
def test_a_module_gets_its_arguments_flags_and_exit_status_and_its_own_sitecustomize(tmp_path):
    (tmp_path / "program.py").write_text(PLAIN)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import os; os.environ['HIDDEN'] = 'ran'")
    arguments = "--state-format", "bf16", "-m", "program", "--state-format", "x", "-m", "a b"
    path = os.pathsep.join([str(site), *sys.path])
    process = python("-B", *RUN, *arguments, status=3, cwd=tmp_path, PYTHONPATH=path)
    assert process.stdout == "__main__ ['--state-format', 'x', '-m', 'a b'] True ran False 1\n"
    assert process.stderr.splitlines() == [
        f"{REPLACED}SGD, with state_format=bf16 and weight_format=master32. Its state takes 8,200 bytes."
    ]


LATE_IMPORTS = """
import prodigyopt, sys, torch  # the first is still loading when it imports torch
print([name for name in ("bitsandbytes", "transformers", "timm", "schedulefree") if name in sys.modules])
import schedulefree
for cls in (prodigyopt.Prodigy, schedulefree.AdamWScheduleFree, torch.optim.AdamW):
    print(hasattr(cls([torch.ones(3, requires_grad=True)]), "explain"))
"""


@pytest.mark.slow
def test_packages_are_patched_as_the_program_imports_them_and_none_for_our_sake(tmp_path):
    pytest.importorskip("prodigyopt"), pytest.importorskip("schedulefree")
    (tmp_path / "program.py").write_text(LATE_IMPORTS)
    process = python(*RUN, "--only", "prodigyopt,schedulefree", tmp_path / "program.py")
    assert process.stdout.split() == ["[]", "True", "True", "False"]


SPAWNING = """
import multiprocessing
def train():
    import torch
    torch.optim.SGD([torch.ones(3, requires_grad=True)])
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=train)
    worker.start()
    worker.join()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "status", "warnings"),
    [("import warnings; warnings.simplefilter('ignore')", 0, 1), ("1 / 0", 1, 0), (SPAWNING, 0, 0)],
    ids=["no optimizer", "a crash", "only in a worker"],
)
def test_it_warns_at_exit_if_no_process_has_replaced_anything(text, status, warnings, tmp_path):
    (tmp_path / "program.py").write_text(text)
    said = python(*RUN, tmp_path / "program.py", status=status, TMPDIR=str(tmp_path)).stderr
    assert said.count(NOTHING) == warnings and not list(tmp_path.glob("fusestep-run-*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a script"),
        (["python", "x.py"], "no script python"),
        (["--state-format", "9", "x"], "int8"),
        (["--only", "torch,bnb", "x"], "bitsandbytes, came_pytorch"),
    ],
)
def test_a_bad_command_line_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["run", *arguments])
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_option_gives_any_option_of_every_class(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import torch\n"
        "p = torch.zeros(4, requires_grad=True)\n"
        "optimizer = torch.optim.SGD([p], lr=1)\n"
        "for size in (torch.nan, 100.0):\n"
        "    p.grad = torch.full((4,), size)\n"
        "    optimizer.step()\n"
        "print(f'{p[0]:.3f}')"
    )
    options = "--option", "skip_nonfinite=weight", "--option", "max_grad_norm_per_weight=1e-1"
    assert python(*RUN, *options, program).stdout == "-0.050\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--option skip_spikes", "--option 'skip_spikes' is not like"),
        ("--option skip_spikes=-1", "Invalid skip_spikes"),
        ("--option lr=1", "not ['lr']"),
        ("--option backend=torch --backend llvm", "backend is given twice"),
    ],
)
def test_a_bad_option_stops_before_the_program_starts(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(["run", *flags.split(), __file__])
    assert message in capsys.readouterr().err
