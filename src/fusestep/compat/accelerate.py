"""accelerate's checkpoints under `shard_state`. Any other set-up needs nothing from here."""

import contextlib
from typing import Any

from ..amp.wrappers import unwrapped
from ..runtime import persistence

__all__ = ["save_state"]


def save_state(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """`accelerator.save_state(...)` for an optimizer with `shard_state`. Every rank makes this call.

    It gathers the sharded state to the writing rank's CPU. accelerate's own method raises, since it would
    write only the main process's shard. Load with `accelerator.load_state`.

    Args:
        accelerator: The `Accelerator` that has prepared the optimizer.
        *args: As for its `save_state`.
        **kwargs: Likewise.

    Examples:
        >>> from accelerate import Accelerator
        >>> from fusestep.compat.accelerate import save_state
        >>> accelerator = Accelerator()
        >>> model, optimizer = accelerator.prepare(model, fusestep.AdamW(model.parameters()))
        >>> folder = save_state(accelerator, "saved")
    """
    on_each_node = accelerator.project_configuration.save_on_each_node
    writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
    with contextlib.ExitStack() as stack:
        for optimizer in map(unwrapped, accelerator._optimizers):
            if optimizer is not None:
                stack.enter_context(persistence.saving_whole(optimizer, keep=writes))
        return accelerator.save_state(*args, **kwargs)
