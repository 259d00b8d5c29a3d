"""Registered FFI handlers and PTX kernels as GPU custom call handlers."""

import ctypes
import json
import re
from collections.abc import Sequence

from cuda.bindings import driver

from thunkd.errors import ExecutionError, InvalidArgumentError
from thunkd_server.executable.executable import KernelBinary
from thunkd_server.executable.thunks import ArrayType, CustomCallThunk
from thunkd_server.runtime.cuda import kernels
from thunkd_server.runtime.cuda.api import DriverError, call_driver
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.custom_calls import CustomCallHandler
from thunkd_server.runtime.ffi import manifest
from thunkd_server.runtime.ffi.api import ExecutionContext
from thunkd_server.runtime.ffi.handlers import HandlerCall, LoadedHandler

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_64_BIT_PARAMETER = re.compile(r"\s*\.param\s+\.[usb]64\s[^\[]*")


class _GpuExecutionContext(ExecutionContext):
    """Scratch allocation cannot be captured in a graph, so a handler that allocates falls back to the stream."""

    def allocate(self, size: int) -> int:
        address = call_driver(driver.cuMemAllocAsync, size, self.stream)
        call_driver(driver.cuMemsetD8Async, address, 0, size, self.stream)
        return int(address)

    def free(self, address: int) -> None:
        call_driver(driver.cuMemFreeAsync, address, self.stream)


class FfiCallHandler(CustomCallHandler):
    def __init__(self, handler: LoadedHandler, fills_results: bool, gpu: CudaContext, thunk: CustomCallThunk) -> None:
        self.capturable, self.fills_results = handler.is_capturable, fills_results
        self._name = thunk.routine
        self._context = _GpuExecutionContext(gpu.ordinal)
        self._call = HandlerCall(handler, thunk, self._context)

    def enqueue(self, stream: int, operands: Sequence[int], results: Sequence[int], workspace: int) -> None:
        self._context.stream = stream
        try:
            self._call([*operands, *results])
        except ExecutionError as error:
            raise ExecutionError(f"{self._name} failed: {error}") from error


class PtxKernel:
    """A kernel of the manifest, with its parameters checked against its signature."""

    def __init__(self, entry: manifest.PtxKernelEntry) -> None:
        self.entry = entry
        try:
            self._ptx = entry.ptx.read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InvalidArgumentError(f"cannot read {entry.ptx}: {error}") from error
        match_result = re.search(rf"\.entry\s+{re.escape(entry.entry)}\s*\(([^)]*)\)", _COMMENT.sub("", self._ptx))
        if not match_result:
            raise InvalidArgumentError(f"{entry.ptx} has no entry {entry.entry}")
        signature, parameters = entry.signature, match_result[1].split(",")
        expected_count = len(signature.operands) + len(signature.results) + len(signature.get_size_names())
        if len(parameters) != expected_count or not all(map(_64_BIT_PARAMETER.fullmatch, parameters)):
            raise InvalidArgumentError(
                f"{entry.entry} in {entry.ptx} must take {expected_count} 64-bit parameters for {signature}: "
                "the address of each array, then each named size"
            )

    def load(self, gpu: CudaContext) -> kernels.LoadedKernel:
        try:
            kernel = kernels.LoadedKernel(gpu, KernelBinary(self.entry.entry, b"", self._ptx))
        except DriverError as error:
            raise ExecutionError(f"the driver rejected the PTX of {self.entry.entry}: {error}") from error
        gpu.cleanup.callback(kernel.unload)
        kernel.set_max_shared_memory(self.entry.shared_bytes)
        return kernel


class PtxCallHandler(CustomCallHandler):
    capturable = True

    def __init__(self, kernel: PtxKernel, gpu: CudaContext, thunk: CustomCallThunk) -> None:
        entry, operand_count = kernel.entry, len(thunk.operands)
        self.fills_results = entry.fills_results
        # A bundle may have been built for another signature, so it is checked again.
        arrays = zip((*thunk.operands, *thunk.results), json.loads(thunk.settings)["dims"], strict=True)
        types = [ArrayType(array.type.dtype, tuple(dims)) for array, dims in arrays]
        sizes = entry.signature.bind_sizes(types[:operand_count], types[operand_count:])
        self._grid = (*entry.compute_grid(sizes), 1, 1)[:3]
        self._block = (*entry.block, 1, 1)[:3]
        self._shared_bytes = entry.shared_bytes
        self._function = gpu.get_resource(kernel.load).function
        argument_count = len(types) + len(sizes)
        self._argument_values = (ctypes.c_uint64 * argument_count)(*[0] * len(types), *sizes.values())
        self._pointers = (ctypes.c_uint64 * argument_count)(
            *(ctypes.addressof(self._argument_values) + 8 * i for i in range(argument_count))
        )

    def enqueue(self, stream: int, operands: Sequence[int], results: Sequence[int], workspace: int) -> None:
        if 0 not in self._grid:
            self._argument_values[: len(operands) + len(results)] = [*operands, *results]
            launch_dims = (*self._grid, *self._block, self._shared_bytes)
            call_driver(
                driver.cuLaunchKernel, self._function, *launch_dims, stream, ctypes.addressof(self._pointers), 0
            )
