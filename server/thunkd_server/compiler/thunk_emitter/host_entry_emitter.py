"""The entry function of a host executable, as LLVM text.

Only control flow becomes code. Straight-line sequences of thunks are tables that the runtime interprets, so the text
stays quick to compile. All addresses are resolved once, on entry; those in a dynamic slice, again whenever its offset
changes.
"""

import itertools
from collections.abc import Iterable, Sequence

from thunkd.errors import InternalError
from thunkd_server.executable import host_abi
from thunkd_server.executable.executable import HOST_ENTRY
from thunkd_server.executable.thunks import (
    BufferSlice,
    ConditionalThunk,
    CopyThunk,
    CustomCallThunk,
    DynamicOffset,
    DynamicSliceThunk,
    KernelThunk,
    MemsetThunk,
    SequenceThunk,
    Thunk,
    WhileThunk,
)

AddressReference = tuple[int, int]


def emit_host_entry(thunks: SequenceThunk, allocation_count: int) -> str:
    emitter = _HostEntryEmitter(allocation_count)
    emitter.emit_thunk(thunks)
    return emitter.build_module()


def _to_references(slices: Iterable[BufferSlice]) -> list[AddressReference]:
    return [(buffer.allocation, buffer.offset) for buffer in slices]


def _format_element_pointer(table: str, element_type: str, index: int) -> str:
    return f"ptr getelementptr ({element_type}, ptr @{table}, i64 {index})"


def _format_table(name: str, element_type: str, rows: Sequence[str]) -> str:
    elements = ",\n".join(f"  {element_type} {{ {row} }}" for row in rows)
    return f"@{name} = private constant [{len(rows)} x {element_type}] [\n{elements}\n]"


class _HostEntryEmitter:
    def __init__(self, allocation_count: int) -> None:
        self._cancel_flag_base = host_abi.get_cancel_flag_index(allocation_count)
        self._calls_base = host_abi.get_call_table_index(allocation_count)
        self._zero_base = host_abi.get_zero_base_index(allocation_count)
        self._references: list[AddressReference] = []
        self._steps: list[str] = []
        self._flushed_step_count = 0
        self._kernels: dict[str, None] = {}
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._name_counter = itertools.count()

    def build_module(self) -> str:
        self._flush_steps()
        return "\n".join(
            [
                host_abi.TYPES,
                host_abi.DECLARATIONS,
                *(f"declare void @{kernel}(ptr, i32, ptr)" for kernel in self._kernels),
                _format_table(
                    "references", "%Reference", [f"i64 {base}, i64 {offset}" for base, offset in self._references]
                ),
                f"@addresses = internal global [{len(self._references) + 1} x ptr] zeroinitializer",
                _format_table("steps", "%Step", self._steps),
                f"define i1 @{HOST_ENTRY}(ptr %pool, ptr %bases) noinline nounwind optnone {{",
                *self._allocas,
                self._format_resolve_call(0),
                *self._lines,
                "  ret i1 false",
                "stopped:",
                "  ret i1 true",
                "}",
            ]
        )

    def emit_thunk(self, thunk: Thunk) -> None:
        match thunk:
            case KernelThunk():
                self._kernels[thunk.kernel] = None
                arguments = _to_references((*thunk.inputs, *thunk.outputs))
                flag = [(self._cancel_flag_base, 0)] if thunk.cancellable else []
                self._add_step(thunk.kernel, arguments + flag, thunk.blocks)
            case CopyThunk():
                self._add_memory_step(
                    host_abi.COPY_SYMBOL, (thunk.source.allocation, thunk.source.offset), thunk.destination
                )
            case MemsetThunk():
                self._add_memory_step(host_abi.MEMSET_SYMBOL, (self._zero_base, thunk.pattern), thunk.destination)
            case CustomCallThunk():
                entry = (self._calls_base, len(self._steps) * host_abi.CALL_ENTRY_BYTES)
                arguments = [entry, *_to_references((*thunk.get_read_slices(), *thunk.get_write_slices()))]
                self._add_step(host_abi.CUSTOM_CALL_SYMBOL, arguments, host_abi.get_call_block_count(thunk))
            case SequenceThunk():
                for child in thunk.thunks:
                    self.emit_thunk(child)
            case WhileThunk():
                self._emit_while(thunk)
            case ConditionalThunk():
                self._emit_conditional(thunk)
            case DynamicSliceThunk():
                self._emit_dynamic_slice(thunk)
            case _:
                raise InternalError(f"the host runs no {thunk.kind} thunk")

    def _add_step(self, function: str, arguments: list[AddressReference], block_count: int) -> None:
        addresses = _format_element_pointer("addresses", "ptr", len(self._references))
        self._steps.append(f"ptr @{function}, {addresses}, i32 {block_count}, i32 {len(self._steps)}")
        self._references += arguments

    def _add_memory_step(self, function: str, source: AddressReference, destination: BufferSlice) -> None:
        arguments = [source, *_to_references([destination]), (self._zero_base, destination.size)]
        self._add_step(function, arguments, -(-destination.size // host_abi.BLOCK_BYTES))

    def _flush_steps(self, even_if_empty: bool = False) -> None:
        """Runs the steps added since the last call. The runtime polls the cancel flag before and after each."""
        first, count = self._flushed_step_count, len(self._steps) - self._flushed_step_count
        if count or even_if_empty:
            self._flushed_step_count += count
            steps = _format_element_pointer("steps", "%Step", first)
            stopped = self._emit_value(f"call i1 @{host_abi.RUN_STEPS_SYMBOL}(ptr %pool, {steps}, i64 {count})")
            self._emit_branch_if(stopped, "stopped")

    def _format_resolve_call(self, first: int) -> str:
        tables = (
            f"{_format_element_pointer('references', '%Reference', first)}, "
            f"{_format_element_pointer('addresses', 'ptr', first)}"
        )
        return f"  call void @{host_abi.RESOLVE_SYMBOL}(ptr %bases, {tables}, i64 {len(self._references) - first})"

    def _emit_while(self, thunk: WhileThunk) -> None:
        self._flush_steps()
        header_label, exit_label = self._create_name("loop"), self._create_name("done")
        counter = f"%{self._create_name('counter')}"
        self._allocas.append(f"  {counter} = alloca i64")
        self._lines += [f"  store i64 0, ptr {counter}", f"  br label %{header_label}", f"{header_label}:"]
        if thunk.predicate:
            self.emit_thunk(thunk.condition)
            self._flush_steps()
            finished = self._emit_value(f"icmp eq i8 {self._emit_load('i8', thunk.predicate)}, 0")
        else:
            iteration = self._emit_value(f"load i64, ptr {counter}")
            self._lines.append(f"  store i64 {self._emit_value(f'add i64 {iteration}, 1')}, ptr {counter}")
            finished = self._emit_value(f"icmp eq i64 {iteration}, {thunk.trip_count}")
        self._emit_branch_if(finished, exit_label)
        self.emit_thunk(thunk.body)
        self._flush_steps(even_if_empty=True)
        self._lines += [f"  br label %{header_label}", f"{exit_label}:"]

    def _emit_conditional(self, thunk: ConditionalThunk) -> None:
        self._flush_steps()
        labels = [self._create_name("branch") for _ in thunk.branches]
        exit_label = self._create_name("done")
        if thunk.selector.size == 1:
            self._lines.append(
                f"  switch i8 {self._emit_load('i8', thunk.selector)}, label %{labels[0]} [i8 0, label %{labels[1]}]"
            )
        else:
            cases = " ".join(f"i32 {index}, label %{label}" for index, label in enumerate(labels[:-1]))
            self._lines.append(f"  switch i32 {self._emit_load('i32', thunk.selector)}, label %{labels[-1]} [{cases}]")
        for label, branch in zip(labels, thunk.branches, strict=True):
            self._lines.append(f"{label}:")
            self.emit_thunk(branch)
            self._flush_steps()
            self._lines.append(f"  br label %{exit_label}")
        self._lines.append(f"{exit_label}:")

    def _emit_dynamic_slice(self, thunk: DynamicSliceThunk) -> None:
        self._flush_steps()
        for dynamic_slice in thunk.windows:
            address = self._emit_address(dynamic_slice.base)
            for offset in dynamic_slice.offsets:
                address = self._emit_value(f"getelementptr i8, ptr {address}, i64 {self._emit_byte_offset(offset)}")
            self._lines.append(f"  store ptr {address}, ptr {self._emit_base_pointer(dynamic_slice.allocation)}")
        line, first = len(self._lines), len(self._references)
        self.emit_thunk(thunk.body)
        self._flush_steps()
        self._lines.insert(line, self._format_resolve_call(first))

    def _emit_byte_offset(self, offset: DynamicOffset) -> str:
        storage_type = f"i{8 * offset.dtype.itemsize}"
        index = self._emit_load(storage_type, offset.index)
        if storage_type != "i64":
            index = self._emit_value(f"{'sext' if offset.dtype.is_signed else 'zext'} {storage_type} {index} to i64")
        if offset.dtype.is_signed:
            index = self._emit_value(f"call i64 @llvm.smax.i64(i64 {index}, i64 0)")
        index = self._emit_value(f"call i64 @llvm.umin.i64(i64 {index}, i64 {offset.limit})")
        return self._emit_value(f"mul i64 {index}, {offset.byte_stride}")

    def _emit_base_pointer(self, allocation: int) -> str:
        return self._emit_value(f"getelementptr ptr, ptr %bases, i64 {allocation}")

    def _emit_address(self, buffer: BufferSlice) -> str:
        base = self._emit_value(f"load ptr, ptr {self._emit_base_pointer(buffer.allocation)}")
        return self._emit_value(f"getelementptr i8, ptr {base}, i64 {buffer.offset}")

    def _emit_load(self, scalar_type: str, buffer: BufferSlice) -> str:
        return self._emit_value(f"load {scalar_type}, ptr {self._emit_address(buffer)}")

    def _emit_branch_if(self, condition: str, label: str) -> None:
        next_label = self._create_name("next")
        self._lines += [f"  br i1 {condition}, label %{label}, label %{next_label}", f"{next_label}:"]

    def _emit_value(self, expression: str) -> str:
        name = f"%{self._create_name('v')}"
        self._lines.append(f"  {name} = {expression}")
        return name

    def _create_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._name_counter)}"
