"""Seeded random dots, convolutions and attention, on the simulator and on hosts of each vector width."""

import dataclasses
import random

import pytest

from tests.gemm import attention
from tests.gemm.programs import convolution, einsum
from tests.support.run import (
    assert_executable_matches,
    assert_matches_evaluator,
    get_device,
    make_random_arguments,
    parse_hlo,
)
from thunkd_server.compiler.compile import compile_module
from thunkd_server.executable.target import Target
from thunkd_server.hlo.evaluator import evaluate_module

SEEDS = range(6)
_SIZES = (2, 3, 7, 8, 16, 20, 33, 48, 64, 100, 130, 272)


def shuffle_letters(rng, letters):
    return "".join(rng.sample(letters, len(letters)))


def random_dot(rng):
    sizes = {letter: rng.choice(_SIZES) for letter in "mnk"} | {letter: rng.choice((1, 1, 2, 5)) for letter in "bl"}
    subscripts = f"{shuffle_letters(rng, 'bmkl')},{shuffle_letters(rng, 'bnkl')}->bmn"
    return einsum(subscripts, rng.choice(["float32", "float64", "bfloat16", "int16"]), precision="highest", **sizes)


def random_convolution(rng):
    groups, channels = rng.choice((1, 1, 1, 2)), rng.choice((1, 3, 8, 16, 20))
    image = {"N": rng.choice((1, 3)), "C": groups * channels, "H": rng.randint(6, 17), "W": rng.choice((7, 16, 19))}
    weights = {"I": channels, "O": groups * rng.choice((1, 5, 16, 40)), "H": rng.randint(1, 3), "W": rng.randint(1, 3)}
    layout = (shuffle_letters(rng, "NCHW"), shuffle_letters(rng, "IOHW"), shuffle_letters(rng, "NCHW"))
    return convolution(
        *(tuple(sizes[letter] for letter in order) for sizes, order in zip((image, weights), layout, strict=False)),
        layout,
        rng.choice(["float32", "bfloat16"]),
        gradient=rng.choice((None, 0, 1)),
        strides=(rng.randint(1, 2), rng.randint(1, 3)),
        padding=[(rng.randint(-1, 2), rng.randint(0, 2)) for _ in "HW"],
        rhs_dilation=(1, rng.randint(1, 2)),
        feature_group_count=groups,
        precision="highest",
    )


def random_attention(rng):
    attend = rng.choice(
        [
            attention.attend_unmasked,
            attention.attend_causal,
            attention.attend_sliding_window,
            attention.attend_with_dropout,
        ]
    )
    return attention.trace_gradient(
        attend, "bfloat16", rng.randint(16, 200), rng.choice((4, 16, 24, 64)), rng.randint(1, 2)
    )


def get_host_target_without(*prefixes):
    target = get_device("host").target
    features = tuple(feature for feature in target.features if not feature.startswith(prefixes))
    return dataclasses.replace(target, cpu="x86-64" if "x86" in target.triple else target.cpu, features=features)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("draw", [random_dot, random_convolution])
def test_random_dots_and_convolutions(device, draw, seed):
    assert_matches_evaluator(draw(random.Random(seed)), device=device)


@pytest.mark.parametrize(
    "missing", [("avx512", "avx10"), ("avx", "fma", "f16c", "vaes", "vpclmul")], ids=["256", "128"]
)
@pytest.mark.parametrize("draw", [random_dot, random_convolution, random_attention])
def test_narrower_vectors(draw, missing):
    hlo = draw(random.Random(1))
    arrays = make_random_arguments(parse_hlo(hlo))
    assert_executable_matches(
        compile_module(parse_hlo(hlo), get_host_target_without(*missing)),
        arrays,
        evaluate_module(parse_hlo(hlo), arrays),
    )


def test_compiles_for_arm():
    target = Target("host", "aarch64-unknown-linux-gnu", "neoverse-n1", ("neon",))
    executable = compile_module(parse_hlo(random_attention(random.Random(1))), target)
    assert all(code.binary.startswith(b"\x7fELF") for code in executable.code)
