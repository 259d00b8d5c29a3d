"""Splits complex arithmetic into real arithmetic, so that kernels only ever move complex values."""

from collections.abc import Iterable

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.expanders.complex_functions import COMPLEX_FUNCTIONS, ComplexPair, modulus
from thunkd_server.compiler.passes.hlo_query import get_combiner_opcode
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    build_binary_computation,
    build_op,
    full,
    get_operands,
    iota,
    pack_results,
    pack_tuple,
    reinterpret_bits,
    stack,
    trace_scalar_computation,
)
from thunkd_server.compiler.passes.rewriter import RuleSet, inline_computation
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape

RULES = RuleSet()

# In f32 the errors of their real functions add up to more than 4 ulp.
_NEEDS_F64 = frozenset(
    """acos acosh asin asinh atan2 atanh cosh cosine exp2 exponential-minus-one logistic power sine sinh tan
    tanh""".split()  # noqa: SIM905
)


def _split_complex(z: HloOp) -> ComplexPair:
    return ComplexPair(build_op("real", z), build_op("imag", z))


def _is_complex(instruction: Instruction) -> bool:
    return instruction.operands[0].shape.dtype.is_complex


@RULES.register(*COMPLEX_FUNCTIONS)
def expand_complex_function(instruction: Instruction) -> Instruction | None:
    if not instruction.shape.dtype.is_complex:
        return None
    dtype = instruction.shape.dtype
    working_dtype = DType.C128 if instruction.opcode in _NEEDS_F64 else dtype
    operands = (_split_complex(operand.astype(working_dtype)) for operand in get_operands(instruction))
    return build_op("complex", *COMPLEX_FUNCTIONS[instruction.opcode](*operands)).astype(dtype).instruction


@RULES.register("abs")
def expand_complex_abs(instruction: Instruction) -> Instruction | None:
    return modulus(_split_complex(HloOp(instruction.operands[0]))).instruction if _is_complex(instruction) else None


@RULES.register("compare")
def expand_complex_compare(instruction: Instruction) -> Instruction | None:
    if not _is_complex(instruction):
        return None
    z, w = map(_split_complex, get_operands(instruction))
    is_equal = z.re.eq(w.re) & z.im.eq(w.im)
    return (is_equal if instruction.attrs["direction"] == "EQ" else ~is_equal).instruction


@RULES.register("convert")
def expand_complex_convert(instruction: Instruction) -> Instruction | None:
    x, result_type = HloOp(instruction.operands[0]), instruction.shape.dtype
    if x.dtype is result_type or not (x.dtype.is_complex or result_type.is_complex):
        return None
    if not result_type.is_complex:
        return (x.ne(0) if result_type is DType.PRED else build_op("real", x).astype(result_type)).instruction
    components = _split_complex(x) if x.dtype.is_complex else (x, full(0, result_type.component, x.dims))
    return build_op("complex", *(component.astype(result_type.component) for component in components)).instruction


@RULES.register("bitcast-convert")
def expand_complex_bitcast(instruction: Instruction) -> Instruction | None:
    x, result_shape = HloOp(instruction.operands[0]), instruction.shape
    if x.dtype is result_shape.dtype or not (x.dtype.is_complex or result_shape.dtype.is_complex):
        return None
    reals = stack(_split_complex(x), x.rank) if x.dtype.is_complex else x
    dims = (*result_shape.dims, 2) if result_shape.dtype.is_complex else result_shape.dims
    reals = reinterpret_bits(reals, Shape(result_shape.dtype.component, dims))
    if not result_shape.dtype.is_complex:
        return reals.instruction
    return build_op("complex", reals.take(result_shape.rank, 0), reals.take(result_shape.rank, 1)).instruction


@RULES.register("iota")
def expand_complex_iota(instruction: Instruction) -> Instruction | None:
    shape = instruction.shape
    if not shape.dtype.is_complex:
        return None
    return iota(shape.dtype.component, shape.dims, instruction.attrs["dimension"]).astype(shape.dtype).instruction


@RULES.register("dot", "convolution")
def expand_complex_dot(instruction: Instruction) -> Instruction | None:
    if not instruction.shape.dtype.is_complex:
        return None
    shape = instruction.shape.with_dtype(instruction.shape.dtype.component)
    z, w = map(_split_complex, get_operands(instruction))

    def build_real_dot(a: HloOp, b: HloOp) -> HloOp:
        return build_op(instruction.opcode, a, b, shape=shape, **instruction.attrs)

    return build_op(
        "complex",
        build_real_dot(z.re, w.re) - build_real_dot(z.im, w.im),
        build_real_dot(z.re, w.im) + build_real_dot(z.im, w.re),
    ).instruction


@RULES.register("reduce", "reduce-window", "scatter")
def expand_complex_sum(instruction: Instruction) -> Instruction | None:
    """Sums the real and imaginary components independently."""
    if not instruction.shape.dtype.is_complex or get_combiner_opcode(instruction.called[0]) != "add":
        return None
    add = build_binary_computation("add", instruction.shape.dtype.component)
    sums = []
    for component in ("real", "imag"):
        operands = [
            build_op(component, operand) if operand.dtype.is_complex else operand
            for operand in get_operands(instruction)
        ]
        sums.append(build_op(instruction.opcode, *operands, called=[add], **instruction.attrs))
    return build_op("complex", *sums).instruction


@RULES.register("scatter")
def expand_complex_scatter(instruction: Instruction) -> Instruction | None:
    """Rewrites a complex scatter as a variadic scatter of real arrays, unless its combiner only overwrites."""
    operands, (combiner,) = get_operands(instruction), instruction.called
    dtypes = [array.dtype for array in operands[: len(operands) // 2]]
    if not any(dtype.is_complex for dtype in dtypes) or combiner.get_outputs() == combiner.parameters[len(dtypes) :]:
        return None

    def combine_components(*reals: HloOp) -> HloOp:
        combined = inline_computation(combiner, [value.instruction for value in _join_components(reals, dtypes * 2)])
        return pack_tuple(_split_components(HloOp(combined).unpack_tuple()))

    real_operands = _split_components(operands)
    real_combiner = trace_scalar_computation(
        combine_components, [array.dtype for array in real_operands[: len(real_operands) // 2]] * 2
    )
    results = build_op("scatter", *real_operands, called=[real_combiner], **instruction.attrs).unpack_tuple()
    return pack_results(instruction.shape, _join_components(results, dtypes)).instruction


def _split_components(arrays: Iterable[HloOp]) -> list[HloOp]:
    return [
        component for array in arrays for component in (_split_complex(array) if array.dtype.is_complex else [array])
    ]


def _join_components(reals: Iterable[HloOp], dtypes: Iterable[DType]) -> list[HloOp]:
    """The inverse of `_split_components`."""
    components = iter(reals)
    return [
        build_op("complex", next(components), next(components)) if dtype.is_complex else next(components)
        for dtype in dtypes
    ]
