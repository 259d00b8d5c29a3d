"""The cliques that a worker's device belongs to. The frontend decides which stay cached."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from thunkd_server.runtime.clique import Clique
from thunkd_server.runtime.device import Device


class CliqueCache:
    """Caches this device's cliques. Call only while the device is idle."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._cliques: dict[int, Clique] = {}

    def update_cliques(self, message: dict[str, Any], descriptor: int) -> int:
        """Opens the clique that `message` names, closes those that it evicts, and returns the clique's id."""
        clique_id = message["clique"]
        for stale_id in self._cliques.keys() - {clique_id, *message["keep"]}:
            self._cliques.pop(stale_id).close()
        try:
            if clique_id not in self._cliques:
                self._cliques[clique_id] = Clique(descriptor, message["rank"], message["size"])
        finally:
            os.close(descriptor)
        return clique_id

    @contextlib.contextmanager
    def join_clique(self, clique_id: int) -> Iterator[None]:
        """Scopes one run, which must be synchronized inside the block.

        Raises if the clique was aborted, since the results are then invalid.
        """
        clique = self._cliques[clique_id]
        self._device.set_clique(clique)
        try:
            yield
            clique.raise_if_aborted()
        finally:
            self._device.set_clique(None)
            if clique.is_aborted:
                self._cliques.pop(clique_id).close()
