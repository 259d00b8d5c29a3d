import math

import jax
import pytest
from jax import lax

from tests.gemm.programs import NCHW, NHWC, convolution, trace_with_shapes
from tests.support.run import assert_matches_evaluator, compile_hlo
from thunkd_server.compiler.fusion.gemm import conv_canonicalizer
from thunkd_server.executable.stats import compute_stats

FORMS = {
    "plain": {"image": (2, 9, 7, 16), "weights": (3, 3, 16, 24)},
    "three channels": {"image": (2, 11, 10, 3), "weights": (3, 3, 3, 20)},
    "channels first": {"image": (2, 6, 9, 10), "weights": (12, 6, 3, 2), "layout": NCHW},
    "strided": {"image": (2, 13, 12, 8), "weights": (3, 4, 8, 16), "strides": (2, 3), "padding": "VALID"},
    "dilated": {
        "image": (2, 7, 8, 8),
        "weights": (2, 3, 8, 12),
        "padding": ((2, 1), (-1, 3)),
        "lhs_dilation": (2, 1),
        "rhs_dilation": (1, 2),
    },
    "groups": {"image": (2, 8, 8, 24), "weights": (3, 3, 8, 36), "feature_group_count": 3},
    "depthwise": {"image": (4, 20, 18, 16), "weights": (3, 3, 1, 16), "feature_group_count": 16},
    "one dimension": {"image": (3, 50, 12), "weights": (5, 12, 10), "layout": ("NWC", "WIO", "NWC")},
    "narrow": {"image": (2, 9, 7, 16), "weights": (3, 3, 16, 24), "dtype": "bfloat16"},
}


@pytest.mark.parametrize("gradient", [None, 0, 1], ids=["forward", "by image", "by weights"])
@pytest.mark.parametrize("form", FORMS)
def test_convolution(device, form, gradient):
    assert_matches_evaluator(convolution(**FORMS[form], gradient=gradient), device=device)


REWRITTEN_FORMS = {
    "channels first": {"image": (2, 8, 9, 10), "weights": (12, 8, 3, 2), "layout": NCHW},
    "strided": {"image": (2, 13, 12, 8), "weights": (3, 4, 8, 16), "strides": (2, 3)},
    "stride beyond the window": {"image": (2, 8, 9, 10), "weights": (9, 8, 1, 2), "strides": (2, 3), "layout": NCHW},
    "transposed": {
        "image": (2, 5, 6, 8),
        "weights": (4, 3, 8, 8),
        "padding": ((3, -1), (0, 4)),
        "lhs_dilation": (3, 2),
    },
}


@pytest.mark.parametrize("gradient", [None, 0, 1], ids=["forward", "by image", "by weights"])
@pytest.mark.parametrize("form", REWRITTEN_FORMS)
def test_rewrites_of_large_convolutions(monkeypatch, form, gradient):
    monkeypatch.setattr(conv_canonicalizer, "_MIN_HOST_MACS", 0)
    assert_matches_evaluator(convolution(**REWRITTEN_FORMS[form], gradient=gradient))


def test_an_epilogue_stores_its_mask_and_not_the_convolution():
    def loss(x, weights):
        for w in weights:
            x = x + jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC))
        return (x * x).sum()

    image, layer_count = (8, 16, 16, 16), 6
    hlo = trace_with_shapes(
        lambda x, *weights: jax.grad(loss, 1)(x, weights), "float32", image, *[(3, 3, 16, 16)] * layer_count
    )
    assert compute_stats(compile_hlo(hlo)).temp_bytes < 2 * layer_count * 4 * math.prod(image)
