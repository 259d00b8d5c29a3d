"""The `mma.sync` instruction and its fragments.

A warp computes 16 rows by 8 columns. Lane `4 * g + t` holds the accumulators of rows g and g + 8 in columns 2t and 2t +
1.
"""

from collections.abc import Sequence

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import IRBuilder, Value, Variable
from thunkd_server.compiler.codegen.emitters.gemm.tiles import VECTOR_BYTES, SharedTile
from thunkd_server.compiler.codegen.index import AffineExpr, make_ramp
from thunkd_server.compiler.codegen.kernel import WARP_SIZE, KernelBuilder

MMA_M, MMA_N = 16, 8
MMA_TYPE_NAMES = {DType.BF16: "bf16", DType.F16: "f16", DType.F32: "tf32", DType.S8: "s8", DType.U8: "u8"}
_INSTRUCTIONS = {
    DType.BF16: "m16n8k16.row.col.bf16",
    DType.F16: "m16n8k16.row.col.f32.f32",
    DType.F32: "m16n8k8.row.col.tf32",
    DType.S8: "m16n8k32.row.col.s8",
    DType.U8: "m16n8k32.row.col.u8",
}

Fragment = Sequence[Value]
"""A lane's registers of an operand, as i32."""


def get_mma_k(dtype: DType) -> int:
    return 2 * VECTOR_BYTES // dtype.itemsize


def to_tf32(kernel: KernelBuilder, value: Value) -> Value:
    """The tensor cores would only truncate. Rounding to even is a single instruction, where there is one."""
    mode = "rn" if kernel.context.target.capability >= 90 else "rna"
    return kernel.builder.emit_pure(f"call i32 @llvm.nvvm.f2tf32.{mode}({value.bitcast('float')})", "i32", 1, value)


def _call_x4_intrinsic(builder: IRBuilder, name: str, element_type: str, arguments: Sequence[Value]) -> list[Value]:
    struct_type = f"{{{', '.join([element_type] * 4)}}}"
    result = builder.emit_with_side_effect(
        f"call {struct_type} @llvm.nvvm.{name}({', '.join(map(str, arguments))})", struct_type
    )
    return [builder.emit_with_side_effect(f"extractvalue {result}, {index}", element_type) for index in range(4)]


class FragmentLoader:
    """Loads a warp's fragments from one stage of a tile.

    With `paired`, a TF32 lane loads k = 2t and 2t + 1 instead of t and t + 4, to match an operand in accumulator
    layout.
    """

    def __init__(self, kernel: KernelBuilder, tile: SharedTile, stage: AffineExpr, paired: bool = False) -> None:
        self.kernel, self.tile, self.stage, self.paired = kernel, tile, stage, paired
        self.dtype, self.lane_id = tile.buffer.dtype, kernel.thread_id % WARP_SIZE

    def load_lhs(self, row: AffineExpr, k: AffineExpr) -> Fragment:
        return self._load_quadrants(row, k, is_k_first=False)

    def load_rhs(self, column: AffineExpr, k: AffineExpr) -> tuple[Fragment, Fragment]:
        """For 16 columns."""
        words = self._load_quadrants(column, k, is_k_first=True)
        return words[:2], words[2:]

    def _load_quadrants(self, outer: AffineExpr, k: AffineExpr, is_k_first: bool) -> list[Value]:
        """Loads one 32-bit word from each quadrant of 16 lines by one MMA step along k."""
        tile, half = self.tile, get_mma_k(self.dtype) // 2

        def split_quadrant(quadrant: AffineExpr) -> tuple[AffineExpr, AffineExpr]:
            high, low = divmod(quadrant, 2)
            return (high, low) if is_k_first else (low, high)

        if self.dtype.bits != 16 and (self.paired or not tile.is_k_minor):  # ldmatrix transposes only 16-bit elements
            (group, thread_in_group), elements_per_word = divmod(self.lane_id, 4), 4 // self.dtype.itemsize
            words = []
            for outer_half, k_half in (split_quadrant(AffineExpr(quadrant)) for quadrant in range(4)):
                k_offset = (
                    thread_in_group * 2 + k_half
                    if self.paired
                    else thread_in_group * elements_per_word + k_half * half + make_ramp(elements_per_word)
                )
                word = tile.buffer.load(tile.get_index(self.stage, outer + outer_half * 8 + group, k + k_offset))
                words.append(word.bitcast("i32"))
        else:
            quadrant, line = divmod(self.lane_id, 8)
            outer_half, k_half = split_quadrant(quadrant)
            outer, k = outer + outer_half * 8, k + k_half * half
            linear_index = tile.get_index(self.stage, *((outer + line, k) if tile.is_k_minor else (outer, k + line)))
            name = f"ldmatrix.sync.aligned.m8n8.x4{'' if tile.is_k_minor else '.trans'}.b16"
            words = _call_x4_intrinsic(self.kernel.builder, name, "i32", [tile.buffer.emit_address(linear_index)])
        return [to_tf32(self.kernel, word) for word in words] if self.dtype is DType.F32 else words


def emit_mma(dtype: DType, lhs: Fragment, rhs: Fragment, accumulators: Sequence[Value]) -> list[Value]:
    words = [word.bitcast("half") if dtype is DType.F16 else word for word in (*lhs, *rhs)]
    return _call_x4_intrinsic(
        accumulators[0].builder, "mma." + _INSTRUCTIONS[dtype], accumulators[0].element_type, [*words, *accumulators]
    )


def emit_mma_row(
    accumulators: Sequence[Sequence[Value]], lhs: Fragment, rhs: FragmentLoader, column: AffineExpr, k: AffineExpr
) -> list[list[Value]]:
    """Emits one MMA step along k for 16 rows, and 8 columns for each of `accumulators`."""
    result = []
    for index in range(0, len(accumulators), 2):
        pair = rhs.load_rhs(column + index * MMA_N, k)
        result += [
            emit_mma(rhs.dtype, lhs, fragment, accumulator)
            for fragment, accumulator in zip(pair, accumulators[index:], strict=False)
        ]
    return result


class AccumulatorFragments:
    """A warp's loop-carried accumulators for 16 rows."""

    def __init__(self, builder: IRBuilder, column_count: int, element_type: str = "float") -> None:
        zero = builder.constant(element_type, 0)
        self._variables: list[list[Variable]] = [
            [builder.create_variable(zero) for _ in range(4)] for _ in range(column_count // MMA_N)
        ]

    def load(self) -> list[list[Value]]:
        return [[slot.load() for slot in slots] for slots in self._variables]

    def store(self, accumulators: Sequence[Sequence[Value]]) -> None:
        for slots, values in zip(self._variables, accumulators, strict=True):
            for slot, value in zip(slots, values, strict=True):
                slot.store(value)


def get_accumulator_pair(accumulators: Sequence[Value], half: int) -> Value:
    """Returns the two adjacent accumulators of row g + 8 * `half`."""
    return accumulators[0].builder.build_vector(accumulators[2 * half : 2 * half + 2])
