"""Convolutions and both of their gradients through cuDNN."""

import json

import pytest

from tests.gemm.programs import NCHW, convolution
from tests.gemm.test_convolutions import FORMS, REWRITTEN_FORMS
from tests.support.run import assert_matches_evaluator, get_thunks, parse_hlo
from tests.support.selectors import prefer_config, prefer_family
from thunkd_server.compiler.compile import compile_module
from thunkd_server.compiler.fusion.configs import CudnnConfig
from thunkd_server.executable.target import CompileOptions, Target

CASES = {
    **FORMS,
    **{f"large {name}": form for name, form in REWRITTEN_FORMS.items()},
    "uneven padding": {"image": (2, 12, 12, 8), "weights": (3, 3, 8, 16), "strides": (2, 2), "dtype": "bfloat16"},
    "first layer": {"image": (2, 32, 32, 3), "weights": (7, 7, 3, 16), "strides": (2, 2), "dtype": "bfloat16"},
    "strided groups": {"image": (2, 9, 9, 16), "weights": (3, 3, 8, 32), "strides": (2, 2), "feature_group_count": 2},
    "atrous": {"image": (2, 12, 12, 8), "weights": (3, 3, 8, 8), "rhs_dilation": (2, 2), "dtype": "float16"},
    "three dimensions": {"image": (2, 5, 6, 7, 8), "weights": (2, 3, 3, 8, 8), "layout": ("NDHWC", "DHWIO", "NDHWC")},
    "double": {"image": (2, 6, 7, 8), "weights": (8, 6, 3, 3), "layout": NCHW, "dtype": "float64"},
}
NEGATIVELY_PADDED = {"dilated", "large transposed"}  # cuDNN supports these partly or not at all


def list_convolution_kinds(executable):
    return [json.loads(thunk.settings)["kind"] for thunk in get_thunks(executable, "library")]


@pytest.mark.parametrize("gradient", [None, 0, 1], ids=["forward", "by image", "by weights"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", ["sim"])
def test_results_match_the_evaluator(name, gradient, device):
    hlo = convolution(**CASES[name], gradient=gradient)
    kinds = list_convolution_kinds(
        assert_matches_evaluator(hlo, device=device, selector=prefer_family("cudnn"), reload=True)
    )
    if name not in NEGATIVELY_PADDED:
        is_strided = "strides" in CASES[name]
        assert kinds == [
            "backward-filter" if gradient == 1 else "backward-data" if gradient == 0 and is_strided else "forward"
        ]


@pytest.mark.parametrize("rank", range(6))
@pytest.mark.parametrize("device", ["sim"])
def test_every_engine_rank_keeps_f32_precision(rank, device):
    hlo = convolution(**CASES["plain"], gradient=1)
    (call,) = get_thunks(
        assert_matches_evaluator(hlo, device=device, selector=prefer_config(CudnnConfig(rank))), "library"
    )
    assert json.loads(call.settings)["engine_rank"] == rank


@pytest.mark.parametrize(("precision", "allows_tf32"), [(None, True), ("highest", False)])
def test_the_model_sends_a_large_dense_convolution_to_cudnn(precision, allows_tf32):
    hlo = convolution((64, 56, 56, 128), (3, 3, 128, 128), precision=precision)
    (call,) = get_thunks(compile_module(parse_hlo(hlo), Target("sm_90")), "library")
    assert json.loads(call.settings)["allows_tf32"] is allows_tf32


def test_a_convolution_falls_back_to_the_emitter_without_cudnn():
    hlo = convolution((64, 56, 56, 128), (3, 3, 128, 128))
    executable = compile_module(parse_hlo(hlo), Target("sm_90"), CompileOptions(disabled_families=("cudnn",)))
    assert executable.kernel_families == ("matrix-tf32",)
