"""Partial results of a reduce: accumulated by each thread, then combined across lanes, warps and blocks."""

from collections.abc import Sequence

from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.elementwise import emit_computation
from thunkd_server.compiler.codegen.index import AffineExpr
from thunkd_server.compiler.codegen.kernel import WARP_SIZE
from thunkd_server.compiler.codegen.memory import Mask
from thunkd_server.compiler.fusion.reduction_splitter import get_identity_values, split_reduce_operands
from thunkd_server.hlo.ir import Instruction


class ReductionAccumulator:
    """One reduce in one thread. Partial results are combined in a fixed order, so results are deterministic."""

    def __init__(self, elemental: ElementalIrEmitter, reduce: Instruction, vector_width: int) -> None:
        self.elemental, self.kernel, self.reduce = elemental, elemental.kernel, reduce
        self.arrays, self._initial = split_reduce_operands(reduce)
        self._identities = get_identity_values(reduce)
        self._partials = [
            self.kernel.builder.create_variable(elemental.emit_element(value, ()), vector_width)
            for value in self._identities
        ]
        self.values: list[Value] = []

    def _apply_reducer(self, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        results = emit_computation(self.reduce.called[0], [*first, *second], self.kernel.on_gpu)
        return [result.splat(reference.vector_width) for result, reference in zip(results, first, strict=True)]

    def accumulate_at(self, linear_index: AffineExpr, mask: Mask) -> None:
        """Accumulates the operands' elements at `linear_index`."""
        elements = [self.elemental.emit_at(array, linear_index, mask) for array in self.arrays]
        previous, active = [partial.load() for partial in self._partials], mask.condition
        for partial, old, new in zip(self._partials, previous, self._apply_reducer(previous, elements), strict=True):
            partial.store(active.select(new, old) if active else new)

    def load_partials(self) -> None:
        self.values = [partial.load() for partial in self._partials]

    def reduce_vector(self) -> None:
        while half := self.values[0].vector_width // 2:
            low, high = ([value.shuffle(range(start, start + half)) for value in self.values] for start in (0, half))
            self.values = self._apply_reducer(low, high)

    def reduce_warp(self, stride: int, group_size: int) -> None:
        """Butterfly all-reduce over the threads that are multiples of `stride` apart in each `group_size` threads of a
        warp.
        """
        distance = min(group_size, WARP_SIZE) // 2
        while distance >= stride:
            self.values = self._apply_reducer(
                self.values, [self.kernel.emit_warp_shuffle(value, "bfly", distance) for value in self.values]
            )
            distance //= 2

    def store_to_shared(self, slot: AffineExpr, slot_count: int, mask: Mask) -> None:
        """Stores the partial result in shared memory, for `reduce_from_shared` after a barrier."""
        self._shared_arrays = [
            self.kernel.allocate_shared_memory(array.shape.dtype, slot_count) for array in self.arrays
        ]
        for buffer, value in zip(self._shared_arrays, self.values, strict=True):
            buffer.store(slot, value, mask)

    def reduce_from_shared(self, slots: Sequence[AffineExpr]) -> None:
        self.values, *others = ([buffer.load(slot) for buffer in self._shared_arrays] for slot in slots)
        for other in others:
            self.values = self._apply_reducer(self.values, other)

    def bind_result(self) -> None:
        """Binds the combined value as the reduce's result."""
        if self._identities != self._initial:
            self.values = self._apply_reducer(
                self.values, [self.elemental.emit_element(value, ()) for value in self._initial]
            )
        self.elemental.bind_results(self.reduce, self.values)
