"""Values adjacent to a GEMM that are better materialized, although recomputing them would be cheap."""

from collections.abc import Sequence

from thunkd_server.compiler.fusion.cost_model import FusionCostModel
from thunkd_server.compiler.fusion.fusion_analysis import get_fusion_kind
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.compiler.passes.hlo_query import get_splat_value
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.opcodes import ELEMENTWISE

_MAX_EPILOGUE_INSTRUCTIONS = 32

UserMap = dict[Instruction, list[Instruction]]


def get_gemm_materialization_reason(
    value: Instruction, consumer_kinds: Sequence[str | None], users: UserMap, cost_model: FusionCostModel
) -> str | None:
    """`consumer_kinds` has the fusion kind of each kernel that would otherwise recompute `value`."""
    if (len(consumer_kinds) > 1 or FusionKind.GEMM in consumer_kinds) and _is_epilogue_root(value, users):
        return "a GEMM epilogue can write it instead of the GEMM's result"
    if value.opcode == "transpose":
        changes_minor_dim = value.attrs["dimensions"][-1] != value.shape.rank - 1
        if changes_minor_dim and _is_convolution_operand(value, users):
            return "a convolution reads it faster in the transposed layout"
    if value.opcode == "compare" and get_splat_value(value.operands[1]) is not None:
        compared = value.operands[0]
        if compared.shape.nbytes > cost_model.launch_overhead_bytes and _can_write_mask_in_epilogue(
            compared, value, users
        ):
            return "it is smaller than the GEMM's result, which would stay live only for it"
    return None


def _is_convolution_operand(value: Instruction, users: UserMap) -> bool:
    """Whether a convolution reads `value`, directly or through slices."""
    consumers = users[value]
    return any(
        user.opcode == "convolution" or (user.opcode == "slice" and _is_convolution_operand(user, users))
        for user in consumers
    )


def _is_epilogue_root(value: Instruction, users: UserMap) -> bool:
    """Whether `value` is an elementwise function of a GEMM, and the GEMM and intermediates have no other users."""
    epilogue, worklist = {value}, [value] * (value.opcode in ELEMENTWISE)
    while worklist and len(epilogue) < _MAX_EPILOGUE_INSTRUCTIONS:
        for operand in worklist.pop().operands:
            if operand not in epilogue and epilogue.issuperset(users[operand]):
                if get_fusion_kind(operand) == FusionKind.GEMM:
                    return value.shape.nbytes <= operand.shape.nbytes
                if operand.opcode in ELEMENTWISE or operand.opcode == "reshape":
                    epilogue.add(operand)
                    worklist.append(operand)
    return False


def _can_write_mask_in_epilogue(result: Instruction, mask: Instruction, users: UserMap) -> bool:
    """Whether the kernel that computes the only other user of the GEMM `result` could also write `mask`."""
    others = [user for user in users[result] if user is not mask]
    if len(others) != 1 or others[0].opcode == "select" or not all(user.opcode == "select" for user in users[mask]):
        return False
    if result.opcode == "product":
        return any(consumer.opcode == "product" for consumer in users[others[0]])
    sources = result.operands if result.opcode == "add" else (result,)
    return any(source.opcode in ("dot", "convolution") for source in sources)
