"""Thunks for GEMMs and custom calls, and for the dynamic slices fused into them."""

from collections.abc import Sequence

from thunkd_server.compiler.buffers.assignment import to_array_type
from thunkd_server.compiler.fusion.dynamic_slice_fusion import FusedDynamicOffset, get_callee_operand_count
from thunkd_server.executable.collectives import COLLECTIVE_CALL_TARGETS
from thunkd_server.executable.convolution_call import CONVOLUTION_CALL_TARGET
from thunkd_server.executable.executable import Allocation
from thunkd_server.executable.thunks import (
    BufferSlice,
    CustomCallThunk,
    DynamicOffset,
    DynamicSlice,
    DynamicSliceThunk,
    GemmThunk,
    MatrixLayout,
    SequenceThunk,
    ShapedSlice,
    Thunk,
)
from thunkd_server.hlo.ir import Instruction


def create_call_thunk(
    call: Instruction,
    inputs: Sequence[BufferSlice],
    outputs: Sequence[BufferSlice],
    workspace: BufferSlice,
    allocations: list[Allocation],
) -> Thunk:
    """Appends to `allocations` one allocation for each slice whose offset is dynamic."""
    operands = [
        ShapedSlice(inputs[index], to_array_type(call.operands[index].shape))
        for index in range(get_callee_operand_count(call))
    ]
    results = [
        ShapedSlice(buffer, to_array_type(leaf))
        for buffer, (_, leaf) in zip(outputs, call.shape.iter_leaves(), strict=True)
    ]
    dynamic_slices = []
    for call_slice in call.attrs.get("windows", ()):
        arrays = results if call_slice.written else operands
        base = _advance_slice(arrays[call_slice.position].buffer, call_slice.offset)
        if call_slice.dynamic_offsets:
            offsets = tuple(
                _create_dynamic_offset(dynamic_offset, call, inputs) for dynamic_offset in call_slice.dynamic_offsets
            )
            dynamic_slices.append(DynamicSlice(len(allocations), base, offsets, call_slice.written))
            base = BufferSlice(len(allocations), 0, call_slice.size)
            allocations.append(Allocation("window", call_slice.size))
        arrays[call_slice.position] = ShapedSlice(
            BufferSlice(base.allocation, base.offset, call_slice.size), to_array_type(call_slice.shape)
        )

    thunk: Thunk
    if call.opcode == "product":
        thunk = _create_gemm_thunk(call, operands, results[0], workspace)
    else:
        call_target, backend_config = call.attrs["routine"], call.attrs["settings"]
        label = call_target if call_target in (*COLLECTIVE_CALL_TARGETS, CONVOLUTION_CALL_TARGET) else "library-call"
        thunk = CustomCallThunk(call_target, tuple(operands), tuple(results), workspace, backend_config, label=label)
    return (
        DynamicSliceThunk(tuple(dynamic_slices), SequenceThunk((thunk,)), label="dynamic-slice")
        if dynamic_slices
        else thunk
    )


def _advance_slice(buffer: BufferSlice, offset: int) -> BufferSlice:
    return BufferSlice(buffer.allocation, buffer.offset + offset, buffer.size - offset)


def _create_dynamic_offset(
    dynamic_offset: FusedDynamicOffset, call: Instruction, inputs: Sequence[BufferSlice]
) -> DynamicOffset:
    loops, values = (dynamic_offset.table.loops, dynamic_offset.table.values) if dynamic_offset.table else ((), ())
    dtype = call.operands[dynamic_offset.operand].shape.dtype
    return DynamicOffset(
        inputs[dynamic_offset.operand], dtype, dynamic_offset.limit, dynamic_offset.byte_stride, loops, values
    )


def _create_gemm_thunk(
    gemm: Instruction, operands: Sequence[ShapedSlice], result: ShapedSlice, workspace: BufferSlice
) -> GemmThunk:
    attrs = gemm.attrs

    def make_layout(array: ShapedSlice, role: str) -> MatrixLayout:
        dtype = array.type.dtype
        buffer = _advance_slice(array.buffer, attrs.get(f"{role}_offset", 0) * dtype.itemsize)
        return MatrixLayout(buffer, dtype, *attrs[f"{role}_strides"])

    return GemmThunk(
        lhs=make_layout(operands[0], "lhs"),
        rhs=make_layout(operands[1], "rhs"),
        result=make_layout(result, "result"),
        batch=attrs["batch"],
        m=attrs["m"],
        n=attrs["n"],
        k=attrs["k"],
        workspace=workspace,
        tf32=attrs["tf32"],
        addend=make_layout(operands[2], "result") if attrs["has_addend"] else None,
        bias=operands[-1].buffer if attrs["has_bias"] else None,
        scales=tuple(array.buffer for array in operands[2:] if attrs["has_scales"]),
        algorithm_rank=attrs["config"].algorithm_rank if attrs["config"] else 0,
        label="dot",
    )
