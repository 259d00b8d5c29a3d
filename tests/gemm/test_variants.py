import functools

import pytest

from tests.gemm import attention
from tests.gemm.programs import einsum, get_kernel_variants
from tests.gemm.variants import CASES
from tests.support.run import assert_executable_matches, assert_matches_evaluator, make_random_arguments, parse_hlo
from tests.support.selectors import compile_each_candidate
from thunkd_server.compiler.compile import compile_module
from thunkd_server.executable.target import DEVICE_DESCRIPTIONS, CompileOptions, Target
from thunkd_server.hlo.evaluator import evaluate_module

TF32_TOLERANCE = 4 * 2**-11
WITHOUT_LIBRARIES = CompileOptions(disabled_families=("cublaslt", "cudnn"))


@functools.cache
def verify_and_get_variants(build, uses_tf32):
    tolerance = TF32_TOLERANCE if uses_tf32 else None
    return get_kernel_variants(
        assert_matches_evaluator(build(), device="sim", tolerance=tolerance, options=WITHOUT_LIBRARIES)
    )


@pytest.mark.parametrize("variant", CASES)
def test_each_variant_agrees_with_the_evaluator(variant):
    assert variant in verify_and_get_variants(CASES[variant], "tf32" in variant)


@pytest.mark.parametrize(
    "build",
    [CASES["matrix-f16"], CASES["matrix-fma-split"], CASES["attention-f16-online"]],
    ids=["tensor cores", "split", "attention"],
)
@pytest.mark.parametrize("device", ["sim"])
def test_each_candidate_agrees_with_the_evaluator(build, device):
    arrays = make_random_arguments(parse_hlo(hlo := build()))
    expected, executables = (
        evaluate_module(parse_hlo(hlo), arrays),
        compile_each_candidate(hlo, device, WITHOUT_LIBRARIES),
    )
    assert len(executables) >= 4
    for executable in executables:
        assert_executable_matches(executable, arrays, expected, device)


@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "km,nk->mn"])
def test_tf32_in_both_directions(subscripts):
    assert verify_and_get_variants(functools.partial(einsum, subscripts, m=260, n=250, k=264), True) == {"matrix-tf32"}


def test_highest_precision_keeps_every_bit():
    assert verify_and_get_variants(
        functools.partial(einsum, "mk,kn->mn", precision="highest", m=260, n=250, k=264), False
    ) == {"matrix-fma"}


@pytest.mark.parametrize("name", ["sm_80", "sm_86", "sm_120"])
def test_kernels_fit_other_gpus(name):
    modules = [CASES["matrix-tf32"](), attention.trace_gradient(attention.attend_causal, "bfloat16", 256, 64)]
    for executable in (compile_module(parse_hlo(hlo), Target(name), WITHOUT_LIBRARIES) for hlo in modules):
        kernels = [thunk for thunk in executable.thunks.walk() if thunk.kind == "kernel"]
        assert max(kernel.shared_bytes for kernel in kernels) <= DEVICE_DESCRIPTIONS[name].shared_bytes_per_block
        assert not any(code.spilled_bytes for code in executable.code)
