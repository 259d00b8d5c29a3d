"""PTX types as NumPy types. A register holds an array with one element for each thread, or one for all."""

import struct

import numpy as np

PRED = np.dtype(bool)
S8, S16, S32, S64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
F16, F32, F64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
SIGNED = {1: S8, 2: S16, 4: S32, 8: S64}
UNSIGNED = {1: U8, 2: U16, 4: U32, 8: U64}

# Narrow and packed floats are represented by their bit patterns.
DTYPES = {
    "pred": PRED,
    **{f"{kind}{8 * size}": dtype for kind in "bs" for size, dtype in SIGNED.items()},
    **{f"u{8 * size}": dtype for size, dtype in UNSIGNED.items()},
    **{"f32": F32, "f64": F64, "f16": U16, "bf16": U16, "f16x2": U32, "bf16x2": U32, "tf32": U32},
}

INTEGER = r"[su](?:16|32|64)"
BITS = r"b(?:16|32|64)"


def reinterpret(value, dtype):
    """The low bits of `value` as `dtype`."""
    if value.itemsize == dtype.itemsize:
        return value.view(dtype)
    bits = value.view(SIGNED[value.itemsize]) if value.dtype.kind == "f" else value
    return bits.astype(SIGNED[dtype.itemsize]).view(dtype)


def get_mask_dtype(dtype):
    """The type of the mask that says which bits of a value are unwritten."""
    return dtype if dtype is PRED else SIGNED[dtype.itemsize]


def make_bit_mask(condition, dtype):
    """A mask for `dtype` with every bit set where `condition` holds."""
    return condition if dtype is PRED else -condition.astype(SIGNED[dtype.itemsize])


def parse_literal(text, dtype):
    """Returns the PTX literal `text` as an array of one element."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        literal_dtype = F32 if text[1] in "fF" else F64
        value = np.array([int(text[2:], 16)], UNSIGNED[literal_dtype.itemsize]).view(literal_dtype)
        return value.astype(dtype) if dtype.kind == "f" else reinterpret(value, dtype)
    if "." in text:
        return np.array([float(text)], dtype)
    integer = int(text.rstrip("U"), 0)
    if dtype is PRED or dtype.kind == "f":
        return np.array([integer], dtype)
    return np.frombuffer(struct.pack("<Q", integer % 2**64), dtype, 1)
