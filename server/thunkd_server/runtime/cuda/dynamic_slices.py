"""Addresses that are computed on the device, and the launches of the windows.ptx kernels that resolve them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from thunkd.errors import UnsupportedError
from thunkd_server.executable.executable import ALIGNMENT
from thunkd_server.executable.thunks import BufferSlice, DynamicOffset, Thunk
from thunkd_server.runtime.cuda.commands import LaunchCommand
from thunkd_server.runtime.cuda.kernels import KernelCache

# The layout of fill_tables' plan.
_MAX_TABLES, _TABLE_WORDS = 4, 6
_MAX_TERMS, _TERM_WORDS = 32, 5

_COPY_THREADS = 256
_MAX_COPY_BLOCKS = 4096


@dataclass(frozen=True)
class DynamicAddress:
    """The start of `span` plus the sum of `offsets`. The addressed bytes always lie within `span`."""

    span: BufferSlice
    offsets: tuple[DynamicOffset, ...] = ()
    batch_stride: int = 0  # the bytes from one matrix of a batch to the next

    @property
    def alignment(self) -> int:
        return math.gcd(
            ALIGNMENT, self.span.offset, self.batch_stride, *(offset.byte_stride for offset in self.offsets)
        )


def create_pointer_array_launch(
    kernels: KernelCache, thunk: Thunk, tables: Sequence[BufferSlice], addresses: Sequence[DynamicAddress]
) -> LaunchCommand:
    """Fills each of `tables` with its entry of `addresses`, advancing by `batch_stride` per element."""
    headers: list[BufferSlice | int] = []
    terms: list[BufferSlice | int] = []
    for table, address in zip(tables, addresses, strict=True):
        start = 8 * (_MAX_TABLES * _TABLE_WORDS + len(terms))
        for offset in address.offsets:
            sign_bit = 1 << offset.dtype.bits - 1 if offset.dtype.is_signed else 0
            terms += [offset.index, offset.dtype.itemsize, sign_bit, offset.limit, offset.byte_stride]
        end = 8 * (_MAX_TABLES * _TABLE_WORDS + len(terms))
        headers += [table, table.size // 8, address.span, address.batch_stride, start, end]
    if len(terms) > _MAX_TERMS * _TERM_WORDS:
        raise UnsupportedError(f"a dynamic slice has more than {_MAX_TERMS} offsets")
    plan = _pad_with_zeros(headers, _MAX_TABLES * _TABLE_WORDS) + _pad_with_zeros(terms, _MAX_TERMS * _TERM_WORDS)
    indices = tuple(offset.index for address in addresses for offset in address.offsets)
    function = kernels.get_helper("windows.ptx", "fill_tables")
    threads = min(tables[0].size // 8, _COPY_THREADS)
    return LaunchCommand(thunk, indices, tuple(tables), function, plan, blocks=len(tables), threads=threads)


def _pad_with_zeros(words: list[BufferSlice | int], length: int) -> list[BufferSlice | int]:
    return words + [0] * (length - len(words))


def create_slice_copy_launch(
    kernels: KernelCache,
    thunk: Thunk,
    table: BufferSlice,
    address: DynamicAddress,
    staging: BufferSlice,
    *,
    write_back: bool,
) -> LaunchCommand:
    """Copies the slice at `address`, whose pointer is in `table`, to `staging`, or the reverse if `write_back`."""
    access_bytes = next(
        access_bytes for access_bytes in (16, 4, 1) if math.gcd(address.alignment, staging.size) % access_bytes == 0
    )
    threads = min(staging.size // access_bytes, _COPY_THREADS)
    blocks = min(math.ceil(staging.size / (access_bytes * threads)), _MAX_COPY_BLOCKS)
    source, destination = (staging, address.span) if write_back else (address.span, staging)
    function = kernels.get_helper("windows.ptx", "copy_window")
    arguments: list[BufferSlice | int] = [table, staging, staging.size, access_bytes, int(write_back)]
    return LaunchCommand(thunk, (table, source), (destination,), function, arguments, blocks, threads)
