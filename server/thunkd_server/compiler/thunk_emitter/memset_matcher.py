"""Matches the fusions and copies that a memset can replace."""

from thunkd_server.hlo.ir import Instruction

PATTERN_BYTES = 4
MAX_SCALAR_BYTES = 16


def match_memset(fusion: Instruction) -> int | None:
    """Returns the 32-bit pattern that `fusion` fills its only output with, or None if it does anything else."""
    (source, *other_outputs) = fusion.called[0].get_outputs()
    while source.opcode in ("broadcast", "reshape"):
        source = source.operands[0]
    if other_outputs or fusion.operands or source.opcode != "constant" or source.shape.size != 1:
        return None
    return get_memset_pattern(source.attrs["literal"].tobytes(), fusion.shape.nbytes)


def get_memset_pattern(element: bytes, size: int) -> int | None:
    """The 32-bit word that fills `size` bytes with this element, if there is one."""
    word = (element * PATTERN_BYTES)[:PATTERN_BYTES]
    if (word * len(element))[: len(element)] != element:
        return None
    if size % PATTERN_BYTES and len(set(word)) > 1:
        return None
    return int.from_bytes(word, "little")
