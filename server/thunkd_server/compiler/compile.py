"""The compiler: a module and a target in, an executable out."""

import contextlib
import time
from collections.abc import Iterator, MutableMapping, Sequence

from thunkd.errors import UnsupportedError
from thunkd_server.compiler.backends.interface import Site
from thunkd_server.compiler.backends.pipeline import build_fusion_pipeline
from thunkd_server.compiler.backends.selector import ConfigSelector
from thunkd_server.compiler.buffers.assignment import BufferAssignment, assign_buffers
from thunkd_server.compiler.codegen.kernel_compiler import KernelCompiler
from thunkd_server.compiler.codegen.persistent import CONTROL_BYTES
from thunkd_server.compiler.fusion.configs import Config
from thunkd_server.compiler.passes.optimization_pipeline import build_optimization_pipeline
from thunkd_server.compiler.passes.pass_pipeline import run_pipeline
from thunkd_server.compiler.thunk_emitter.host_entry_emitter import emit_host_entry
from thunkd_server.compiler.thunk_emitter.thunk_emitter import ThunkEmitter
from thunkd_server.executable.convolution_call import CONVOLUTION_CALL_TARGET
from thunkd_server.executable.executable import HOST_ENTRY, Executable, KernelBinary
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.executable.thunks import CommandBufferThunk, CustomCallThunk, GemmThunk, SequenceThunk, Thunk
from thunkd_server.hlo.ir import Instruction, Module

DEFAULT_OPTIONS = CompileOptions()


class CompilationObserver:
    """Callbacks invoked after each pass and stage of `compile_module`. The defaults do nothing."""

    verify_each_pass = False

    def after_pass(self, name: str, module: Module, changed: bool) -> None:
        pass

    def after_stage(self, name: str, seconds: float) -> None:
        """The stages are passes, fusion, buffers, lowering and codegen."""

    def after_buffer_assignment(self, assignment: BufferAssignment) -> None:
        pass

    def after_thunk_emission(self, instruction: Instruction, thunks: Sequence[Thunk]) -> None:
        """Called with the `thunks` emitted for each fusion, GEMM and library call."""


def compile_module(
    module: Module,
    target: Target,
    options: CompileOptions = DEFAULT_OPTIONS,
    observer: CompilationObserver | None = None,
    kernel_cache: MutableMapping[str, KernelBinary] | None = None,
    selector: ConfigSelector | None = None,
) -> Executable:
    """Compiles `module`, mutating it. Kernels in `kernel_cache` are reused, and new ones are added to it."""
    return compile_modules([module], target, options, observer, kernel_cache, selector)[0]


def compile_modules(
    modules: Sequence[Module],
    target: Target,
    options: CompileOptions = DEFAULT_OPTIONS,
    observer: CompilationObserver | None = None,
    kernel_cache: MutableMapping[str, KernelBinary] | None = None,
    selector: ConfigSelector | None = None,
) -> list[Executable]:
    """Compiles a module group: each pass runs over all `modules`, and they share `kernel_cache`."""
    observer = observer or CompilationObserver()
    pipelines = {
        "passes": build_optimization_pipeline(target, options),
        "fusion": build_fusion_pipeline(target, options, selector),
    }
    for stage, passes in pipelines.items():
        with _time_stage(stage, observer):
            run_pipeline(passes, modules, verify_each=observer.verify_each_pass, observer=observer.after_pass)
    kernel_cache = {} if kernel_cache is None else kernel_cache
    return [_build_executable(module, KernelCompiler(target, options, kernel_cache), observer) for module in modules]


def compile_site(
    site: Site, config: Config, target: Target, options: CompileOptions, kernel_cache: MutableMapping[str, KernelBinary]
) -> Executable:
    """Compiles `site` in isolation with `config`. The performance model selects every other config."""
    module = site.extract_module(config)
    if site.hero.opcode != "kernel":
        run_pipeline(build_fusion_pipeline(target, options), [module])
    return _build_executable(module, KernelCompiler(target, options, kernel_cache), CompilationObserver())


def _build_executable(module: Module, kernel_compiler: KernelCompiler, observer: CompilationObserver) -> Executable:
    target = kernel_compiler.target

    def get_workspace_sizes(instruction: Instruction) -> Sequence[int]:
        if instruction.opcode == "kernel":
            return kernel_compiler.get_workspace_sizes(instruction)
        if instruction.opcode == "while":
            return [CONTROL_BYTES] if target.is_gpu else []
        return [instruction.attrs["workspace_bytes"]]

    with _time_stage("buffers", observer):
        assignment = assign_buffers(module, get_workspace_sizes, concurrent=target.is_gpu)
    observer.after_buffer_assignment(assignment)

    with _time_stage("lowering", observer):
        thunk_emitter = ThunkEmitter(assignment, kernel_compiler, observer.after_thunk_emission)
        thunks = thunk_emitter.emit_sequence(assignment.entry)
        allocations = tuple(thunk_emitter.allocations)
        if target.is_gpu:
            thunks = SequenceThunk((CommandBufferThunk(thunks),))
        else:
            kernel_compiler.add_module(HOST_ENTRY, emit_host_entry(thunks, len(allocations)))

    families = tuple(sorted(family.value for family in kernel_compiler.families | _find_library_families(thunks)))
    if disabled_families := [family for family in families if family in kernel_compiler.options.disabled_families]:
        raise UnsupportedError(
            f"the module needs {' and '.join(disabled_families)} kernels, which are disabled for {target.name}"
        )

    with _time_stage("codegen", observer):
        binaries = kernel_compiler.collect_binaries()
    signature = assignment.arguments, assignment.results
    return Executable(target, *signature, allocations, thunks, binaries, module.program_sharding, families)


def _find_library_families(root: Thunk) -> set[KernelFamily]:
    families = set()
    for thunk in root.walk():
        if isinstance(thunk, GemmThunk):
            families.add(KernelFamily.CUBLASLT)
        elif isinstance(thunk, CustomCallThunk) and thunk.routine == CONVOLUTION_CALL_TARGET:
            families.add(KernelFamily.CUDNN)
    return families


@contextlib.contextmanager
def _time_stage(name: str, observer: CompilationObserver) -> Iterator[None]:
    start = time.perf_counter()
    yield
    observer.after_stage(name, time.perf_counter() - start)
