"""Device functions, which are emitted kernel bodies, and the kernel entry points that call one or more of them."""

import hashlib
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from thunkd_server.compiler.codegen.builder import IRBuilder, Value
from thunkd_server.compiler.codegen.kernel import (
    FusionEmitterContext,
    KernelArgument,
    KernelBuilder,
    KernelSpec,
    get_pointer_type,
)

_ENTRY_NAME_PLACEHOLDER = "@entry("
# LLVM 22 never finishes lowering some shuffles of the 64 bytes in an AVX-512 register.
_PREFER_256_BIT_ATTRIBUTES = ' "prefer-vector-width"="256" "min-legal-vector-width"="256"'
_MIN_RECURSION_LIMIT = 20_000  # the elemental emitter recurses along a fusion's longest chain, which fusion bounds


@dataclass(frozen=True)
class DeviceFunction:
    """An LLVM function of its pointers, the block ID, and the thread ID (GPU) or thread-local memory (host)."""

    name: str
    definition: str  # from the opening parenthesis on
    arguments: tuple[KernelArgument, ...]
    written_arguments: frozenset[KernelArgument]
    declarations: tuple[str, ...]
    block_count: int
    thread_count: int
    shared_bytes: int
    cancellable: bool
    min_blocks_per_sm: int = 1


def emit_device_function(
    context: FusionEmitterContext, spec: KernelSpec, aliases: frozenset[tuple[int, int]], inside_loop: bool = False
) -> DeviceFunction:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _MIN_RECURSION_LIMIT))
    kernel = KernelBuilder(context, spec, aliases, inside_loop)
    spec.emit_body(kernel)
    kernel.poll_before_long_launch(spec.block_count * spec.thread_count)
    # Between the steps of a loop other blocks write these buffers, which `noalias` would deny.
    parameters = [
        f"{pointer.value.type} {'' if inside_loop else 'noalias '}align {pointer.alignment} {pointer.value.text}"
        for pointer in kernel.pointers.values()
    ]
    parameters += ["i32 %block", "i32 %thread" if context.on_gpu else "ptr noalias align 64 %local"]
    parameters += [f"{get_pointer_type(context.on_gpu)} %cancel"] * kernel.cancellable
    attributes = "nounwind INLINING" + _PREFER_256_BIT_ATTRIBUTES * kernel.builder.has_wide_byte_shuffle
    definition = f"({', '.join(parameters)}) {attributes} {{\n{kernel.builder.get_text()}\nret void\n}}"
    return DeviceFunction(
        "routine_" + hashlib.sha256(definition.encode()).hexdigest()[:16],
        definition,
        tuple(kernel.pointers),
        frozenset(argument for argument, pointer in kernel.pointers.items() if pointer.written),
        tuple(kernel.builder.declarations.values()),
        spec.block_count,
        spec.thread_count,
        kernel.shared_bytes,
        kernel.cancellable,
        kernel.min_blocks_per_sm,
    )


class ArgumentOffset(NamedTuple):
    """A byte offset into an argument of an entry point."""

    argument_index: int
    offset: int = 0


class KernelEntryBuilder:
    """Builds a kernel's entry point.

    Its arguments are pointers, followed by the cancel flag if any function polls it.
    """

    def __init__(self, on_gpu: bool, argument_count: int) -> None:
        self.on_gpu, self.argument_count = on_gpu, argument_count
        self.builder = IRBuilder()
        self.block_id, self.thread_id = (
            self.builder.get_named_value("%block", "i32"),
            self.builder.get_named_value("%thread", "i32"),
        )
        self.cancellable = False
        self._call_counts: Counter[DeviceFunction] = Counter()

    @property
    def shared_bytes(self) -> int:
        return max((function.shared_bytes for function in self._call_counts), default=0)

    def emit_pointer(self, address: ArgumentOffset) -> Value:
        if self.on_gpu:
            base = self.builder.get_named_value(f"%argument{address.argument_index}", get_pointer_type(True))
        else:
            slot = self.builder.emit_with_side_effect(
                f"getelementptr ptr, ptr %arguments, i32 {address.argument_index}", "ptr"
            )
            base = self.builder.emit_with_side_effect(f"load ptr, {slot}", "ptr")
        return (
            self.builder.emit_with_side_effect(f"getelementptr i8, {base}, i64 {address.offset}", base.element_type)
            if address.offset
            else base
        )

    def emit_call(self, function: DeviceFunction, pointers: Sequence[Value], block_id: Value) -> None:
        self._call_counts[function] += 1
        self.cancellable |= function.cancellable
        arguments = [*map(str, pointers), str(block_id), str(self.thread_id) if self.on_gpu else "ptr %local"]
        if function.cancellable:
            arguments.append(
                f"{get_pointer_type(True)} %cancel"
                if self.on_gpu
                else str(self.emit_pointer(ArgumentOffset(self.argument_count)))
            )
        self.builder.emit_line(f"call void @{function.name}({', '.join(arguments)})")

    def emit_horizontal_calls(
        self, calls: Sequence[tuple[DeviceFunction, Sequence[ArgumentOffset]]], block_id: Value
    ) -> None:
        """Assigns each call the next range of block IDs. Calls of one function share its code."""
        calls_by_function: dict[tuple[DeviceFunction, int], list[Sequence[ArgumentOffset]]] = {}
        for function, arguments in calls:
            calls_by_function.setdefault((function, function.block_count), []).append(arguments)
        groups = [(function, argument_lists) for (function, _), argument_lists in calls_by_function.items()]
        sizes = [function.block_count * len(argument_lists) for function, argument_lists in groups]
        self.emit_dispatch(
            block_id,
            sizes,
            lambda group_index, first_block: self._emit_shared_call(*groups[group_index], block_id - first_block),
        )

    def _emit_shared_call(
        self, function: DeviceFunction, argument_lists: list[Sequence[ArgumentOffset]], block_id: Value
    ) -> None:
        if len(argument_lists) == 1:
            self.emit_call(function, [self.emit_pointer(address) for address in argument_lists[0]], block_id)
            return
        pointers = [self.builder.declare_variable(get_pointer_type(self.on_gpu), 1) for _ in function.arguments]

        def select_arguments(call_index: int, _: int) -> None:
            for pointer, address in zip(pointers, argument_lists[call_index], strict=True):
                pointer.store(self.emit_pointer(address))

        self.emit_dispatch(block_id, [function.block_count] * len(argument_lists), select_arguments)
        self.emit_call(
            function,
            [pointer.load() for pointer in pointers],
            self.builder.emit_binary("urem", block_id, function.block_count),
        )

    def emit_dispatch(
        self,
        block_id: Value,
        sizes: Sequence[int],
        emit_case: Callable[[int, int], None],
        case_index: int = 0,
        first_block: int = 0,
    ) -> None:
        """Emits a binary search for the range that holds `block_id`; `emit_case` gets the range's index and first
        block.
        """
        if len(sizes) == 1:
            emit_case(case_index, first_block)
            return
        half = len(sizes) // 2
        boundary = first_block + sum(sizes[:half])
        self.builder.emit_if_else(
            block_id < boundary,
            lambda: self.emit_dispatch(block_id, sizes[:half], emit_case, case_index, first_block),
            lambda: self.emit_dispatch(block_id, sizes[half:], emit_case, case_index + half, boundary),
        )

    def build_module(self, thread_count: int, salt: str) -> tuple[str, str]:
        """Returns the kernel's name, a hash of its content and `salt`, and its LLVM module."""
        lines = list(dict.fromkeys(line for function in self._call_counts for line in function.declarations))
        lines += self.builder.declarations.values()
        call_counts = Counter(function.name for function in self._call_counts.elements())
        for name, function in {function.name: function for function in self._call_counts}.items():
            inlining = "alwaysinline" if self.on_gpu and call_counts[name] == 1 else "noinline"
            lines.append(f"define internal void @{name}{function.definition.replace('INLINING', inlining, 1)}")
        if self.on_gpu:
            names = [*(f"%argument{index}" for index in range(self.argument_count)), *["%cancel"] * self.cancellable]
            parameters = ", ".join(f"{get_pointer_type(True)} {name}" for name in names)
            min_blocks_per_sm = min((function.min_blocks_per_sm for function in self._call_counts), default=1)
            launch_bound = f' "nvvm.minctasm"="{min_blocks_per_sm}"' * (min_blocks_per_sm > 1)
            lines += [
                "@shared = external addrspace(3) global [0 x i8], align 128",
                f"define ptx_kernel void {_ENTRY_NAME_PLACEHOLDER}{parameters}) nounwind "
                f'"nvvm.reqntid"="{thread_count}"{launch_bound} {{',
                "%block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()",
                f"%thread = call range(i32 0, {thread_count}) i32 @llvm.nvvm.read.ptx.sreg.tid.x()",
            ]
        else:
            lines.append(f"define void {_ENTRY_NAME_PLACEHOLDER}ptr %arguments, i32 %block, ptr %local) nounwind {{")
        text = "\n".join((*lines, self.builder.get_text(), "ret void\n}\n"))
        name = "kernel_" + hashlib.sha256((salt + text).encode()).hexdigest()[:32]
        return name, text.replace(_ENTRY_NAME_PLACEHOLDER, f"@{name}(")
