"""Fourier transforms by cuFFT. Import this only when one is needed: nvmath is optional."""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack

from nvmath.bindings import cufft

from thunkd.errors import ExecutionError
from thunkd_proto.dtypes import DType
from thunkd_server.executable.thunks import CustomCallThunk
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.custom_calls import (
    CustomCallHandler,
    LibraryWorkspace,
    convert_library_errors,
    destroy_ignoring_errors,
)

_DATA_TYPES = {DType.F32: 0, DType.F64: 1, DType.C64: 4, DType.C128: 5}  # cudaDataType
_FORWARD, _INVERSE = -1, 1
_ERRORS = (cufft.cuFFTError,)


class FftPlan(CustomCallHandler):
    """An unnormalized FFT over all dimensions except the first."""

    capturable = True
    fills_results = True

    def __init__(self, gpu: CudaContext, thunk: CustomCallThunk) -> None:
        kind = json.loads(thunk.settings)["kind"]
        self._direction = _INVERSE if kind.startswith("I") else _FORWARD
        source, result = thunk.operands[0].type, thunk.results[0].type
        batch, *lengths = (result if kind == "IRFFT" else source).dims
        execution_type = source.dtype if source.dtype.is_complex else result.dtype
        # For each side: the dimensions as stored, the stride of an element, that of a transform, and the type.
        layouts = [(x.dims[1:], 1, math.prod(x.dims[1:]), _DATA_TYPES[x.dtype]) for x in (source, result)]
        with (
            ExitStack() as cleanup,
            convert_library_errors("cuFFT", f"the {kind} of {source.dtype}{list(source.dims)}", _ERRORS),
        ):
            self._plan = cufft.create()
            cleanup.callback(destroy_ignoring_errors, _ERRORS, cufft.destroy, self._plan)
            cufft.set_auto_allocation(self._plan, 0)
            problem = (len(lengths), lengths, *layouts[0], *layouts[1], batch, _DATA_TYPES[execution_type])
            self._workspace = LibraryWorkspace(thunk, cufft.xt_make_plan_many(self._plan, *problem))
            cleanup.callback(self._workspace.close)
            self._cleanup = cleanup.pop_all()

    def enqueue(self, stream: int, operands: Sequence[int], results: Sequence[int], workspace: int) -> None:
        try:
            cufft.set_stream(self._plan, stream)
            cufft.set_work_area(self._plan, self._workspace.address or workspace)
            cufft.xt_exec(self._plan, operands[0], results[0], self._direction)
        except _ERRORS as error:
            raise ExecutionError(f"cuFFT failed: {error}") from error

    def close(self) -> None:
        self._cleanup.close()
