"""Four processes, joined by gloo on loopback, that stay alive between tests."""

import contextlib
import datetime
import faulthandler
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import traceback

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
SECONDS = 120  # for one test; a hang ends there
MESHES = {"1": [0], "2": [0, 1], "3": [0, 1, 2], "4": [0, 1, 2, 3], "2x2": [[0, 1], [2, 3]]}
MESHES["1x3"] = [[0, 1, 2]]
WORLD = 4


def _serve(rank, connection, directory):
    from torch.distributed.device_mesh import DeviceMesh

    store = dist.FileStore(f"{directory}/store", WORLD)
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=timeout)
    meshes = {
        name: DeviceMesh("cpu", ranks, mesh_dim_names=("dp", "tp") if "x" in name else ("dp",))
        for name, ranks in MESHES.items()
    }
    while True:
        try:
            function, mesh, args = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, function(meshes[mesh], *args)))
        except BaseException:  # pytest's failures are not Exceptions
            connection.send((False, f"rank {rank}: {traceback.format_exc()}"))


def _launch(connections, directory, modules):
    """Imports and compiles once, then forks the ranks: most of a rank's time would go into those two."""
    faulthandler.register(signal.SIGUSR1)
    os.setpgid(0, 0)
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    import spread

    for name in modules:
        importlib.import_module(name)
    spread.let_fsdp2_run_on_cpus()
    spread.warm_up()
    gc.freeze()  # or each collection, which Trainer and accelerate ask for, would walk and copy all modules
    children = []
    for rank, connection in enumerate(connections):
        if not (child := os.fork()):
            try:
                _serve(rank, connection, directory)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        children.append(child)
        connection.close()
    for child in children:
        os.waitpid(child, 0)
    os._exit(0)


class Pool:
    def __init__(self, modules=()):
        self._launcher, self._modules = None, modules

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._directory = tempfile.TemporaryDirectory()
        self._connections, theirs = zip(*(context.Pipe() for _ in range(WORLD)), strict=True)
        self._launcher = context.Process(target=_launch, args=(theirs, self._directory.name, self._modules))
        self._launcher.start()
        for connection in theirs:
            connection.close()

    def run(self, function, mesh, *args):
        """Calls `function(DeviceMesh, *args)` on each rank of the named mesh, and returns the results."""
        if self._launcher is None:
            self._start()
        connections = self._connections[: torch.tensor(MESHES[mesh]).numel()]
        replies = {}
        try:
            for connection in connections:
                connection.send((function, mesh, args))
            deadline = time.monotonic() + SECONDS
            while waiting := [each for each in connections if each not in replies]:
                if not (ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())):
                    break
                replies |= {each: each.recv() for each in ready}
                if not all(ok for ok, _ in replies.values()):  # the others may be waiting for that rank
                    deadline = min(deadline, time.monotonic() + 5)
        finally:
            if len(replies) < len(connections):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._launcher.pid, signal.SIGUSR1)  # each rank prints where it is waiting
                self.close(patience=0.5)
        failures = [text for ok, text in replies.values() if not ok]
        if failures or waiting:
            raise AssertionError("\n".join([*failures[:1], f"{len(waiting)} ranks did not answer"]))
        return [replies[each][1] for each in connections]

    def close(self, patience=10):
        if self._launcher is None:
            return
        for connection in self._connections:
            connection.close()
        self._launcher.join(patience)
        if self._launcher.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._launcher.pid, signal.SIGKILL)
            self._launcher.kill()
            self._launcher.join()
        self._directory.cleanup()
        self._launcher = None
