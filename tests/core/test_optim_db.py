"""torch's own table of configurations and errors, in both backends."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# Everything in the table that we leave out, and why.
CLASSES_LEFT_OUT = {
    "LBFGS": "it searches along a line and keeps a history; it has no rule for one tensor",
}
TENSOR_OPTION = "`foreach` has no effect here, so tensor options always work"
ERRORS_LEFT_OUT = {
    ("Adam", "lr as Tensor doesn't work with foreach & not capturable"): TENSOR_OPTION,
    ("AdamW", "lr as Tensor doesn't work with foreach & not capturable"): TENSOR_OPTION,
    ("Adam", r"betas\[0\] as a Tensor is not supported for capturable=False and foreach=True"): TENSOR_OPTION,
    (
        "AdamW",
        r"betas\[0\] as a Tensor is not supported for capturable=False and foreach=True",
    ): TENSOR_OPTION,
    ("Muon", "only support 2D parameters"): "the case has three dimensions, which our Muon takes",
    ("SparseAdam", "complex not supported"): "ours takes complex weights, as our Adam does",
}


@pytest.mark.slow
def test_configurations_and_errors():
    here = Path(__file__).parent
    path = os.pathsep.join([str(here.parent), *sys.path])
    process = subprocess.run(
        [sys.executable, here / "optim_db_report.py"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    reports = json.loads(process.stdout)
    assert {name for name, report in reports.items() if report is None} == CLASSES_LEFT_OUT.keys()
    reports = {name: report for name, report in reports.items() if report is not None}
    assert len(reports) == 13 + hasattr(torch.optim, "Muon")
    assert all(report["movements"] and report["errors"] for report in reports.values())

    too_far = [
        (name, *case, error)
        for name, report in reports.items()
        for *case, error in report["movements"]
        if not error < (4 * 2**-8 if name == "Muon" else 1e-5)  # Muon iterates in bf16
    ]
    assert too_far == []
    unexpected = {
        (name, case): outcome
        for name, report in reports.items()
        for case, outcome in report["errors"]
        if outcome
    }
    assert unexpected == dict.fromkeys(ERRORS_LEFT_OUT, "accepted")
