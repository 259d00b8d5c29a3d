"""Gang scheduling of multi-device runs, and the choice of each run's clique.

A device takes part in one such run at a time, and a run locks all its devices in a fixed order before it starts, so two
runs never deadlock. Single-device work that is interleaved with them needs no peer, so it always finishes.
"""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence

from thunkd_server.runtime.clique import create_clique_memory
from thunkd_server.service.admission import RequestContext
from thunkd_server.service.worker_supervisor import WorkerProcess

_MAX_CLIQUES_PER_DEVICE = 4  # NCCL communicators are slow to create, but each holds device memory

_clique_ids = itertools.count(1)


class CliqueSharedMemory:
    def __init__(self, device_count: int) -> None:
        self.clique_id = next(_clique_ids)
        self.descriptor = create_clique_memory(device_count)
        weakref.finalize(self, os.close, self.descriptor)


class DeviceLock:
    """A device's lock for multi-device runs, and its LRU cache of cliques.

    `cliques` is keyed by worker process, so a restart creates new ones.
    """

    def __init__(self, lock_order: int) -> None:
        self.lock_order = lock_order
        self.lock = threading.Lock()
        self.cliques: dict[tuple[WorkerProcess, ...], CliqueSharedMemory] = {}


@contextlib.contextmanager
def acquire_clique(
    devices: Sequence[DeviceLock], workers: tuple[WorkerProcess, ...], context: RequestContext
) -> Iterator[CliqueSharedMemory]:
    """Locks `devices` and yields their clique.

    After any failure the clique is evicted, and the next run creates a new one.
    """
    with contextlib.ExitStack() as locks:
        for device in sorted(devices, key=lambda device: device.lock_order):
            locks.enter_context(context.hold_lock(device.lock))
        cached_cliques = {device.cliques.pop(workers, None) for device in devices}
        clique = (cached_cliques.pop() if len(cached_cliques) == 1 else None) or CliqueSharedMemory(len(devices))
        for device in devices:
            if len(device.cliques) >= _MAX_CLIQUES_PER_DEVICE:
                del device.cliques[next(iter(device.cliques))]
        yield clique
        for device in devices:
            device.cliques[workers] = clique
