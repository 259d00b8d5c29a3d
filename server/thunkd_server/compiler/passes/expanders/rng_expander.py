"""Expands the `rng` operation, which has no state operand.

The runtime supplies a new seed for each execution. It is threaded through loops and branches, so each instruction and
each iteration generates different numbers.
"""

import math

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.expanders.elementwise_expander import multiply_wide, upcast_to_f32
from thunkd_server.compiler.passes.expanders.math_ops import cos, log1p, sqrt
from thunkd_server.compiler.passes.expanders.rng_bit_generator import generate_threefry_bits
from thunkd_server.compiler.passes.hlo_query import CONTROL_FLOW_OPCODES
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    build_op,
    full,
    get_operands,
    get_tuple_element,
    make_tuple,
    where,
)
from thunkd_server.compiler.passes.rewriter import replace_instructions
from thunkd_server.hlo.ir import Computation, Instruction, Module
from thunkd_server.hlo.shape import Shape


def expand_rng(module: Module) -> bool:
    """Tuples must be flat."""
    rng_computations: set[Computation] = set()
    for computation in module.get_computations():
        if any(_uses_rng(instruction, rng_computations) for instruction in computation.get_instructions()):
            rng_computations.add(computation)
    if module.entry in rng_computations:
        _expand_with_seed(
            module.entry, build_op("library-call", shape=Shape(DType.U64), routine="random-seed"), rng_computations
        )
    return module.entry in rng_computations


def _uses_rng(instruction: Instruction, rng_computations: set[Computation]) -> bool:
    return instruction.opcode == "rng" or (
        instruction.opcode in CONTROL_FLOW_OPCODES and not rng_computations.isdisjoint(instruction.called)
    )


def _generate_bits(seed: HloOp, stream: int, dims: tuple[int, ...] = ()) -> HloOp:
    """Returns u64 values from the counter range of `stream`, which is disjoint from that of every other stream."""
    return generate_threefry_bits(seed, full(stream << 41, DType.U64), dims, is_64_bit=True)[0]


def _expand_with_seed(computation: Computation, seed: HloOp, rng_computations: set[Computation]) -> None:
    replacements = {}
    sites = [instruction for instruction in computation.get_instructions() if _uses_rng(instruction, rng_computations)]
    for stream, site in enumerate(sites, start=1):
        site_seed = _generate_bits(seed, stream)
        if site.opcode == "rng":
            replacements[site] = _sample_distribution(site, site_seed).instruction
        else:
            _pass_seed_to_callees(site, site_seed, rng_computations)
    replace_instructions(computation, replacements)


def _pass_seed_to_callees(site: Instruction, seed: HloOp, rng_computations: set[Computation]) -> None:
    site.operands = tuple(
        make_tuple([*operand.operands, seed.instruction]) if operand.shape.is_tuple else operand
        for operand in site.operands
    )
    for callee_index, callee in enumerate(site.called):
        (argument,) = callee.parameters
        argument.shape = Shape.make_tuple([*argument.shape.elements, seed.shape])
        callee_seed = HloOp(get_tuple_element(argument, len(argument.shape.elements) - 1))
        _expand_with_seed(callee, _generate_bits(callee_seed, 1 + callee_index), rng_computations)
        if site.opcode == "while" and callee_index == 1:
            callee.root, site.shape = (
                make_tuple([*callee.root.operands, _generate_bits(callee_seed, 0).instruction]),
                argument.shape,
            )


def _convert_to_unit_interval(bits: HloOp, dtype: DType) -> HloOp:
    """Uniform in [0, 1)."""
    significand_bits = dtype.limits.nmant + 1
    return (bits >> (64 - significand_bits)).astype(dtype) * 2.0**-significand_bits


def _sample_distribution(rng: Instruction, seed: HloOp) -> HloOp:
    (a, b), dtype = get_operands(rng), rng.shape.dtype
    bits = _generate_bits(seed, 0, rng.shape.dims)
    if not dtype.is_float:
        span = b.astype(DType.U64) - a.astype(DType.U64)
        return (a.astype(DType.U64) + multiply_wide(bits, span)[0]).astype(dtype)
    wide_a, wide_b = upcast_to_f32(a), upcast_to_f32(b)
    uniform = _convert_to_unit_interval(bits, wide_a.dtype)
    if rng.attrs["distribution"] == "rng_uniform":
        value = (wide_a + uniform * (wide_b - wide_a)).astype(dtype)
        return where(value < b, value, a)  # rounding may reach the bound, which is excluded
    angle = _convert_to_unit_interval(_generate_bits(seed, 1, rng.shape.dims), wide_a.dtype) * (2 * math.pi)
    return (wide_a + wide_b * (sqrt(-2 * log1p(-uniform)) * cos(angle))).astype(dtype)  # Box-Muller transform
