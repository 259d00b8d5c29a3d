"""Rewrites the HLO operations cholesky, triangular-solve and fft as library calls."""

import json
import math

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.custom_call_rewriter.matrix_ops import (
    build_matrix_indices,
    conjugate,
    fill_invalid_with_nan,
    matrix_transpose,
)
from thunkd_server.compiler.passes.custom_call_rewriter.solvers import SolverCallBuilder
from thunkd_server.compiler.passes.op_builder import HloOp, build_op, concatenate, full, get_operands, where
from thunkd_server.executable.solver_call import LAPACK_TYPES
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape

_TRANSPOSE_CODES = {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}
_FFT_WORKSPACE_BYTES = 1 << 12


def _upcast_operands(instruction: Instruction) -> list[HloOp]:
    return [x if x.dtype in LAPACK_TYPES else x.astype(DType.F32) for x in get_operands(instruction)]


def expand_cholesky(instruction: Instruction, on_gpu: bool) -> HloOp:
    """The other triangle is zero. A matrix that is not positive definite gives NaN throughout."""
    (a,), lower = _upcast_operands(instruction), instruction.attrs["lower"]
    builder = SolverCallBuilder(a, on_gpu)
    if on_gpu and lower:  # cuSOLVER is quicker on the lower triangle
        factor, info = builder.cholesky(a, lower)
    else:  # factoring the transpose needs no data movement
        transposed, info = builder.cholesky(matrix_transpose(a), not lower)
        factor = matrix_transpose(transposed)
    rows, columns = build_matrix_indices(a.dims)
    triangle = where(rows >= columns if lower else rows <= columns, factor, 0)
    return fill_invalid_with_nan(info.eq(0), triangle).astype(instruction.shape.dtype)


def expand_triangular_solve(instruction: Instruction, on_gpu: bool) -> HloOp:
    (a, b), attrs = _upcast_operands(instruction), instruction.attrs
    options = attrs["left_side"], attrs["lower"], _TRANSPOSE_CODES[attrs["transpose_a"]], attrs["unit_diagonal"]
    return SolverCallBuilder(a, on_gpu).triangular_solve(a, b, *options).astype(instruction.shape.dtype)


def expand_fft(instruction: Instruction, on_gpu: bool) -> HloOp:
    """The library call is unnormalized, so that the scaling can fuse into the users of the result."""
    x, shape = HloOp(instruction.operands[0]), instruction.shape
    fft_type, lengths = instruction.attrs["fft_type"], instruction.attrs["fft_length"]
    if not x.shape.size or not shape.size:
        return full(0, shape.dtype, shape.dims)
    if lengths[-1] == 1 and fft_type == "RFFT":
        return _build_fft_call(x.astype(shape.dtype), shape, "FFT", lengths, on_gpu)
    if lengths[-1] == 1 and fft_type == "IRFFT":
        result = build_op("real", _build_fft_call(x, x.shape, "IFFT", lengths, on_gpu))
    else:
        result = _build_fft_call(x, shape, fft_type, lengths, on_gpu)
    if fft_type in ("FFT", "RFFT"):
        return result
    scale = 1 / math.prod(lengths)
    return (
        build_op("complex", build_op("real", result) * scale, build_op("imag", result) * scale)
        if fft_type == "IFFT"
        else result * scale
    )


def _build_fft_call(x: HloOp, shape: Shape, fft_type: str, lengths: tuple[int, ...], on_gpu: bool) -> HloOp:
    transformed_dims = [dim for dim in range(-len(lengths), 0) if lengths[dim] > 1]
    if not transformed_dims:
        return x
    batch_size = math.prod(shape.dims[: -len(lengths)])
    x = x.reshape((batch_size, *(x.dims[dim] for dim in transformed_dims)))
    result_shapes = [shape.with_dims((batch_size, *(shape.dims[dim] for dim in transformed_dims)))]
    in_place: tuple[tuple[int, int], ...] = ()
    if fft_type == "IRFFT" and on_gpu:  # cuFFT overwrites this input
        x, in_place = _enforce_hermitian_symmetry(x, lengths[-1]), ((1, 0),)
        result_shapes.append(x.shape)
    call = build_op(
        "library-call",
        x,
        shape=Shape.make_tuple(result_shapes),
        routine="fft",
        settings=json.dumps({"kind": fft_type}),
        workspace_bytes=max(x.shape.nbytes, shape.nbytes) + _FFT_WORKSPACE_BYTES if on_gpu else 0,
        in_place=in_place,
    )
    return call.unpack_tuple()[0].reshape(shape.dims)


def _enforce_hermitian_symmetry(x: HloOp, length: int) -> HloOp:
    """Drops the non-Hermitian component of the half spectrum `x`: NumPy ignores it, but cuFFT's result is undefined."""
    last_dim = x.rank - 1

    def symmetrize_plane(frequency: int) -> HloOp:
        plane = mirror = x.slice_dim(last_dim, frequency, frequency + 1)
        for dim in range(1, last_dim):
            mirror = concatenate(
                [mirror.slice_dim(dim, 0, 1), mirror.slice_dim(dim, 1, x.dims[dim]).reverse([dim])], dim
            )
        if last_dim == 1:
            return build_op("real", plane).astype(x.dtype)
        total = plane + conjugate(mirror)
        return build_op("complex", build_op("real", total) * 0.5, build_op("imag", total) * 0.5)

    nyquist_planes = [symmetrize_plane(length // 2)] if length % 2 == 0 else []
    return concatenate([symmetrize_plane(0), x.slice_dim(last_dim, 1, (length + 1) // 2), *nyquist_planes], last_dim)
