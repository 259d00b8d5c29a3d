"""Compares the results of a run with the reference evaluator's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from thunkd_proto.dtypes import BY_NUMPY
from thunkd_server.hlo.evaluator import evaluate_module
from thunkd_server.hlo.ir import Instruction, Module

# Relative tolerance for reassociation and FMA, keyed by the bit width of the module's narrowest float type.
_TOLERANCES = {8: 0.25, 16: 5e-2, 32: 1e-4, 64: 1e-9}
_TF32_TOLERANCE = 3e-3


@dataclass(frozen=True)
class ComparisonResult:
    tolerance: float
    errors: list[float]  # per result: maximum absolute error divided by maximum magnitude
    mismatches: list[str]


def compare_with_evaluator(
    module: Module,
    arrays: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
    on_gpu: bool,
    tolerance: float | None = None,
) -> ComparisonResult:
    """Compares `results` with `module` evaluated on `arrays`. Integers, NaNs and infinities must match exactly."""
    if tolerance is None:
        instructions = (inst for computation in module.get_computations() for inst in computation.get_instructions())
        tolerance = get_default_tolerance(instructions, on_gpu)
    errors, mismatches = [], []
    for result_index, (actual, expected) in enumerate(zip(results, evaluate_module(module, list(arrays)), strict=True)):
        differences = _compute_relative_errors(actual, expected)
        errors.append(float(differences.max(initial=0)))
        if errors[-1] > tolerance:
            index = np.unravel_index(differences.argmax(), differences.shape)
            mismatches.append(
                f"result {result_index} differs in {np.count_nonzero(differences > tolerance)} "
                f"of {actual.size} elements; "
                f"at {list(map(int, index))} it is {actual[index]}, and the evaluator gives {expected[index]}"
            )
    return ComparisonResult(tolerance, errors, mismatches)


def _compute_relative_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    dtype = BY_NUMPY[expected.dtype]
    if not (dtype.is_float or dtype.is_complex):
        return np.where(actual == expected, 0, np.inf)
    wide_type = np.complex128 if dtype.is_complex else np.float64
    with np.errstate(all="ignore"):
        actual, expected = actual.astype(wide_type), expected.astype(wide_type)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1.0
        differences = np.nan_to_num(np.abs(actual - expected) / scale, nan=np.inf, posinf=np.inf)
    return np.where((actual == expected) | (np.isnan(actual) & np.isnan(expected)), 0, differences)


def get_default_tolerance(instructions: Iterable[Instruction], on_gpu: bool) -> float:
    tolerance = _TOLERANCES[64]
    for instruction in instructions:
        dtype = instruction.shape.dtype.component
        if dtype.is_float:
            tolerance = max(tolerance, _TOLERANCES[dtype.bits])
        if on_gpu and dtype.bits == 32 and instruction.attrs.get("precision") == "default":
            tolerance = max(tolerance, _TF32_TOLERANCE)
    return tolerance
