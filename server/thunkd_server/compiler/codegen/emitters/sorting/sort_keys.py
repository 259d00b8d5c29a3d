"""Sort items: an element's column index, with its key in the high bits if the comparator reduces to a key.

No two items of a row are equal, so every algorithm gives the same stable order.
"""

from dataclasses import dataclass

from thunkd.errors import UnsupportedError
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import Value, get_bit_width
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.elementwise import emit_arithmetic, emit_computation, to_total_order_key
from thunkd_server.compiler.codegen.index import AffineExpr, make_symbol
from thunkd_server.compiler.codegen.kernel import FusionEmitterContext, KernelBuilder
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, Mask
from thunkd_server.compiler.codegen.type_conversion import emit_literal, get_register_type
from thunkd_server.compiler.passes.rewriter import copy_instructions
from thunkd_server.hlo.fingerprint import get_computation_key
from thunkd_server.hlo.ir import Computation, Instruction, get_post_order

INDEX_BITS = 32


@dataclass(frozen=True)
class _SortKey:
    function: Computation | None  # of one element of each operand; None is the first operand itself
    dtype: DType
    descending: bool
    total_order: bool


def _match_sort_key(comparator: Computation) -> _SortKey | None:
    """Recognises compare(f(left), f(right))."""
    root = comparator.get_outputs()[0]
    if (
        root.opcode != "compare"
        or root.attrs["direction"] not in ("LT", "GT")
        or root.operands[0].shape.dtype.is_complex
    ):
        return None
    left, right = comparator.parameters[::2], comparator.parameters[1::2]
    for swapped, (first, second) in enumerate((root.operands, root.operands[::-1])):
        if _fingerprint_key_function(first, left, right) == _fingerprint_key_function(second, right, left) is not None:
            descending = (root.attrs["direction"] == "GT") != bool(swapped)
            return _SortKey(Computation(left, first), first.shape.dtype, descending, root.attrs["total_order"])
    return None


def _fingerprint_key_function(
    root: Instruction, parameters: tuple[Instruction, ...], other_parameters: tuple[Instruction, ...]
) -> object:
    order = get_post_order([root])
    if any(parameter in other_parameters for parameter in order):
        return None
    copies = {
        original: Instruction("parameter", original.shape, attrs={"number": index})
        for index, original in enumerate(parameters)
    }
    copy_instructions(order, copies)
    return get_computation_key(Computation(tuple(copies[original] for original in parameters), copies[root]))


class SortDescription:
    """The shape, key and item type of a sort or top-k fusion."""

    def __init__(self, context: FusionEmitterContext) -> None:
        self.root = root = context.computation.root
        shape = root.operands[0].shape
        self.length = shape.dims[-1]
        self.row_count = shape.size // self.length
        if self.length >= 2**31:
            raise UnsupportedError(f"{root.format_description()}: rows of 2^31 elements or more cannot be sorted")
        is_top_k = root.opcode == "topk"
        self.output_length: int = root.attrs["k"] if is_top_k else self.length
        self.key = (
            _SortKey(None, shape.dtype, root.attrs["largest"], True) if is_top_k else _match_sort_key(root.called[0])
        )
        self.key_bits = 8 * self.key.dtype.itemsize if self.key else 0
        # Items are unsigned integers; a c128 is how 128 bits are stored.
        self.dtype = DType.C128 if self.key_bits > 32 else DType.U64 if self.key else DType.U32


class SortRow:
    """The items of one row."""

    def __init__(self, kernel: KernelBuilder, description: SortDescription, row: AffineExpr) -> None:
        self.kernel, self.builder, self.description, self.row_index = kernel, kernel.builder, description, row
        self.elemental = ElementalIrEmitter(kernel)
        # Elements are recomputed to count, scatter and store them, so FMA contraction must not change any bit.
        self.builder.may_contract = False

    def _load_elements(self, column: AffineExpr, mask: Mask = ALL_TRUE_MASK) -> list[Value]:
        linear_index = self.row_index * self.description.length + column
        return [self.elemental.emit_at(operand, linear_index, mask) for operand in self.description.root.operands]

    def _get_column(self, item: Value) -> AffineExpr:
        return make_symbol(item.resize("i32"), self.description.length)

    def emit_item(self, column: AffineExpr, mask: Mask = ALL_TRUE_MASK) -> Value:
        key, element_type = self.description.key, get_register_type(self.description.dtype)
        column_bits = column.emit(self.builder, "i32").resize(element_type, signed=False)
        if key is None:
            return column_bits
        elements, on_gpu = self._load_elements(column, mask), self.kernel.on_gpu
        value = emit_computation(key.function, elements, on_gpu)[0] if key.function else elements[0]
        if key.dtype.is_float:
            if not key.total_order:  # -0 then equals +0
                value = emit_arithmetic("add", key.dtype, [value, emit_literal(self.builder, key.dtype, 0)], on_gpu)
            value = to_total_order_key(value)
        if key.dtype.is_float or key.dtype.is_signed:
            value ^= 1 << get_bit_width(value.element_type) - 1
        return (~value if key.descending else value).resize(element_type, signed=False) << INDEX_BITS | column_bits

    def is_before(self, first: Value, second: Value) -> Value:
        is_less = self.builder.emit_compare("ult", first, second)
        if self.description.key:
            return is_less
        # The later element goes first only if the comparator says so.
        later_elements, earlier_elements = (
            self._load_elements(self._get_column(is_less.select(*pair))) for pair in ((second, first), (first, second))
        )
        arguments = [value for pair in zip(later_elements, earlier_elements, strict=True) for value in pair]
        return is_less ^ emit_computation(self.description.root.called[0], arguments, self.kernel.on_gpu)[0]

    def store_result(self, rank: AffineExpr, item: Value) -> None:
        """Stores the results for `item`, whose index in sorted order is `rank`."""
        output_length = self.description.output_length
        rank, in_bounds = self.kernel.emit_bounds_check(rank, output_length)
        with self.builder.emit_if(in_bounds.uniform):
            values = self._load_elements(self._get_column(item))
            if self.description.root.opcode == "topk":
                values.append(item.resize("i32"))
            for index, value in enumerate(values):
                self.kernel.get_output(index).store(self.row_index * output_length + rank, value)

    def extract_digit(self, item: Value, digit_index: int) -> AffineExpr:
        return make_symbol((item >> INDEX_BITS + 8 * digit_index).resize("i32") & 255, 256)
