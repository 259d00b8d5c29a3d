"""The custom calls that ordinary JAX code lowers to."""

import re
from collections.abc import Sequence

import numpy as np

from thunkd.errors import UnsupportedError
from thunkd_server.hlo import backend_config
from thunkd_server.hlo.evaluation import solvers
from thunkd_server.hlo.evaluation.reductions import argsort, top_k
from thunkd_server.hlo.evaluation.rng_bit_generator import threefry
from thunkd_server.hlo.evaluation.values import CallingEvaluationRule, ComputationCallable, LiteralValue
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape

_ANNOTATION = re.compile(
    r"Sharding|SPMD(FullToShard|ShardToFull)Shape|LayoutConstraint|annotate_device_placement|MoveTo(Host|Device)"
    r"|xla\.sdy\.(FuncResultSharding|GlobalToLocalShape|LocalToGlobalShape|PropagationBarrier)"
)
_GAMMA = re.compile(r"(?:cpu|cu)_(lgamma|digamma)_ffi")
_SOLVER = re.compile(r"(?:lapack_[sdcz]|cusolver_|cusparse_|cuhybrid_|cu_|(?=[A-Z]|tridiagonal))(\w+?)(?:_ffi)?")

# XLA's own names, which TensorFlow and PyTorch/XLA use.
_XLA_SOLVERS = {"Qr": "geqrf", "ProductOfElementaryHouseholderReflectors": "orgqr", "Eigh": "syevd"}


def _evaluate_approx_top_k(
    instruction: Instruction, comparator: ComputationCallable, arrays: Sequence[np.ndarray]
) -> list[np.ndarray]:
    dimension = backend_config.parse_config(instruction.attrs["backend_config"])["reduction_dim"]
    k = instruction.shape.elements[0].dims[dimension]
    order = argsort(comparator, arrays, dimension).take(range(k), dimension)
    return [np.take_along_axis(array, order, dimension) for array in arrays]


def _evaluate_gamma(name: str, x: np.ndarray) -> np.ndarray:
    from scipy import special  # lazy, since the import takes longer than most compiles

    x64 = x.astype(np.float64)
    if name == "lgamma":
        return np.where(np.isinf(x64), np.inf, special.gammaln(x64)).astype(x.dtype)
    fraction = x64 - np.rint(x64)  # SciPy's own reflection loses digits just right of a pole
    reflected = special.digamma(1 - x64) - np.pi / np.tan(np.pi * fraction)
    return np.where((x64 < 0) & (fraction != 0), reflected, special.digamma(x64)).astype(x.dtype)


def _evaluate_custom_call(
    instruction: Instruction, callees: Sequence[ComputationCallable], *operands: LiteralValue
) -> LiteralValue:
    target, shape = instruction.attrs["target"], instruction.shape
    if _ANNOTATION.fullmatch(target):
        # On one device an annotation passes its operands through.
        shapes = [operand.shape for operand in instruction.operands]
        if shapes == [shape]:
            return operands[0]
        if Shape.make_tuple(shapes) == shape:
            return operands
    elif target == "AllocateBuffer":
        return [np.zeros(leaf.dims, leaf.dtype.numpy) for _, leaf in shape.iter_leaves()]
    elif target == "TopK":
        return top_k(operands[0], shape.elements[0].dims[-1], largest=True)
    elif target == "ApproxTopK":
        return _evaluate_approx_top_k(instruction, callees[0], operands[: len(operands) // 2])
    elif target == "cu_threefry2x32_ffi":
        return threefry(*operands)
    elif match := _GAMMA.fullmatch(target):
        return _evaluate_gamma(match[1], operands[0])
    elif target in _XLA_SOLVERS:
        lower = instruction.attrs["backend_config"].startswith(b"1")  # Eigh's is "lower,sort,iterations,tolerance"
        return solvers.evaluate_solver(_XLA_SOLVERS[target], {"lower": lower}, shape, operands)
    elif (match := _SOLVER.fullmatch(target)) and match[1] in solvers.SOLVERS:
        return solvers.evaluate_solver(match[1], backend_config.parse_solver_config(instruction.attrs), shape, operands)
    raise UnsupportedError(f"{instruction.format_description()}: the evaluator cannot run the custom call {target!r}")


def _evaluate_library_call(
    instruction: Instruction, callees: Sequence[ComputationCallable], *operands: LiteralValue
) -> LiteralValue:
    if instruction.attrs["routine"] == "random-seed":
        return np.uint64(0)  # the reference must be deterministic
    raise UnsupportedError(f"the evaluator cannot run the routine {instruction.attrs['routine']!r}")


CALLING_RULES: dict[str, CallingEvaluationRule] = {
    "custom-call": _evaluate_custom_call,
    "library-call": _evaluate_library_call,
}
