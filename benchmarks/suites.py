"""The three suites of JAX programs, by name."""

import jax

from benchmarks import model_programs, operator_programs, programs

SUITES = {"programs": programs.PROGRAMS, "models": model_programs.PROGRAMS, "operators": operator_programs.PROGRAMS}
SUITE_OF_PROGRAM = {name: suite for suite, members in SUITES.items() for name in members}


def build_program(name, size):
    """Returns the function, and its arguments as a pytree of `Input`."""
    _, make_program = SUITES[SUITE_OF_PROGRAM[name]][name]
    return make_program(lambda *choices: choices[programs.SIZES.index(size)])


def trace_program(function, inputs):
    return jax.jit(function, keep_unused=True).trace(*jax.tree.map(lambda spec: spec.abstract(), inputs))


def lower_to_hlo(traced):
    return traced.lower(lowering_platforms=("cuda",)).compiler_ir("hlo").as_serialized_hlo_module_proto()


def select_programs(selectors):
    """Each selector names a suite or a program. With none, every program is selected."""
    names = [name for selector in selectors or SUITES for name in SUITES.get(selector, [selector])]
    if unknown := [name for name in names if name not in SUITE_OF_PROGRAM]:
        raise SystemExit(f"unknown suites or programs: {', '.join(unknown)}")
    return names
