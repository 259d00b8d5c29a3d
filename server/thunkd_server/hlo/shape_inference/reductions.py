"""Shape rules of reductions, map, scans, sorts and batch normalization."""

from thunkd_proto.dtypes import DType
from thunkd_server.hlo.attributes import Dims
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference.checks import (
    ShapeRule,
    check_combiner,
    check_dimensions,
    check_parameters,
    check_same_dims,
    check_shape,
    check_signature,
    get_operand_shapes,
    get_window_output_dims,
    make_maybe_tuple,
    remove_dims,
    require,
)


def _make_result_shape(arrays: list[Shape], dims: Dims) -> Shape:
    return make_maybe_tuple([array.with_dims(dims) for array in arrays])


def _check_reduce_operands(instruction: Instruction) -> list[Shape]:
    shapes = get_operand_shapes(instruction, min_count=2)
    require(len(shapes) % 2 == 0, "expected n arrays and n initial values")
    arrays, inits = shapes[: len(shapes) // 2], shapes[len(shapes) // 2 :]
    check_same_dims(arrays)
    for array, init in zip(arrays, inits, strict=True):
        check_shape("the initial value", init, Shape(array.dtype))
    check_combiner(instruction.called[0], arrays)
    return arrays


def _infer_reduce(instruction: Instruction) -> Shape:
    arrays, dimensions = _check_reduce_operands(instruction), instruction.attrs["dimensions"]
    check_dimensions("dimensions", dimensions, arrays[0].rank)
    return _make_result_shape(arrays, remove_dims(arrays[0].dims, dimensions))


def _infer_reduce_window(instruction: Instruction) -> Shape:
    arrays = _check_reduce_operands(instruction)
    return _make_result_shape(arrays, get_window_output_dims(arrays[0].dims, instruction.attrs["window"]))


def _infer_select_and_scatter(instruction: Instruction) -> Shape:
    operand, source, init = get_operand_shapes(instruction)
    select, scatter = instruction.called
    scalar = Shape(operand.dtype)
    check_shape("the initial value", init, scalar)
    check_shape(
        "the source", source, operand.with_dims(get_window_output_dims(operand.dims, instruction.attrs["window"]))
    )
    check_signature(select, [scalar, scalar], Shape(DType.PRED))
    check_combiner(scatter, [operand])
    return operand.with_dims(operand.dims)


def _infer_map(instruction: Instruction) -> Shape:
    arrays, function = get_operand_shapes(instruction, min_count=1), instruction.called[0]
    check_same_dims(arrays)
    check_parameters(function, [Shape(array.dtype) for array in arrays])
    result = function.root.shape
    require(result.dtype.bits and not result.dims, "the mapped computation must return a scalar, not {}", result)
    return result.with_dims(arrays[0].dims)


def _check_operands_and_dimension(instruction: Instruction) -> list[Shape]:
    arrays = get_operand_shapes(instruction, min_count=1)
    check_same_dims(arrays)
    check_dimensions("dimensions", [instruction.attrs["dimension"]], arrays[0].rank)
    return arrays


def _infer_prefix_scan(instruction: Instruction) -> Shape:
    arrays = _check_operands_and_dimension(instruction)
    check_combiner(instruction.called[0], arrays)
    return _make_result_shape(arrays, arrays[0].dims)


def _infer_scan(instruction: Instruction) -> Shape:
    shapes, body = get_operand_shapes(instruction), instruction.called[0]
    dimension, num_carries = instruction.attrs["dimension"], instruction.attrs["num_carries"]
    require(0 <= num_carries < len(shapes), "num_carries must leave at least one of {} operands to scan", len(shapes))
    inputs, carries = shapes[: len(shapes) - num_carries], shapes[len(shapes) - num_carries :]
    for array in inputs:
        check_dimensions("dimensions", [dimension], array.rank)
        require(array.dims[dimension] == inputs[0].dims[dimension], "{} and {} differ in length", inputs[0], array)
    check_parameters(body, [array.with_dims(remove_dims(array.dims, [dimension])) for array in inputs] + carries)

    returned = list(body.root.shape.elements) if body.root.shape.is_tuple else [body.root.shape]
    count = len(returned) - num_carries
    require(count >= 0 and returned[count:] == carries, "the body's last results must be {}", Shape.make_tuple(carries))
    outputs = []
    for step in returned[:count]:
        require(step.dtype.bits and step.rank >= dimension, "cannot stack {} along dimension {}", step, dimension)
        outputs.append(step.with_dims((*step.dims[:dimension], inputs[0].dims[dimension], *step.dims[dimension:])))
    results = outputs + carries
    return Shape.make_tuple(results) if instruction.shape.is_tuple else make_maybe_tuple(results)


def _infer_sort(instruction: Instruction) -> Shape:
    arrays = _check_operands_and_dimension(instruction)
    pairs = [Shape(array.dtype) for array in arrays for _ in range(2)]
    check_signature(instruction.called[0], pairs, Shape(DType.PRED))
    return _make_result_shape(arrays, arrays[0].dims)


def _infer_topk(instruction: Instruction) -> Shape:
    operand, k = instruction.operands[0].shape, instruction.attrs["k"]
    require(operand.dims and 0 <= k <= operand.dims[-1], "cannot take {} from the last dimension of {}", k, operand)
    values = operand.with_dims((*operand.dims[:-1], k))
    return Shape.make_tuple([values, values.with_dtype(DType.S32)])


def _infer_batch_norm(instruction: Instruction) -> Shape:
    operand, *statistics = get_operand_shapes(instruction)
    feature_index = instruction.attrs["feature_index"]
    check_dimensions("feature_index", [feature_index], operand.rank)
    if instruction.opcode == "batch-norm-grad":
        check_shape("the gradient", statistics.pop(), operand)
    per_feature = operand.with_dims([operand.dims[feature_index]])
    for shape in statistics:
        check_shape("each per-feature operand", shape, per_feature)
    if instruction.opcode == "batch-norm-inference":
        return operand
    return Shape.make_tuple([operand, per_feature, per_feature])


RULES: dict[str, ShapeRule] = {
    "reduce": _infer_reduce,
    "reduce-window": _infer_reduce_window,
    "select-and-scatter": _infer_select_and_scatter,
    "map": _infer_map,
    "prefix-scan": _infer_prefix_scan,
    "scan": _infer_scan,
    "sort": _infer_sort,
    "topk": _infer_topk,
    **dict.fromkeys(("batch-norm-training", "batch-norm-inference", "batch-norm-grad"), _infer_batch_norm),
}
