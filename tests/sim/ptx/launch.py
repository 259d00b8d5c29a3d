"""One execution of a kernel: its blocks run in batches, each as one set of arrays."""

import math
from functools import cached_property, lru_cache

import numpy as np

from tests.sim.errors import Fault, Result
from tests.sim.memory import MAX_ACCESS_BYTES, POISON_PATTERN, Region, round_up
from tests.sim.ptx.frame import Frame
from tests.sim.ptx.races import MAX_THREADS, HappensBefore, RaceDetector, next_timestamp
from tests.sim.ptx.scheduler import Scheduler
from tests.sim.ptx.types import S32, S64

_MAX_BATCH_THREADS = 8192
_POISON_VALUES = np.full(4, POISON_PATTERN, np.uint16)


class SectorCounter:
    """Counts the 32-byte sectors of device memory that a launch touches."""

    def __init__(self):
        self.requests = 0  # Summed over each warp's instructions: this shows coalescing.
        self._touched = []

    def add(self, frame, addresses):
        sectors = addresses >> 5
        self.requests += len(np.unique((sectors - sectors.min()) * frame.batch.size + frame.warps))
        self._touched.append(np.unique(sectors))

    def count_distinct(self):
        return len(np.unique(np.concatenate(self._touched))) if self._touched else 0


class Launch:
    def __init__(self, kernel, memory, random, set_conditional, count_sectors):
        """`kernel` has the program, grid, block, shared_bytes, parameters, cooperative and global_addresses."""
        program = self.program = kernel.program
        self.kernel = kernel
        self.memory = memory
        self.random = random
        self.set_conditional = set_conditional
        self.sectors = SectorCounter() if count_sectors else None
        self.block_threads = math.prod(kernel.block)
        self.block_stride = round_up(self.block_threads, 32)
        self.block_count = math.prod(kernel.grid)
        thread_count = self.block_count * self.block_stride
        if thread_count > MAX_THREADS:
            raise Fault(f"the simulator runs at most {MAX_THREADS} threads in a launch")
        self.published = {scope: np.zeros(thread_count, np.int64) for scope in program.fence_scopes}
        self.parameters = Region(0, len(kernel.parameters))
        self.parameters.write(0, np.frombuffer(kernel.parameters, np.uint8))
        self._detectors = {}

        dynamic_address = program.get_next_shared_address(program.dynamic_shared_alignment)
        ranges = [(0, 0), *program.shared_ranges, (dynamic_address, dynamic_address + kernel.shared_bytes)]
        self.shared_starts, self.shared_ends = zip(*ranges, strict=True)
        self.shared_stride = round_up(self.shared_ends[-1], MAX_ACCESS_BYTES)
        self.constants = dict(program.constants)
        for key, (name, offset, dtype) in program.launch_time_addresses.items():
            self.constants[key] = np.array(
                [(dynamic_address if name is None else kernel.global_addresses[name]) + offset], dtype
            )

    def run(self):
        batch_blocks = max(1, _MAX_BATCH_THREADS // self.block_stride)
        if self.kernel.cooperative:
            batch_blocks = self.block_count
        elif self.program.may_spin:
            # CUDA guarantees neither co-residency nor block order, so a kernel that relies on them hangs here.
            batch_blocks = min(batch_blocks, -(-self.block_count // 2))
        first_blocks = range(0, self.block_count, batch_blocks)
        try:
            with np.errstate(all="ignore"):
                for first_block in reversed(first_blocks) if self.program.may_spin else first_blocks:
                    batch = Batch(self, first_block, min(batch_blocks, self.block_count - first_block))
                    Scheduler(batch).run()
                    batch.release()
        except Fault as fault:
            raise Fault(f"kernel {self.program.name}: {fault}", fault.code) from None

    def detector(self, region):
        detector = self._detectors.get(region)
        if detector is None:
            if region.device not in (None, self.kernel.device):
                raise Fault("out of bounds: the address belongs to another device", Result.ILLEGAL_ADDRESS)
            detector = self._detectors[region] = RaceDetector(region, self.program.cell_bytes["global"], "global")
        return detector

    def settle(self, time):
        for detector in self._detectors.values():
            detector.settle(time)

    def describe(self, thread_id):
        block, thread = divmod(int(thread_id), self.block_stride)
        return f"thread {thread} of block {block}"


@lru_cache(maxsize=64)
def _get_thread_layout(block_count, block_stride):
    """Returns each thread's index in the batch, its block, and its index in that block."""
    threads = np.arange(block_count * block_stride)
    return threads, *np.divmod(threads, block_stride)


def _get_coordinate(linear, extents, axis):
    if extents[axis] == 1:
        return np.zeros(1, S32)
    if extents[axis] == math.prod(extents):
        return linear.astype(S32)
    return (linear // math.prod(extents[:axis]) % extents[axis]).astype(S32)


class Batch:
    """Blocks that run together. Each is padded to whole warps with threads that are never alive."""

    def __init__(self, launch, first_block, block_count):
        self.launch = launch
        self.first_block = first_block
        self.block_count = block_count
        self.first_thread = first_block * launch.block_stride
        self.size = block_count * launch.block_stride
        threads, self._blocks, self._index_in_block = _get_thread_layout(block_count, launch.block_stride)
        self.alive = self._index_in_block < launch.block_threads
        self.alive_count = block_count * launch.block_threads
        self.root = Frame(self, threads, self._get_initial_value)
        self.root.registers.update(launch.constants)
        self.order = HappensBefore(self)
        self.copies = []
        self.polled = False
        self.idle_polls = 0

    def release(self):
        """Frees the arrays now; they are in reference cycles."""
        self.root.registers.clear()
        self.__dict__.clear()

    @cached_property
    def shared(self):
        return Region(0, self.block_count * self.launch.shared_stride)

    @cached_property
    def shared_detector(self):
        return RaceDetector(self.shared, self.launch.program.cell_bytes["shared"], "shared")

    @cached_property
    def local(self):
        return Region(0, self.size * self.launch.program.local_stride)

    @cached_property
    def committed_groups(self):
        return np.zeros(self.size, np.int64)

    def record_poll(self, frame, region):
        self.polled = True
        self.order.record_strong_read(frame)
        if region.on_host:
            self.idle_polls = 0  # The host may write it at any time.

    def _get_initial_value(self, key):
        dtype = self.launch.program.types.get(key)
        if dtype is not None:
            return np.ones(1, bool) if dtype.kind == "b" else _POISON_VALUES.view(dtype)[:1]
        kernel = self.launch.kernel
        name, _, axis = key[1:].partition(".")
        if axis:
            axis = "xyz".index(axis)
            if name == "tid":
                return _get_coordinate(self._index_in_block, kernel.block, axis)
            if name == "ctaid":
                blocks = self._blocks if self.block_count > 1 else self._blocks[:1]
                return _get_coordinate(blocks + self.first_block, kernel.grid, axis)
            return np.array([(kernel.block if name == "ntid" else kernel.grid)[axis]], S32)
        if name in ("clock64", "globaltimer", "gridid"):
            return np.array([next_timestamp()], S64)
        lanes = self._index_in_block & 31
        lower_lanes = (1 << lanes) - 1
        values = {
            "laneid": lanes,
            "warpid": self._index_in_block >> 5,
            "smid": self._blocks % kernel.device.sm_count,
            "nwarpid": [64],
            "nsmid": [kernel.device.sm_count],
            "clock": [next_timestamp()],
            "dynamic_smem_size": [kernel.shared_bytes],
            "lanemask_eq": lower_lanes + 1,
            "lanemask_lt": lower_lanes,
            "lanemask_le": 2 * lower_lanes + 1,
            "lanemask_ge": ~lower_lanes,
            "lanemask_gt": ~(2 * lower_lanes + 1),
        }
        return np.asarray(values[name]).astype(S32)
