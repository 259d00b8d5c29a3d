"""Choosing one candidate for each site."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from thunkd_server.compiler.backends.interface import BackendCandidate, Site
from thunkd_server.executable.autotune_result import AutotuneResult


class ConfigSelector:
    """Follows the results that it is given, by site key, and otherwise the performance model."""

    def __init__(self, results: Mapping[str, AutotuneResult] | None = None) -> None:
        self.results = dict(results or {})

    @property
    def follows_model_only(self) -> bool:
        """If so, sites whose candidates the model cannot tell apart need not be built."""
        return not self.results

    def select_candidates(self, sites: Sequence[Site], other_seconds: float = 0) -> list[BackendCandidate]:
        """`other_seconds` estimates the part of a run that lies outside these sites."""
        return [self.find_measured_candidate(site) or site.candidates[0] for site in sites]

    def find_measured_candidate(self, site: Site) -> BackendCandidate | None:
        if not self.results or not site.is_measurable or (result := self.results.get(site.key)) is None:
            return None
        candidate = next((option for option in site.candidates if option.config.to_json() == result.config), None)
        if candidate is None:
            return None
        measured_config = dataclasses.replace(candidate.config, measured_seconds=result.seconds * site.sample_factor)
        return dataclasses.replace(candidate, config=measured_config)


class PreferringSelector(ConfigSelector):
    """Takes the first candidate that satisfies a predicate, where there is one."""

    def __init__(self, is_preferred: Callable[[BackendCandidate], bool]) -> None:
        super().__init__()
        self._is_preferred = is_preferred

    def select_candidates(self, sites: Sequence[Site], other_seconds: float = 0) -> list[BackendCandidate]:
        return [next(filter(self._is_preferred, site.candidates), site.candidates[0]) for site in sites]
