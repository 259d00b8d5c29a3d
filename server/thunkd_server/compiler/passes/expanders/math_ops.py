"""Short names for the real functions that expansions use."""

from functools import partial

from thunkd_server.compiler.passes.op_builder import HloOp, build_elementwise, build_op

atan2 = partial(build_elementwise, "atan2")
cos = partial(build_op, "cosine")
exp = partial(build_op, "exponential")
expm1 = partial(build_op, "exponential-minus-one")
is_finite = partial(build_op, "is-finite")
log = partial(build_op, "log")
log1p = partial(build_op, "log-plus-one")
sin = partial(build_op, "sine")
sqrt = partial(build_op, "sqrt")
sinh = partial(build_op, "sinh")
cosh = partial(build_op, "cosh")
asinh = partial(build_op, "asinh")


def is_infinite(x: HloOp) -> HloOp:
    return abs(x).eq(float("inf"))


def is_nan(x: HloOp) -> HloOp:
    return x.ne(x)


def get_epsilon(x: HloOp) -> float:
    return float(x.dtype.limits.eps)
