"""Writes docs/supported.md from the opcode table: `python -m tests.hlo.supported`."""

import dataclasses
import itertools
from pathlib import Path

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.custom_call_rewriter.solver_targets import SOLVER_TARGETS
from thunkd_server.compiler.passes.expanders.custom_call_expander import CUSTOM_CALL_EXPANDERS
from thunkd_server.compiler.passes.scalarization import MAX_SCALAR_OPERATIONS
from thunkd_server.hlo import opcodes
from thunkd_server.hlo.importer.unsupported_ops import UNSUPPORTED_OPCODES, UNSUPPORTED_TYPES
from thunkd_server.hlo.limits import ModuleLimits
from thunkd_server.hlo.text import attribute_table

OUTPUT_PATH = Path(__file__).parents[2] / "docs" / "supported.md"

TYPE_CLASSES = {
    "any": opcodes.ANY,
    "any array": opcodes.ARRAY,
    "integer": opcodes.INTEGER,
    "unsigned": opcodes.UNSIGNED,
    "float": opcodes.FLOAT,
    "complex": opcodes.COMPLEX,
}

LIMIT_DESCRIPTIONS = {
    "max_module_bytes": "the size of the file",
    "max_instructions": "instructions, counting a computation once for each call of it",
    "max_nesting_depth": "calls within calls, and tuples within tuples",
    "max_rank": "the dimensions of an array",
    "max_array_bytes": "the size of one array",
}

PAGE_TEMPLATE = """\
<!-- Generated from the opcode table by `python -m tests.hlo.supported`. -->
# What thunkd accepts

## Files

- A serialized `HloModuleProto`, as JAX writes it, or an `HloProto`, as `--xla_dump_to` writes it.
- HLO text in UTF-8, in XLA's default, short or canonical style, before or after optimization. Text in which a constant
  was printed as `{{...}}` lacks that value and is rejected: dump it with `--xla_dump_large_constants=true`.
- StableHLO text, bytecode and `jax.export` artifacts, which the Python client converts with the `jax` extra.

Arguments and results are row-major, whatever layout the module declares. Layouts matter only to `bitcast` and to
custom calls.

## Types

{types};
tokens; and tuples of these, nested or empty.

## Operations

| group | opcodes | operand types |
|---|---|---|
{operations}

The asynchronous forms (`-start`, `-update`, `-done`) run as the plain operation. `get-dimension-size` is a constant.
[collectives.md](collectives.md) says which modules for several devices run; automatic partitioning is rejected.

A comparator or reducer may build arrays of up to {scalar_operations:,} elements in all, with elementwise operations,
static data movement, dynamic slices and updates, `reduce` and `dot`.

## Attributes

| attribute | treatment |
|---|---|
| a comparison's `order` | `PARTIAL`, `TOTAL` and `WEAK` are honoured; complex numbers have only the first |
| `result_accuracy` | If 4 ulp do not meet it, a narrower type is computed in f64, and f64 is rejected |
| a dot's or convolution's `algorithm` | Computed with at least that precision |
| hints for XLA's scheduler and code generators | Ignored |
| {refused_attributes}, sparse layouts | Rejected by name |
| a custom call's {refused_custom_call_attributes} | Rejected by name |
| `control-predecessors` | Ignored, but rejected on a custom call with side effects |
| a field of an instruction that this release does not know | Rejected by number |

The value of an asynchronous start may be read only by its update or done.

## Custom calls

Those that were lowered for the CPU or for CUDA run on either target. More can be [registered](custom-calls.md).

| what | targets |
|---|---|
| annotations, allocation, top-k, pivots, random bits and gamma functions | {expansions} |
| LAPACK's, as `lapack_spotrf_ffi` with `s`, `d`, `c` or `z` | {lapack} |
| CUDA's, and XLA's own | {other_solvers} |

The host uses SciPy's LAPACK and FFT; a GPU uses cuSOLVER, cuBLAS, cuSPARSE and cuFFT. On a GPU, `eig`, Schur,
Hessenberg and pivoted QR copy their matrices to the CPU and back. Cholesky, LU and triangular solves of real
matrices up to 4 by 4 are compiled as plain arithmetic. A matrix has fewer than 2^31 elements.

## Rejected

| what | why |
|---|---|
{refusals}
| the types {other_types} | these element types are not supported |

Shapes with a dynamic dimension, and the custom calls of `jax.debug.print`, `pure_callback` and `io_callback`, are
rejected for the same reasons.

## Limits on a module

| limit | default | what it counts |
|---|---|---|
{limits}
"""


def format_as_code(names):
    return " ".join(f"`{name}`" for name in names)


def describe_types(types):
    names = []
    for name, members in TYPE_CLASSES.items():
        if members <= types:
            names.append(name)
            types -= members
    return ", ".join(names + sorted(map(str, types)))


def render_page():
    def get_row_key(opcode):
        return opcode.category, describe_types(opcode.types) if opcode.arity != 0 else "no operands"

    rows = {}
    for opcode in opcodes.OPCODES.values():
        if not opcode.is_internal:
            rows.setdefault(get_row_key(opcode), []).append(opcode.name)
    refusals = itertools.groupby(UNSUPPORTED_OPCODES, UNSUPPORTED_OPCODES.get)
    return PAGE_TEMPLATE.format(
        types=format_as_code(dtype for dtype in DType if dtype.bits),
        operations="\n".join(
            f"| {group} | {format_as_code(names)} | {types} |" for (group, types), names in rows.items()
        ),
        refusals="\n".join(f"| {format_as_code(names)} | {reason} |" for reason, names in refusals),
        scalar_operations=MAX_SCALAR_OPERATIONS,
        refused_attributes=format_as_code(sorted({*attribute_table.UNSUPPORTED_KEYS, "has_dynamic_root"})),
        refused_custom_call_attributes=format_as_code(sorted(attribute_table.UNSUPPORTED_CUSTOM_CALL_KEYS)),
        expansions=format_as_code(CUSTOM_CALL_EXPANDERS),
        lapack=format_as_code(
            dict.fromkeys(name.split("_")[1][1:] for name in SOLVER_TARGETS if name.startswith("lapack_"))
        ),
        other_solvers=format_as_code(name for name in SOLVER_TARGETS if not name.startswith("lapack_")),
        other_types=format_as_code(UNSUPPORTED_TYPES.values()),
        limits="\n".join(
            f"| `{limit.name}` | {limit.default:,} | {LIMIT_DESCRIPTIONS[limit.name]} |"
            for limit in dataclasses.fields(ModuleLimits)
        ),
    )


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page())
