"""Steps that generate elementwise operations."""

import math

from tests.fuzz import data
from tests.fuzz.scope import is_inexact, require_applicable
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.op_builder import (
    build_elementwise,
    build_op,
    get_unsigned_type,
    trace_scalar_computation,
    where,
)
from thunkd_server.hlo.opcodes import OPCODES
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference.elementwise import DIRECTIONS

BOUND_PRESERVING_OPCODES = ["abs", "negate", "sign", "ceil", "floor", "round-nearest-afz", "round-nearest-even"]
BOUND_PRESERVING_OPCODES += ["maximum", "minimum", "maximum", "minimum", "clamp", "copy"]
EXACT_OPCODES = ["divide", "remainder", "sqrt", "is-finite", "not", "and", "or", "xor", "popcnt", "count-leading-zeros"]
EXACT_OPCODES += ["shift-left", "shift-right-arithmetic", "shift-right-logical", "mulhi"]
# For each f here and each integer x up to MAX_SMALL_VALUE, 2 * f(x) is far from a rounding tie.
_TRANSCENDENTAL_OPCODES = [
    "exponential",
    "exponential-minus-one",
    "log",
    "log-plus-one",
    "logistic",
    "tanh",
    "erf",
    "rsqrt",
]
_TRANSCENDENTAL_OPCODES += ["sine", "cosine", "tan", "cbrt", "sinh", "cosh", "asinh", "log2"]


def _sample_operands(scope, opcode, x):
    require_applicable(x.dtype in OPCODES[opcode].types)
    return scope.shuffle_items([x, *(scope.sample_like(x) for _ in range(OPCODES[opcode].arity - 1))])


def generate_exact_operation(scope):
    x = scope.sample_value(lambda x: not x.dtype.is_complex)
    opcodes = BOUND_PRESERVING_OPCODES + EXACT_OPCODES + ["power"] * x.dtype.is_integer
    opcode = scope.random.choice([opcode for opcode in opcodes if x.dtype in OPCODES[opcode].types])
    operands = _sample_operands(scope, opcode, x)
    result = build_op(opcode, *operands)
    return [scope.propagate_bound(result, *operands) if opcode in BOUND_PRESERVING_OPCODES else result]


def combine_values(scope, x, y):
    """A sum, difference or product."""
    if x.dtype is DType.PRED:
        return build_op(scope.random.choice(["xor", "xor", "and", "or", "add", "multiply"]), x, y)
    if scope.with_probability(0.65):
        return scope.record_bound(
            build_op(scope.random.choice(["add", "subtract"]), x, y), scope.get_bound(x) + scope.get_bound(y)
        )
    if not is_inexact(x.dtype):
        return x * y
    max_factor = math.isqrt(data.get_max_exact_integer(x.dtype) // 2)
    x, y = scope.to_small_integers(x, max_factor), scope.to_small_integers(y, max_factor)
    return scope.record_bound(x * y, (1 + x.dtype.is_complex) * scope.get_bound(x) * scope.get_bound(y))


def generate_arithmetic(scope):
    x = scope.sample_value()
    return [combine_values(scope, *scope.shuffle_items([x, scope.sample_like(x)]))]


def generate_inexact_multiply(scope):
    x = scope.sample_value(lambda x: x.dtype.is_float)
    opcode = scope.random.choice(["multiply", "fma"])
    scope.result_only_values.append(build_op(opcode, *_sample_operands(scope, opcode, x)))
    return []


def generate_transcendental(scope):
    x = scope.sample_value()
    wide = scope.to_small_integers(scope.convert(x, DType.F64 if scope.with_probability(0.15) else DType.F32))
    result = build_op("round-nearest-even", build_op(scope.random.choice(_TRANSCENDENTAL_OPCODES), wide) * 2)
    return [scope.record_bound(abs(result), 41)]


def generate_compare(scope):
    x = scope.sample_value()
    y, total_order = scope.sample_like(x), x.dtype.is_float and scope.with_probability(0.2)
    if total_order:
        x, y = scope.canonicalize_nans(x), scope.canonicalize_nans(y)
    direction = scope.random.choice(DIRECTIONS[:2] if x.dtype.is_complex else DIRECTIONS)
    condition = build_op("compare", x, y, direction=direction, total_order=total_order)
    if scope.with_probability(0.25):
        return [condition]
    choices = scope.shuffle_items([x, scope.sample_like(x)])
    return [scope.propagate_bound(where(condition, *choices), *choices)]


def generate_convert(scope):
    return [scope.convert(scope.sample_value(), data.random_type(scope.random))]


def generate_bitcast_convert(scope):
    x = scope.canonicalize_nans(scope.sample_value(lambda x: x.dtype.is_integer or x.dtype.is_float))
    dtype = scope.random.choice([dtype for dtype in data.ALL_TYPES if dtype.is_integer or dtype.is_float])
    if dtype.bits < x.dtype.bits:
        require_applicable(x.rank < 4)
        dims = (*x.dims, x.dtype.bits // dtype.bits)
    elif x.dims[-1:] == (dtype.bits // x.dtype.bits,) != (1,):
        dims = x.dims[:-1]
    else:
        dims, dtype = x.dims, dtype if dtype.bits == x.dtype.bits else get_unsigned_type(x.dtype.bits)
    return [build_op("bitcast-convert", x, shape=Shape(dtype, dims))]


def generate_reduce_precision(scope):
    x = scope.sample_value(lambda x: x.dtype.is_float)
    if scope.with_probability(0.3):
        noise = scope.sample_with_shape(get_unsigned_type(x.dtype.bits), x.dims)
        return [build_op("stochastic-convert", x, noise, shape=x.shape.with_dtype(DType.S32))]
    bits = {"exponent_bits": scope.random.choice([2, 4, 5, 8, 11]), "mantissa_bits": scope.random.choice([1, 3, 7, 10])}
    return [build_op("reduce-precision", x, **bits)]


def generate_complex(scope):
    x = scope.sample_value()
    real = scope.convert(x, scope.random.choice([DType.F32, DType.F64]))
    return [build_op("complex", real, scope.sample_like(real))]


def generate_map(scope):
    x = scope.sample_value(lambda x: not x.dtype.is_complex)
    function = trace_scalar_computation(lambda a, b: where(a < b, b, build_elementwise("minimum", a, 1)), [x.dtype] * 2)
    return [build_op("map", x, scope.sample_like(x), called=[function])]


STEPS = {
    generate_arithmetic: 16,
    generate_exact_operation: 10,
    generate_compare: 5,
    generate_convert: 5,
    generate_transcendental: 2,
    generate_bitcast_convert: 1.5,
    generate_inexact_multiply: 0.7,
    generate_reduce_precision: 0.5,
    generate_complex: 0.4,
    generate_map: 0.3,
}
