"""The backend of batched torch operations, for devices without kernels.

`passes` rewrites a program's passes, `emitter` and `code` turn each into torch calls on one tile, `tiles`
packs and cuts the jobs, `runner` runs the calls on a tile, and `launch` puts all that in order.
"""

from .launch import Launcher

__all__ = ["Launcher"]
