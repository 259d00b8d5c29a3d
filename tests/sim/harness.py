"""A thin layer over `cuda.bindings` for the simulator's own tests."""

import contextlib
import ctypes
from pathlib import Path

import numpy as np
import pytest

from tests import sim

simulator = sim.install()

from cuda.bindings import driver  # noqa: E402

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
PTX_HEADER = ".version 8.8\n.target sm_90\n.address_size 64\n"


class CudaError(Exception):
    def __init__(self, code):
        super().__init__(driver.cuGetErrorString(code)[1].decode())
        self.code = int(code)


class _CheckedDriver:
    """`cuda.MemAlloc(...)` calls cuMemAlloc, and returns its outputs or raises CudaError."""

    def __getattr__(self, name):
        def call(*arguments):
            code, *results = getattr(driver, f"cu{name}")(*arguments)
            if code:
                raise CudaError(code)
            return results[0] if len(results) == 1 else results

        return call


cuda = _CheckedDriver()


@contextlib.contextmanager
def assert_cuda_error(code):
    with pytest.raises(CudaError) as failure:
        yield
    assert failure.value.code == code, failure.value


def capture_graph(stream, enqueue, mode=driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL):
    cuda.StreamBeginCapture(stream, mode)
    try:
        enqueue()
    finally:
        code, graph = driver.cuStreamEndCapture(stream)
    if code:
        raise CudaError(code)
    return graph


class Buffer:
    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.nbytes = int(np.prod(shape)) * self.dtype.itemsize
        self.address = int(cuda.MemAlloc(self.nbytes))

    def get(self):
        values = np.empty(self.shape, self.dtype)
        cuda.MemcpyDtoH(values.ctypes.data, self.address, self.nbytes)
        return values


def upload_array(values):
    values = np.ascontiguousarray(values)
    buffer = Buffer(values.shape, values.dtype)
    cuda.MemcpyHtoD(buffer.address, values.ctypes.data, values.nbytes)
    return buffer


class KernelArguments:
    """kernelParams from Buffers, Python ints (32 bits) and NumPy scalars."""

    def __init__(self, values):
        values = [
            np.uint64(v.address) if isinstance(v, Buffer) else np.int32(v) if type(v) is int else v for v in values
        ]
        self.arrays = [np.array(value) for value in values]
        self.pointers = (ctypes.c_void_p * len(values))(*(array.ctypes.data for array in self.arrays))
        self.address = ctypes.addressof(self.pointers) if values else 0


def load_kernel(ptx, name):
    return cuda.ModuleGetFunction(cuda.ModuleLoadData(ptx.encode() + b"\0"), name.encode())


def load_fixture_kernel(file_name, name):
    return load_kernel((FIXTURE_DIRECTORY / file_name).read_text(), name)


def _to_dim3(extent):
    return (*np.atleast_1d(extent).tolist(), 1, 1)[:3]


def launch_kernel(function, grid, block, *values, shared=0, stream=0, cooperative=False):
    arguments = KernelArguments(values)
    launch_arguments = (function, *_to_dim3(grid), *_to_dim3(block), shared, stream, arguments.address)
    if cooperative:
        cuda.LaunchCooperativeKernel(*launch_arguments)
    else:
        cuda.LaunchKernel(*launch_arguments, 0)


def run_kernel(*arguments, **options):
    launch_kernel(*arguments, **options)
    cuda.CtxSynchronize()


def build_kernel(body, parameters=("a", "b"), declarations=""):
    """Wraps the PTX statements `body` in a kernel and loads it.

    %a, %b... hold the pointer parameters, %t the thread index in the block, %i the thread index in the grid, and %pa,
    %pb... the addresses of the thread's 4-byte element.
    """
    signature = ", ".join(f".param .u64 {name}" for name in parameters)
    prologue = "".join(
        f".reg .b64 %{name}, %p{name}; ld.param.u64 %{name}, [{name}]; mad.wide.u32 %p{name}, %i, 4, %{name};\n"
        for name in parameters
    )
    return load_kernel(
        f"""{PTX_HEADER}{declarations}
        .visible .entry test({signature}) {{
            .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<16>, %t, %i; .reg .b64 %d<8>;
            mov.u32 %t, %tid.x; mov.u32 %r0, %ctaid.x; mov.u32 %i, %ntid.x; mad.lo.u32 %i, %r0, %i, %t;
            {prologue}{body}
            ret;
        }}""",
        "test",
    )
