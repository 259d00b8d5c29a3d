"""From `kernel` instructions to thunks and machine code. Equal kernels are emitted and compiled once."""

import os
from collections import Counter
from collections.abc import MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from thunkd.errors import LimitError
from thunkd_server.compiler.codegen import llvm_backend
from thunkd_server.compiler.codegen.device_functions import (
    ArgumentOffset,
    DeviceFunction,
    KernelEntryBuilder,
    emit_device_function,
)
from thunkd_server.compiler.codegen.emitters.registry import get_kernel_family, plan_kernel
from thunkd_server.compiler.codegen.kernel import FusionEmitterContext, KernelArgument, MemzeroStep
from thunkd_server.compiler.fusion.configs import Config, DefaultConfig
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.executable.executable import KernelBinary
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.executable.thunks import BufferSlice, KernelThunk, MemsetThunk, Thunk
from thunkd_server.hlo.fingerprint import get_computation_key
from thunkd_server.hlo.ir import Instruction

OutputOperandAliases = frozenset[tuple[int, int]]
"""The (output, operand) index pairs that share a buffer."""

DeviceFunctionCall = tuple[DeviceFunction, tuple[KernelArgument, ...]]
"""A device function, and the arguments of the enclosing kernel that are passed to it."""

# LLVM and the PTX assembler release the GIL, so they run while the next kernel is emitted.
_backend_pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "backend")
_MAX_BLOCKS = 2**31 - 1
_MAX_GPU_ARGUMENTS = 32764 // 8
_UNLABELLED_OPCODES = ("parameter", "constant", "tuple", "get-tuple-element", "broadcast", "reshape")


@dataclass(frozen=True)
class _CompiledLaunch:
    kernel_name: str
    inputs: tuple[KernelArgument, ...]
    outputs: tuple[KernelArgument, ...]
    block_count: int
    thread_count: int
    shared_bytes: int
    cancellable: bool


@dataclass(frozen=True)
class CompiledFusion:
    steps: tuple[_CompiledLaunch | MemzeroStep, ...]
    label: str

    def create_thunks(
        self, operands: Sequence[BufferSlice], outputs: Sequence[BufferSlice], workspaces: Sequence[BufferSlice]
    ) -> list[Thunk]:
        slices = {"operand": operands, "output": outputs, "workspace": workspaces}
        thunks: list[Thunk] = []
        for step in self.steps:
            if isinstance(step, MemzeroStep):
                thunks.append(MemsetThunk(workspaces[step.workspace_index], label=self.label))
                continue
            input_slices, output_slices = (
                tuple(slices[kind][index] for kind, index in arguments) for arguments in (step.inputs, step.outputs)
            )
            launch_dimensions = (step.block_count, step.thread_count, step.shared_bytes)
            thunks.append(
                KernelThunk(
                    step.kernel_name,
                    input_slices,
                    output_slices,
                    *launch_dimensions,
                    cancellable=step.cancellable,
                    label=self.label,
                )
            )
        return thunks


def get_kernel_key(instruction: Instruction) -> str:
    """Returns a key that is equal for fusions with the same kind and computation."""
    return f"{instruction.attrs['emitter']}:{get_computation_key(instruction.called[0])}"


def _check_limit(resource: str, required: int, limit: int, target: Target) -> None:
    if required > limit:
        raise LimitError(f"a kernel needs {required:,} {resource}, above the limit of {limit:,} on {target.name}")


class _KernelCacheEntry:
    """The emission plan and emitted functions of fusions with the same `get_kernel_key` (XLA: KernelReuseCache)."""

    def __init__(self, context: FusionEmitterContext) -> None:
        self.context, self.emitter = context, context.instruction.attrs["emitter"]
        self.plan = plan_kernel(context)
        self.compiled_fusions: dict[OutputOperandAliases, CompiledFusion] = {}
        self.functions: dict[tuple[OutputOperandAliases, bool], list[DeviceFunction | MemzeroStep]] = {}

    def format_label(self) -> str:
        labelled = (
            instruction for instruction in self.context.instructions if instruction.opcode not in _UNLABELLED_OPCODES
        )
        names = Counter(
            instruction.attrs["emitter"] if instruction.opcode == "kernel" else instruction.opcode
            for instruction in labelled
        )
        return f"{self.plan.variant or self.emitter}: {', '.join(name for name, _ in names.most_common(6)) or 'fill'}"


class KernelCompiler:
    def __init__(
        self, target: Target, options: CompileOptions, binary_cache: MutableMapping[str, KernelBinary]
    ) -> None:
        """`binary_cache` maps kernel names to compiled binaries, and receives the newly compiled ones."""
        self.target, self.options = target, options
        self.families: set[KernelFamily] = set()
        self._binary_cache = binary_cache
        self._keys: dict[Instruction, str] = {}
        self._reuse_cache: dict[tuple[str, Config], _KernelCacheEntry] = {}
        self._binaries: dict[str, KernelBinary | Future[KernelBinary]] = {}

    def _get_cache_entry(self, instruction: Instruction, horizontal_config: Config | None = None) -> _KernelCacheEntry:
        key = self._keys.get(instruction) or self._keys.setdefault(instruction, get_kernel_key(instruction))
        config = horizontal_config or instruction.attrs["config"] or DefaultConfig()
        if (key, config) not in self._reuse_cache:
            cache_entry = self._reuse_cache[key, config] = _KernelCacheEntry(
                FusionEmitterContext(instruction, self.target, self.options, config)
            )
            self.families.add(get_kernel_family(instruction, cache_entry.plan))
        return self._reuse_cache[key, config]

    def get_workspace_sizes(self, instruction: Instruction) -> Sequence[int]:
        return self._get_cache_entry(instruction).plan.workspace_sizes

    def compile_fusion(self, instruction: Instruction, aliases: OutputOperandAliases) -> CompiledFusion:
        cache_entry = self._get_cache_entry(instruction)
        if aliases not in cache_entry.compiled_fusions:
            steps = (
                step if isinstance(step, MemzeroStep) else self._compile_launch(step)
                for step in self._emit_steps(cache_entry, aliases, False)
            )
            cache_entry.compiled_fusions[aliases] = CompiledFusion(tuple(steps), cache_entry.format_label())
        return cache_entry.compiled_fusions[aliases]

    def emit_persistent_steps(
        self, instruction: Instruction, aliases: OutputOperandAliases
    ) -> list[list[DeviceFunctionCall] | MemzeroStep]:
        """Emits `instruction` as steps of a persistent kernel."""
        return self._emit_steps(self._get_cache_entry(instruction), aliases, True)

    def _emit_steps(
        self, cache_entry: _KernelCacheEntry, aliases: OutputOperandAliases, inside_loop: bool
    ) -> list[list[DeviceFunctionCall] | MemzeroStep]:
        """Returns the steps in execution order. The calls of one step are independent."""
        if cache_entry.emitter == FusionKind.HORIZONTAL:
            return [self._emit_horizontal_calls(cache_entry.context, aliases, inside_loop)]
        if (aliases, inside_loop) not in cache_entry.functions:
            cache_entry.functions[aliases, inside_loop] = [
                step
                if isinstance(step, MemzeroStep)
                else emit_device_function(cache_entry.context, step, aliases, inside_loop)
                for step in cache_entry.plan.steps
            ]
        functions = cache_entry.functions[aliases, inside_loop]
        return [step if isinstance(step, MemzeroStep) else [(step, step.arguments)] for step in functions]

    def _emit_horizontal_calls(
        self, context: FusionEmitterContext, aliases: OutputOperandAliases, inside_loop: bool
    ) -> list[DeviceFunctionCall]:
        outputs: dict[Instruction, list[int]] = {}
        for index, result in enumerate(context.computation.get_outputs()):
            outputs.setdefault(result if result.opcode == "kernel" else result.operands[0], []).append(index)
        operand_of_output = dict(aliases)
        calls = []
        for fusion, output_indices in outputs.items():
            outer_indices = {
                "operand": [operand.attrs["number"] for operand in fusion.operands],
                "output": output_indices,
            }
            inner_aliases = frozenset(
                (inner_index, outer_indices["operand"].index(operand_of_output[output]))
                for inner_index, output in enumerate(output_indices)
                if output in operand_of_output
            )
            (step,) = self._emit_steps(self._get_cache_entry(fusion, context.config), inner_aliases, inside_loop)
            assert not isinstance(step, MemzeroStep)
            ((function, arguments),) = step
            calls.append((function, tuple((kind, outer_indices[kind][index]) for kind, index in arguments)))
        return calls

    def _compile_launch(self, calls: list[DeviceFunctionCall]) -> _CompiledLaunch:
        written: dict[KernelArgument, bool] = {}
        for function, arguments in calls:
            for parameter, argument in zip(function.arguments, arguments, strict=True):
                written[argument] = written.get(argument, False) or parameter in function.written_arguments
        inputs, outputs = (tuple(key for key in written if written[key] == is_written) for is_written in (False, True))
        argument_indices = {argument: index for index, argument in enumerate(inputs + outputs)}
        entry, thread_count = KernelEntryBuilder(self.target.is_gpu, len(argument_indices)), calls[0][0].thread_count
        entry.emit_horizontal_calls(
            [(function, [ArgumentOffset(argument_indices[key]) for key in arguments]) for function, arguments in calls],
            entry.block_id,
        )
        block_count = sum(function.block_count for function, _ in calls)
        _check_limit("blocks", block_count, _MAX_BLOCKS, self.target)
        return _CompiledLaunch(
            self.add_entry(entry, thread_count),
            inputs,
            outputs,
            block_count,
            thread_count,
            entry.shared_bytes,
            entry.cancellable,
        )

    def add_entry(self, entry: KernelEntryBuilder, thread_count: int) -> str:
        if self.target.is_gpu:  # fusion stays within these, but one instruction may have any number of operands
            _check_limit("arrays", entry.argument_count + entry.cancellable, _MAX_GPU_ARGUMENTS, self.target)
            _check_limit(
                "bytes of shared memory", entry.shared_bytes, self.target.gpu.shared_bytes_per_block, self.target
            )
        name, text = entry.build_module(thread_count, repr(self.target))
        if name not in self._binaries:
            self._binaries[name] = self._binary_cache.get(name) or _backend_pool.submit(
                llvm_backend.compile_kernel, name, text, self.target
            )
        return name

    def add_module(self, name: str, text: str) -> None:
        """Compiles host code without optimization. `name` is not a content hash, so the result is not cached."""
        self._binaries[name] = _backend_pool.submit(llvm_backend.compile_to_object, name, text, self.target, 0)

    def collect_binaries(self) -> tuple[KernelBinary, ...]:
        binaries = []
        for name, binary in self._binaries.items():
            if isinstance(binary, Future):
                binary = binary.result()
                if name.startswith("kernel_"):
                    self._binary_cache[name] = binary
            binaries.append(binary)
        return tuple(binaries)
