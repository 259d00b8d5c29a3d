"""Which dots become cuBLASLt GEMMs, and which epilogues are fused into them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.gemm.programs import einsum, trace_with_shapes
from tests.support.run import assert_matches_evaluator, get_thunks, parse_hlo
from tests.support.selectors import prefer_config, prefer_family
from tests.support.tracing import trace_hlo
from thunkd_server.compiler.compile import compile_module
from thunkd_server.compiler.fusion.configs import CublasLtConfig
from thunkd_server.executable.target import CompileOptions, Target

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


@pytest.fixture(params=["sim"])
def device(request):
    return request.param


def assert_correct_with_cublaslt(hlo, device, **options):
    return assert_matches_evaluator(hlo, device=device, selector=prefer_family("cublaslt"), reload=True, **options)


def count_launches(executable):
    return len(get_thunks(executable, "product")), len(get_thunks(executable, "kernel"))


@pytest.mark.parametrize(
    ("subscripts", "copies"),
    [("bmk,bkn->bmn", 0), ("kbm,nbk->bmn", 0), ("mlk,lkn->mn", 0), ("mkb,bkn->bmn", 1), ("kml,kln->mn", 1)],
)
def test_strides_replace_transposes(device, subscripts, copies):
    executable = assert_correct_with_cublaslt(einsum(subscripts, b=3, m=8, n=12, k=16, l=5), device)
    assert count_launches(executable) == (1, copies)


def test_a_transposed_and_reshaped_operand_is_read_in_place(device):
    def multiply(x, w):
        return x.transpose(2, 0, 1).reshape(4, 2, 15) @ w

    assert count_launches(
        assert_correct_with_cublaslt(trace_with_shapes(multiply, "float32", (3, 5, 8), (15, 6)), device)
    ) == (1, 0)


@pytest.mark.parametrize(("dtype", "kernels"), [("float32", 0), ("float64", 0), ("bfloat16", 1)])
def test_additions_fuse_unless_the_dot_must_be_rounded_first(device, dtype, kernels):
    hlo = trace_with_shapes(lambda x, w, bias, y: y + x @ w + bias, dtype, (2, 8, 16), (16, 12), (12,), (2, 8, 12))
    assert count_launches(assert_correct_with_cublaslt(hlo, device)) == (1, kernels)


def test_a_dot_with_another_user_fuses_no_addend(device):
    hlo = trace_with_shapes(lambda x, w, y: (x @ w, x @ w + y), "float32", (8, 16), (16, 12), (8, 12))
    assert count_launches(assert_correct_with_cublaslt(hlo, device)) == (1, 1)


def compile_h100_gemm_thunks(hlo):
    return get_thunks(compile_module(parse_hlo(hlo), Target("sm_90")), "product")


@pytest.mark.parametrize(("precision", "tf32"), [(None, True), ("highest", False)])
def test_tf32_follows_the_precision(precision, tf32):
    (gemm,) = compile_h100_gemm_thunks(einsum("mk,kn->mn", precision=precision, m=1024, n=1024, k=1024))
    assert gemm.tf32 is tf32


@pytest.mark.parametrize("rank", range(6))
def test_every_algorithm_rank_gives_the_result(device, rank):
    hlo = einsum("mk,kn->mn", "bfloat16", m=96, n=80, k=512)
    (gemm,) = get_thunks(
        assert_matches_evaluator(hlo, device=device, selector=prefer_config(CublasLtConfig(rank))), "product"
    )
    assert gemm.algorithm_rank == rank


def test_the_unfused_form_leaves_the_bias_to_a_kernel(device):
    hlo = trace_with_shapes(lambda x, w, bias: x @ w + bias, "float32", (8, 16), (16, 12), (12,))
    selector = prefer_config(CublasLtConfig(fuses_epilogue=False))
    assert count_launches(assert_matches_evaluator(hlo, device=device, selector=selector)) == (1, 1)


def test_a_bias_and_a_rounding_fold_where_the_module_adds_in_f32(device):
    def apply_layer(x, w, bias):
        return (jnp.matmul(x, w, preferred_element_type=np.float32) + bias).astype(jnp.bfloat16)

    hlo = trace_with_shapes(apply_layer, "bfloat16", (24, 32), (32, 16), (16,))
    assert count_launches(assert_correct_with_cublaslt(hlo, device)) == (1, 0)


def test_a_relu_stays_in_a_kernel_so_that_nan_survives(device):
    hlo = trace_with_shapes(lambda x, w: jax.nn.relu(x @ w), "float32", (8, 16), (16, 12))
    arrays = [np.full((8, 16), np.nan, np.float32), np.ones((16, 12), np.float32)]
    assert count_launches(assert_correct_with_cublaslt(hlo, device, arrays=arrays)) == (1, 1)


@pytest.mark.parametrize(("subscripts", "copies"), [("mk,nk->mn", 0), ("mk,kn->mn", 1), ("bkm,bnk->bmn", 1)])
@pytest.mark.parametrize(("dtype", "result"), [("int8", "int32"), (E4M3, "bfloat16")])
def test_8_bit_operands_are_made_contiguous_along_k(device, dtype, result, subscripts, copies):
    hlo = einsum(subscripts, dtype, result, b=3, m=40, n=48, k=64)
    assert count_launches(assert_correct_with_cublaslt(hlo, device)) == (1, copies)


def multiply_dequantized(x, w, x_scale, w_scale):
    return (x.astype(jnp.bfloat16) * x_scale.astype(jnp.bfloat16)) @ (
        w.astype(jnp.bfloat16) * w_scale.astype(jnp.bfloat16)
    ).T


def scale_result(x, w, x_scale, w_scale):
    return (jnp.matmul(x, w.T, preferred_element_type=np.float32) * (x_scale * w_scale)).astype(jnp.bfloat16)


def trace_scaled_dot(function, lhs_type, rhs_type):
    specs = [((32, 64), lhs_type), ((48, 64), rhs_type), ((), np.float32), ((), np.float32)]
    return trace_hlo(function, *(jax.ShapeDtypeStruct(*spec) for spec in specs))


@pytest.mark.parametrize(
    ("function", "lhs_type"), [(multiply_dequantized, E4M3), (multiply_dequantized, E5M2), (scale_result, E4M3)]
)
def test_f8_scales_go_to_the_library(device, function, lhs_type):
    (gemm,) = get_thunks(assert_correct_with_cublaslt(trace_scaled_dot(function, lhs_type, E4M3), device), "product")
    assert (gemm.lhs.dtype.bits, gemm.rhs.dtype.bits, gemm.result.dtype.bits, len(gemm.scales)) == (
        8,
        8,
        16,
        2,
    )


def test_two_e5m2_operands_are_widened_first(device):
    (gemm,) = get_thunks(
        assert_correct_with_cublaslt(trace_scaled_dot(multiply_dequantized, E5M2, E5M2), device), "product"
    )
    assert gemm.lhs.dtype.bits == 16


@pytest.mark.parametrize(
    ("dtype", "result", "target", "family"),
    [
        (E4M3, "bfloat16", "sm_90", "cublaslt"),
        (E4M3, "bfloat16", "sm_80", "matrix-f16"),
        ("int8", "int32", "sm_90", "cublaslt"),
        ("uint8", "int32", "sm_90", "matrix-u8"),
    ],
)
def test_the_model_sends_large_8_bit_dots_to_the_library_where_it_takes_them(dtype, result, target, family):
    hlo = einsum("mk,nk->mn", dtype, result, m=4096, n=4096, k=4096)
    assert family in compile_module(parse_hlo(hlo), Target(target)).kernel_families


def test_the_model_keeps_a_dot_whose_fused_conversion_saves_more_than_the_emitter_loses():
    specs = jax.ShapeDtypeStruct((16, 8192), jnp.bfloat16), jax.ShapeDtypeStruct((8192, 8192), np.int8)
    assert not compile_h100_gemm_thunks(trace_hlo(lambda x, w: x @ w.astype(jnp.bfloat16), *specs))


def test_a_dot_falls_back_to_the_emitter_without_cublaslt():
    hlo = einsum("mk,kn->mn", "bfloat16", m=4096, n=4096, k=4096)
    executable = compile_module(parse_hlo(hlo), Target("sm_90"), CompileOptions(disabled_families=("cublaslt",)))
    assert executable.kernel_families == ("matrix-bf16",)


def test_a_loop_of_small_dots_keeps_them_in_a_kernel_and_one_of_large_dots_does_not():
    def apply_layers(x, stacked):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stacked)[0]

    assert not compile_h100_gemm_thunks(trace_with_shapes(apply_layers, "bfloat16", (64, 256), (24, 256, 256)))
    assert compile_h100_gemm_thunks(trace_with_shapes(apply_layers, "bfloat16", (4096, 4096), (24, 4096, 4096)))
