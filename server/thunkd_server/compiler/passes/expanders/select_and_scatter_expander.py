"""select-and-scatter, the gradient of pooling, without atomic updates."""

import itertools
import math
from collections.abc import Sequence

from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    OpOrScalar,
    build_op,
    full,
    get_index_type,
    get_operands,
    iota,
    map_scalar_computation,
    pack_tuple,
    trace_scalar_computation,
    where,
)
from thunkd_server.compiler.passes.rewriter import RuleSet, inline_computation
from thunkd_server.hlo.attributes import GatherScatterDimensionNumbers, PaddingDimension, WindowDimension
from thunkd_server.hlo.ir import Computation, Instruction

RULES = RuleSet()

_PADDING_INDEX = -1  # the linear index of padding elements
_MAX_OVERLAPPING_WINDOWS = 36  # with more windows per element, a scatter is cheaper than testing each window


@RULES.register("select-and-scatter")
def expand_select_and_scatter(instruction: Instruction) -> Instruction | None:
    """Computes the index that each window selects; each element then combines the windows that selected it."""
    (operand, source, init), (select, scatter) = get_operands(instruction), instruction.called
    window: Sequence[WindowDimension] = instruction.attrs["window"]
    overlaps = [-(-dim.size // dim.stride) for dim in window]
    result = init.broadcast(operand.dims)

    if math.prod(overlaps) > _MAX_OVERLAPPING_WINDOWS or any(
        dim.base_dilation > 1 or dim.window_dilation > 1 for dim in window
    ):
        selected_indices = _select_window_indices(
            operand, _build_linear_indices(operand.dims, range(operand.rank)), select, window
        )
        indexing = GatherScatterDimensionNumbers((), (0,), (0,), selected_indices.rank)
        flat = build_op(
            "scatter",
            result.reshape([operand.shape.size]),
            selected_indices,
            source,
            called=[scatter],
            indexing=indexing,
        )
        return flat.reshape(operand.dims).instruction

    linear_indices = _build_linear_indices(
        operand.dims, [dim for dim, extent in enumerate(window) if extent != WindowDimension(1)]
    )
    selected_indices = _select_window_indices(operand, linear_indices, select, window)
    for window_offsets in itertools.product(*(reversed(range(overlap)) for overlap in overlaps)):
        is_selected = _broadcast_window_values(
            selected_indices, _PADDING_INDEX, window, window_offsets, operand.dims
        ).eq(linear_indices)
        combined = map_scalar_computation(
            scatter, [result, _broadcast_window_values(source, init, window, window_offsets, operand.dims)]
        )
        result = where(is_selected, combined, result)
    return result.instruction


def _build_linear_indices(dims: tuple[int, ...], indexed_dims: Sequence[int]) -> HloOp:
    """Returns each element's row-major linear index over `indexed_dims` only."""
    dtype = get_index_type(math.prod(dims[dim] for dim in indexed_dims))
    linear_indices = full(0, dtype, dims)
    for dim in indexed_dims:
        linear_indices = linear_indices * dims[dim] + iota(dtype, dims, dim)
    return linear_indices


def _select_window_indices(
    operand: HloOp, linear_indices: HloOp, select: Computation, window: Sequence[WindowDimension]
) -> HloOp:
    def select_element(a: HloOp, a_index: HloOp, b: HloOp, b_index: HloOp) -> HloOp:
        # `select` takes the earlier element first, and returns whether to keep it.
        a_is_earlier = a_index < b_index
        earlier, later = where(a_is_earlier, a, b), where(a_is_earlier, b, a)
        selects_a = HloOp(inline_computation(select, [earlier.instruction, later.instruction])).eq(a_is_earlier)
        keeps_a = b_index.eq(_PADDING_INDEX) | (a_index.ne(_PADDING_INDEX) & selects_a)
        return pack_tuple([where(keeps_a, a, b), where(keeps_a, a_index, b_index)])

    combiner = trace_scalar_computation(select_element, [operand.dtype, linear_indices.dtype] * 2, "choose")
    inits = full(0, operand.dtype), full(_PADDING_INDEX, linear_indices.dtype)
    return build_op(
        "reduce-window", operand, linear_indices, *inits, called=[combiner], window=tuple(window)
    ).unpack_tuple()[1]


def _broadcast_window_values(
    window_values: HloOp,
    padding_value: OpOrScalar,
    window: Sequence[WindowDimension],
    window_offsets: Sequence[int],
    dims: tuple[int, ...],
) -> HloOp:
    """For each operand element, returns the value of the window `window_offsets` before the last one that starts at or
    before it.
    """
    window_counts = window_values.dims
    expanded_dims = [size for count, dim in zip(window_counts, window, strict=True) for size in (count, dim.stride)]
    repeated = window_values.broadcast(expanded_dims, range(0, len(expanded_dims), 2))
    repeated = repeated.reshape(count * dim.stride for count, dim in zip(window_counts, window, strict=True))
    low_paddings = [
        window_offset * dim.stride - dim.low for window_offset, dim in zip(window_offsets, window, strict=True)
    ]
    padding = (
        PaddingDimension(low, size - low - length)
        for low, size, length in zip(low_paddings, dims, repeated.dims, strict=True)
    )
    return repeated.pad(padding_value, padding)
