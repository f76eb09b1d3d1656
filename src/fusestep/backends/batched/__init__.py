"""The backend of batched torch operations, for devices without kernels.

`stages` rewrites a program's passes, `code` turns each into torch calls on one tile, `tiles` packs and cuts
the jobs, `sweep` runs the calls on a job's tensors, and `launch` puts all that in order.
"""

from .launch import Launcher

__all__ = ["Launcher"]
