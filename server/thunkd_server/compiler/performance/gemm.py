"""The workloads of GEMMs and convolutions, by the GEMM emitter and by NVIDIA's libraries."""

import functools
import math
from dataclasses import dataclass

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.fusion.configs import GemmTilingConfig
from thunkd_server.compiler.fusion.gemm.gemm_shape import GemmShape
from thunkd_server.compiler.performance.hlo_costs import count_gemm_operations
from thunkd_server.compiler.performance.model import Estimate, Workload, add_estimates, estimate_time
from thunkd_server.executable.target import DeviceDescription

_TILE_SIZES = (16, 32, 64, 128)
_MIN_TENSOR_CORE_TILE_ELEMENTS = 2048  # each of eight warps needs 16 x 16
_MAX_FMA_TILE_BYTES = 32768
_MIN_SPLIT_DEPTH = 256
_K_PER_LOAD = 128  # the steps along k whose loads are in flight together
# Per line of a tile, the multiply-adds that take as long as reading it from shared memory.
_TENSOR_CORE_BALANCE, _FMA_BALANCE = 32, 48
_TILE_SHARED_BYTES = 96 << 10
_LIBRARY_TILE_SIZE = 64
_LIBRARY_FMA_EFFICIENCY = 0.8
_LIBRARY_UNALIGNED_EFFICIENCY = 0.3
_LIBRARY_LAUNCH_COUNT = 2  # their kernels take about a launch's time to set up


@dataclass(frozen=True)
class GemmDescription:
    extents: GemmShape
    accumulator_type: DType
    core_type: DType | None  # in which the tensor cores can take the operands
    memory_bytes: int


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def count_tiles(shape: GemmShape, tile_rows: int, tile_columns: int) -> int:
    return shape.batch * math.ceil(shape.m / tile_rows) * math.ceil(shape.n / tile_columns)


def estimate_tiling(gemm: GemmDescription, config: GemmTilingConfig, gpu: DeviceDescription) -> Estimate:
    shape, core_type = gemm.extents, gemm.core_type if config.uses_tensor_cores else None
    area, perimeter = config.tile_rows * config.tile_columns, config.tile_rows + config.tile_columns
    tile_count = count_tiles(shape, config.tile_rows, config.tile_columns)
    efficiency = area / (area + (_TENSOR_CORE_BALANCE if core_type else _FMA_BALANCE) * perimeter)
    if core_type:  # the largest tile reaches the measured efficiency
        efficiency *= gpu.mma_sync_efficiency * (1 + 2 * _TENSOR_CORE_BALANCE / _TILE_SIZES[-1])
    workload = Workload(
        gemm.memory_bytes,
        count_gemm_operations(shape.multiply_adds, gemm.accumulator_type, core_type),
        efficiency=efficiency * shape.multiply_adds / (tile_count * area * _round_up(shape.k, 16)),
        l2_bytes=tile_count * perimeter * shape.k * (core_type or gemm.accumulator_type).itemsize,
        blocks=tile_count * config.split_k,
        shared_bytes=_TILE_SHARED_BYTES,
        is_pipelined=True,
        dependent_loads=2 + shape.k / config.split_k / _K_PER_LOAD,
    )
    estimate = estimate_time(workload, gpu)
    if config.split_k == 1:
        return estimate
    partial_bytes = config.split_k * shape.batch * shape.m * shape.n * gemm.accumulator_type.itemsize
    reduction = estimate_time(Workload(l2_bytes=2 * partial_bytes, dependent_loads=1 + config.split_k / 8), gpu)
    return add_estimates([estimate, reduction])


@functools.lru_cache(4096)
def rank_tilings(gemm: GemmDescription, gpu: DeviceDescription) -> tuple[GemmTilingConfig, ...]:
    """Every tiling that the GEMM emitter can build, the fastest by estimate first."""
    configs = []
    for rows in _TILE_SIZES:
        for columns in _TILE_SIZES:
            tile_count, max_split = count_tiles(gemm.extents, rows, columns), gemm.extents.k // _MIN_SPLIT_DEPTH
            splits = {1, *(min(waves * gpu.sm_count // tile_count, max_split) for waves in (1, 2))} - {0}
            if gemm.core_type and rows * columns >= _MIN_TENSOR_CORE_TILE_ELEMENTS:
                configs += [GemmTilingConfig(rows, columns, split, True) for split in sorted(splits)]
            elif rows * columns * gemm.accumulator_type.itemsize <= _MAX_FMA_TILE_BYTES:
                configs += [GemmTilingConfig(rows, columns, split, False) for split in sorted(splits)]
    return tuple(sorted(configs, key=lambda config: estimate_tiling(gemm, config, gpu).seconds))


def describe_library_workload(gemm: GemmDescription, is_aligned: bool) -> Workload:
    """`is_aligned` says that the operands' rows start at multiples of 16 bytes, which the fastest kernels need."""
    shape = gemm.extents
    padded_size = _round_up(shape.m, _LIBRARY_TILE_SIZE) * _round_up(shape.n, _LIBRARY_TILE_SIZE)
    efficiency = shape.m * shape.n / padded_size * shape.k / _round_up(shape.k, _LIBRARY_TILE_SIZE // 2)
    if not gemm.core_type:
        efficiency *= _LIBRARY_FMA_EFFICIENCY
    elif not is_aligned:
        efficiency *= _LIBRARY_UNALIGNED_EFFICIENCY
    return Workload(
        gemm.memory_bytes,
        count_gemm_operations(shape.multiply_adds, gemm.accumulator_type, gemm.core_type),
        efficiency=efficiency,
        dependent_loads=2 + min(shape.k, 2048) / (2 * _K_PER_LOAD),
        launch_count=_LIBRARY_LAUNCH_COUNT,
    )
