"""What Trainer and Lightning log of an optimizer's step."""

import torch
from torch import nn

from ..runtime.optimizer import Optimizer


def norms_to_log(optimizer: Optimizer, model: nn.Module) -> dict[str, float]:
    """The last step's norms for each weight that had a gradient, under keys like "grad_norm/fc.weight"."""
    if (norms := optimizer.norms) is None:
        return {}
    names = {param: name for name, param in model.named_parameters()}
    params = dict.fromkeys(param for group in optimizer.param_groups for param in group["params"])
    rows = torch.stack([norms.grad, norms.weight, norms.update], 1).tolist()
    return {
        f"{kind}/{names.get(param, label)}": value
        for param, label, row in zip(params, norms.names, rows, strict=True)
        if any(row)
        for kind, value in zip(("grad_norm", "weight_norm", "update_norm"), row, strict=True)
    }


def skips_to_log(optimizer: Optimizer) -> dict[str, float]:
    """The count of skipped steps, if the optimizer is set to skip any or has done so."""
    count = int(optimizer.skipped_steps)
    return {"skipped_steps": count} if count or optimizer.skip_nonfinite or optimizer.skip_spikes else {}
