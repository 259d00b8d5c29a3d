"""GPU atomics: release/acquire counters between blocks, and atomic updates by the cheapest exact instruction."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import Operand, Value
from thunkd_server.compiler.codegen.elementwise import emit_computation
from thunkd_server.compiler.codegen.index import AffineExpr
from thunkd_server.compiler.codegen.memory import IrArray
from thunkd_server.compiler.codegen.type_conversion import get_register_type, to_storage
from thunkd_server.executable.target import Target
from thunkd_server.hlo.ir import Computation

_RELAXED = 'syncscope("device") monotonic'
_INTEGER_OPERATIONS = {"add": "add", "and": "and", "or": "or", "xor": "xor", "maximum": "max", "minimum": "min"}
_MIN_FLUSH_SAFE_MAGNITUDE = 2.0**-100  # f32 atomic add flushes subnormals; from here up, rounding drops them anyway


def emit_fetch_increment(counter: Value) -> Value:
    return counter.builder.emit_with_side_effect(f"atomicrmw add {counter}, i32 1 {_RELAXED}", "i32")


def emit_release_increment(counter: Value) -> None:
    """Increments `counter` with release semantics, which publishes this thread's earlier writes to other blocks."""
    counter.builder.emit_line(
        f'call void asm sideeffect "red.release.gpu.global.add.u32 [$0], 1;", "l,~{{memory}}"({counter})'
    )


def emit_acquire_wait(counter: Value, count: Operand) -> None:
    """Spins until `counter` reaches `count`.

    The acquire load makes the writes released before those increments visible.
    """
    builder = counter.builder
    with builder.emit_loop() as spin_loop:
        text = f'call i32 asm sideeffect "ld.acquire.gpu.global.u32 $0, [$1];", "=r,l,~{{memory}}"({counter})'
        builder.emit_break_unless(builder.emit_with_side_effect(text, "i32") - count < 0, spin_loop)


def _is_overwrite(combiner: Computation) -> bool:
    return combiner.get_outputs()[0] is combiner.parameters[1]


def can_combine_atomically(dtype: DType, combiner: Computation) -> bool:
    return dtype.itemsize <= 8 and (dtype.itemsize > 1 or _is_overwrite(combiner))


def has_vector_atomic_add(dtype: DType, combiner: Computation, target: Target) -> bool:
    return target.capability >= 90 and dtype is DType.F32 and _get_combiner_opcode(combiner) == "add"


def _get_combiner_opcode(combiner: Computation) -> str:
    root = combiner.get_outputs()[0]
    return root.opcode if set(root.operands) == set(combiner.parameters) else ""


def emit_atomic_update(
    buffer: IrArray, linear_index: AffineExpr, value: Value, combiner: Computation, target: Target
) -> None:
    """Atomically combines `value` into `buffer`.

    `linear_index` may be a strided vector only if `has_vector_atomic_add`.
    """
    builder, dtype, operation = value.builder, buffer.dtype, _get_combiner_opcode(combiner)
    if has_vector_atomic_add(dtype, combiner, target) or (operation == "add" and dtype in (DType.F32, DType.F64)):
        _emit_float_atomic_add(buffer, linear_index, value.splat(linear_index.vector_width), combiner)
        return
    address = buffer.emit_address(linear_index, is_write=True)
    if _is_overwrite(combiner):
        builder.emit_line(f"store atomic {to_storage(value, dtype)}, {address} {_RELAXED}, align {dtype.itemsize}")
    elif dtype.is_integer and dtype.bits >= 32 and operation in _INTEGER_OPERATIONS:
        unsigned = "u" * (dtype.is_unsigned and operation in ("maximum", "minimum"))
        builder.emit_with_side_effect(
            f"atomicrmw {unsigned}{_INTEGER_OPERATIONS[operation]} {address}, {value} {_RELAXED}", value.element_type
        )
    else:
        _emit_cas_loop(address, value, dtype, combiner)


def _emit_float_atomic_add(buffer: IrArray, linear_index: AffineExpr, value: Value, combiner: Computation) -> None:
    builder, dtype, ramp = value.builder, buffer.dtype, linear_index.match_ramp()
    assert ramp
    start, stride = ramp

    def emit_add(lane_range: range) -> None:
        address = buffer.emit_address(start + lane_range[0] * stride, is_write=True)
        addends = [value.extract_lane(lane) for lane in lane_range]

        def emit_per_lane() -> None:
            if len(lane_range) == 1:
                _emit_cas_loop(address, addends[0], dtype, combiner)
                return
            for lane in lane_range:
                emit_add(range(lane, lane + 1))

        if dtype is DType.F32:
            is_safe = reduce(
                operator.and_,
                (builder.emit_intrinsic("fabs", addend) >= _MIN_FLUSH_SAFE_MAGNITUDE for addend in addends),
            )
            builder.emit_if_else(is_safe, lambda: _emit_red_add(address, addends, dtype), emit_per_lane)
        else:
            _emit_red_add(address, addends, dtype)

    vector_width = math.gcd(value.vector_width, buffer.get_alignment(start) // dtype.itemsize) if stride == 1 else 1
    for first in range(0, value.vector_width, vector_width):
        emit_add(range(first, first + vector_width))


def _emit_red_add(address: Value, addends: Sequence[Value], dtype: DType) -> None:
    count = len(addends)
    operands = ", ".join(f"${index + 1}" for index in range(count))
    vector, operands = (f".v{count}", f"{{{operands}}}") if count > 1 else ("", operands)
    text = f"red.global.add{vector}.{dtype} [$0], {operands};"
    constraints = "l" + {32: ",f", 64: ",d"}[dtype.bits] * count
    arguments = ", ".join(map(str, (address, *addends)))
    address.builder.emit_line(f'call void asm sideeffect "{text}", "{constraints}"({arguments})')


def _emit_cas_loop(address: Value, value: Value, dtype: DType, combiner: Computation) -> None:
    builder, word_type = value.builder, f"i{dtype.bits}"
    register = {16: "h", 32: "r", 64: "l"}[dtype.bits]
    swap = f'asm sideeffect "atom.global.cas.b{dtype.bits} $0, [$1], $2, $3;", "={register},l,{register},{register}"'
    observed = builder.create_variable(
        builder.emit_with_side_effect(
            f"load atomic {word_type}, {address} {_RELAXED}, align {dtype.itemsize}", word_type
        )
    )
    with builder.emit_loop() as retry_loop:
        old = observed.load()
        new = emit_computation(combiner, [old.bitcast(get_register_type(dtype)), value], on_gpu=True)[0].bitcast(
            word_type
        )
        builder.emit_break_unless(new.not_equals(old), retry_loop)
        observed.store(builder.emit_with_side_effect(f"call {word_type} {swap}({address}, {old}, {new})", word_type))
        builder.emit_break_unless(observed.load().not_equals(old), retry_loop)
