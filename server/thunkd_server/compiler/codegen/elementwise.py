"""The elementwise operations of core HLO, on scalars or vectors, for both targets."""

import math
from collections.abc import Sequence

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen import math_f32, math_f64
from thunkd_server.compiler.codegen.builder import Value, get_bit_width, interleave_vectors
from thunkd_server.compiler.codegen.type_conversion import (
    convert,
    emit_literal,
    get_register_type,
    is_narrow_float,
    narrow_float,
    widen_float,
    wrap_int4,
)
from thunkd_server.hlo.ir import Computation, Instruction

_FLOAT_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "ceil": "ceil",
    "floor": "floor",
    "fma": "fma",
    "maximum": "maximum",
    "minimum": "minimum",
    "round-nearest-even": "roundeven",
    "sqrt": "sqrt",
}
_LIBRARY_NAMES = {  # in libm and, after `__nv_`, in libdevice
    "atan2": "atan2",
    "cbrt": "cbrt",
    "cosine": "cos",
    "erf": "erf",
    "exponential": "exp",
    "exponential-minus-one": "expm1",
    "log": "log",
    "power": "pow",
    "remainder": "fmod",
    "sine": "sin",
    "tan": "tan",
    "tanh": "tanh",
}
_INTEGER_INSTRUCTIONS = {"add": "add", "subtract": "sub", "multiply": "mul", "and": "and", "or": "or", "xor": "xor"}
_PRED_OPCODES = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_PACKED_FLOATS = {DType.BF16: "bfloat", DType.F16: "half"}


def emit_elementwise(instruction: Instruction, operands: Sequence[Value], on_gpu: bool) -> Value:
    opcode, dtype, first = instruction.opcode, instruction.shape.dtype, operands[0]
    source_type = instruction.operands[0].shape.dtype
    match opcode:
        case "select":
            return first.select(operands[1], operands[2])
        case "convert":
            return convert(first, source_type, dtype, on_gpu)
        case "bitcast-convert":
            return wrap_int4(first.bitcast(get_register_type(dtype)), dtype)
        case "compare":
            return _emit_compare(instruction, operands, on_gpu)
        case "is-finite":
            return first.builder.emit_intrinsic("fabs", widen_float(first, source_type, on_gpu)) < math.inf
        case "complex":
            return interleave_vectors(first.builder.unify_operands(*operands)).bitcast(get_register_type(dtype))
        case "real" | "imag":
            return first.bitcast(get_register_type(dtype)).shuffle(range(opcode == "imag", 2 * first.vector_width, 2))
    return emit_arithmetic(opcode, dtype, operands, on_gpu)


def emit_arithmetic(opcode: str, dtype: DType, operands: Sequence[Value], on_gpu: bool) -> Value:
    """An operation whose operands and result all have type `dtype`."""
    if is_narrow_float(dtype):
        return _emit_narrow_float_op(opcode, dtype, operands, on_gpu)
    if dtype.is_float:
        return _emit_float_op(opcode, operands, on_gpu)
    if dtype is DType.PRED:
        opcode = _PRED_OPCODES.get(opcode, opcode)
    return wrap_int4(_emit_integer_op(opcode, dtype, operands, on_gpu), dtype)


def emit_computation(computation: Computation, arguments: Sequence[Value], on_gpu: bool) -> list[Value]:
    """Inlines a reducer, comparator or combiner."""
    values = dict(zip(computation.parameters, arguments, strict=True))
    for instruction in computation.get_instructions():
        if instruction.opcode == "constant":
            values[instruction] = emit_literal(
                arguments[0].builder, instruction.shape.dtype, instruction.attrs["literal"]
            )
        elif instruction.opcode not in ("parameter", "tuple"):
            values[instruction] = emit_elementwise(
                instruction, [values[operand] for operand in instruction.operands], on_gpu
            )
    return [values[output] for output in computation.get_outputs()]


def _emit_narrow_float_op(opcode: str, dtype: DType, operands: Sequence[Value], on_gpu: bool) -> Value:
    builder, sign = operands[0].builder, 1 << dtype.bits - 1
    if opcode in ("abs", "negate"):
        return operands[0] & sign - 1 if opcode == "abs" else operands[0] ^ sign
    if on_gpu and dtype in _PACKED_FLOATS and opcode in ("add", "subtract", "multiply", "maximum", "minimum"):
        packed = [operand.bitcast(_PACKED_FLOATS[dtype]) for operand in operands]
        if opcode in _FLOAT_INTRINSICS:
            return builder.emit_intrinsic(opcode, *packed).bitcast("i16")
        return builder.emit_binary(_FLOAT_INSTRUCTIONS[opcode], *packed).bitcast("i16")
    wide = [widen_float(operand, dtype, on_gpu) for operand in operands]
    if on_gpu and dtype is DType.BF16 and opcode == "tanh":  # good to 11 bits, and bf16 keeps 8
        results = [wide[0].extract_lane(lane) for lane in range(wide[0].vector_width)]
        results = [
            builder.emit_pure(f'call float asm "tanh.approx.f32 $0, $1;", "=f,f"({x})', "float", 1, x) for x in results
        ]
        return narrow_float(builder.build_vector(results), dtype, on_gpu)
    return narrow_float(_emit_float_op(opcode, wide, on_gpu), dtype, on_gpu)


def _emit_float_op(opcode: str, operands: Sequence[Value], on_gpu: bool) -> Value:
    x = operands[0]
    builder = x.builder
    if opcode in _FLOAT_INSTRUCTIONS:
        flags = " contract" if builder.may_contract and opcode != "divide" else ""
        return builder.emit_binary(_FLOAT_INSTRUCTIONS[opcode] + flags, x, operands[1])
    if opcode in ("maximum", "minimum") and not on_gpu and all(operand.text.startswith("%") for operand in operands):
        return _emit_host_min_max(opcode, *builder.unify_operands(*operands))
    if opcode == "sqrt":
        # Without the fence LLVM drops a select that replaces sqrt's NaN, though top-k orders NaNs by sign.
        return builder.emit_intrinsic("arithmetic.fence", builder.emit_intrinsic("sqrt", x))
    if opcode in _FLOAT_INTRINSICS:
        return builder.emit_intrinsic(_FLOAT_INTRINSICS[opcode], *operands)
    if x.element_type == "float" and opcode in math_f32.FUNCTIONS:
        return math_f32.FUNCTIONS[opcode](x, on_gpu)
    if not on_gpu and (opcode, x.element_type) in math_f64.FUNCTIONS:
        return math_f64.FUNCTIONS[opcode, x.element_type](*operands)
    match opcode:
        case "negate":
            return -x
        case "sign":
            return builder.emit_compare("one", x, 0.0).select(builder.emit_intrinsic("copysign", 1.0, x), x)
        case "round-nearest-afz":
            truncated = builder.emit_intrinsic("trunc", x)
            rounded_away = truncated + builder.emit_intrinsic("copysign", 1.0, x)
            return (builder.emit_intrinsic("fabs", x - truncated) >= 0.5).select(rounded_away, truncated)
        case "rsqrt":
            return 1.0 / builder.emit_intrinsic("sqrt", x)
        case "log-plus-one":
            return math_f32.correct_log_of_sum(x, _emit_float_op("log", [x + 1.0], on_gpu))
        case "logistic":
            exp_negative = _emit_float_op("exponential", [-builder.emit_intrinsic("fabs", x)], on_gpu)
            return (x < 0.0).select(exp_negative, 1.0) / (exp_negative + 1.0)
    name = "__nv_" * on_gpu + _LIBRARY_NAMES[opcode] + "f" * (x.element_type == "float")
    return builder.call_per_lane(name, *operands)


def _emit_host_min_max(opcode: str, x: Value, y: Value) -> Value:
    """Emits minimum or maximum with half the latency of LLVM's lowering.

    The two selects differ only for zeros and NaN.
    """
    bits = f"i{get_bit_width(x.element_type)}"
    first, second = ((a > b if opcode == "maximum" else a < b).select(a, b).bitcast(bits) for a, b in ((x, y), (y, x)))
    ordered = (first & second if opcode == "maximum" else first | second).bitcast(x.element_type)
    return x.builder.emit_compare("uno", x, y).select(x + y, ordered)


def _emit_integer_op(opcode: str, dtype: DType, operands: Sequence[Value], on_gpu: bool) -> Value:
    x, y = operands[0], operands[-1]
    builder, signedness = x.builder, "s" if dtype.is_signed else "u"
    if opcode in _INTEGER_INSTRUCTIONS:
        return builder.emit_binary(_INTEGER_INSTRUCTIONS[opcode], x, y)
    value_bits = x & 15 if dtype.bits == 4 else x
    match opcode:
        case "not":
            return ~x
        case "negate":
            return -x
        case "abs":
            return (x < 0).select(-x, x) if dtype.is_signed else x
        case "sign":
            positive = x.not_equals(0).resize(x.element_type, signed=False)
            return (x < 0).select(-1, positive) if dtype.is_signed else positive
        case "maximum" | "minimum":
            return builder.emit_intrinsic(signedness + opcode[:3], x, y)
        case "popcnt":
            return builder.emit_intrinsic("ctpop", value_bits)
        case "count-leading-zeros":
            return builder.emit_intrinsic("ctlz", value_bits, flags=", i1 false") - (
                get_bit_width(x.element_type) - dtype.bits
            )
        case "shift-left" | "shift-right-logical":
            # LLVM would fold the range check below into the GPU's shift, which reads only 32 bits of the amount.
            amount = builder.emit_intrinsic("umin", y, 63) if dtype.bits == 64 else y
            shifted = x << amount if opcode == "shift-left" else value_bits >> amount
            return builder.emit_compare("ult", y, dtype.bits).select(shifted, 0)
        case "shift-right-arithmetic":
            extended = wrap_int4(x, DType.S4) if dtype.bits == 4 else x
            return builder.emit_binary("ashr", extended, builder.emit_intrinsic("umin", y, dtype.bits - 1))
    # Division never traps: x / 0 is all ones, x % 0 is x, and the one overflowing quotient wraps.
    by_zero = y.equals(0)
    unsafe = by_zero | y.equals(-1) if dtype.is_signed else by_zero
    divisor = unsafe.select(1, y)
    if on_gpu or dtype.bits > 32 or max(x.vector_width, y.vector_width) == 1 or not y.text.startswith("%"):
        quotient = builder.emit_binary(signedness + "div", x, divisor)
    else:  # a CPU has no vector instruction for it, and a double's quotient never rounds up to the next integer
        dividend, float_divisor = (operand.cast(signedness + "itofp", "double") for operand in (x, divisor))
        quotient = (dividend / float_divisor).cast(f"fpto{signedness}i", x.element_type)
    if opcode == "remainder":
        return by_zero.select(x, x - quotient * divisor)
    assert opcode == "divide", opcode
    return by_zero.select(-1, unsafe.select(-x, quotient))


def to_total_order_key(value: Value) -> Value:
    """The bits of a float as a signed integer that sorts from -NaN through -0 and +0 to +NaN."""
    bits = get_bit_width(value.element_type)
    integer = value.bitcast(f"i{bits}")
    return integer ^ value.builder.emit_binary("ashr", integer, bits - 1) >> 1


def _emit_compare(instruction: Instruction, operands: Sequence[Value], on_gpu: bool) -> Value:
    dtype, predicate = instruction.operands[0].shape.dtype, instruction.attrs["direction"].lower()
    if dtype.is_float and not instruction.attrs["total_order"]:
        left, right = (widen_float(operand, dtype, on_gpu) for operand in operands)
        return left.builder.emit_compare("une" if predicate == "ne" else "o" + predicate, left, right)
    left, right = map(to_total_order_key, operands) if dtype.is_float else operands
    if predicate not in ("eq", "ne"):
        predicate = ("s" if dtype.is_signed or dtype.is_float else "u") + predicate
    return left.builder.emit_compare(predicate, left, right)
