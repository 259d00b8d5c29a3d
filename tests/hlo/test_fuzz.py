"""A mutated module gives a typed error, or a module that verifies, prints, and computes the shapes that it declares.

THUNKD_FUZZ_ROUNDS lengthens the run.
"""

import os
import random
import re

import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor

from tests.hlo.modules import EVERY_OPCODE, serialize_with_xla
from thunkd.errors import Error
from thunkd_proto import hlo_pb2
from thunkd_server.hlo.evaluator import evaluate_instruction
from thunkd_server.hlo.fingerprint import compute_fingerprint
from thunkd_server.hlo.loader import load_module
from thunkd_server.hlo.opcodes import OPCODES
from thunkd_server.hlo.printer import print_module
from thunkd_server.hlo.verifier import verify_module

ITERATION_COUNT = int(os.environ.get("THUNKD_FUZZ_ROUNDS", 400))
NUMBERS = [0, 0, 1, 1, 2, 3, 4, 5, -1, -2, 2**31 - 1, 2**40, 2**63 - 1, -(2**63)]
TYPES = ["pred", "s4", "u8", "s32", "u64", "bf16", "f8e5m2", "f32", "f64", "c64", "token"]
NAMES = [
    *OPCODES,
    "copy-start",
    "all-gather-start",
    "async-start",
    "async-done",
    "get-dimension-size",
    "constant-start",
    "set-dimension-size",
    "get-dimension-size-start",
]
PROTO = serialize_with_xla(EVERY_OPCODE)
TOKENS = re.findall(r"[A-Za-z][\w\-]*|\d+|\s+|.", EVERY_OPCODE)


def splice_randomly(items, rng, new):
    start = rng.randrange(len(items) + 1)
    items[start : start + rng.choice([0, 1, 1, 1, 2, 8])] = new


def mutate_text(rng):
    tokens = list(TOKENS)
    for _ in range(rng.choice([1, 1, 2])):
        source = rng.randrange(len(tokens))
        splice_randomly(
            tokens, rng, rng.choice([[], tokens[source : source + rng.randint(1, 9)], [rng.choice('"/*\\é{(-#')]])
        )
    return "".join(tokens).encode()


def mutate_tokens(rng):
    """Keeps the grammar, so that the verifier is reached."""
    tokens = list(TOKENS)
    pattern, choices = rng.choice(
        [
            (r"\d+", NUMBERS),
            ("|".join(TYPES), TYPES),
            ("|".join(NAMES), NAMES),
            ("x|at|zero|row", ["x", "at", "zero", "row", "table", "order"]),
        ]
    )
    old = rng.choice([token for token in tokens if re.fullmatch(pattern, token)])
    indices = [index for index, token in enumerate(tokens) if token == old]
    new = str(rng.choice(choices))
    for index in indices if rng.random() < 0.2 else [rng.choice(indices)]:
        tokens[index] = new
    return "".join(tokens).encode()


def mutate_bytes(rng):
    data = bytearray(PROTO)
    for _ in range(rng.choice([1, 1, 3])):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 3, 13, 17, 255, rng.randrange(256)])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def mutate_field(message, rng):
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.8 else list(message.DESCRIPTOR.fields))
    value = getattr(message, field.name)
    is_list = hasattr(value, "append")
    if field.type == FieldDescriptor.TYPE_MESSAGE:
        if rng.random() < 0.1 or field.message_type.GetOptions().map_entry:
            message.ClearField(field.name)
        else:
            mutate_field((rng.choice(value) if value else value.add()) if is_list else value, rng)
        return
    if field.type == FieldDescriptor.TYPE_BYTES:
        new = rng.choice(rng.choice(hlo_pb2.Module.FromString(PROTO).computations).instructions).shape
    elif field.type == FieldDescriptor.TYPE_STRING:
        new = rng.choice(NAMES)
    elif field.type == FieldDescriptor.TYPE_BOOL:
        new = rng.random() < 0.5
    else:
        new = rng.choice(NUMBERS if field.type == FieldDescriptor.TYPE_INT64 else range(9))
    if is_list:
        items = list(value)
        splice_randomly(items, rng, rng.choice([[], [new], items[:1]]))
        value[:] = items
    else:
        setattr(message, field.name, new)


def mutate_message(rng):
    message = hlo_pb2.Module.FromString(PROTO)
    instruction = rng.choice([node for computation in message.computations for node in computation.instructions])
    for _ in range(rng.choice([1, 1, 2])):
        mutate_field(instruction if rng.random() < 0.9 else message, rng)
    return message.SerializeToString()


def make_ones(shape):
    return tuple(map(make_ones, shape.elements)) if shape.is_tuple else np.ones(shape.dims, shape.dtype.numpy)


def get_value_shape(value):
    return tuple(map(get_value_shape, value)) if isinstance(value, tuple) else (value.dtype, value.shape)


def check_accepted_module(module):
    verify_module(module)
    assert compute_fingerprint(load_module(print_module(module).encode())) == compute_fingerprint(module)
    instructions = [node for computation in module.get_computations() for node in computation.get_instructions()]
    if max(leaf.size for node in instructions for _, leaf in node.shape.iter_leaves()) > 10_000:
        return
    for instruction in instructions:
        if instruction.opcode not in ("parameter", "while", "call", "custom-call"):
            try:
                value = evaluate_instruction(
                    instruction, [make_ones(operand.shape) for operand in instruction.operands]
                )
            except Error:
                continue
            assert get_value_shape(value) == get_value_shape(make_ones(instruction.shape)), instruction


@pytest.mark.timeout(300 + ITERATION_COUNT // 10)
@pytest.mark.parametrize("mutate", [mutate_text, mutate_tokens, mutate_bytes, mutate_message])
def test_a_module_or_a_typed_error(mutate):
    seen_digests, rejected_count = set(), 0
    for seed in range(ITERATION_COUNT):
        try:
            try:
                module = load_module(mutate(random.Random(seed)))
            except Error:
                rejected_count += 1
                continue
            if (digest := compute_fingerprint(module)) not in seen_digests:
                seen_digests.add(digest)
                check_accepted_module(module)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert rejected_count and seen_digests
