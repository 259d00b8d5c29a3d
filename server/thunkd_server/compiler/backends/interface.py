"""The interface of a backend, after XLA's CodegenBackend, and the sites at which backends compete."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from thunkd_server.compiler.fusion.configs import Config
from thunkd_server.compiler.fusion.outlining import collect_fused_instructions
from thunkd_server.compiler.passes.hlo_query import CONTROL_FLOW_OPCODES
from thunkd_server.compiler.passes.op_builder import make_tuple
from thunkd_server.compiler.passes.rewriter import clone_computation, copy_instructions
from thunkd_server.compiler.performance.model import Estimate
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.hlo.builder import parameter
from thunkd_server.hlo.fingerprint import get_computation_key
from thunkd_server.hlo.ir import Computation, Instruction, Module


@dataclass(frozen=True, eq=False)
class BackendCandidate:
    backend: "Backend"
    config: Config
    family: KernelFamily
    estimate: Estimate  # of the whole site


@dataclass(eq=False)
class Site:
    """An instruction that has several candidates, with the neighbours whose cost depends on the choice."""

    hero: Instruction
    instructions: set[Instruction]
    outputs: list[Instruction]
    execution_count: float  # in one run of the module
    candidates: list[BackendCandidate] = field(default_factory=list)  # the model's choice first

    is_measurable = True
    sample_factor = 1.0  # how many times the extracted module's work one execution is

    @property
    def label(self) -> str:
        """The label contains no text from the module."""
        operands = " ".join(str(operand.shape) for operand in self.hero.operands[:2])
        return f"{self.hero.attrs.get('emitter', self.hero.opcode)} {operands}"[:120]

    @functools.cached_property
    def key(self) -> str:
        """Equal for sites that compute the same."""
        computation, hero = self._extract_computation()
        return f"{get_computation_key(computation)}"[:40] + f"-{computation.get_instructions().index(hero)}"

    def extract_module(self, config: Config) -> Module:
        """A module that computes the site alone, from parameters, with `config` chosen."""
        computation, hero = self._extract_computation()
        set_config(hero, config)
        return Module(computation)

    def _extract_computation(self) -> tuple[Computation, Instruction]:
        instructions, inputs = collect_fused_instructions(self.outputs, self.instructions.__contains__)
        copies = {value: parameter(index, value.shape) for index, value in enumerate(inputs)}
        parameters = tuple(copies.values())
        copy_instructions(instructions, copies)
        _clone_control_flow(copies[instruction] for instruction in instructions)
        return Computation(parameters, make_tuple(copies[output] for output in self.outputs)), copies[self.hero]


def _clone_control_flow(instructions: Iterable[Instruction]) -> None:
    """Passes edit the bodies of loops and branches in place, so a copy needs its own."""
    for instruction in instructions:
        if instruction.opcode in CONTROL_FLOW_OPCODES:
            instruction.called = tuple(map(clone_computation, instruction.called))
            _clone_control_flow(inner for callee in instruction.called for inner in callee.get_instructions())


def set_config(instruction: Instruction, config: Config) -> None:
    instruction.attrs = {**instruction.attrs, "config": config}


class Backend[SiteT: Site](ABC):
    def __init__(self, target: Target, options: CompileOptions) -> None:
        self.target, self.options = target, options

    @abstractmethod
    def list_configs(self, site: SiteT) -> Sequence[Config]:
        """The configs that can compute the site. Of those with equal estimates, the earlier is preferred."""

    @abstractmethod
    def get_family(self, site: SiteT, config: Config) -> KernelFamily: ...

    @abstractmethod
    def estimate_time(self, site: SiteT, config: Config) -> Estimate: ...

    @abstractmethod
    def get_workspace_bytes(self, site: SiteT, config: Config) -> int: ...

    def lower(self, site: SiteT, config: Config) -> Instruction | None:
        """What replaces the hero. None leaves it, with `config` set, to fusion and the emitters."""
        return None


def add_candidates[SiteT: Site](site: SiteT, backends: Iterable[Backend[SiteT]]) -> SiteT:
    """A hero that already has a config, as in an extracted module, gets that one alone."""
    chosen = site.hero.attrs["config"]
    for backend in backends:
        for config in backend.list_configs(site):
            family = backend.get_family(site, config)
            if family not in backend.options.disabled_families and chosen in (None, config):
                site.candidates.append(BackendCandidate(backend, config, family, backend.estimate_time(site, config)))
    site.candidates.sort(key=lambda candidate: candidate.estimate.seconds)
    return site
