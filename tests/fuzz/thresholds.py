"""Overrides the compiler's tuning thresholds, so that small modules take the code paths meant for large ones.

A threshold may change how fast a module runs, but never its results.
"""

import contextlib
import dataclasses
from unittest import mock

from thunkd_server.compiler.backends import pipeline
from thunkd_server.compiler.backends.selector import ConfigSelector
from thunkd_server.compiler.fusion import reduction_splitter
from thunkd_server.executable.target import DEVICE_DESCRIPTIONS

_original_chunk_count = reduction_splitter._choose_chunk_count


def _inflate_chunk_count(outer, length, columns, target):
    return min(length // 9, _original_chunk_count(outer, length * 64, columns, target))


class RandomSelector(ConfigSelector):
    """Takes any candidate: a config may change how fast a module runs, but never its results."""

    follows_model_only = False

    def __init__(self, random):
        super().__init__()
        self._random = random

    def select_candidates(self, sites, other_seconds=0):
        return [self._random.choice(site.candidates) for site in sites]


# The overrides in one dict are applied together.
OVERRIDES = [
    {"fusion.fusion_analysis._MAX_COPIED_UPDATE_ELEMENTS": 0},
    {"fusion.cost_model._MAX_DUPLICATED_INSTRUCTIONS": 0},
    {"fusion.instruction_fusion.MAX_FUSED_INSTRUCTIONS": 6},
    {"fusion.pre_fusion_rewrites._MAX_CONCATENATE_OPERANDS": 2},
    {
        "fusion.reduction_splitter._choose_chunk_count": _inflate_chunk_count,
        "fusion.legality._MIN_ROW_COLUMN_CHUNKS": 1,
        "fusion.legality._ROW_COLUMN_WIDTHS": range(9, 4097),
    },
    {"fusion.gemm.dot_strength_reduction._MIN_LIBRARY_GEMV_MACS": 0},
    {"performance.gemm._MIN_SPLIT_DEPTH": 8},
    {"fusion.while_loop_partitioning._MAX_THREAD_FLOPS": 0, "fusion.while_loop_partitioning._MAX_WARP_FLOPS": 0},
    {"codegen.vectorization._TASK_OPERATIONS": 512},
    {"codegen.vectorization._MIN_DEINTERLEAVED_ELEMENTS": 0},
    {"codegen.emitters.scan._MAX_BLOCK_SCAN_LENGTH": 4},
    {"codegen.emitters.loop._MIN_VECTORIZED_ELEMENTS": 0, "codegen.emitters.loop._MIN_UNROLLED_ELEMENTS": 0},
    {"codegen.emitters.row_reduction._MAX_REGISTER_ELEMENTS": 0},
    {"codegen.emitters.row_reduction._MIN_CACHED_OPERATIONS": 1},
    {"codegen.emitters.while_loop.OPERATIONS_BETWEEN_POLLS": 16, "codegen.persistent._POLL_INTERVAL_ITERATIONS": 2},
    {
        "codegen.cancellation.LONG_LOOP_OPERATIONS": 0,
        "codegen.cancellation.LONG_LAUNCH_OPERATIONS": 0,
        "codegen.cancellation.OPERATIONS_BETWEEN_POLLS": 256,
    },
    {"codegen.emitters.sorting.host._MAX_LOCAL_BYTES": 0, "codegen.emitters.sorting.radix._MIN_ITEMS_PER_BLOCK": 600},
    {"codegen.elemental.MAX_UNROLLED_ITERATIONS": 1},
    {"buffers.assignment.UNSHARED_BYTES": 0},
    {"passes.loops.while_loop_simplifier._MAX_UNROLLED_TRIPS": 1},
]


@contextlib.contextmanager
def override_thresholds(random):
    with contextlib.ExitStack() as patches:
        for override in OVERRIDES:
            for name, value in override.items() if random.random() < 0.45 else ():
                patches.enter_context(mock.patch(f"thunkd_server.compiler.{name}", value, create=True))
        if random.random() < 0.8:
            patches.enter_context(mock.patch.object(pipeline, "ConfigSelector", lambda: RandomSelector(random)))
        if random.random() < 0.5:
            small_gpus = {
                name: dataclasses.replace(gpu, sm_count=4, bytes_per_second=1e9)
                for name, gpu in DEVICE_DESCRIPTIONS.items()
            }
            patches.enter_context(mock.patch.dict(DEVICE_DESCRIPTIONS, small_gpus))
        yield
