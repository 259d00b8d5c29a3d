"""Combines all-reduces, since each has a fixed latency regardless of its size."""

from collections import defaultdict
from collections.abc import Iterator

from thunkd_server.compiler.passes.op_builder import get_tuple_element
from thunkd_server.compiler.passes.rewriter import replace_instructions
from thunkd_server.hlo.builder import create_instruction
from thunkd_server.hlo.ir import Computation, Instruction, Module
from thunkd_server.hlo.shape import Shape

MAX_COMBINED_BYTES = 32 << 20
"""At this size latency is negligible, and combining more operands would only reduce overlap with compute."""

_MAX_COMBINED_OPERANDS = 1024


def combine_all_reduces(module: Module) -> bool:
    return module.program_sharding is not None and sum(map(_combine_in_computation, module.get_computations())) > 0


def _combine_in_computation(computation: Computation) -> bool:
    # `depth` counts the all-reduces on the longest path to an instruction. Those of equal depth are independent.
    depth: dict[Instruction, int] = {}
    calls_by_key = defaultdict(list)
    for instruction in computation.get_instructions():
        depth[instruction] = max((depth[operand] for operand in instruction.operands), default=0)
        if instruction.opcode == "library-call" and instruction.attrs["routine"] == "all-reduce":
            depth[instruction] += 1
            calls_by_key[depth[instruction], instruction.attrs["settings"]].append(instruction)

    replacements = {}
    for bucket in (
        bucket for calls in calls_by_key.values() for bucket in _split_into_buckets(calls) if len(bucket) > 1
    ):
        shape = Shape.make_tuple(call.shape for call in bucket)
        combined = create_instruction(
            "library-call", *(call.operands[0] for call in bucket), shape=shape, **bucket[0].attrs
        )
        replacements.update({call: get_tuple_element(combined, index) for index, call in enumerate(bucket)})
    return replace_instructions(computation, replacements)


def _split_into_buckets(calls: list[Instruction]) -> Iterator[list[Instruction]]:
    bucket: list[Instruction] = []
    bucket_bytes = 0
    for call in calls:
        if bucket_bytes + call.shape.nbytes > MAX_COMBINED_BYTES or len(bucket) == _MAX_COMBINED_OPERANDS:
            yield bucket
            bucket, bucket_bytes = [], 0
        bucket.append(call)
        bucket_bytes += call.shape.nbytes
    yield bucket
