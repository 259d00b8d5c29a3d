"""Modules for the tests in this directory, and helpers that parse and serialize them with XLA."""

from pathlib import Path

import jax
from jaxlib import _hlo

from thunkd_server.hlo.loader import load_module

EVERY_OPCODE = Path(__file__).with_name("every_opcode.hlo").read_text()

COMPUTATIONS = """
sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT total = f32[] add(a, b) }
less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT order = pred[] compare(a, b), direction=LT }
"""


def parse_entry(body, header="", **options):
    """Read a module whose entry holds `body`, which starts on line 5 and may call `sum` and `less`."""
    return load_module(f"HloModule test{header}{COMPUTATIONS}ENTRY main {{\n{body}\n}}".encode(), **options)


def parse_with_xla(text):
    return _hlo.hlo_module_from_text(text)


def serialize_with_xla(text):
    return parse_with_xla(text).as_serialized_hlo_module_proto()


def lower_to_proto(function, *arguments, platform="cpu"):
    lowered = jax.jit(function, keep_unused=True).trace(*arguments).lower(lowering_platforms=(platform,))
    return lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
