"""For each GPU GEMM and attention kernel variant, a module that selects it, sized to span several tiles and end in a
partial one.
"""

from functools import partial

from tests.gemm import attention
from tests.gemm.programs import convolution, einsum

_LARGE_K_SIZES = {"m": 70, "n": 40, "k": 4200}


def _make_gradient_cases(name, dtype, length):
    build = partial(attention.trace_gradient, attention.attend_causal, dtype, length, depth=64)
    return {f"attention-{name}-{kind}": build for kind in ("online", "sweeps", "recomputed")}


CASES = {
    "matrix-bf16": partial(einsum, "mk,kn->mn", "bfloat16", m=1400, n=1416, k=104),
    "matrix-bf16-split": partial(einsum, "km,kn->mn", "bfloat16", **_LARGE_K_SIZES),
    "matrix-f16": partial(einsum, "bmk,bnk->bmn", "float16", b=3, m=70, n=90, k=136),
    "matrix-f16-split": partial(einsum, "mk,nk->mn", "float16", **_LARGE_K_SIZES),
    "matrix-s8": partial(einsum, "mk,kn->mn", "int8", m=270, n=304, k=400),
    "matrix-s8-split": partial(einsum, "km,nk->mn", "int8", **_LARGE_K_SIZES),
    "matrix-u8": partial(einsum, "bmk,bnk->bmn", "uint8", b=3, m=70, n=90, k=135),
    "matrix-tf32": partial(convolution, (14, 30, 29, 12), (3, 3, 12, 124)),
    "matrix-tf32-split": partial(convolution, (5, 30, 29, 20), (3, 3, 20, 36), gradient=1),
    "matrix-fma": partial(einsum, "mk,kn->mn", precision="highest", m=1000, n=1028, k=20),
    "matrix-fma-split": partial(einsum, "km,kn->mn", **_LARGE_K_SIZES),
    "matrix-direct-split": partial(convolution, (3, 21, 19, 10), (3, 3, 1, 10), gradient=1, feature_group_count=10),
    **_make_gradient_cases("bf16", "bfloat16", 300),
    **_make_gradient_cases("tf32", "float32", 370),
    "attention-f16-online": partial(attention.trace_forward, attention.attend_causal, "float16"),
}
