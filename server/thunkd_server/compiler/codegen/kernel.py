"""The inputs and results of a fusion emitter, and the builder that it emits a kernel into."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen import cancellation
from thunkd_server.compiler.codegen.builder import IRBuilder, Value, get_bit_width
from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, get_index_type, make_symbol
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, IrArray, Mask, Pointer
from thunkd_server.compiler.fusion.configs import Config, UnrollConfig
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.hlo.ir import Computation, Instruction

WARP_SIZE = 32
BLOCK_THREADS = 256
"""The default block size. Launches of one size can share a horizontally fused or persistent kernel."""

KernelArgument = tuple[Literal["operand", "output", "workspace"], int]


@dataclass(frozen=True)
class FusionEmitterContext:
    """A fusion to emit, with its target, compile options and autotuning config."""

    instruction: Instruction
    target: Target
    options: CompileOptions
    config: Config | None = None

    def get_config[ConfigT: Config](self, config_type: type[ConfigT]) -> ConfigT | None:
        """Returns `config` if it is a `config_type`; None selects the emitter's defaults."""
        return self.config if isinstance(self.config, config_type) else None

    def get_vector_count(self, default: int) -> int:
        return self.config.vector_count if isinstance(self.config, UnrollConfig) else default

    @property
    def computation(self) -> Computation:
        return self.instruction.called[0]

    @property
    def on_gpu(self) -> bool:
        return self.target.is_gpu

    @property
    def block_size(self) -> int:
        return BLOCK_THREADS if self.on_gpu else 1

    @cached_property
    def instructions(self) -> list[Instruction]:
        return self.computation.get_instructions()


@dataclass(frozen=True)
class KernelSpec:
    """Launch dimensions, and `emit_body`, which emits one thread's code.

    On the host a block is a single-threaded task.
    """

    block_count: int
    thread_count: int
    emit_body: Callable[["KernelBuilder"], None]


@dataclass(frozen=True)
class MemzeroStep:
    """Fills a workspace with zeros."""

    workspace_index: int


@dataclass(frozen=True)
class FusionEmissionPlan:
    """The kernel launches and memsets that run a fusion.

    Cheap to create: no code is emitted until `emit_body` is called.
    """

    steps: Sequence[KernelSpec | MemzeroStep]
    workspace_sizes: Sequence[int] = ()  # in bytes
    variant: str = ""  # the emitter's strategy, used in thunk labels
    configs: Sequence[Config] = ()  # alternatives to the default for the autotuner; all give correct results
    family: KernelFamily | None = None  # None means the family named after the emitter


class KernelBuilder:
    """Builds one kernel body, and maps operands, outputs and workspaces to pointers with their aliasing information.

    Distinct arguments never overlap. An output that aliases an operand is one argument under both names.
    """

    def __init__(
        self,
        context: FusionEmitterContext,
        spec: KernelSpec,
        aliases: frozenset[tuple[int, int]],
        inside_loop: bool = False,
    ) -> None:
        self.context = context
        self.on_gpu = context.on_gpu
        self.builder = IRBuilder()
        self.pointers: dict[KernelArgument, Pointer] = {}
        self.shared_bytes = 0
        self.cancellable = False
        self.min_blocks_per_sm = 1  # launch bound that limits registers per thread
        self._output_of_operand = {operand: output for output, operand in aliases}
        self._inside_loop = inside_loop  # other steps of a persistent kernel may write this one's operands
        self.block_id = make_symbol(self.builder.get_named_value("%block", "i32"), spec.block_count)
        self.thread_id = make_symbol(self.builder.get_named_value("%thread", "i32"), spec.thread_count)

    def _get_array(self, argument: KernelArgument, dtype: DType, size: int) -> IrArray:
        if argument not in self.pointers:
            value = self.builder.get_named_value(f"%{argument[0]}{argument[1]}", get_pointer_type(self.on_gpu))
            invariant = argument[0] == "operand" and not self._inside_loop
            # With an alignment that does not divide the size, LLVM would widen a GPU's last load out of bounds.
            alignment = math.gcd(16, size * dtype.itemsize) if self.on_gpu else 64
            self.pointers[argument] = Pointer(value, alignment, invariant)
        return IrArray(self.pointers[argument], dtype, size)

    def get_operand(self, index: int) -> IrArray:
        shape, output = self.context.computation.parameters[index].shape, self._output_of_operand.get(index)
        return self._get_array(("operand", index) if output is None else ("output", output), shape.dtype, shape.size)

    def get_output(self, index: int) -> IrArray:
        result = self.context.instruction.shape
        shape = result.elements[index] if result.is_tuple else result
        return self._get_array(("output", index), shape.dtype, shape.size)

    def get_workspace(self, index: int, dtype: DType, size: int) -> IrArray:
        return self._get_array(("workspace", index), dtype, size)

    def allocate_shared_memory(self, dtype: DType, size: int) -> IrArray:
        """Allocates `size` elements for this block: shared memory on a GPU, thread-local memory on the host."""
        alignment = 16 if self.on_gpu else 64
        base = (
            self.builder.get_named_value("@shared", "ptr addrspace(3)")
            if self.on_gpu
            else self.builder.get_named_value("%local", "ptr")
        )
        start = self.builder.emit_pure(f"getelementptr i8, {base}, i32 {self.shared_bytes}", base.element_type, 1)
        self.shared_bytes += -(-size * dtype.itemsize // alignment) * alignment
        return IrArray(Pointer(start, alignment), dtype, size)

    def emit_barrier(self) -> None:
        if self.on_gpu:
            self.builder.emit_line(BLOCK_BARRIER)

    def emit_warp_shuffle(self, value: Value, mode: Literal["bfly", "up", "down", "idx"], lane: Value | int) -> Value:
        """Emits `shfl.sync` for a `value` of any type. Every thread of the warp must execute it."""
        builder, bits = self.builder, get_bit_width(value.element_type)
        if value.vector_width > 1:
            return builder.build_vector(
                [
                    self.emit_warp_shuffle(value.extract_lane(element_index), mode, lane)
                    for element_index in range(value.vector_width)
                ]
            )
        words = value.bitcast(f"i{bits}").resize(f"i{max(bits, 32)}", signed=False).bitcast("i32")
        source = lane if isinstance(lane, Value) else builder.constant("i32", lane)
        call = f"call i32 @llvm.nvvm.shfl.sync.{mode}.i32(i32 -1, {{}}, {source}, i32 {0 if mode == 'up' else 31})"
        shuffled = builder.build_vector(
            [
                builder.emit_with_side_effect(call.format(words.extract_lane(element_index)), "i32")
                for element_index in range(words.vector_width)
            ]
        )
        return shuffled.bitcast(f"i{max(bits, 32)}").resize(f"i{bits}").bitcast(value.element_type)

    def emit_atomic_increment(self, counters: IrArray, linear_index: AffineExpr) -> Value:
        """Atomically increments a counter in shared memory and returns its previous value."""
        return self.builder.emit_with_side_effect(
            f'atomicrmw add {counters.emit_address(linear_index)}, i32 1 syncscope("block") monotonic', "i32"
        )

    def emit_cancel_check(self) -> Value:
        """Reads the cancel flag. It is in mapped host memory, so each GPU read crosses PCIe."""
        self.cancellable = True
        return cancellation.read_flag(self.builder, self.on_gpu)

    def emit_bounds_check(self, index: AffineExpr, extent: int) -> tuple[AffineExpr, Mask]:
        """Returns the scalar `index` with its range narrowed to `extent`, and the mask under which it is in bounds."""
        if index.high < extent:
            return index, ALL_TRUE_MASK
        value = index.emit(self.builder)
        return make_symbol(value, extent), Mask(value < extent)

    @contextmanager
    def emit_range_loop(
        self,
        extent: int,
        start: AffineExpr = ZERO,
        stop: AffineExpr | None = None,
        step: int = 1,
        is_pure: bool = False,
    ) -> Iterator[AffineExpr]:
        """Emits a loop over range(start, min(stop, extent), step). A long loop exits early on cancellation.

        `is_pure` means that the body has no stores, so the loop may exit early in any kernel.
        """
        if extent == 1 and start == ZERO and stop is None:
            yield ZERO
            return
        builder, index_type = self.builder, get_index_type(0, max(extent, start.high, stop.high if stop else 0) + step)
        end = builder.constant(index_type, extent)
        if stop is not None:
            last = stop.emit(builder, index_type)
            end = last if stop.high <= extent else builder.emit_intrinsic("smin", last, end)
        runs_at_least_once = start.high < extent and (stop is None or (stop - start).low > 0)
        span = extent - start.low if stop is None else min(extent - start.low, (stop - start).high)
        first = start.emit(builder, index_type)
        with builder.emit_for(first, end, step, runs_at_least_once) as counter:
            builder.scope.trip_count = max(-(-span // step), 1)
            yield make_symbol(counter, extent)
            if is_pure or self._can_skip_stores:
                self.emit_cancel_poll(counter, first, step)

    @property
    def _can_skip_stores(self) -> bool:
        """False for GPU sorts: later launches still run after cancellation, and use earlier results as addresses."""
        return not (self.on_gpu and self.context.instruction.attrs["emitter"] in (FusionKind.SORT, FusionKind.TOP_K))

    def emit_cancel_poll(self, counter: Value, first: Value, step: int) -> None:
        """Emits a cancellation poll at the end of a long loop's body. The scope's `trip_count` must be set."""
        builder, body = self.builder, self.builder.scope
        if body.trip_count * body.operation_count <= cancellation.LONG_LOOP_OPERATIONS:
            return
        code = "\n".join(body.lines)
        if not cancellation.can_skip(code):
            return
        self.cancellable = True
        period = step << (cancellation.OPERATIONS_BETWEEN_POLLS // body.operation_count).bit_length()
        with builder.emit_if(builder.emit_binary("urem", counter - first, period).equals(period - step)):
            if self.on_gpu:  # the thread must still reach the barriers after the loop
                builder.emit_break_unless(~cancellation.read_flag_uniformly(builder, code), body.label)
            else:
                builder.return_if(cancellation.read_flag(builder, on_gpu=False))

    def poll_before_long_launch(self, thread_count: int) -> None:
        """Makes blocks that start after cancellation return immediately. Call after emitting the body."""
        root = self.builder.root
        is_long = thread_count * root.operation_count > cancellation.LONG_LAUNCH_OPERATIONS
        if not (self.on_gpu and is_long and self._can_skip_stores):
            return
        code = "\n".join(root.lines)
        if cancellation.can_skip(code):
            self.cancellable, root.lines = True, []
            self.builder.return_if(cancellation.read_flag_uniformly(self.builder, code))
            root.lines.append(code)


BLOCK_BARRIER = "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)"


def get_pointer_type(on_gpu: bool) -> str:
    return "ptr addrspace(1)" if on_gpu else "ptr"
