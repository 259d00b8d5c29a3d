"""Installs the simulated GPU when a process first imports the CUDA driver bindings. Other processes import nothing."""

import os
import sys

_ROOT = os.path.abspath(os.path.join(__file__, "../../../.."))


class _InstallOnImport:
    def find_spec(self, name, path=None, target=None):
        if name in ("cuda.bindings.driver", "nvmath") and not hasattr(self, "done"):
            self.done = True
            sys.path.insert(0, _ROOT)
            try:
                from tests import sim

                sim.install()
            finally:
                sys.path.remove(_ROOT)


sys.meta_path.insert(0, _InstallOnImport())
