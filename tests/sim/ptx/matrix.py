"""ldmatrix, stmatrix, movmatrix and mma: matrix fragments distributed over the registers of a warp.

Every fragment is made of tiles of 8 rows by 4 words, in which lane `4 * row + word` holds one register.
"""

import numpy as np

from tests.sim.errors import Fault
from tests.sim.ptx.access import Address, get_operands, set_results
from tests.sim.ptx.instruction import Instruction, make_unknown_instruction_fault, opcode, split_operand
from tests.sim.ptx.rounding import narrow_to_half, widen_half
from tests.sim.ptx.spaces import load_values, resolve_access, store_values
from tests.sim.ptx.types import DTYPES, F32, F64, S16, S32, U16, make_bit_mask
from tests.sim.ptx.warp import is_full_warp_ready


def _make_warp_instruction(run, reads, writes):
    def run_checked(frame):
        if not frame.has_full_warps:
            raise Fault("a matrix instruction needs all 32 lanes of a warp")
        run(frame)
        frame.batch.order.record_warp_collective(frame)

    return Instruction(run_checked, tuple(reads), tuple(writes), ready=is_full_warp_ready)


def _transpose_tiles(tiles):
    """Tiles of [..., 8 rows, 4 words], each transposed as 8 by 8 halves."""
    return np.ascontiguousarray(np.ascontiguousarray(tiles).view(S16).swapaxes(-1, -2)).view(S32)


def _to_tiles(frame, registers):
    """[thread, register] to [warp, register, row, word]."""
    return np.ascontiguousarray(frame.each(registers).reshape(frame.size // 32, 32, -1).swapaxes(1, 2)).reshape(
        frame.size // 32, -1, 8, 4
    )


def _to_registers(tiles):
    warps, count = tiles.shape[:2]
    return tiles.reshape(warps, count, 32).swapaxes(1, 2).reshape(warps * 32, count)


def _resolve_row_addresses(frame, address, count):
    """Returns the Frame of the lanes that supply a row address, and their ResolvedAccess."""
    owners = frame if count == 4 else frame.subset((frame.lanes < 8 * count).nonzero()[0])
    return owners, resolve_access(owners, address.space, owners.each(address.of(owners)), 16)


@opcode("ldmatrix stmatrix", r"\.sync\.aligned(?:\.m8n8)?\.x([124])(\.trans)?(?:\.m8n8)?(\.shared(?:::cta)?)?\.b16")
def _decode_ldmatrix_stmatrix(mnemonic, count, transposes, shared):
    count = int(count)
    arrange = _transpose_tiles if transposes else lambda tiles: tiles

    def build_load(names, texts):
        keys = [names.register(text) for text in split_operand(texts[0])]
        address = Address(names, texts[1], "shared" if shared else None)

        def distribute(rows):
            return None if rows is None else _to_registers(arrange(rows.reshape(-1, count, 8, 4)))

        def run(frame):
            set_results(
                frame, keys, *map(distribute, load_values(*_resolve_row_addresses(frame, address, count), S32, 4))
            )

        return _make_warp_instruction(run, [address.key], keys)

    def build_store(names, texts):
        address = Address(names, texts[0], "shared" if shared else None)
        keys = [names.value(text, S32) for text in split_operand(texts[1])]
        names.program.record_store("shared", 16)

        def run(frame):
            def collect(registers):
                return None if registers is None else arrange(_to_tiles(frame, registers)).reshape(-1, 4)

            store_values(*_resolve_row_addresses(frame, address, count), *map(collect, get_operands(frame, keys, S32)))

        return _make_warp_instruction(run, [address.key, *keys], ())

    return build_load if mnemonic == "ldmatrix" else build_store


@opcode("movmatrix", r"\.sync\.aligned\.m8n8\.trans\.b16")
def _decode_movmatrix(_):
    def build(names, texts):
        result, source = names.register(texts[0]), names.value(texts[1], S32)

        def run(frame):
            def transpose(registers):
                return None if registers is None else _to_registers(_transpose_tiles(_to_tiles(frame, registers)))

            set_results(frame, [result], *map(transpose, get_operands(frame, [source], S32)))

        return _make_warp_instruction(run, [source], [result])

    return build


def _to_operand_matrix(tiles, row_tiles):
    """A or the transposed B as [warp, row, word along k]. Tiles go down the rows first, then along k."""
    warps = len(tiles)
    return tiles.reshape(warps, -1, row_tiles, 8, 4).transpose(0, 2, 3, 1, 4).reshape(warps, 8 * row_tiles, -1)


def _to_f64(words, type_name):
    if type_name == "tf32":
        return (words & ~0x1FFF).view(F32).astype(F64)  # The hardware ignores the low bits; it does not round.
    if type_name in ("s8", "u8"):
        return np.ascontiguousarray(words).view(DTYPES[type_name]).astype(F64)
    return widen_half(np.ascontiguousarray(words).view(U16), type_name).astype(F64)


def _to_accumulator_layout(product):
    """[warp, 16, 8] to [thread, 4]: a lane holds two neighbours of a row, then those eight rows further down."""
    return product.reshape(-1, 2, 8, 4, 2).transpose(0, 2, 3, 1, 4).reshape(-1, 4)


_MMA_K_SIZES = {"f16": (8, 16), "bf16": (8, 16), "tf32": (4, 8), "s8": (16, 32), "u8": (16, 32)}


@opcode("mma", r"\.sync\.aligned\.m16n8k(\d+)\.row\.col\.(f32|f16|s32)\.(f16|bf16|tf32|s8|u8)\.(\w+)\.\2")
def _decode_mma(_, k, accumulator_type, a_type, b_type):
    is_integer = {a_type, b_type} <= {"s8", "u8"}
    if (
        int(k) not in _MMA_K_SIZES[a_type]
        or is_integer != (accumulator_type == "s32")
        or not (is_integer or a_type == b_type)
    ):
        raise make_unknown_instruction_fault(f"mma.m16n8k{k} of {a_type} and {b_type} into {accumulator_type}")

    def accumulate(product, addend):
        if accumulator_type == "s32":
            return product.astype(S32) + addend
        if accumulator_type == "f32":
            return (product + addend.view(F32)).astype(F32)
        return narrow_to_half(product + widen_half(addend.view(U16), "f16"), "f16").view(S32)

    def build(names, texts):
        results = [names.register(text) for text in split_operand(texts[0])]
        a_keys, b_keys, c_keys = ([names.value(text, S32) for text in split_operand(group)] for group in texts[1:])

        def run(frame):
            (a, a_taint), (b, b_taint), (c, c_taint) = (
                get_operands(frame, keys, S32) for keys in (a_keys, b_keys, c_keys)
            )

            def to_matrix(registers, row_tiles):
                return _to_operand_matrix(_to_tiles(frame, registers), row_tiles)

            product = _to_f64(to_matrix(a, 2), a_type) @ _to_f64(to_matrix(b, 1), b_type).swapaxes(1, 2)
            if a_taint is not None or b_taint is not None:
                is_tainted = np.zeros(product.shape, bool)
                if a_taint is not None:
                    is_tainted |= to_matrix(a_taint, 2).any(axis=2)[:, :, None]
                if b_taint is not None:
                    is_tainted |= to_matrix(b_taint, 1).any(axis=2)[:, None, :]
                bits = make_bit_mask(
                    _to_accumulator_layout(is_tainted), S16 if accumulator_type == "f16" else S32
                ).view(S32)
                c_taint = bits if c_taint is None else bits | c_taint
            set_results(frame, results, accumulate(_to_accumulator_layout(product), c), c_taint)

        return _make_warp_instruction(run, [*a_keys, *b_keys, *c_keys], results)

    return build
