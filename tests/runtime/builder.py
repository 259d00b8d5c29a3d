"""Executables built by hand, with small PTX kernels on 32-bit integers."""

import functools
import math

import numpy as np
from cuda.bindings import nvjitlink

from thunkd_proto.dtypes import BY_NUMPY, DType
from thunkd_server.executable.executable import Allocation, EntryBuffer, Executable, KernelBinary
from thunkd_server.executable.target import Target
from thunkd_server.executable.thunks import (
    ArrayType,
    BufferSlice,
    CommandBufferThunk,
    KernelThunk,
    MatrixLayout,
    SequenceThunk,
    WhileThunk,
)

# Each thread has element i of the inputs in %a and %b, and stores through %out, or %element for element i.
KERNEL_BODIES = {
    "add": "add.s32 %a, %a, %b; st.global.u32 [%element], %a;",
    "multiply": "mul.lo.s32 %a, %a, %b; st.global.u32 [%element], %a;",
    "less": "setp.lt.s32 %p, %a, %b; selp.u32 %a, 1, 0, %p; st.global.u8 [%out], %a;",
    "count_blocks": "mov.u32 %a, %nctaid.x; setp.eq.u32 %p, %i, 0; @%p st.global.u32 [%out], %a;",
    "through_shared": """
        mov.u32 %thread, tile; mad.lo.u32 %thread, %i, 4, %thread; st.shared.u32 [%thread+60000], %a;
        ld.shared.u32 %b, [%thread+60000]; st.global.u32 [%element], %b;""",
    "wild_store": "mov.u64 %out, 8; st.global.u32 [%out], %a;",
}
PTX_TEMPLATE = """
.version 7.0
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 tile[];
.visible .entry {name}(.param .u64 first, .param .u64 second, .param .u64 output)
{{
    .reg .pred %p;
    .reg .b32 %a, %b, %i, %thread;
    .reg .b64 %in, %out, %element;
    mov.u32 %i, %tid.x;
    mov.u32 %a, %ctaid.x;
    mov.u32 %b, %ntid.x;
    ld.param.u64 %in, [first];
    mad.wide.u32 %in, %i, 4, %in;
    mad.lo.u32 %thread, %a, %b, %i;
    ld.global.u32 %a, [%in];
    ld.param.u64 %in, [second];
    mad.wide.u32 %in, %i, 4, %in;
    ld.global.u32 %b, [%in];
    mov.u32 %i, %thread;
    ld.param.u64 %out, [output];
    mad.wide.u32 %element, %i, 4, %out;
    {body}
    ret;
}}
"""


def assemble_ptx(ptx, target):
    linker = nvjitlink.create(1, [f"-arch={target}"])
    nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx), "kernel")
    nvjitlink.complete(linker)
    cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
    nvjitlink.get_linked_cubin(linker, cubin)
    nvjitlink.destroy(linker)
    return bytes(cubin)


@functools.cache
def get_kernel_binary(name, target):
    ptx = PTX_TEMPLATE.format(name=name, body=KERNEL_BODIES[name])
    return KernelBinary(name, assemble_ptx(ptx, target), ptx)


def make_sequence(*thunks):
    return SequenceThunk(thunks)


def make_kernel(name, first, second, output, **settings):
    settings = {"blocks": 1, "threads": first.size // 4} | settings
    return KernelThunk(name, (first, second), (output,), label=name, **settings)


def make_counted_loop(trip_count, *body):
    return WhileThunk(make_sequence(), None, make_sequence(*body), trip_count)


def get_subslice(buffer, offset, size):
    return BufferSlice(buffer.allocation, buffer.offset + offset, size)


def make_dense_matrix(buffer, dtype, rows, columns):
    return MatrixLayout(buffer, dtype, rows * columns, columns, 1)


class ExecutableBuilder:
    def __init__(self, target=None):
        self.target = target or Target("sm_90")
        self.arrays = []
        self._allocations, self._arguments, self._results = [], [], []

    def _allocate(self, kind, size, data=b""):
        self._allocations.append(Allocation(kind, size, data))
        return BufferSlice(len(self._allocations) - 1, 0, size)

    def add_argument(self, array, dtype=np.int32, donated=False, returned=False):
        array = np.asarray(array, dtype)
        buffer = self._allocate("argument", array.nbytes)
        array_type = ArrayType(BY_NUMPY[array.dtype], array.shape)
        self.arrays.append(array)
        self._arguments.append(EntryBuffer(array_type, buffer.allocation, donated or returned))
        if returned:
            self._results.append(EntryBuffer(array_type, buffer.allocation))
        return buffer

    def add_output(self, *dims, dtype=DType.S32):
        buffer = self._allocate("output", math.prod(dims) * dtype.itemsize)
        self._results.append(EntryBuffer(ArrayType(dtype, dims), buffer.allocation))
        return buffer

    def add_constant(self, array, dtype=np.int32):
        data = np.asarray(array, dtype).tobytes()
        return self._allocate("constant", len(data), data)

    def add_temp(self, size):
        return self._allocate("scratch", size)

    def add_dynamic_slice(self, size):
        return self._allocate("window", size)

    def finish(self, *thunks, graph=True):
        root = make_sequence(CommandBufferThunk(make_sequence(*thunks))) if graph else make_sequence(*thunks)
        names = sorted({thunk.kernel for thunk in root.walk() if isinstance(thunk, KernelThunk)})
        binaries = tuple(get_kernel_binary(name, self.target.name) for name in names)
        return Executable(self.target, *map(tuple, (self._arguments, self._results, self._allocations)), root, binaries)
