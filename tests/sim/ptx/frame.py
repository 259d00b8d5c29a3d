"""Registers of a set of threads that execute together.

Instructions take no mask. A diverged subset of threads gets its own Frame, which fetches their elements of a register
on first use and merges their writes when they stop. Register values are immutable, so they can be shared.
"""

from functools import cached_property

import numpy as np

from tests.sim.errors import Fault
from tests.sim.ptx.types import get_mask_dtype, reinterpret


class Registers(dict):
    __slots__ = ("fetch",)

    def __missing__(self, key):
        value = self[key] = self.fetch(key)
        return value


def select_threads(value, selection):
    return value if len(value) == 1 else value[selection]


def _merge_values(values, size, selection, subset_values):
    merged = values.repeat(size) if len(values) == 1 else values.copy()
    merged[selection] = subset_values.view(merged.dtype)
    return merged


class Frame:
    def __init__(self, batch, threads, fetch):
        self.batch = batch
        self.threads = threads  # Ascending indices in the batch.
        self.size = len(threads)
        self.registers = Registers()
        self.registers.fetch = fetch
        self.taint = {}  # For each register that has any: a mask of the bits that come from unwritten memory.

    def subset(self, selection):
        """Returns a Frame for the threads at the indices `selection` of this one."""
        registers = self.registers
        subframe = Frame(self.batch, self.threads[selection], lambda key: select_threads(registers[key], selection))
        for key, bits in self.taint.items():
            subframe.set_taint(key, select_threads(bits, selection))
        return subframe

    def merge(self, subframe, selection, keys):
        """Copies the registers `keys` back from `subframe`, whose threads are at the indices `selection`."""
        registers = self.registers
        for key in keys:
            value = subframe.registers.get(key)
            if value is None:
                continue
            registers[key] = _merge_values(registers[key], self.size, selection, value)
            if key in self.taint or key in subframe.taint:
                parent_taint, subframe_taint = self.get_taint(key, value.dtype), subframe.get_taint(key, value.dtype)
                self.set_taint(key, _merge_values(parent_taint, self.size, selection, subframe_taint))

    def execute_where(self, condition, instruction):
        (selection,) = condition.nonzero()
        subframe = self.subset(selection)
        instruction.execute(subframe)
        self.merge(subframe, selection, instruction.writes)

    def get(self, key, dtype):
        value = self.registers[key]
        return value if value.dtype is dtype else reinterpret(value, dtype)

    def get_per_thread(self, key, dtype):
        return self.each(self.get(key, dtype))

    def each(self, value):
        """Broadcasts `value` to one element for each thread."""
        return value if len(value) == self.size else value.repeat(self.size, axis=0)

    def get_taint(self, key, dtype):
        bits = self.taint.get(key)
        return np.zeros(1, get_mask_dtype(dtype)) if bits is None else reinterpret(bits, get_mask_dtype(dtype))

    def set_taint(self, key, bits):
        if bits is not None and np.count_nonzero(bits):
            self.taint[key] = bits
        else:
            self.taint.pop(key, None)

    def require_written(self, key, use):
        if key in self.taint:
            thread = self.describe(np.argmax(self.taint[key] != 0))
            raise Fault(f"unwritten memory decides {use} in {thread}")

    def describe(self, index):
        return self.batch.launch.describe(self.numbers[index])

    @cached_property
    def numbers(self):
        """Each thread's linear index in the launch."""
        return self.threads + self.batch.first_thread

    @cached_property
    def lanes(self):
        return self.threads & 31

    @cached_property
    def warps(self):
        return self.threads >> 5

    @cached_property
    def blocks(self):
        return self.threads // self.batch.launch.block_stride

    @cached_property
    def shared_bases(self):
        return self.blocks * self.batch.launch.shared_stride

    @cached_property
    def local_bases(self):
        return self.threads * self.batch.launch.program.local_stride

    @cached_property
    def positions(self):
        """For each thread of the batch, its index in this Frame, or -1."""
        positions = np.full(self.batch.size, -1)
        positions[self.threads] = np.arange(self.size)
        return positions

    @cached_property
    def lane_masks(self):
        """For each thread, the lanes of its warp that are in this Frame."""
        return pack_lane_masks(self.positions >= 0)[self.warps]

    @cached_property
    def has_full_warps(self):
        return self.size == self.batch.size or bool((self.lane_masks == 0xFFFFFFFF).all())


def pack_lane_masks(flags):
    """Packs one flag for each thread of a batch into one word for each warp."""
    return np.packbits(flags, bitorder="little").view(np.uint32)
