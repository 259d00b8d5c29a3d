"""Loop fusions that read through a transpose.

Tiles are staged in shared memory (thread-local on the host), so that both reads and writes are coalesced.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.loop import store_outputs
from thunkd_server.compiler.codegen.index import AffineExpr, delinearize_index, linearize_index, make_ramp
from thunkd_server.compiler.codegen.kernel import (
    WARP_SIZE,
    FusionEmissionPlan,
    FusionEmitterContext,
    KernelBuilder,
    KernelSpec,
)
from thunkd_server.compiler.codegen.memory import IrArray, Mask
from thunkd_server.compiler.codegen.vectorization import (
    ceil_div,
    estimate_element_cost,
    get_elements_per_task,
    get_native_vector_width,
    get_vector_index,
)
from thunkd_server.compiler.fusion.configs import TransposeConfig
from thunkd_server.compiler.fusion.indexing_analysis import find_identity_indexed
from thunkd_server.executable.families import KernelFamily
from thunkd_server.hlo.ir import Instruction

_MIN_TILED_EXTENT = 8
_MAX_STAGED_BYTES_PER_ELEMENT = 16  # for each element of a tile, over all transposes
_GPU_NARROW_TILE = TransposeConfig(WARP_SIZE, WARP_SIZE)
_HOST_TILES = [TransposeConfig(*sides) for sides in ((64, 128), (128, 128), (256, 64), (32, 256))]


@dataclass(frozen=True)
class TransposeDescription:
    """A result as [outer, rows, middle, columns]: the source is contiguous along rows, the result along columns."""

    outer: int
    row_count: int
    middle: int
    column_count: int

    def get_linear_index(self, batch: AffineExpr, row: AffineExpr, column: AffineExpr) -> AffineExpr:
        outer, middle = divmod(batch, self.middle)
        return linearize_index(
            (outer, row, middle, column), (self.outer, self.row_count, self.middle, self.column_count)
        )


def _describe_transpose(transpose: Instruction) -> TransposeDescription | None:
    axes = [pair for pair in zip(transpose.attrs["dimensions"], transpose.shape.dims, strict=True) if pair[1] > 1]
    ranks = sorted(source for source, _ in axes)
    shifts = ((ranks.index(source) - index, source, extent) for index, (source, extent) in enumerate(axes))
    axis_groups = [list(axis_group) for _, axis_group in itertools.groupby(shifts, key=lambda axis: axis[0])]
    extents = [math.prod(extent for _, _, extent in axis_group) for axis_group in axis_groups]
    if len(axis_groups) < 2:
        return None
    minor = next(index for index, axis_group in enumerate(axis_groups) if axis_group[-1][1] == ranks[-1])
    if minor == len(axis_groups) - 1 or min(extents[minor], extents[-1]) < _MIN_TILED_EXTENT:
        return None
    return TransposeDescription(
        math.prod(extents[:minor]), extents[minor], math.prod(extents[minor + 1 : -1]), extents[-1]
    )


def plan_tiled_transpose(context: FusionEmitterContext) -> FusionEmissionPlan | None:
    """Returns None if the fusion has no transpose that benefits from tiling."""
    if KernelFamily.TRANSPOSE in context.options.disabled_families:
        return None
    if not any(instruction.opcode == "transpose" for instruction in context.instructions):
        return None
    instructions = [instruction for instruction in context.instructions if instruction.opcode != "tuple"]
    in_place = find_identity_indexed(instructions, context.computation.get_outputs())
    descriptions = [
        (candidate, _describe_transpose(candidate))
        for candidate in instructions
        if candidate.opcode == "transpose" and candidate in in_place
    ]
    description = next((description for _, description in descriptions if description), None)
    if description is None:
        return None
    staged = [transpose for transpose, candidate_description in descriptions if candidate_description == description]
    staged = staged[: _MAX_STAGED_BYTES_PER_ELEMENT // max(candidate.shape.dtype.itemsize for candidate in staged)]
    spec = (_plan_gpu_kernel if context.on_gpu else _plan_host_kernel)(context, description, staged)
    configs = [_GPU_NARROW_TILE] if context.on_gpu else _HOST_TILES[1:]
    return FusionEmissionPlan([spec], variant="transpose", configs=configs, family=KernelFamily.TRANSPOSE)


def _emit_epilogue(
    elemental: ElementalIrEmitter, staged: list[Instruction], values: list[Value], linear_index: AffineExpr, mask: Mask
) -> None:
    for transpose, value in zip(staged, values, strict=True):
        elemental.bind_results(transpose, [value])
    store_outputs(
        elemental, list(enumerate(elemental.kernel.context.computation.get_outputs())), [(linear_index, mask)]
    )


def _plan_gpu_kernel(
    context: FusionEmitterContext, description: TransposeDescription, staged: list[Instruction]
) -> KernelSpec:
    # A warp should move at least 128 bytes of a line at once.
    vector_width = math.gcd(
        2 if max(instruction.shape.dtype.itemsize for instruction in staged) <= 4 else 1,
        description.row_count,
        description.column_count,
    )
    vector_width = (
        vector_width
        if min(description.row_count, description.column_count) >= 2 * WARP_SIZE
        and estimate_element_cost(context.instructions) < 50
        else 1
    )
    vector_width = 1 if context.config == _GPU_NARROW_TILE else vector_width
    tile_size, warp_count = WARP_SIZE * vector_width, context.block_size // WARP_SIZE
    grid = (
        description.outer * description.middle,
        ceil_div(description.row_count, tile_size),
        ceil_div(description.column_count, tile_size),
    )

    def emit_thread(kernel: KernelBuilder) -> None:
        elemental = ElementalIrEmitter(kernel)
        batch, tile_row, tile_column = delinearize_index(kernel.block_id, grid)
        warp, lane_id = divmod(kernel.thread_id, WARP_SIZE)
        pitch = tile_size + 1  # the padding avoids bank conflicts
        tiles = [kernel.allocate_shared_memory(instruction.shape.dtype, tile_size * pitch) for instruction in staged]

        def iterate_lines(
            line_tile: AffineExpr, line_count: int, along_tile: AffineExpr, length: int
        ) -> Iterator[tuple[AffineExpr, AffineExpr, AffineExpr, Mask]]:
            vector, in_length = kernel.emit_bounds_check(along_tile * WARP_SIZE + lane_id, length // vector_width)
            for step in range(ceil_div(min(tile_size, line_count), warp_count)):
                line, in_lines = kernel.emit_bounds_check(line_tile * tile_size + warp + step * warp_count, line_count)
                yield (
                    warp + step * warp_count,
                    line,
                    vector * vector_width + make_ramp(vector_width),
                    in_length & in_lines.uniform,
                )

        line_offset = lane_id * vector_width + make_ramp(vector_width)
        for line, column, row, mask in iterate_lines(
            tile_column, description.column_count, tile_row, description.row_count
        ):
            for transpose, tile in zip(staged, tiles, strict=True):
                tile.store(
                    line * pitch + line_offset,
                    elemental.emit_at(transpose, description.get_linear_index(batch, row, column), mask),
                )
        kernel.emit_barrier()
        for line, row, column, mask in iterate_lines(
            tile_row, description.row_count, tile_column, description.column_count
        ):
            values = [tile.load(line_offset * pitch + line, mask) for tile in tiles]
            _emit_epilogue(elemental, staged, values, description.get_linear_index(batch, row, column), mask)

    return KernelSpec(math.prod(grid), context.block_size, emit_thread)


def _plan_host_kernel(
    context: FusionEmitterContext, description: TransposeDescription, staged: list[Instruction]
) -> KernelSpec:
    """Uses cache blocking: each block of several tiles uses all of every cache line and page that it touches."""
    vector_width = get_native_vector_width(context.target)
    tile_counts = (ceil_div(description.row_count, vector_width), ceil_div(description.column_count, vector_width))
    config = context.get_config(TransposeConfig) or _HOST_TILES[0]
    block_sizes = config.tile_rows, config.tile_columns
    height, width = (
        min(count, block_size // vector_width) for count, block_size in zip(tile_counts, block_sizes, strict=True)
    )
    grid = (description.outer * description.middle, ceil_div(tile_counts[0], height), ceil_div(tile_counts[1], width))
    blocks_per_task = max(1, get_elements_per_task(context) // (height * width * vector_width * vector_width))

    def emit_task(kernel: KernelBuilder) -> None:
        elemental = ElementalIrEmitter(kernel)
        tile_buffers = [
            kernel.allocate_shared_memory(instruction.shape.dtype, height * width * vector_width * vector_width)
            for instruction in staged
        ]

        def iterate_vectors(
            outer: AffineExpr, outer_tiles: int, line_count: int, inner: AffineExpr, inner_tiles: int, length: int
        ) -> Iterator[tuple[AffineExpr, AffineExpr, AffineExpr, AffineExpr]]:
            """Each vector of a block: its line and step within the block, then within the array."""
            first_line, first_step = outer * (outer_tiles * vector_width), inner * inner_tiles
            with (
                kernel.emit_range_loop(line_count, first_line, first_line + outer_tiles * vector_width) as line,
                kernel.emit_range_loop(ceil_div(length, vector_width), first_step, first_step + inner_tiles) as step,
            ):
                yield line - first_line, step - first_step, line, step

        first = kernel.block_id * blocks_per_task
        with kernel.emit_range_loop(math.prod(grid), first, first + blocks_per_task) as block:
            batch, row_block, column_block = delinearize_index(block, grid)

            def get_buffer_index(tile_row: AffineExpr, tile_column: AffineExpr, line: AffineExpr) -> AffineExpr:
                return ((tile_row * width + tile_column) * vector_width + line) * vector_width + make_ramp(vector_width)

            for line, tile_row, column, step in iterate_vectors(
                column_block, width, description.column_count, row_block, height, description.row_count
            ):
                row, mask = get_vector_index(kernel, step, vector_width, description.row_count)
                for transpose, tile_buffer in zip(staged, tile_buffers, strict=True):
                    value = elemental.emit_at(transpose, description.get_linear_index(batch, row, column), mask)
                    tile_buffer.store(get_buffer_index(tile_row, *divmod(line, vector_width)), value)
            with kernel.emit_range_loop(height * width) as tile:
                for tile_buffer in tile_buffers:
                    _transpose_tile_in_place(tile_buffer, tile * (vector_width * vector_width), vector_width)
            for line, tile_column, row, step in iterate_vectors(
                row_block, height, description.row_count, column_block, width, description.column_count
            ):
                column, mask = get_vector_index(kernel, step, vector_width, description.column_count)
                values = [
                    tile_buffer.load(get_buffer_index(line // vector_width, tile_column, line % vector_width))
                    for tile_buffer in tile_buffers
                ]
                _emit_epilogue(elemental, staged, values, description.get_linear_index(batch, row, column), mask)

    return KernelSpec(ceil_div(math.prod(grid), blocks_per_task), 1, emit_task)


def _transpose_tile_in_place(tile: IrArray, start: AffineExpr, vector_width: int) -> None:
    indices = [start + line * vector_width + make_ramp(vector_width) for line in range(vector_width)]
    for index, line in zip(indices, transpose_vectors([tile.load(index) for index in indices]), strict=True):
        tile.store(index, line)


def transpose_vectors(rows: list[Value]) -> list[Value]:
    """Transposes the square matrix `rows` in registers by interleaving its halves log2(n) times."""
    count, half = len(rows), len(rows) // 2
    shuffle_masks = [[start + lane // 2 + lane % 2 * count for lane in range(count)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [
            rows[row].shuffle(shuffle_mask, rows[row + half]) for row in range(half) for shuffle_mask in shuffle_masks
        ]
    return rows
