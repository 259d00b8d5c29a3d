"""Loads and stores of arrays, as wide as the index expression proves possible."""

import math
from dataclasses import dataclass

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import IRBuilder, Value, and_conditions, format_type
from thunkd_server.compiler.codegen.index import AffineExpr, make_ramp
from thunkd_server.compiler.codegen.type_conversion import from_storage, get_storage_type, to_storage


@dataclass(frozen=True, slots=True)
class Mask:
    """The predicate of an access: the scalar `uniform` and the vector `per_lane`. None means always true."""

    uniform: Value | None = None
    per_lane: Value | None = None

    def __and__(self, condition: Value | None) -> "Mask":
        if condition is None:
            return self
        if condition.vector_width == 1:
            return Mask(and_conditions(self.uniform, condition), self.per_lane)
        return Mask(self.uniform, and_conditions(self.per_lane, condition))

    @property
    def condition(self) -> Value | None:
        return and_conditions(self.uniform, self.per_lane)


ALL_TRUE_MASK = Mask()
_MAX_SHUFFLED_VECTORS = 9


@dataclass(eq=False, slots=True)
class Pointer:
    """An argument of a kernel, or its shared memory."""

    value: Value
    alignment: int
    invariant: bool = False  # nothing writes it while the kernel runs
    written: bool = False


@dataclass(frozen=True, slots=True)
class IrArray:
    """`size` elements behind a pointer."""

    pointer: Pointer
    dtype: DType
    size: int

    @property
    def _builder(self) -> IRBuilder:
        return self.pointer.value.builder

    @property
    def _on_gpu(self) -> bool:
        return self.pointer.value.element_type != "ptr"

    def emit_address(self, linear_index: AffineExpr, is_write: bool = False) -> Value:
        """Emits the address of an element.

        The constant offset is a separate GEP, so it folds into the addressing mode.
        """
        self.pointer.written |= is_write
        address = self.pointer.value
        for part in (linear_index - linear_index.constant, AffineExpr(linear_index.constant)):
            if part.terms or part.constant:
                offset = part.emit(self._builder)
                text = f"getelementptr {get_storage_type(self.dtype)}, {address}, {offset}"
                address = self._builder.emit_pure(
                    text, address.element_type, max(address.vector_width, offset.vector_width), address, offset
                )
        return address

    def get_alignment(self, linear_index: AffineExpr) -> int:
        return math.gcd(self.pointer.alignment, linear_index.alignment * self.dtype.itemsize)

    def load(self, linear_index: AffineExpr, mask: Mask = ALL_TRUE_MASK) -> Value:
        """Loads the elements at `linear_index`; masked-off lanes are zero."""
        guard, per_lane = mask.uniform, mask.per_lane
        if per_lane and linear_index.vector_width == 1:
            if linear_index.low < 0 or linear_index.high >= self.size:
                guard = and_conditions(guard, per_lane.any())
            per_lane = None
        if guard is None:
            return from_storage(self._load_vector(linear_index, per_lane), self.dtype)
        result = self._builder.create_variable(
            self._builder.constant(get_storage_type(self.dtype), 0), linear_index.vector_width
        )
        with self._builder.emit_if(guard):
            result.store(self._load_vector(linear_index, per_lane))
        return from_storage(result.load(), self.dtype)

    def _load_vector(self, linear_index: AffineExpr, mask: Value | None) -> Value:
        builder, vector_width, element_type = self._builder, linear_index.vector_width, get_storage_type(self.dtype)
        start, stride = linear_index.match_ramp() or (linear_index, None)
        if stride == -1 and mask is None:
            return self._load_contiguous(
                self.emit_address(start - (vector_width - 1)), vector_width, self.dtype.itemsize
            ).shuffle(range(vector_width)[::-1])
        if stride in (0, 1) and mask is None:
            return self._load_contiguous(self.emit_address(start), vector_width, self.get_alignment(start))
        if self._on_gpu or element_type == "i128":
            scalars = []
            for lane, address in enumerate(self._emit_lane_addresses(linear_index)):
                scalar = builder.create_variable(builder.constant(element_type, 0))
                with builder.emit_if(mask and mask.extract_lane(lane)):
                    scalar.store(self._load_contiguous(address, 1, self.dtype.itemsize))
                scalars.append(scalar.load())
            return builder.build_vector(scalars)
        pattern = linear_index.match_lane_offsets()
        if stride != 1 and pattern and max(pattern[1]) - min(pattern[1]) < _MAX_SHUFFLED_VECTORS * vector_width:
            shuffled = self._load_and_shuffle(*pattern, is_masked=mask is not None)
            return mask.select(shuffled, 0) if mask else shuffled
        kind, address = (
            ("load", self.emit_address(start)) if stride == 1 else ("gather", self.emit_address(linear_index))
        )
        return self._load_masked(kind, address, mask or builder.constant("i1", 1).splat(vector_width))

    def _load_and_shuffle(self, start: AffineExpr, offsets: list[int], is_masked: bool) -> Value:
        """Loads the contiguous range that covers `offsets` and shuffles it, which is faster than a CPU's gather."""
        vector_width, lowest, highest = len(offsets), min(offsets), max(offsets)
        span = vector_width * -(-(highest - lowest + 1) // vector_width)
        # Load from the start of the record, so that CSE merges the loads of its other fields.
        record_start = lowest - (start.constant + lowest) % (span // vector_width)
        origin = record_start if highest - record_start < span else lowest
        start, shuffle_mask = start + origin, [offset - origin for offset in offsets]
        if not is_masked and start.low >= 0 and start.high + span <= self.size:
            return self._load_contiguous(self.emit_address(start), span, self.dtype.itemsize).shuffle(shuffle_mask)
        builder, loaded = self._builder, self._builder.declare_variable(get_storage_type(self.dtype), span)

        def emit_masked_load() -> None:
            in_bounds = builder.emit_compare("ult", (start + make_ramp(span)).emit(builder, "i64"), self.size)
            loaded.store(self._load_masked("load", self.emit_address(start), in_bounds))

        first = start.emit(builder, "i64")
        builder.emit_if_else(
            (first >= 0) & (first <= self.size - span),
            lambda: loaded.store(self._load_contiguous(self.emit_address(start), span, self.dtype.itemsize)),
            emit_masked_load,
        )
        return loaded.load().shuffle(shuffle_mask)

    def _load_masked(self, kind: str, address: Value, mask: Value) -> Value:
        vector = format_type(get_storage_type(self.dtype), mask.vector_width)
        source = f"{address.type} align {self.dtype.itemsize} {address.text}"
        text = f"call {vector} @llvm.masked.{kind}({source}, {mask}, {vector} zeroinitializer)"
        return self._emit_load(text, mask.vector_width, address, mask)

    def _load_contiguous(self, address: Value, vector_width: int, alignment: int) -> Value:
        text = f"load {format_type(get_storage_type(self.dtype), vector_width)}, {address}, align {alignment}"
        return self._emit_load(text + ", !invariant.load !{}" * self.pointer.invariant, vector_width, address)

    def _emit_load(self, text: str, vector_width: int, *operands: Value) -> Value:
        if self.pointer.invariant:
            return self._builder.emit_pure(text, get_storage_type(self.dtype), vector_width, *operands, is_load=True)
        return self._builder.emit_with_side_effect(text, get_storage_type(self.dtype), vector_width)

    def _emit_lane_addresses(self, linear_index: AffineExpr) -> list[Value]:
        if pattern := linear_index.match_lane_offsets():
            return [self.emit_address(pattern[0] + offset) for offset in pattern[1]]
        addresses = self.emit_address(linear_index)
        return [addresses.extract_lane(lane) for lane in range(linear_index.vector_width)]

    def store(self, linear_index: AffineExpr, value: Value, mask: Mask = ALL_TRUE_MASK) -> None:
        self.pointer.written = True
        builder, vector_width, itemsize = self._builder, linear_index.vector_width, self.dtype.itemsize
        value = to_storage(value, self.dtype).splat(vector_width)
        start, stride = linear_index.match_ramp() or (linear_index, None)

        def emit_unmasked_store() -> None:
            builder.emit_line(f"store {value}, {self.emit_address(start)}, align {self.get_alignment(start)}")

        with builder.emit_if(mask.uniform):
            if vector_width == 1 or (stride == 1 and mask.per_lane is None):
                emit_unmasked_store()
            elif self._on_gpu or value.element_type == "i128":
                for lane, address in enumerate(self._emit_lane_addresses(linear_index)):
                    with builder.emit_if(mask.per_lane and mask.per_lane.extract_lane(lane)):
                        builder.emit_line(f"store {value.extract_lane(lane)}, {address}, align {itemsize}")
            elif stride == 1 and mask.per_lane:  # before AVX-512, a masked store can take ten times as long
                builder.emit_if_else(
                    (~mask.per_lane).any(),
                    lambda: self._store_masked("store", self.emit_address(start), value, mask.per_lane),
                    emit_unmasked_store,
                )
            else:
                self._store_masked("scatter", self.emit_address(linear_index), value, mask.per_lane)

    def _store_masked(self, kind: str, address: Value, value: Value, mask: Value | None) -> None:
        builder = self._builder
        active = mask or builder.constant("i1", 1).splat(value.vector_width)
        if kind == "store" and not value.is_float:
            # LLVM 22 writes too many bytes of a truncated value if it can see that one lane is on (its issue 179489),
            # so it must not see the mask.
            active &= builder.emit_pure('call i32 asm "", "=r,0"(i32 1) nounwind memory(none)', "i32", 1).not_equals(0)
        destination = f"{address.type} align {self.dtype.itemsize} {address.text}"
        builder.emit_line(f"call void @llvm.masked.{kind}({value}, {destination}, {active})")
