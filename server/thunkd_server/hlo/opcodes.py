"""The opcode table: each opcode's arity, attributes and accepted operand types."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from thunkd_proto.dtypes import DType

TYPED_FFI = 4
"""The api_version of a custom call that goes through XLA's FFI."""

REQUIRED: Any = object()
"""Sentinel default of a required attribute."""

PRED = frozenset({DType.PRED})
SIGNED = frozenset(dtype for dtype in DType if dtype.is_signed)
UNSIGNED = frozenset(dtype for dtype in DType if dtype.is_unsigned)
INTEGER = SIGNED | UNSIGNED
FLOAT = frozenset(dtype for dtype in DType if dtype.is_float)
COMPLEX = frozenset(dtype for dtype in DType if dtype.is_complex)
INEXACT = FLOAT | COMPLEX
NUMBER = INTEGER | INEXACT
ARRAY = NUMBER | PRED
ANY = frozenset(DType)


@dataclass(frozen=True, slots=True)
class OpcodeInfo:
    name: str
    category: str
    arity: int | None  # None where the number of operands varies
    types: frozenset[DType]  # of every operand
    callee_count: int | None = 0  # None where the number of called computations varies
    attrs: Mapping[str, Any] = field(default_factory=dict)  # each attribute and its default

    @property
    def is_elementwise(self) -> bool:
        return self.category == "elementwise"

    @property
    def is_internal(self) -> bool:
        """Whether only the compiler may create this opcode."""
        return self.category == "internal"


OpcodeRow = tuple[list[str], int | None, frozenset[DType], int | None, dict[str, Any]]


def _make_row(
    names: str, arity: int | None, types: frozenset[DType] = ARRAY, callee_count: int | None = 0, **attrs: Any
) -> OpcodeRow:
    return names.split(), arity, types, callee_count, attrs


_REPLICA_GROUP_ATTRS: dict[str, Any] = {"replica_groups": (), "has_channel": False}

# The attribute `config` is the compiler's choice of how to compute an instruction; see fusion/configs.py.
_TABLE: dict[str, list[OpcodeRow]] = {
    "elementwise": [
        _make_row("abs negate sign", 1, NUMBER),
        _make_row("ceil floor round-nearest-afz round-nearest-even erf is-finite", 1, FLOAT),
        _make_row("exponential exponential-minus-one exp2 log log-plus-one log2 logistic sqrt rsqrt cbrt", 1, INEXACT),
        _make_row("sine cosine tan sinh cosh tanh asin acos asinh acosh atanh real imag", 1, INEXACT),
        _make_row("not", 1, INTEGER | PRED),
        _make_row("count-leading-zeros popcnt", 1, INTEGER),
        _make_row("convert", 1),
        # Elementwise only between types of one width: otherwise it adds or removes a last dimension.
        _make_row("bitcast-convert", 1),
        _make_row("reduce-precision", 1, FLOAT, exponent_bits=REQUIRED, mantissa_bits=REQUIRED),
        _make_row("add multiply maximum minimum", 2),
        _make_row("subtract divide power", 2, NUMBER),
        _make_row("remainder", 2, INTEGER | FLOAT),
        _make_row("atan2", 2, INEXACT),
        _make_row("and or xor", 2, INTEGER | PRED),
        _make_row("shift-left shift-right-arithmetic shift-right-logical mulhi", 2, INTEGER),
        _make_row("complex", 2, frozenset({DType.F32, DType.F64})),
        _make_row("compare", 2, direction=REQUIRED, total_order=False),
        _make_row("stochastic-convert", 2, FLOAT | UNSIGNED),
        _make_row("select clamp", 3),
        _make_row("fma", 3, FLOAT),
    ],
    "values": [
        _make_row("parameter", 0, number=REQUIRED),
        _make_row("constant", 0, literal=REQUIRED),
        _make_row("iota", 0, dimension=REQUIRED),
        _make_row("tuple", None, ANY),
        _make_row("get-tuple-element", 1, frozenset({DType.TUPLE}), index=REQUIRED),
        _make_row("copy opt-barrier domain", 1, ANY),
        _make_row("after-all", None, frozenset({DType.TOKEN})),
        _make_row("add-dependency", 2, ANY),
    ],
    "data movement": [
        _make_row("reshape bitcast", 1),
        _make_row("broadcast transpose reverse", 1, dimensions=REQUIRED),
        _make_row("slice", 1, slices=REQUIRED),
        _make_row("pad", 2, padding=REQUIRED),
        _make_row("concatenate", None, dimension=REQUIRED),
        _make_row("dynamic-slice", None, sizes=REQUIRED),
        _make_row("dynamic-update-slice", None),
        _make_row("gather", 2, indexing=REQUIRED, sizes=REQUIRED),
        _make_row("scatter", None, callee_count=1, indexing=REQUIRED, unique_indices=False, indices_are_sorted=False),
    ],
    "reductions and sorting": [
        _make_row("reduce", None, callee_count=1, dimensions=REQUIRED),
        _make_row("reduce-window", None, callee_count=1, window=()),
        _make_row("select-and-scatter", 3, callee_count=2, window=()),
        _make_row("map", None, callee_count=1),
        # Operands are inputs then carries; the body maps a slice of each input and the carries to a slice of
        # each output and the new carries.
        _make_row(
            "scan", None, callee_count=1, dimension=REQUIRED, num_carries=REQUIRED, reverse=False, is_associative=False
        ),
        _make_row("sort", None, callee_count=1, dimension=REQUIRED, is_stable=False),
        _make_row("topk", 1, INTEGER | FLOAT | PRED, k=REQUIRED, largest=True),
        _make_row("batch-norm-training", 3, FLOAT, epsilon=REQUIRED, feature_index=REQUIRED),
        _make_row("batch-norm-inference batch-norm-grad", 5, FLOAT, epsilon=REQUIRED, feature_index=REQUIRED),
    ],
    "linear algebra": [
        _make_row("dot", 2, dims=REQUIRED, precision="default", config=None),
        # Operands are lhs, rhs and group sizes, which split lhs along ragged_dim. If that is neither a batch nor a
        # contracting dimension, each group is multiplied by its own slice of rhs along group_dim.
        _make_row("ragged-dot", 3, dims=REQUIRED, ragged_dim=REQUIRED, group_dim=None, precision="default"),
        _make_row(
            "convolution",
            2,
            dims=REQUIRED,
            window=(),
            feature_groups=1,
            batch_groups=1,
            precision="default",
            config=None,
        ),
        _make_row("cholesky", 1, INEXACT, lower=False),
        # transpose_a is NO_TRANSPOSE, TRANSPOSE or ADJOINT.
        _make_row(
            "triangular-solve",
            2,
            INEXACT,
            left_side=False,
            lower=False,
            unit_diagonal=False,
            transpose_a="NO_TRANSPOSE",
        ),
        # fft_type is FFT, IFFT, RFFT or IRFFT.
        _make_row("fft", 1, COMPLEX | {DType.F32, DType.F64}, fft_type=REQUIRED, fft_length=REQUIRED),
    ],
    "random numbers": [
        # algorithm is rng_default, rng_three_fry or rng_philox; distribution is rng_uniform or rng_normal.
        _make_row("rng-bit-generator", 1, frozenset({DType.U64}), algorithm=REQUIRED),
        _make_row("rng", 2, INTEGER | FLOAT | PRED, distribution=REQUIRED),
    ],
    "control flow": [
        _make_row("while", 1, ANY, callee_count=2, trip_count=None, counter=None, config=None),
        _make_row("conditional", None, ANY, callee_count=None),
        _make_row("call fusion", None, ANY, callee_count=1),
        _make_row(
            "custom-call",
            None,
            ANY,
            callee_count=None,
            target=REQUIRED,
            backend_config=b"",
            api_version=1,
            output_aliasing=(),  # (output index, operand number, operand index), ...
            operand_layouts=None,  # minor to major, for each operand that is an array
            has_side_effect=False,
        ),
    ],
    "collectives": [
        _make_row("replica-id partition-id", 0),
        _make_row("all-reduce", None, callee_count=1, **_REPLICA_GROUP_ATTRS, use_global_device_ids=False),
        _make_row(
            "reduce-scatter",
            None,
            callee_count=1,
            dimension=REQUIRED,
            **_REPLICA_GROUP_ATTRS,
            use_global_device_ids=False,
        ),
        _make_row("all-gather", None, dimension=REQUIRED, **_REPLICA_GROUP_ATTRS, use_global_device_ids=False),
        _make_row(
            "all-to-all", None, dimension=None, **_REPLICA_GROUP_ATTRS
        ),  # with no dimension, one operand for each peer
        _make_row("collective-broadcast", None, **_REPLICA_GROUP_ATTRS),
        _make_row("collective-permute", None, source_target_pairs=(), has_channel=False),
    ],
    "internal": [
        _make_row("prefix-scan", None, callee_count=1, dimension=REQUIRED, reverse=False),
        _make_row(
            "library-call",
            None,
            routine=REQUIRED,
            settings="{}",
            workspace_bytes=0,
            in_place=(),
            windows=(),
            config=None,
        ),
        _make_row("view", 1),
        _make_row("kernel", None, callee_count=1, emitter=REQUIRED, in_place=(), may_share=(), config=None),
        _make_row(
            "product",
            None,
            **dict.fromkeys(("batch", "m", "n", "k", "lhs_strides", "rhs_strides", "result_strides"), REQUIRED),
            lhs_offset=0,
            rhs_offset=0,
            has_addend=False,
            has_bias=False,
            has_scales=False,
            tf32=False,
            config=None,
            workspace_bytes=0,
            in_place=(),
            windows=(),
        ),
    ],
}

OPCODES: dict[str, OpcodeInfo] = {
    name: OpcodeInfo(name, group, arity, types, calls, attrs)
    for group, rows in _TABLE.items()
    for names, arity, types, calls, attrs in rows
    for name in names
}

ELEMENTWISE = frozenset(name for name, opcode in OPCODES.items() if opcode.is_elementwise)
