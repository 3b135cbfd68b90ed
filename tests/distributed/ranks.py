"""Processes that form a `torch.distributed` group on this machine, and run what they are sent."""

import datetime
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

#: Long enough for a rank that has kernels to compile first.
_SECONDS = 600


def loopback():
    """The settings that keep gloo and NCCL on this machine."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def _join(rank, backend, size, path):
    import torch.distributed as dist

    os.environ.update(loopback())
    store, timeout = dist.FileStore(str(path), size), datetime.timedelta(seconds=_SECONDS)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


class Ranks:
    def __init__(self, backend, size, folder):
        spawn = multiprocessing.get_context("spawn")
        self._workers = [ProcessPoolExecutor(1, spawn) for _ in range(size)]
        self.run(_join, backend, size, folder / "store")

    def start(self, work, *arguments):
        """The futures of ``work(rank, *arguments)``."""
        return [worker.submit(work, rank, *arguments) for rank, worker in enumerate(self._workers)]

    def run(self, work, *arguments):
        return [future.result(2 * _SECONDS) for future in self.start(work, *arguments)]

    def close(self):
        for worker in self._workers:
            worker.shutdown()
