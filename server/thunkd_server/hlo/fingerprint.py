"""Structural hashes of modules and computations. They ignore names, metadata, dead code and instruction order."""

import dataclasses
import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from thunkd_server.hlo import attributes
from thunkd_server.hlo.ir import Computation, Instruction, Module, ShardingAnnotations
from thunkd_server.hlo.opcodes import OPCODES

# Bundles store fingerprints, so these names and the classes' field names are part of the stored format.
_STORED_CLASS_NAMES = {
    attributes.SliceDimension: "SliceDim",
    attributes.PaddingDimension: "PadDim",
    attributes.WindowDimension: "WindowDim",
    attributes.DotDimensionNumbers: "DotDims",
    attributes.ConvolutionDimensionNumbers: "ConvDims",
    attributes.GatherScatterDimensionNumbers: "WindowIndexing",
    attributes.OpSharding: "Sharding",
    ShardingAnnotations: "Annotations",
}


def compute_fingerprint(module: Module) -> str:
    donations = sorted(repr((alias.parameter, alias.parameter_index, alias.output_index)) for alias in module.donations)
    canonical_form = (
        _hash_computation(module.entry, {}),
        donations,
        module.replica_count,
        module.num_partitions,
        module.annotations,
    )
    return hashlib.sha256(_format_value(canonical_form).encode()).hexdigest()


def get_computation_key(computation: Computation) -> Hashable:
    """Returns a key that is equal for structurally identical computations."""
    return _hash_computation(computation, {})


def _hash_computation(computation: Computation, cache: dict[Computation, str]) -> str:
    if computation not in cache:
        ids: dict[Instruction, int] = {}
        lines = []
        for instruction in computation.get_instructions():
            ids[instruction] = len(ids)
            shape = instruction.shape
            line = f"{instruction.opcode} {shape if shape.elements else shape.dtype._name_}{shape.dims}"
            line += str([ids[operand] for operand in instruction.operands])
            if instruction.attrs or instruction.annotations or instruction.opcode == "bitcast":
                line += _format_attributes(instruction)
            for callee in instruction.called:
                line += f" calls {_hash_computation(callee, cache)}"
            lines.append(line)
        lines.append(f"root {ids[computation.root]}")
        cache[computation] = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    return cache[computation]


def _format_attributes(instruction: Instruction) -> str:
    if instruction.opcode == "constant":
        text = _hash_literal(instruction.attrs["literal"])
    else:
        # Leaving defaults out keeps fingerprints valid when an opcode gains an attribute.
        attrs, defaults = instruction.attrs, OPCODES[instruction.opcode].attrs
        pairs = [(name, attrs[name]) for name in sorted(defaults) if attrs[name] != defaults[name]]
        text = f"[{', '.join(map(_format_value, pairs))}]"
    if instruction.opcode in ("bitcast", "custom-call"):
        values = (instruction, *instruction.operands)
        text += repr([leaf.layout for value in values for _, leaf in value.shape.iter_leaves()])
    return text + (_format_value(instruction.annotations) if instruction.annotations else "")


def _format_value(value: Any) -> str:
    """Like repr, with the stored class names."""
    if type(value) is tuple and not (value and type(value[0]) is int):
        return f"({', '.join(map(_format_value, value))}{',' * (len(value) == 1)})"
    if class_name := _STORED_CLASS_NAMES.get(type(value)):
        fields = (f"{field.name}={_format_value(getattr(value, field.name))}" for field in dataclasses.fields(value))
        return f"{class_name}({', '.join(fields)})"
    return repr(value)


def _hash_literal(literal: np.ndarray) -> str:
    return hashlib.sha256(literal.ravel().view(np.uint8).data).hexdigest() if literal.nbytes else ""
