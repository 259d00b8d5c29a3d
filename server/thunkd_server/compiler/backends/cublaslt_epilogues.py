"""Folds into a GEMM the epilogues that cuBLASLt rounds exactly as the module writes them.

Its ReLU turns NaN into zero, and its GELU has no stated accuracy, so neither is used.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.backends.cublaslt import F8_TYPES, convert_scale, match_scaled_value
from thunkd_server.compiler.fusion.strided_layout import skip_reshapes
from thunkd_server.compiler.passes.op_builder import HloOp
from thunkd_server.compiler.passes.rewriter import Rule, RuleSet, apply_rules
from thunkd_server.hlo.builder import create_instruction
from thunkd_server.hlo.ir import Computation, Instruction

_NARROW_TYPES = (DType.BF16, DType.F16)

Fold = Callable[[Instruction, Instruction, Instruction], Instruction | None]
"""Takes a GEMM, its user and the user's other operand. Returns the GEMM with that user as its epilogue."""


def fold_epilogues(computation: Computation) -> bool:
    instructions = computation.get_instructions()
    if not any(instruction.opcode == "product" for instruction in instructions):
        return False
    use_counts = Counter(operand for instruction in instructions for operand in instruction.operands)

    def find_gemms(user: Instruction) -> Iterator[tuple[Instruction, Instruction]]:
        for gemm, other in zip(user.operands, user.operands[::-1], strict=True):
            while gemm.opcode == "reshape" and use_counts[gemm] == 1:
                gemm = gemm.operands[0]
            if gemm.opcode == "product" and use_counts[gemm] == 1 and _accepts_epilogue(gemm):
                yield gemm, other

    def create_rule(fold: Fold) -> Rule:
        def apply_fold(user: Instruction) -> Instruction | None:
            for gemm, other in find_gemms(user):
                if folded := fold(gemm, user, other):
                    replacement = HloOp(folded).reshape(user.shape.dims).instruction
                    use_counts[folded] = 1
                    use_counts[replacement] = use_counts[user]
                    return replacement
            return None

        return apply_fold

    folds = {"add": _fold_addition, "multiply": _fold_scale, "convert": _fold_narrowing}
    return apply_rules(computation, RuleSet({opcode: [create_rule(fold)] for opcode, fold in folds.items()}))


def _accepts_epilogue(gemm: Instruction) -> bool:
    """A narrow result must be rounded before anything else is done with it."""
    dtype, attrs = gemm.shape.dtype, gemm.attrs
    return attrs["config"].fuses_epilogue and not attrs["windows"] and dtype.is_float and dtype.bits >= 32


def _fold_addition(gemm: Instruction, _: Instruction, term: Instruction) -> Instruction | None:
    attrs = gemm.attrs
    if attrs["has_bias"] or gemm.operands[0].shape.dtype in F8_TYPES:
        return None
    if _is_bias(term, attrs["n"]):
        return create_instruction(
            "product", *gemm.operands, term.operands[0], shape=gemm.shape, **{**attrs, "has_bias": True}
        )
    # Any other term is better computed by the kernel that adds it than stored for the library.
    is_materialized = skip_reshapes(term).opcode in ("parameter", "get-tuple-element", "product", "constant")
    if attrs["has_addend"] or not is_materialized:
        return None
    return create_instruction("product", *gemm.operands, term, shape=gemm.shape, **{**attrs, "has_addend": True})


def _is_bias(term: Instruction, column_count: int) -> bool:
    if term.opcode != "broadcast":
        return False
    vector, rank = term.operands[0].shape, term.shape.rank
    trailing = tuple(range(rank - vector.rank, rank))
    return (
        vector.size == column_count
        and term.attrs["dimensions"] == trailing
        and term.shape.dims[-vector.rank :] == vector.dims
    )


def _fold_scale(gemm: Instruction, multiply: Instruction, _: Instruction) -> Instruction | None:
    _, scale = match_scaled_value(multiply)
    if scale is None or gemm.attrs["has_scales"] or gemm.operands[0].shape.dtype not in F8_TYPES:
        return None
    scales = convert_scale(scale), convert_scale(None)
    return create_instruction(
        "product", *gemm.operands, *scales, shape=gemm.shape, **{**gemm.attrs, "has_scales": True}
    )


def _fold_narrowing(gemm: Instruction, convert: Instruction, _: Instruction) -> Instruction | None:
    """cuBLASLt requires the bias in the result's type, so that type must represent it exactly."""
    dtype, operands = convert.shape.dtype, list(gemm.operands)
    if dtype not in _NARROW_TYPES or operands[0].shape.dtype not in (dtype, *F8_TYPES) or gemm.attrs["has_addend"]:
        return None
    if gemm.attrs["has_bias"]:
        bias = operands[-1]
        if bias.opcode != "convert" or bias.operands[0].shape.dtype is not dtype:
            return None
        operands[-1] = bias.operands[0]
    return create_instruction("product", *operands, shape=gemm.shape.with_dtype(dtype), **gemm.attrs)
