"""Runs saved in format version 2 or later, in each way that users save one.

`python samples_from_v2.py DIRECTORY` writes them. A released version's files are never written again.
"""

import pickle
import sys
from pathlib import Path

import torch
from samples import AFTER, BEFORE, advance, decoded, load_folder, masters, pattern, sampled, save_folder
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import fusestep

WHOLE = StateDictOptions(full_state_dict=True)
# Only a weight of 4,096 elements or more has narrow state.
RUNS = {
    "default": ((7, 33), {}),
    "averaged": ((7, 33), dict(ema_decay=0.75)),
    "int8": ((59, 70), dict(weight_format="master24", state_format="int8", seed=7)),
    "int4": ((59, 70), dict(weight_format="stochastic", state_format="int4", seed=7)),
}


def build_run(name, start=200, lr=0.5):
    """By default with weights and an lr that a load has to replace."""
    shape, options = RUNS[name]
    model = nn.ParameterList([pattern(shape, start).bfloat16()])
    return model, fusestep.AdamW(model.parameters(), lr=lr, **options)


def _save_file(model, optimizer, path):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


def _load_file(model, optimizer, path):
    saved = torch.load(path, weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer


def _save_whole(model, optimizer, path):
    torch.save(get_state_dict(model, optimizer, options=WHOLE), path)


def _load_whole(model, optimizer, path):
    weights, state = torch.load(path, weights_only=True)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=WHOLE)
    return model, optimizer


WAYS = {
    "file.pt": (_save_file, _load_file),
    "whole.pt": (_save_whole, _load_whole),
    "run.pickle": (
        lambda model, optimizer, path: path.write_bytes(pickle.dumps((model, optimizer))),
        lambda _, __, path: pickle.loads(path.read_bytes()),
    ),
    "folder": (save_folder, lambda model, optimizer, path: (model, load_folder(model, optimizer, path))),
}


def values(name, model, optimizer):
    if "ema_decay" not in RUNS[name][1]:
        return decoded(optimizer)
    averages = fusestep.master_state_dict(model, optimizer, ema=True)
    return decoded(optimizer) | {"averages": sampled(averages.values())}


def record(directory):
    """The outcomes are those of the run that was saved, so they owe nothing to loading."""
    outcomes = {}
    for name in RUNS:
        (directory / name).mkdir(parents=True)
        model, optimizer = build_run(name, start=100, lr=1e-2)
        advance(optimizer, BEFORE)
        for way, (save, _) in WAYS.items():
            save(model, optimizer, directory / name / way)
        outcomes[name] = {"loaded": values(name, model, optimizer)}
        outcomes[name]["later"] = masters(advance(optimizer, AFTER))
    torch.save(outcomes, directory / "outcomes.pt")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
