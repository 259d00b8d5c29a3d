"""Records the passes, buffer assignment and thunks of one compilation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from thunkd.errors import InvalidArgumentError
from thunkd_server.autotuning.run_task import TaskCompilation
from thunkd_server.cache.compile_task import CompileTask
from thunkd_server.compiler.backends.pipeline import build_fusion_pipeline
from thunkd_server.compiler.backends.selector import ConfigSelector
from thunkd_server.compiler.buffers.assignment import BufferAssignment
from thunkd_server.compiler.fusion.fusion_pipeline import FUSION_PASS_NAME, explain_fusion
from thunkd_server.compiler.passes.optimization_pipeline import build_optimization_pipeline
from thunkd_server.compiler.passes.pass_pipeline import Pass, run_pipeline
from thunkd_server.executable.executable import KernelBinary
from thunkd_server.executable.thunks import BufferSlice, KernelThunk, Thunk
from thunkd_server.hlo.ir import Instruction, Module

INPUT_PASS_NAME = "input"
"""A pseudo-pass name for the module before any pass."""


@dataclass(frozen=True)
class ValueLiveRange:
    """The live range of a computed value, in schedule steps. The body of a loop counts once."""

    buffer_slice: BufferSlice
    first_step: int
    last_step: int
    description: str


@dataclass(frozen=True)
class KernelUsage:
    code: KernelBinary
    launches: list[KernelThunk]
    origins: list[Instruction]


class CompilationTrace(TaskCompilation):
    def __init__(self, module: Module, task: CompileTask) -> None:
        self.name = module.name
        self.passes: list[tuple[str, bool]] = []
        self._origins: dict[int, Instruction] = {}  # by identity, since equal thunks may have different origins
        self._thunks: dict[Instruction, list[Thunk]] = {}
        super().__init__(module, task)

    def after_pass(self, name: str, module: Module, changed: bool) -> None:
        self.passes.append((name, changed))

    def after_buffer_assignment(self, assignment: BufferAssignment) -> None:
        self._assignment = assignment

    def after_thunk_emission(self, instruction: Instruction, thunks: Sequence[Thunk]) -> None:
        leaves = [leaf for thunk in thunks for leaf in thunk.walk() if not leaf.get_children()]
        self._origins.update((id(thunk), instruction) for thunk in (*thunks, *leaves))
        self._thunks[instruction] = leaves

    def get_thunks(self, instruction: Instruction) -> list[Thunk]:
        return self._thunks[instruction]

    def get_tuned_seconds(self, instruction: Instruction) -> float | None:
        """Returns the autotuner's time for `instruction`. That of a GEMM or a convolution includes the epilogue."""
        fused_instructions = instruction.called[0].get_instructions() if instruction.opcode == "kernel" else []
        configs = (candidate.attrs.get("config") for candidate in (instruction, *fused_instructions))
        return next((config.measured_seconds for config in configs if config and config.measured_seconds), None)

    def get_origin(self, thunk: Thunk) -> Instruction | None:
        return self._origins.get(id(thunk))

    def list_kernels(self) -> list[KernelUsage]:
        """In the order of their first launch."""
        launches: dict[str, list[KernelThunk]] = defaultdict(list)
        for thunk in self.executable.thunks.walk():
            if isinstance(thunk, KernelThunk):
                launches[thunk.kernel].append(thunk)
        code = {code.name: code for code in self.executable.code}
        return [
            KernelUsage(code[name], thunks, list(dict.fromkeys(filter(None, map(self.get_origin, thunks)))))
            for name, thunks in launches.items()
        ]

    def list_live_ranges(self) -> list[ValueLiveRange]:
        steps = list(self._assignment.entry.walk())
        end_of_run = 1 + max((value.start for step in steps for value in step.outputs), default=0)
        live_ranges = []
        for step in steps:
            instruction = step.instruction
            producer = (
                "copy"
                if instruction is None
                else f"{instruction.attrs.get('emitter', '')} {instruction.opcode}".lstrip()
            )
            roles = [(value, f"result of {producer}") for value in step.outputs]
            roles += [(value, f"workspace of {producer}") for value in step.workspaces]
            if step.opcode == "while":
                state = step.called_sequences[1].parameters
                roles += [(state[index], "state of while") for _, index in step.in_place]
            for value, role in roles:
                if value.size:
                    last_step = min(value.end, end_of_run)
                    live_ranges.append(ValueLiveRange(self._assignment.slices[value], value.start, last_step, role))
        return sorted(live_ranges, key=lambda live_range: live_range.first_step)


def _list_passes(task: CompileTask) -> list[Pass]:
    fusion_passes = build_fusion_pipeline(task.target, task.options, ConfigSelector(task.known_results))
    return [*build_optimization_pipeline(task.target, task.options), *fusion_passes]


def run_passes(module: Module, task: CompileTask, last_pass: str) -> Module:
    """Runs the pipeline through `last_pass`: a 1-based index, or a name (its last occurrence)."""
    passes = _list_passes(task)
    names = [INPUT_PASS_NAME, *(hlo_pass.name for hlo_pass in passes)]
    pass_counts = {name: count for count, name in enumerate(names)} | {str(count): count for count in range(len(names))}
    if last_pass not in pass_counts:
        raise InvalidArgumentError(f"there is no pass {last_pass!r}; the passes are {', '.join(dict.fromkeys(names))}")
    run_pipeline(passes[: pass_counts[last_pass]], [module])
    return module


def explain_fusion_decision(module: Module, task: CompileTask, first_name: str, second_name: str) -> str:
    first_name, second_name = first_name.removeprefix("%"), second_name.removeprefix("%")
    names = {item.name for computation in module.get_computations() for item in computation.get_instructions()}
    for name in (first_name, second_name):
        if name not in names:
            raise InvalidArgumentError(f"no instruction is named {name!r}; `--after {INPUT_PASS_NAME}` shows the names")
    passes = _list_passes(task)
    run_pipeline(passes[: [item.name for item in passes].index(FUSION_PASS_NAME)], [module])
    return explain_fusion(module, task.target, task.options, first_name, second_name)
