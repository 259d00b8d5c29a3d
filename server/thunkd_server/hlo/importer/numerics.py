"""Lowers comparison order, precision and result accuracy attributes to ordinary instructions, or rejects them."""

from dataclasses import dataclass, replace

import numpy as np

from thunkd.errors import UnsupportedError
from thunkd_proto.dtypes import DType
from thunkd_server.hlo.builder import constant, create_instruction
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.opcodes import ELEMENTWISE

WEAK_ORDER = "weak"
"""An import-only `total_order` value: -0 equals +0, and all NaNs are equal and greater than infinity."""

COMPARISON_TYPES = {"TOTALORDER": True, "FLOAT": False, "SIGNED": False, "UNSIGNED": False, "WEAKORDER": WEAK_ORDER}
COMPARISON_ORDERS = {"TOTAL": True, "PARTIAL": False, "WEAK": WEAK_ORDER}

F64_PRECISION = "f64"
"""An import-only `precision` value, for a dot or convolution that must be computed in f64."""

_DEFAULT_ULPS = 4

# The `precision` for each of XLA's dot algorithms. "default" admits TF32, and "highest" is f32 or better.
_ALGORITHM_PRECISIONS = {
    **dict.fromkeys(("unset", "dot_any_f8_any_f8_f32", "dot_any_f8_any_f8_f32_fast_accum"), "default"),
    **dict.fromkeys(("dot_f16_f16_f16", "dot_f16_f16_f32", "dot_bf16_bf16_bf16", "dot_bf16_bf16_f32"), "default"),
    "dot_tf32_tf32_f32": "default",
    **dict.fromkeys(("dot_bf16_bf16_f32_x3", "dot_bf16_bf16_f32_x6", "dot_bf16_bf16_f32_x9"), "highest"),
    **dict.fromkeys(("dot_bf16_bf16_fp8x3", "dot_bf16_bf16_fp8x4"), "highest"),
    **dict.fromkeys(("dot_tf32_tf32_f32_x3", "dot_f32_f32_f32"), "highest"),
    "dot_f64_f64_f64": F64_PRECISION,
}


@dataclass(frozen=True)
class ResultAccuracy:
    """XLA's `result_accuracy`: the highest accuracy available, or else tolerances of which one must be met."""

    is_highest: bool = False
    atol: float = 0
    rtol: float = 0
    ulps: int = 0


def get_algorithm_precision(algorithm: str) -> str:
    if algorithm not in _ALGORITHM_PRECISIONS:
        raise UnsupportedError(f"algorithm={algorithm} is not supported")
    return _ALGORITHM_PRECISIONS[algorithm]


def get_operand_precision(levels: list[str]) -> str:
    for level in levels:
        if level not in ("default", "high", "highest"):
            raise UnsupportedError(f"operand_precision={level} is not supported")
    return "highest" if "highest" in levels else "default"


def apply_order(compare: Instruction) -> Instruction:
    """Reduces `total_order` to a bool. It is False for integers, whose orders are all equivalent."""
    order, dtype = compare.attrs["total_order"], compare.operands[0].shape.dtype
    if order and dtype.is_complex:
        raise UnsupportedError(f"order={'WEAK' if order == WEAK_ORDER else 'TOTAL'} is not supported for {dtype}")
    if order == WEAK_ORDER and dtype.is_float:
        compare.operands = tuple(map(_canonicalize_zero_and_nan, compare.operands))
    compare.attrs = {**compare.attrs, "total_order": bool(order) and dtype.is_float}
    return compare


def _canonicalize_zero_and_nan(x: Instruction) -> Instruction:
    zero, nan = (
        create_instruction("broadcast", constant(value, x.shape.dtype), shape=x.shape, dimensions=())
        for value in (0, np.nan)
    )
    with_one_zero = create_instruction("select", create_instruction("compare", x, zero, direction="EQ"), zero, x)
    return create_instruction("select", create_instruction("compare", x, x, direction="NE"), nan, with_one_zero)


def apply_accuracy(function: Instruction, accuracy: ResultAccuracy) -> Instruction:
    """Where the default accuracy does not meet the tolerance, a type narrower than f64 is computed in f64."""
    dtype = function.shape.dtype.component
    if accuracy == ResultAccuracy() or function.opcode not in ELEMENTWISE or not dtype.is_float:
        return function
    if accuracy.ulps >= _DEFAULT_ULPS or accuracy.rtol >= _DEFAULT_ULPS * float(dtype.limits.eps):
        return function
    if dtype is DType.F64 and not accuracy.is_highest:
        raise UnsupportedError(
            f"result_accuracy is supported for {dtype} only with ulps >= {_DEFAULT_ULPS}, or its rtol"
        )
    return compute_in_f64(function)


def compute_in_f64(instruction: Instruction) -> Instruction:
    def widen_dtype(dtype: DType) -> DType:
        return DType.C128 if dtype.is_complex else DType.F64 if dtype.is_float else dtype

    operands = (
        create_instruction("convert", x, shape=x.shape.with_dtype(widen_dtype(x.shape.dtype)))
        for x in instruction.operands
    )
    shape = instruction.shape.with_dtype(widen_dtype(instruction.shape.dtype))
    return create_instruction(
        "convert", replace(instruction, shape=shape, operands=tuple(operands)), shape=instruction.shape
    )
