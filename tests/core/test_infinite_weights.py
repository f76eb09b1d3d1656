"""A learned mask holds -inf. Without weight decay, the peers leave it as it is."""

import pytest
import torch
from helpers import MUONS, USUAL, WITHOUT_DECAY, movement_error, peer, ready, train, weights

import fusestep

# The rest have no peer, or one that turns such a weight into NaN, as it averages or measures the weights.
NAMES = [name for name in fusestep.names() if name not in ("BertAdam", "Adafactor") and "Free" not in name]
CASES = [(name, {}) for name in NAMES] + [("Lamb", {"decoupled_decay": True})]


@pytest.mark.parametrize("backend", ["llvm", "reference"])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_an_infinite_weight_stays_so_and_spoils_no_other(name, options, backend):
    options = options if name in WITHOUT_DECAY else {**options, "weight_decay": 0}
    ours, theirs, start = (weights([(7, 7) if name == "SOAP" else (5, 7)]) for _ in range(3))
    for (w,) in (ours, theirs):
        w.data[0, 0] = -torch.inf
    train(ready(fusestep.create(name, ours, backend=backend, **USUAL[name] | options)), ours, 3)
    train(peer(name)(theirs, **USUAL[name] | options), theirs, 3)
    assert ours[0][0, 0] == theirs[0][0, 0] == -torch.inf
    rest = ([w.flatten()[1:]] for (w,) in (ours, theirs, start))
    assert movement_error(*rest) < (2**-6 if name in MUONS else 1e-5)
