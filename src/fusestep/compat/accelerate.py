"""accelerate's checkpoints under `shard_state`. Any other set-up needs nothing from here."""

import contextlib
from typing import Any

from ..amp.wrappers import unwrapped
from ..runtime import persistence

__all__ = ["save_state"]


def save_state(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """`accelerator.save_state(...)`, with the state that `shard_state` has split. Every rank makes this call.

    accelerate's own method raises, since it would write only the main process's rows. Load with
    `accelerator.load_state`.
    """
    on_each_node = accelerator.project_configuration.save_on_each_node
    writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
    with contextlib.ExitStack() as stack:
        for optimizer in map(unwrapped, accelerator._optimizers):
            if optimizer is not None:
                stack.enter_context(persistence.saving_whole(optimizer, keep=writes))
        return accelerator.save_state(*args, **kwargs)
