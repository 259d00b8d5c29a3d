"""Rewrites registered custom calls (FFI handlers and PTX kernels) as library calls."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from thunkd.errors import UnsupportedError
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.custom_call_rewriter.ffi_attributes import encode_attributes
from thunkd_server.compiler.passes.op_builder import HloOp, build_op, empty, full, get_operands, pack_tuple
from thunkd_server.executable.custom_calls import CustomCallRegistration, get_call_target_name
from thunkd_server.executable.thunks import ArrayType
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.opcodes import TYPED_FFI
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference.checks import require


def expand_registered_call(call: Instruction, registration: CustomCallRegistration, on_gpu: bool) -> HloOp:
    """The callee receives flattened tuples, with each array in the layout that `call` specifies."""
    if not (registration.on_gpu if on_gpu else registration.on_host):
        raise UnsupportedError(f"this server has it only for {'the host' if on_gpu else 'GPUs'}")
    if call.attrs["has_side_effect"] or call.called:
        raise UnsupportedError("it can have neither side effects nor called computations")
    operands = [leaf for operand in get_operands(call) for leaf in _flatten_tuple(operand)]
    operand_shapes, result_shapes = _get_operand_shapes(call, operands), [leaf for _, leaf in call.shape.iter_leaves()]
    shapes = operand_shapes + result_shapes
    if any(shape.dtype in (DType.TOKEN, DType.S4, DType.U4) for shape in shapes):
        raise UnsupportedError("it can take neither tokens nor 4-bit integers")

    backend_config: dict[str, object] = {"dims": [shape.dims for shape in shapes]}
    if on_gpu and registration.kernel:
        are_row_major = all(shape.minor_to_major == tuple(reversed(range(shape.rank))) for shape in shapes)
        require(are_row_major, "a kernel takes only row-major arrays")
        registration.kernel.bind_sizes(_to_array_types(operand_shapes), _to_array_types(result_shapes))
    elif call.attrs["api_version"] != TYPED_FFI:
        raise UnsupportedError("a handler must be called with API_VERSION_TYPED_FFI")
    else:
        backend_config["attributes"] = encode_attributes(call.attrs["backend_config"])

    physical_shapes = [_to_physical_layout(full(0, shape.dtype, shape.dims), shape).shape for shape in result_shapes]
    results = build_op(
        "library-call",
        *map(_to_physical_layout, operands, operand_shapes),
        shape=Shape.make_tuple(physical_shapes),
        routine=get_call_target_name(call.attrs["target"]),
        settings=json.dumps(backend_config),
        in_place=_get_alias_pairs(call, operand_shapes, result_shapes),
    )
    return _assemble_tuple(call.shape, map(_to_logical_layout, results.unpack_tuple(), result_shapes))


def _flatten_tuple(value: HloOp) -> list[HloOp]:
    return (
        [leaf for element in value.unpack_tuple() for leaf in _flatten_tuple(element)]
        if value.shape.is_tuple
        else [value]
    )


def _assemble_tuple(shape: Shape, leaves: Iterator[HloOp]) -> HloOp:
    return (
        pack_tuple([_assemble_tuple(element, leaves) for element in shape.elements]) if shape.is_tuple else next(leaves)
    )


def _to_array_types(shapes: Sequence[Shape]) -> list[ArrayType]:
    return [ArrayType(shape.dtype, shape.dims) for shape in shapes]


def _get_operand_shapes(call: Instruction, leaves: Sequence[HloOp]) -> list[Shape]:
    layouts = []
    for operand_number, operand in enumerate(call.operands):
        is_constrained = call.attrs["operand_layouts"] and not operand.shape.is_tuple
        layouts += [
            call.attrs["operand_layouts"][operand_number] if is_constrained else None
            for _ in operand.shape.iter_leaves()
        ]
    return [Shape(leaf.dtype, leaf.dims, layout=layout) for leaf, layout in zip(leaves, layouts, strict=True)]


def _to_physical_layout(array: HloOp, shape: Shape) -> HloOp:
    """A zero-sized `array` becomes a one-element placeholder; the callee still receives its original dimensions."""
    return array.transpose(reversed(shape.minor_to_major)) if shape.size else full(0, shape.dtype)


def _to_logical_layout(physical: HloOp, shape: Shape) -> HloOp:
    return physical.transpose(np.argsort(shape.minor_to_major[::-1]).tolist()) if shape.size else empty(shape)


def _get_alias_pairs(
    call: Instruction, operands: Sequence[Shape], results: Sequence[Shape]
) -> tuple[tuple[int, int], ...]:
    """Returns the aliased (result index, operand index) pairs, as indices into the flattened arrays."""
    result_indices = {shape_index: flat_index for flat_index, (shape_index, _) in enumerate(call.shape.iter_leaves())}
    paths = (
        (operand_number, shape_index)
        for operand_number, operand in enumerate(call.operands)
        for shape_index, _ in operand.shape.iter_leaves()
    )
    operand_indices = {path: flat_index for flat_index, path in enumerate(paths)}
    pairs = []
    for output_index, operand_number, operand_index in call.attrs["output_aliasing"]:
        require(output_index in result_indices, "only arrays can be aliased")
        result, operand = result_indices[output_index], operand_indices[operand_number, operand_index]
        require(results[result].minor_to_major == operands[operand].minor_to_major, "aliased arrays differ in layout")
        pairs.append((result, operand))
    return tuple(pairs)
