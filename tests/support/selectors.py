"""Selectors that force a choice of configs."""

import itertools

from tests.support.run import compile_hlo
from thunkd_server.compiler.backends.selector import ConfigSelector, PreferringSelector
from thunkd_server.compiler.compile import DEFAULT_OPTIONS


class _IndexSelector(ConfigSelector):
    """Takes each site's candidate at `index`, or its last."""

    follows_model_only = False

    def __init__(self, index):
        super().__init__()
        self._index, self.has_more = index, False

    def select_candidates(self, sites, other_seconds=0):
        self.has_more |= any(len(site.candidates) > self._index + 1 for site in sites)
        return [site.candidates[min(self._index, len(site.candidates) - 1)] for site in sites]


def compile_each_candidate(hlo, device, options=DEFAULT_OPTIONS):
    """Returns the distinct executables: some configs are equivalent to the emitter's default."""
    executables = {}
    for index in itertools.count():
        executable = compile_hlo(hlo, device, options, selector := _IndexSelector(index))
        executables[executable.thunks] = executable
        if not selector.has_more:
            return list(executables.values())


def prefer_family(family):
    return PreferringSelector(lambda candidate: candidate.family == family)


def prefer_config(config):
    return PreferringSelector(lambda candidate: candidate.config == config)
