"""The elemental IR emitter: emits any element of any instruction of a fusion, on both targets.

An index may be a vector; the value is then a vector too, or a scalar if it is uniform across lanes.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen import elementwise
from thunkd_server.compiler.codegen.builder import Scope, Value, and_conditions
from thunkd_server.compiler.codegen.index import (
    ZERO,
    AffineExpr,
    Index,
    delinearize_index,
    get_index_type,
    is_below,
    linearize_index,
    make_symbol,
)
from thunkd_server.compiler.codegen.kernel import KernelBuilder
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, IrArray, Mask
from thunkd_server.compiler.codegen.type_conversion import convert, emit_literal, get_register_type, is_narrow_float
from thunkd_server.compiler.fusion.indexing_analysis import get_dims, get_element_count
from thunkd_server.compiler.fusion.reduction_splitter import get_identity_values, split_reduce_operands
from thunkd_server.hlo.attributes import GatherScatterDimensionNumbers, WindowDimension
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.opcodes import OPCODES

MAX_UNROLLED_ITERATIONS = 16
REINDEXING_OPCODES = frozenset({"broadcast", "reshape", "transpose", "slice", "reverse", "dynamic-slice", "gather"})
"""Operations whose every element is one element of their first operand."""

Condition = Value | bool


class ElementalIrEmitter:
    def __init__(self, kernel: KernelBuilder) -> None:
        self.kernel = kernel
        self.builder = kernel.builder
        self.on_gpu = kernel.on_gpu
        self.mask = ALL_TRUE_MASK
        self._bindings: dict[Instruction, Callable[[AffineExpr], Sequence[Value]]] = {}
        self._value_cache: dict[tuple[Instruction, Index, Mask], Sequence[Value]] = {}
        self._branch_hoist_point: tuple[Scope, Mask] | None = None
        self._linear_index_cache: dict[tuple[Index, tuple[int, ...]], AffineExpr] = {}
        self._index_cache: dict[tuple[AffineExpr, tuple[int, ...]], Index] = {}

    def bind(self, instruction: Instruction, generator: Callable[[AffineExpr], Value]) -> None:
        """Overrides `instruction`: its element at a linear index is whatever `generator` returns."""
        self._bindings[instruction] = lambda linear_index: (generator(linear_index),)

    def bind_results(self, instruction: Instruction, values: Sequence[Value]) -> None:
        """Binds `instruction`, or each element of its tuple, to `values`, regardless of the index."""
        self._bindings[instruction] = lambda _: values

    def is_bound(self, instruction: Instruction) -> bool:
        return instruction in self._bindings

    def clear_cache(self) -> None:
        """Drops cached values. Call it after a binding has changed or a buffer has been written."""
        self._value_cache.clear()

    @contextmanager
    def use_mask(self, mask: Mask) -> Iterator[None]:
        previous_mask, self.mask = self.mask, mask
        yield
        self.mask = previous_mask

    def emit_at(self, instruction: Instruction, linear_index: AffineExpr, mask: Mask | None = None) -> Value:
        """Emits the element of `instruction` at the row-major `linear_index`."""
        with self.use_mask(mask or self.mask):
            return self.emit_element(instruction, self._delinearize_index(linear_index, instruction.shape.dims))

    def emit_element(self, instruction: Instruction, index: Index) -> Value:
        return self._get_or_emit_results(instruction, index)[0]

    def find_in_memory(self, instruction: Instruction, index: Index) -> tuple[IrArray, AffineExpr] | None:
        """Returns the element's array and linear index, or None unless `instruction` only reindexes a parameter."""
        while instruction.opcode in REINDEXING_OPCODES and instruction not in self._bindings:
            instruction, index = instruction.operands[0], self.get_operand_index(instruction, index)
        if instruction.opcode != "parameter" or instruction in self._bindings:
            return None
        return self.kernel.get_operand(instruction.attrs["number"]), self._linearize_index(
            index, instruction.shape.dims
        )

    def _linearize_index(self, index: Index, dims: tuple[int, ...]) -> AffineExpr:
        if (linear_index := self._linear_index_cache.get((index, dims))) is None:
            linear_index = self._linear_index_cache[index, dims] = linearize_index(index, dims)
        return linear_index

    def _delinearize_index(self, linear_index: AffineExpr, dims: tuple[int, ...]) -> Index:
        if (index := self._index_cache.get((linear_index, dims))) is None:
            index = self._index_cache[linear_index, dims] = delinearize_index(linear_index, dims)
            if any(coordinate.terms for coordinate in index):
                self._linear_index_cache[index, dims] = linear_index
        return index

    def _get_or_emit_results(self, instruction: Instruction, index: Index) -> Sequence[Value]:
        if instruction in self._bindings:
            return self._bindings[instruction](self._linearize_index(index, get_dims(instruction)))
        key = (instruction, index, self.mask)
        results = self._value_cache.get(key) or self._value_cache.get((instruction, index, ALL_TRUE_MASK))
        if results is None:
            results = self._value_cache[key] = self._emit_results(instruction, index)
        elif not all(result.scope.is_open for result in results):
            results = self._value_cache[key] = self._rematerialize_results(instruction, index)
        return results

    def _rematerialize_results(self, instruction: Instruction, index: Index) -> Sequence[Value]:
        """Emits a value again after its scope has closed.

        A scalar is hoisted above the branches, or a chain of branches would grow the code exponentially.
        """
        if self._branch_hoist_point is None or get_element_count(instruction) > 1:
            return self._emit_results(instruction, index)
        scope, mask = self._branch_hoist_point
        with self.builder.insert_before(scope), self.use_mask(mask):
            return self._emit_results(instruction, (ZERO,) * len(index))

    def _emit_results(self, instruction: Instruction, index: Index) -> Sequence[Value]:
        opcode, shape = instruction.opcode, instruction.shape
        if opcode in REINDEXING_OPCODES:
            return self._get_or_emit_results(instruction.operands[0], self.get_operand_index(instruction, index))
        if OPCODES[opcode].is_elementwise or opcode == "bitcast-convert":
            operands = [self._get_or_emit_results(operand, index)[0] for operand in instruction.operands]
            return (elementwise.emit_elementwise(instruction, operands, self.on_gpu),)
        match opcode:
            case "parameter":
                buffer = self.kernel.get_operand(instruction.attrs["number"])
                return (buffer.load(self._linearize_index(index, shape.dims), self.mask),)
            case "constant":
                elements = [
                    emit_literal(self.builder, shape.dtype, scalar) for scalar in instruction.attrs["literal"].flat
                ]
                return (select_register(elements, self._linearize_index(index, shape.dims)),)
            case "iota":
                count = index[instruction.attrs["dimension"]].emit(self.builder)
                return (
                    convert(count, DType.S32 if count.element_type == "i32" else DType.S64, shape.dtype, self.on_gpu),
                )
            case "get-tuple-element":
                return (self._get_or_emit_results(instruction.operands[0], index)[instruction.attrs["index"]],)
            case "pad":
                return (self._emit_pad(instruction, index),)
            case "concatenate":
                return (self._emit_concatenate(instruction.operands, instruction.attrs["dimension"], index),)
            case "dynamic-update-slice":
                return (self._emit_dynamic_update_slice(instruction, index),)
            case "reduce":
                return self._emit_reduce(instruction, index)
            case "reduce-window":
                return self._emit_reduce_window(instruction, index)
            case "dot":
                return (self._emit_dot(instruction, index),)
        assert opcode == "convolution", opcode
        return (self._emit_convolution(instruction, index),)

    def get_operand_index(self, instruction: Instruction, index: Index) -> Index:
        attrs, operand_dims = instruction.attrs, instruction.operands[0].shape.dims
        match instruction.opcode:
            case "broadcast":
                return tuple(
                    index[axis] if extent > 1 else ZERO
                    for axis, extent in zip(attrs["dimensions"], operand_dims, strict=True)
                )
            case "reshape":
                return self._delinearize_index(self._linearize_index(index, instruction.shape.dims), operand_dims)
            case "transpose":
                return tuple(index[attrs["dimensions"].index(axis)] for axis in range(len(operand_dims)))
            case "slice":
                return tuple(
                    coordinate * dim_slice.stride + dim_slice.start
                    for coordinate, dim_slice in zip(index, attrs["slices"], strict=True)
                )
            case "reverse":
                return tuple(
                    coordinate * -1 + (operand_dims[axis] - 1) if axis in attrs["dimensions"] else coordinate
                    for axis, coordinate in enumerate(index)
                )
            case "dynamic-slice":
                starts = self.emit_slice_start(instruction.operands[1:], operand_dims, instruction.shape.dims)
                return tuple(coordinate + start for coordinate, start in zip(index, starts, strict=True))
        return self._emit_gather_index(instruction, index)

    def clamp_index(self, value: Value, dtype: DType, limit: int) -> AffineExpr:
        """Clamps the run-time index `value` to [0, `limit`]."""
        element_type = "i64" if dtype.bits == 64 else get_index_type(0, limit)
        value = value.resize(element_type, dtype.is_signed)
        if dtype.is_signed:
            value = self.builder.emit_intrinsic("smax", value, 0)
        return make_symbol(
            self.builder.emit_intrinsic("umin", value, limit).resize(get_index_type(0, limit)), limit + 1
        )

    def emit_slice_start(self, starts: Sequence[Instruction], dims: Sequence[int], sizes: Sequence[int]) -> Index:
        """Returns the clamped start index of a dynamic-slice or dynamic-update-slice."""
        index = []
        for start, extent, size in zip(starts, dims, sizes, strict=True):
            if start.opcode == "constant" or extent == size:
                index.append(AffineExpr(min(max(int(start.attrs.get("literal", 0)), 0), extent - size)))
            else:
                index.append(self.clamp_index(self.emit_element(start, ()), start.shape.dtype, extent - size))
        return tuple(index)

    def split_gather_index(
        self, indexing: GatherScatterDimensionNumbers, indices: Instruction, rank: int, index: Index
    ) -> tuple[list[AffineExpr], dict[int, Value]]:
        """Splits an `index` of a gather's result or a scatter's updates into the operand's offsets and the unclamped
        start index of each operand dimension that has one.
        """
        batch = [coordinate for axis, coordinate in enumerate(index) if axis not in indexing.window_dims]
        window = iter(index[axis] for axis in indexing.window_dims)
        skipped = (*indexing.collapsed_dims, *indexing.operand_batching_dims)
        offsets = [ZERO if axis in skipped else next(window) for axis in range(rank)]
        vector_axis = indexing.index_vector_dim
        for axis, paired in zip(indexing.operand_batching_dims, indexing.indices_batching_dims, strict=True):
            offsets[axis] = batch[paired - (paired > vector_axis)]
        starts = {}
        for component, axis in enumerate(indexing.index_map):
            component_index = [AffineExpr(component)] if vector_axis < indices.shape.rank else []
            starts[axis] = self.emit_element(indices, (*batch[:vector_axis], *component_index, *batch[vector_axis:]))
        return offsets, starts

    def _emit_gather_index(self, gather: Instruction, index: Index) -> Index:
        operand, indices = gather.operands
        offsets, starts = self.split_gather_index(gather.attrs["indexing"], indices, operand.shape.rank, index)
        for axis, start in starts.items():
            offsets[axis] += self.clamp_index(
                start, indices.shape.dtype, operand.shape.dims[axis] - gather.attrs["sizes"][axis]
            )
        return tuple(offsets)

    def _emit_conditional(
        self,
        conditions: Sequence[Condition],
        emit_true: Callable[[], Value],
        emit_false: Callable[[], Value],
        dtype: DType,
        index: Index,
        masks_false_branch: bool = False,
    ) -> Value:
        """Selects `emit_true` where all `conditions` hold and `emit_false` elsewhere, evaluating each only where it is
        in bounds.
        """
        if any(condition is False for condition in conditions):
            return emit_false()
        true_mask = ALL_TRUE_MASK
        for condition in conditions:
            if isinstance(condition, Value):
                true_mask &= condition
        if (lane_mask := true_mask.per_lane) is None:
            return self._emit_branch(true_mask.uniform, emit_true, emit_false, dtype, index)
        with self.use_mask(self.mask & ~lane_mask if masks_false_branch else self.mask):
            false_value = emit_false()

        def emit_select() -> Value:
            with self.use_mask(self.mask & lane_mask):
                return lane_mask.select(emit_true(), false_value)

        return self._emit_branch(true_mask.uniform, emit_select, lambda: false_value, dtype, index)

    def _emit_branch(
        self,
        predicate: Value | None,
        emit_true: Callable[[], Value],
        emit_false: Callable[[], Value],
        dtype: DType,
        index: Index,
    ) -> Value:
        if predicate is None:
            return emit_true()
        result = self.builder.declare_variable(get_register_type(dtype), _get_vector_width(index))
        enclosing = self._branch_hoist_point
        self._branch_hoist_point = enclosing or (self.builder.scope, self.mask)
        self.builder.emit_if_else(predicate, lambda: result.store(emit_true()), lambda: result.store(emit_false()))
        self._branch_hoist_point = enclosing
        return result.load()

    def _emit_range_check(self, coordinate: AffineExpr, extent: int) -> list[Condition]:
        negative = is_below(self.builder, coordinate, 0)
        return [~negative if isinstance(negative, Value) else not negative, is_below(self.builder, coordinate, extent)]

    def _undilate_coordinate(
        self, coordinate: AffineExpr, step: int, extent: int, conditions: list[Condition]
    ) -> AffineExpr:
        """Maps `coordinate` to an axis dilated by `step`, and appends its validity checks to `conditions`."""
        source, gap = divmod(coordinate, step)
        conditions += (*self._emit_range_check(source, extent), is_below(self.builder, gap, 1))
        return source if extent > 1 else ZERO

    def _emit_pad(self, pad: Instruction, index: Index) -> Value:
        operand, padding_value = pad.operands
        conditions: list[Condition] = []
        source = tuple(
            self._undilate_coordinate(coordinate - padding.low, padding.interior + 1, extent, conditions)
            if padding.low or padding.high or padding.interior
            else coordinate
            for coordinate, padding, extent in zip(index, pad.attrs["padding"], operand.shape.dims, strict=True)
        )
        return self._emit_conditional(
            conditions,
            lambda: self.emit_element(operand, source),
            lambda: self.emit_element(padding_value, ()),
            pad.shape.dtype,
            index,
        )

    def _emit_concatenate(self, operands: Sequence[Instruction], axis: int, index: Index) -> Value:
        if len(operands) == 1:
            coordinate = index[axis] if operands[0].shape.dims[axis] > 1 else ZERO
            return self.emit_element(operands[0], (*index[:axis], coordinate, *index[axis + 1 :]))
        first_half, second_half = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        boundary = sum(operand.shape.dims[axis] for operand in first_half)
        shifted = (*index[:axis], index[axis] - boundary, *index[axis + 1 :])
        return self._emit_conditional(
            [is_below(self.builder, index[axis], boundary)],
            lambda: self._emit_concatenate(first_half, axis, index),
            lambda: self._emit_concatenate(second_half, axis, shifted),
            operands[0].shape.dtype,
            index,
            masks_false_branch=True,
        )

    def _emit_dynamic_update_slice(self, instruction: Instruction, index: Index) -> Value:
        operand, update, *starts = instruction.operands
        start_index = self.emit_slice_start(starts, operand.shape.dims, update.shape.dims)
        conditions: list[Condition] = []
        source = tuple(
            self._undilate_coordinate(coordinate - start, 1, extent, conditions)
            for coordinate, start, extent in zip(index, start_index, update.shape.dims, strict=True)
        )
        return self._emit_conditional(
            conditions,
            lambda: self.emit_element(update, source),
            lambda: self.emit_element(operand, index),
            operand.shape.dtype,
            index,
        )

    def _emit_fold(
        self,
        dims: Sequence[int],
        initial: Sequence[Value],
        step: Callable[[Index, list[Value]], list[Value]],
        vector_width: int,
    ) -> list[Value]:
        """Folds `step` over each index of `dims` in row-major order, starting from `initial`."""
        values = list(initial)
        if math.prod(dims) <= MAX_UNROLLED_ITERATIONS:
            for point in itertools.product(*map(range, dims)):
                values = step(tuple(map(AffineExpr, point)), values)
            return values
        accumulators = [self.builder.create_variable(value, vector_width) for value in values]
        with self.kernel.emit_range_loop(dims[0], is_pure=True) as outer:
            current = [accumulator.load() for accumulator in accumulators]
            values = self._emit_fold(
                dims[1:], current, lambda inner_index, carried: step((outer, *inner_index), carried), vector_width
            )
            for accumulator, value in zip(accumulators, values, strict=True):
                accumulator.store(value)
        return [accumulator.load() for accumulator in accumulators]

    def _emit_reduce(self, reduce: Instruction, index: Index) -> list[Value]:
        arrays, initial = split_reduce_operands(reduce)
        dims, reduced = arrays[0].shape.dims, sorted(reduce.attrs["dimensions"])

        def emit_step(point: Index, accumulators: list[Value]) -> list[Value]:
            kept_coordinates, reduced_coordinates = iter(index), iter(point)
            source = tuple(
                next(reduced_coordinates if axis in reduced else kept_coordinates) for axis in range(len(dims))
            )
            elements = [self.emit_element(array, source) for array in arrays]
            return elementwise.emit_computation(reduce.called[0], accumulators + elements, self.on_gpu)

        return self._emit_fold(
            [dims[axis] for axis in reduced],
            [self.emit_element(scalar, ()) for scalar in initial],
            emit_step,
            _get_vector_width(index),
        )

    def get_window_coordinate(
        self, window: WindowDimension, coordinate: AffineExpr, tap: AffineExpr, extent: int, conditions: list[Condition]
    ) -> AffineExpr:
        """Returns the input coordinate that `tap` of the window at `coordinate` reads, and appends the checks that it
        is not padding to `conditions`.
        """
        padded = coordinate * window.stride + tap * window.window_dilation
        if window.low <= 0 and window.high <= 0 and window.base_dilation == 1:
            return padded - window.low
        return self._undilate_coordinate(padded - window.low, window.base_dilation, extent, conditions)

    def emit_element_or_default(
        self, instruction: Instruction, index: Index, conditions: Sequence[Condition], default: Value
    ) -> Value:
        """The element if all the conditions hold, else `default`."""
        if any(condition is False for condition in conditions):
            return default
        mask, predicate = self.mask, None
        for condition in conditions:
            if isinstance(condition, Value):
                mask, predicate = mask & condition, and_conditions(predicate, condition)
        with self.use_mask(mask):
            value = self.emit_element(instruction, index)
        return predicate.select(value, default) if predicate else value

    def _emit_reduce_window(self, reduce: Instruction, index: Index) -> list[Value]:
        arrays, initial = split_reduce_operands(reduce)
        window, identities = (
            reduce.attrs["window"],
            [self.emit_element(entry, ()) for entry in get_identity_values(reduce)],
        )

        def emit_step(taps: Index, accumulators: list[Value]) -> list[Value]:
            conditions: list[Condition] = []
            axes = zip(window, index, taps, arrays[0].shape.dims, strict=True)
            source = tuple(self.get_window_coordinate(*axis, conditions) for axis in axes)
            elements = [
                self.emit_element_or_default(array, source, conditions, identity)
                for array, identity in zip(arrays, identities, strict=True)
            ]
            return elementwise.emit_computation(reduce.called[0], accumulators + elements, self.on_gpu)

        return self._emit_fold(
            [entry.size for entry in window],
            [self.emit_element(entry, ()) for entry in initial],
            emit_step,
            _get_vector_width(index),
        )

    def _emit_sum_of_products(
        self,
        instruction: Instruction,
        dims: Sequence[int],
        emit_factors: Callable[[Index], tuple[Value, Value]],
        vector_width: int,
    ) -> Value:
        operand_type, result_type = instruction.operands[0].shape.dtype, instruction.shape.dtype
        accumulator_type = DType.F32 if is_narrow_float(result_type) else result_type

        def emit_step(point: Index, accumulators: list[Value]) -> list[Value]:
            pair = [convert(factor, operand_type, accumulator_type, self.on_gpu) for factor in emit_factors(point)]
            term = elementwise.emit_arithmetic("multiply", accumulator_type, pair, self.on_gpu)
            return [elementwise.emit_arithmetic("add", accumulator_type, [accumulators[0], term], self.on_gpu)]

        (accumulator,) = self._emit_fold(
            dims, [emit_literal(self.builder, accumulator_type, 0)], emit_step, vector_width
        )
        return convert(accumulator, accumulator_type, result_type, self.on_gpu)

    def _emit_dot(self, dot: Instruction, index: Index) -> Value:
        (lhs, rhs), dims = dot.operands, dot.attrs["dims"]

        def emit_factors(point: Index) -> tuple[Value, Value]:
            free = iter(index[len(dims.lhs_batch) :])

            def emit_operand(operand: Instruction, batch: Sequence[int], contracting: Sequence[int]) -> Value:
                fixed = dict(zip(batch, index, strict=False)) | dict(zip(contracting, point, strict=True))
                return self.emit_element(
                    operand, tuple(fixed.get(axis) or next(free) for axis in range(operand.shape.rank))
                )

            return emit_operand(lhs, dims.lhs_batch, dims.lhs_contracting), emit_operand(
                rhs, dims.rhs_batch, dims.rhs_contracting
            )

        return self._emit_sum_of_products(
            dot, [lhs.shape.dims[axis] for axis in dims.lhs_contracting], emit_factors, _get_vector_width(index)
        )

    def _emit_convolution(self, convolution: Instruction, index: Index) -> Value:
        (image, weights), attrs = convolution.operands, convolution.attrs
        dims, window, result = attrs["dims"], attrs["window"], convolution.shape.dims
        input_feature_count, feature = weights.shape.dims[dims.kernel_input_feature], index[dims.output_feature]
        output_feature_count, batch = result[dims.output_feature], index[dims.output_batch]
        first_channel = ZERO
        if attrs["feature_groups"] > 1:
            first_channel = feature // (output_feature_count // attrs["feature_groups"]) * input_feature_count
        if attrs["batch_groups"] > 1:
            batch += feature // (output_feature_count // attrs["batch_groups"]) * result[dims.output_batch]
        zero = emit_literal(self.builder, image.shape.dtype, 0)

        def emit_factors(point: Index) -> tuple[Value, Value]:
            *taps, channel = point
            conditions: list[Condition] = []
            source = {dims.input_batch: batch, dims.input_feature: first_channel + channel}
            weight = {dims.kernel_input_feature: channel, dims.kernel_output_feature: feature}
            for spatial, (window_dim, tap) in enumerate(zip(window, taps, strict=True)):
                axis, coordinate = dims.input_spatial[spatial], index[dims.output_spatial[spatial]]
                source[axis] = self.get_window_coordinate(
                    window_dim, coordinate, tap, image.shape.dims[axis], conditions
                )
                weight[dims.kernel_spatial[spatial]] = tap * -1 + (window_dim.size - 1) if window_dim.reverse else tap
            pixel = self.emit_element_or_default(
                image, tuple(source[axis] for axis in sorted(source)), conditions, zero
            )
            return pixel, self.emit_element(weights, tuple(weight[axis] for axis in sorted(weight)))

        return self._emit_sum_of_products(
            convolution,
            [*(window_dim.size for window_dim in window), input_feature_count],
            emit_factors,
            _get_vector_width(index),
        )


def select_register(registers: Sequence[Value], index: AffineExpr) -> Value:
    """Returns `registers[index]`, through a chain of selects unless `index` is constant."""
    index %= len(registers)
    if not index.terms:
        return registers[index.constant]
    selected, index_value = registers[0], index.emit(registers[0].builder)
    for register_index, register in enumerate(registers[1:], 1):
        selected = index_value.equals(register_index).select(register, selected)
    return selected


def _get_vector_width(index: Index) -> int:
    return max((coordinate.vector_width for coordinate in index), default=1)
