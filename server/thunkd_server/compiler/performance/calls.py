"""Estimates for library calls, once they have been chosen."""

import math

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.fusion.dynamic_slice_fusion import get_callee_operand_count
from thunkd_server.compiler.fusion.gemm.gemm_shape import GemmShape
from thunkd_server.compiler.performance.gemm import GemmDescription, describe_library_workload
from thunkd_server.compiler.performance.model import Estimate, Workload, estimate_time
from thunkd_server.executable.convolution_call import CONVOLUTION_CALL_TARGET, ConvolutionCall
from thunkd_server.executable.target import DeviceDescription
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape


def estimate_call(call: Instruction, gpu: DeviceDescription) -> Estimate:
    """`call` has opcode `product` (a GEMM) or `library-call`. For a solver or an FFT, only bytes are counted."""
    attrs, dtype = call.attrs, call.operands[0].shape.dtype if call.operands else DType.F32
    if call.opcode == "product":
        gemm_shape, uses_tf32 = GemmShape(*(attrs[name] for name in ("batch", "m", "n", "k"))), attrs["tf32"]
        operand_bytes = (gemm_shape.m + gemm_shape.n) * gemm_shape.k * dtype.itemsize
        result_bytes = gemm_shape.m * gemm_shape.n * call.shape.dtype.itemsize * (1 + attrs["has_addend"])
        memory_bytes = gemm_shape.batch * (operand_bytes + result_bytes)
    else:
        shapes = _list_array_shapes(call)
        memory_bytes = sum(shape.nbytes for shape in shapes)
        if attrs["routine"] != CONVOLUTION_CALL_TARGET:
            return estimate_time(Workload(memory_bytes), gpu)
        settings = ConvolutionCall.from_json(attrs["settings"])
        y_index, w_index = {"forward": (2, 1), "backward-data": (0, 1), "backward-filter": (1, 2)}[settings.kind]
        *positions, feature_count = shapes[y_index].dims
        gemm_shape = GemmShape(1, math.prod(positions), feature_count, shapes[w_index].size // feature_count)
        uses_tf32 = settings.allows_tf32
    core_type = dtype if dtype.bits < 32 or uses_tf32 else None
    gemm = GemmDescription(gemm_shape, DType.F64 if dtype is DType.F64 else DType.F32, core_type, memory_bytes)
    return estimate_time(describe_library_workload(gemm, True), gpu)


def _list_array_shapes(call: Instruction) -> list[Shape]:
    """Returns the operand shapes, then the result shapes, as the callee sees them."""
    dynamic_slices = call.attrs["windows"]
    operand_count = get_callee_operand_count(call)
    shapes = [
        *(operand.shape for operand in call.operands[:operand_count]),
        *(leaf for _, leaf in call.shape.iter_leaves()),
    ]
    for dynamic_slice in dynamic_slices:
        shapes[dynamic_slice.position + operand_count * dynamic_slice.written] = dynamic_slice.shape
    return shapes
