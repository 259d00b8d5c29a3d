"""Programs with collectives, and what JAX gives for them. Run as a script, since JAX fixes its devices at start."""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

rng = np.random.default_rng(0)


def make_random_array(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def make_mesh(**axes):
    sizes = tuple(axes.values())
    return Mesh(np.reshape(jax.devices()[: np.prod(sizes)], sizes), tuple(axes))


def apply_shard_map(function, device_mesh, in_specs, out_specs):
    return jax.shard_map(function, mesh=device_mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def make_all_collectives(axis, size, groups=None):
    sorted_axes = tuple(sorted(axis))  # as ppermute requires

    def body(x):
        options = {"axis_index_groups": groups}
        results = [
            lax.psum(x, axis, **options),
            *(lax.all_gather(x, axis, axis=dim, tiled=True, **options) for dim in (0, 1)),
            *(lax.psum_scatter(x, axis, scatter_dimension=dim, tiled=True, **options) for dim in (0, 1)),
            *(lax.all_to_all(x, axis, dim, 1 - dim, tiled=True, **options) for dim in (0, 1)),
            lax.ppermute(x, sorted_axes, [(device, (device + 1) % size) for device in range(size)]),
            lax.ppermute(x, sorted_axes, [(0, size - 1)]),
            lax.axis_index(axis).reshape(1),
        ]
        return tuple(results)

    return body


def map_over_1d_mesh(device_count, body, *arguments):
    return apply_shard_map(body, make_mesh(i=device_count), P("i"), P("i")), arguments


def map_over_2d_mesh(axis, size):
    all_axes = P(("a", "b"))
    return apply_shard_map(make_all_collectives(axis, size), make_mesh(a=2, b=2), all_axes, all_axes), (
        make_random_array(16, 8),
    )


def run_dtype_collectives(x):
    integers = (8 * x).astype(jnp.int32)
    summed = [integers.astype(dtype) for dtype in (jnp.int8, jnp.uint16, jnp.int32, jnp.bfloat16, jnp.float16)]
    return (
        *lax.psum([*summed, x * 1j + 2], "i"),
        *(reduce(value, "i") for reduce in (lax.pmax, lax.pmin) for value in (x, integers)),
        lax.psum_scatter(integers.astype(jnp.int16), "i", tiled=True),
        *(lax.all_gather(value, "i") for value in (x > 0, x * 1j, x[:, :0])),
    )


def run_reduce_scatter_loop(x):
    def loop_body(index, results):
        shard = lax.psum_scatter(lax.dynamic_index_in_dim(x, index, keepdims=False), "i", tiled=True)
        return lax.dynamic_update_index_in_dim(results, shard, index, 0)

    return lax.fori_loop(0, len(x), loop_body, jnp.zeros((len(x), x.shape[1] // lax.axis_size("i"))))


def run_control_flow(x):
    def halve(state):
        return state[0] + 1, lax.pmean(state[1], "i") / 2 + state[1] / 4

    iteration_count, x = lax.while_loop(lambda state: lax.psum(jnp.abs(state[1]).sum(), "i") > 1, halve, (0, x))
    x = lax.cond(iteration_count > 2, lambda: lax.ppermute(x, "i", [(0, 1), (1, 0)]), lambda: -x)
    return lax.fori_loop(0, 150, lambda _, x: jnp.cos(lax.pmean(x, "i")) + x / 2, x), iteration_count.reshape(1)


def make_layouts_program():
    """Returns a program whose arrays are sharded along several dimensions, passed between two shard_maps, and
    replicated outside them.
    """
    grid = make_mesh(a=2, b=2)
    first = apply_shard_map(
        lambda x, w: (x * w, lax.psum(x.sum(), ("a", "b"))), grid, (P("b", "a"), P("a")), (P("b", "a"), P())
    )
    second = apply_shard_map(lambda x, s: lax.psum(x, "b") + s, grid, (P("b", "a"), P()), P(None, "a"))

    def program(x, w):
        scaled, total = first(x, jnp.sin(w))
        return scaled, second(scaled, total * 2), total

    return program, (make_random_array(6, 4), make_random_array(4))


def make_training_program():
    """The gradient is taken, and the steps are scanned, outside the shard_map."""
    loss = jax.shard_map(
        lambda w, x: lax.pmean(jnp.tanh(x @ w).sum(), "i"), mesh=make_mesh(i=2), in_specs=(P(), P("i")), out_specs=P()
    )

    def train(w, x):
        return lax.fori_loop(0, 3, lambda _, w: w - jax.grad(loss)(w, x) / 8, w)

    return train, (make_random_array(4, 4), make_random_array(8, 4))


def generate_programs():
    for device_count in (1, 2, 4):
        yield (
            f"each/{device_count}",
            device_count,
            map_over_1d_mesh(
                device_count, make_all_collectives("i", device_count), make_random_array(4 * device_count, 8)
            ),
        )
    yield "groups/4", 4, map_over_1d_mesh(4, make_all_collectives("i", 4, [[3, 0], [1, 2]]), make_random_array(16, 8))
    yield "rows/4", 4, map_over_2d_mesh("a", 2)
    yield "transposed/4", 4, map_over_2d_mesh(("b", "a"), 4)
    yield "types/2", 2, map_over_1d_mesh(2, run_dtype_collectives, make_random_array(4, 3))
    yield "control/2", 2, map_over_1d_mesh(2, run_control_flow, make_random_array(8))
    yield "layouts/4", 4, make_layouts_program()
    yield "training/2", 2, make_training_program()
    yield "loop/4", 4, map_over_1d_mesh(4, run_reduce_scatter_loop, make_random_array(4 * 6, 32))
    yield "long-loop/2", 2, map_over_1d_mesh(2, run_reduce_scatter_loop, make_random_array(2 * 200, 8))
    yield "pmap/4", 4, (jax.pmap(make_all_collectives("i", 4), "i"), (make_random_array(4, 4, 8),))


def generate_auto_partitioned():
    mesh_1d, mesh_2d, x = make_mesh(i=4), make_mesh(a=2, b=2), make_random_array(8, 4)
    rows = NamedSharding(mesh_1d, P("i"))
    double = apply_shard_map(lambda x: x * 2, mesh_1d, P("i"), P("i"))
    by_columns = apply_shard_map(lambda x: x * 3, mesh_1d, P(None, "i"), P(None, "i"))
    partially_manual = jax.shard_map(lambda x: x * 2, mesh=mesh_2d, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    yield "argument", jax.jit(jnp.sin, in_shardings=rows).lower(x)
    yield "constraint", jax.jit(lambda x: lax.with_sharding_constraint(x + 1, rows) * 2).lower(x)
    yield "outside", jax.jit(lambda x: double(x).sum()).lower(x)
    yield "between", jax.jit(lambda x: by_columns(double(x))).lower(x)
    yield "partly", jax.jit(partially_manual).lower(x)


def to_hlo(lowered):
    return lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()


def make_case(device_count, function, arguments):
    lowered = (function if hasattr(function, "lower") else jax.jit(function)).lower(*arguments)
    expected = [np.asarray(result) for result in jax.tree.leaves(lowered.compile()(*arguments))]
    return {"devices": device_count, "module": to_hlo(lowered), "arguments": arguments, "expected": expected}


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    cases = {name: make_case(device_count, *program) for name, device_count, program in generate_programs()}
    cases |= {name: {"module": to_hlo(lowered)} for name, lowered in generate_auto_partitioned()}
    if hasattr(jax.config, "jax_use_shardy_partitioner"):
        jax.config.update("jax_use_shardy_partitioner", False)
    cases["without-shardy/4"] = make_case(4, *make_layouts_program())
    Path(sys.argv[1]).write_bytes(pickle.dumps(cases))


if __name__ == "__main__":
    main()
