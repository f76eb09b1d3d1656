"""Runs torch's own table of optimizer configurations and errors, and prints the outcomes as JSON.

Importing the table changes torch's global settings, so this is a process of its own.
"""

import json
import re
import warnings

import sparse_runs
import torch
from helpers import movement_error, train, weights
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import fusestep


def movement(ours, theirs, options, shapes, dtype, backend):
    runs = []
    for cls, extra in ((ours, {"backend": backend}), (theirs, {})):
        runs.append(weights(shapes, dtype))
        train(cls(runs[-1], **options, **extra), runs[-1], 20)
    return movement_error(*runs, weights(shapes, dtype))


def complaint(cls, case):
    """None if the class raises what the table expects; otherwise what happened."""
    given = case.optimizer_error_input
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            optimizer = cls(weights([(2, 2)]) if given.params is None else given.params, **given.kwargs)
            if case.error_on == OptimizerErrorEnum.STEP_ERROR:
                optimizer.step()
    except Exception as error:
        expected = isinstance(error, case.error_type) and re.search(case.error_regex, str(error))
        return None if expected else repr(error)
    return "accepted"


def report(info):
    ours = getattr(fusestep, info.optim_cls.__name__, None)
    if ours is None:
        return None
    shapes = [(13, 17)] if ours is fusestep.Muon else [(13, 17), (5,)]
    theirs = sparse_runs.SparseAdam if ours is fusestep.SparseAdam else info.optim_cls
    cases = info.optim_inputs_func(device="cpu", dtype=torch.float32)
    runs = [(case, torch.float32) for case in cases]
    runs += [(cases[-1], torch.complex64)] if info.supports_complex else []
    errors = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    return {
        "movements": [
            (
                case.desc,
                str(dtype),
                backend,
                movement(ours, theirs, case.kwargs, shapes, dtype, backend),
            )
            for case, dtype in runs
            for backend in ("llvm", "reference")
        ],
        "errors": [(case.optimizer_error_input.desc, complaint(ours, case)) for case in errors],
    }


if __name__ == "__main__":
    print(json.dumps({info.optim_cls.__name__: report(info) for info in optim_db}))
