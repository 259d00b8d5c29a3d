"""Fusion forms an attention kernel only if its tiles fit the target's shared memory, in any layout of the operands."""

import jax
import jax.numpy as jnp
import pytest

from tests.gemm.programs import trace_with_shapes
from tests.support.run import get_thunks, parse_hlo
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.compile import compile_module
from thunkd_server.compiler.fusion.attention.shared_memory import (
    COLUMN_STAGES,
    GPU_COLUMNS,
    GPU_ROWS,
    compute_max_tile_bytes,
)
from thunkd_server.executable.target import Target


def compile_attention(depth, layouts, target_name):
    """Returns the attention kernels. `layouts` has the einsum subscripts of the query, the key and the value."""

    def attend(query, key, value):
        scores = jnp.einsum(f"{layouts[0]},{layouts[1]}->bqk", query, key)
        return jnp.einsum(f"bqk,{layouts[2]}->bqd", jax.nn.softmax(scores, -1), value)

    sizes = {"b": 2, "q": 256, "k": 256, "d": depth}
    hlo = trace_with_shapes(attend, "bfloat16", *(tuple(sizes[letter] for letter in layout) for layout in layouts))
    executable = compile_module(parse_hlo(hlo), Target(target_name))
    return [thunk for thunk in get_thunks(executable, "kernel") if thunk.label.startswith("attention")]


@pytest.mark.parametrize("target_name", ["sm_86", "sm_120"])
@pytest.mark.parametrize(("depth", "kernel_count"), [(160, 1), (168, 0)])
def test_transposed_keys_are_fused_only_if_they_fit(depth, kernel_count, target_name):
    assert len(compile_attention(depth, ("bqd", "bdk", "bdk"), target_name)) == kernel_count


@pytest.mark.parametrize("layouts", [("bqd", "bkd", "bkd"), ("bqd", "bdk", "bdk"), ("bdq", "bdk", "bdk")])
def test_the_estimate_bounds_the_allocation(layouts):
    (kernel,) = compile_attention(168, layouts, "sm_80")
    row_bytes = compute_max_tile_bytes(DType.BF16, GPU_ROWS, 168, 1)
    estimate = row_bytes + 2 * compute_max_tile_bytes(DType.BF16, GPU_COLUMNS, 168, COLUMN_STAGES)
    assert 0.9 * estimate < kernel.shared_bytes <= estimate
