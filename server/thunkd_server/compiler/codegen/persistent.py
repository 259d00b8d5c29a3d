"""The entry point of a persistent (cooperative) kernel, which runs a while loop with grid barriers between steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from thunkd_server.compiler.codegen.atomics import emit_acquire_wait, emit_release_increment
from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.cancellation import read_flag
from thunkd_server.compiler.codegen.device_functions import ArgumentOffset, DeviceFunction, KernelEntryBuilder
from thunkd_server.compiler.codegen.kernel import BLOCK_BARRIER, BLOCK_THREADS, get_pointer_type

CONTROL_BYTES = 8
"""Zeroed before each launch: the grid barrier's arrival counter and the stop flag."""

_POLL_INTERVAL_ITERATIONS = 64


class PersistentKernelBuilder(KernelEntryBuilder):
    def __init__(self, argument_count: int, control: ArgumentOffset | None) -> None:
        """`control` locates the CONTROL_BYTES; None means that the grid is one block."""
        super().__init__(True, argument_count)
        builder, self._control = self.builder, control
        self._grid_size = builder.emit_with_side_effect("call i32 @llvm.nvvm.read.ptx.sreg.nctaid.x()", "i32")
        self._expected_arrivals = builder.create_variable(builder.constant("i32", 0))
        self._iteration_count = builder.create_variable(builder.constant("i32", 0))
        self._is_cancelled = builder.create_variable(builder.constant("i1", 0))

    def emit_intervals(self, intervals: Sequence[Sequence[tuple[DeviceFunction, Sequence[ArgumentOffset]]]]) -> None:
        """Emits `intervals` of independent calls, with a grid barrier after each.

        The calls are dispatched from a loop, so a function's code appears once however many calls use it.
        """
        if not intervals:
            return
        builder = self.builder
        functions = list(dict.fromkeys(function for interval in intervals for function, _ in interval))
        calls = []
        for interval in intervals:
            block_offset = 0  # the calls of an interval start on different blocks
            for index, (function, addresses) in enumerate(interval):
                calls.append(
                    (
                        (functions.index(function), function.block_count, block_offset, index == len(interval) - 1),
                        addresses,
                    )
                )
                block_offset += function.block_count
        fields = [builder.declare_variable("i32", 1) for _ in calls[0][0]]
        pointers = [
            builder.declare_variable(get_pointer_type(True), 1)
            for _ in range(max(len(call_addresses) for _, call_addresses in calls))
        ]

        def select_call(index: int, _: int) -> None:
            values, addresses = calls[index]
            for field, value in zip(fields, values, strict=True):
                field.store(builder.constant("i32", value))
            for slot, pointer in enumerate(pointers):
                pointer.store(
                    self.emit_pointer(addresses[slot])
                    if slot < len(addresses)
                    else builder.get_named_value("poison", pointer.element_type)
                )

        def emit_block(function_index: int, _: int) -> None:
            function = functions[function_index]
            # A volatile read, or LLVM would hoist every function's index arithmetic and raise register pressure.
            thread_id = builder.emit_with_side_effect('call i32 asm sideeffect "mov.u32 $0, %tid.x;", "=r"()', "i32")
            self.thread_id = thread_id & BLOCK_THREADS - 1
            with builder.emit_if(
                self.thread_id < function.thread_count if function.thread_count < BLOCK_THREADS else None
            ):
                self.emit_call(function, [pointer.load() for pointer in pointers[: len(function.arguments)]], block)
            self.thread_id = builder.get_named_value("%thread", "i32")
            if function.shared_bytes:
                builder.emit_line(BLOCK_BARRIER)

        with builder.emit_for(builder.constant("i32", 0), len(calls)) as call_index:
            self.emit_dispatch(call_index, [1] * len(calls), select_call)
            function_index, block_count, rotation, ends_interval = (field.load() for field in fields)
            first_block = self.block_id - builder.emit_binary("urem", rotation, self._grid_size)
            with builder.emit_for(
                (first_block < 0).select(first_block + self._grid_size, first_block), block_count, self._grid_size
            ) as block:
                self.emit_dispatch(function_index, [1] * len(functions), emit_block)
            with builder.emit_if(ends_interval.not_equals(0)):
                self.emit_grid_barrier()

    def emit_grid_barrier(self) -> None:
        builder = self.builder
        builder.emit_line(BLOCK_BARRIER)
        if self._control is None:
            return
        self._expected_arrivals.store(self._expected_arrivals.load() + self._grid_size)
        with builder.emit_if(self.thread_id.equals(0)):
            counter = self.emit_pointer(self._control)
            emit_release_increment(counter)
            emit_acquire_wait(counter, self._expected_arrivals.load())
        builder.emit_line(BLOCK_BARRIER)

    def load_predicate(self, predicate: ArgumentOffset) -> Value:
        return self.builder.emit_with_side_effect(f"load i8, {self.emit_pointer(predicate)}", "i8").not_equals(0)

    @contextmanager
    def emit_while(self, trip_count: int | None) -> Iterator[str]:
        builder = self.builder
        iteration = builder.create_variable(builder.constant("i64", 0))
        with builder.emit_loop() as label:
            builder.emit_break_unless(~self._is_cancelled.load(), label)
            if trip_count is not None:
                builder.emit_break_unless(builder.emit_compare("ult", iteration.load(), trip_count), label)
            yield label
            iteration.store(iteration.load() + 1)
            self._iteration_count.store(self._iteration_count.load() + 1)
            with builder.emit_if((self._iteration_count.load() & _POLL_INTERVAL_ITERATIONS - 1).equals(0)):
                self._emit_cancel_poll()

    def _emit_cancel_poll(self) -> None:
        """One thread reads the cancel flag and broadcasts it: blocks that read different values would deadlock."""
        builder, self.cancellable = self.builder, True
        if self._control is None:
            vote = f"call i1 @llvm.nvvm.barrier.cta.red.or.aligned.all(i32 0, {read_flag(builder, True)})"
            self._is_cancelled.store(builder.emit_with_side_effect(vote, "i1"))
            return
        stop = ArgumentOffset(self._control.argument_index, self._control.offset + 4)
        with builder.emit_if((self.block_id | self.thread_id).equals(0)), builder.emit_if(read_flag(builder, True)):
            builder.emit_line(f"store i8 1, {self.emit_pointer(stop)}")
        self.emit_grid_barrier()
        self._is_cancelled.store(self.load_predicate(stop))
