"""cuFFT: plans for dense batches, with the caller's work area."""

import ctypes
import functools
import itertools
import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tests.sim import errors
from tests.sim.driver.api import require_context
from tests.sim.driver.calls import DeviceArray, poison_memory, submit_library_call
from tests.sim.driver.queues import forbid_during_capture
from tests.sim.errors import Fault
from tests.sim.library import Library, read_array


class Status(IntEnum):
    SUCCESS = 0
    INVALID_PLAN = 1
    ALLOC_FAILED = 2
    INVALID_TYPE = 3
    INVALID_VALUE = 4
    INTERNAL_ERROR = 5
    EXEC_FAILED = 6
    INVALID_SIZE = 8
    NO_WORKSPACE = 13
    NOT_SUPPORTED = 16


library = Library(
    "libcufft.so.12", Status.INTERNAL_ERROR, lambda code: code if isinstance(code, Status) else Status.EXEC_FAILED
)
require = functools.partial(errors.require, code=Status.INVALID_VALUE)

_DTYPES = {0: np.dtype("f4"), 1: np.dtype("f8"), 4: np.dtype("c8"), 5: np.dtype("c16")}
_TYPE_COMBINATIONS = {(0, 4, 4), (4, 0, 4), (4, 4, 4), (1, 5, 5), (5, 1, 5), (5, 5, 5)}  # Input, output and execution.
_FORWARD, _INVERSE = -1, 1


@dataclass
class Plan:
    allocates: bool = True
    stream: int = 0
    work_area: int = 0
    work_bytes: int = 0
    lengths: tuple = ()
    array_specs: tuple = ()  # The type and the shape of the input, and of the output.


plans = {}
_plan_ids = itertools.count(1)


def _lookup_plan(plan_id):
    require(plan_id in plans, f"there is no plan {plan_id}", code=Status.INVALID_PLAN)
    return plans[plan_id]


@library.entry("cufftCreate", "I", check=require_context)
def _create_plan():
    plans[plan_id := next(_plan_ids)] = Plan()
    return plan_id


@library.entry("cufftDestroy", "i")
def _destroy_plan(plan_id):
    _lookup_plan(plan_id)
    del plans[plan_id]


library.entry("cufftSetAutoAllocation", "ii")(
    lambda plan_id, value: setattr(_lookup_plan(plan_id), "allocates", bool(value))
)
library.entry("cufftSetStream", "ip")(lambda plan_id, stream: setattr(_lookup_plan(plan_id), "stream", stream))
library.entry("cufftSetWorkArea", "ip")(lambda plan_id, address: setattr(_lookup_plan(plan_id), "work_area", address))


@library.entry("cufftXtMakePlanMany", "iip" + "plli" * 2 + "lPi", check=require_context)
def _make_plan(plan_id, rank, lengths, *rest):
    forbid_during_capture("making a plan")
    plan, layouts, (batch, execution) = _lookup_plan(plan_id), (rest[:4], rest[4:8]), rest[8:]
    require(not plan.lengths, "a plan is made once", code=Status.INVALID_PLAN)
    require(1 <= rank <= 3 and batch > 0, "the rank or the batch is out of range", code=Status.INVALID_SIZE)
    lengths = tuple(read_array(lengths, rank, ctypes.c_int64))
    require(min(lengths) > 0, "a length is not positive", code=Status.INVALID_SIZE)
    types = [layout[3] for layout in layouts]
    require((*types, execution) in _TYPE_COMBINATIONS, "this combination of types", code=Status.INVALID_TYPE)
    for embed_address, stride, distance, code in layouts:
        is_half_spectrum = types[0] != types[1] and code == execution
        dims = (*lengths[:-1], lengths[-1] // 2 + 1) if is_half_spectrum else lengths
        is_dense = (tuple(read_array(embed_address, rank, ctypes.c_int64)), stride, distance) == (
            dims,
            1,
            math.prod(dims),
        )
        require(is_dense, "the simulator has only dense layouts", code=Status.NOT_SUPPORTED)
        plan.array_specs += ((_DTYPES[code], (batch, *dims)),)
    plan.lengths = lengths
    # A length with a large prime factor takes Bluestein's algorithm, and several times the data's size.
    size_factor = 1 if all(210**64 % length == 0 for length in lengths) else 4
    plan.work_bytes = size_factor * batch * math.prod(plan.array_specs[0][1][1:]) * plan.array_specs[0][0].itemsize
    return plan.work_bytes


def _compute_irfft(spectrum, lengths, axes):
    signal = np.fft.irfftn(spectrum, lengths, axes, norm="forward")
    error = np.abs(np.fft.rfftn(signal, axes=axes, norm="forward") - spectrum).max()
    if error > 1e-4 * np.abs(spectrum).max():
        raise Fault("the input is not the spectrum of a real signal, so the result is undefined")
    return signal


@library.entry("cufftXtExec", "ippi", check=require_context)
def _execute_plan(plan_id, source, destination, direction):
    plan = _lookup_plan(plan_id)
    require(plan.lengths, "the plan has not been made", code=Status.INVALID_PLAN)
    require(plan.allocates or plan.work_area, "the plan has no work area", code=Status.NO_WORKSPACE)
    require(direction in (_FORWARD, _INVERSE), "unknown direction")
    alignment = max(dtype.itemsize for dtype, _ in plan.array_specs)
    require(source % alignment == destination % alignment == 0, "even real data must be aligned as complex data is")
    work_area, axes = plan.work_area, range(1, len(plan.lengths) + 1)

    def compute():
        x, y = (
            DeviceArray("the input", source, *plan.array_specs[0]),
            DeviceArray("the output", destination, *plan.array_specs[1]),
        )
        if x.overlaps(y) and plan.array_specs[0] != plan.array_specs[1]:
            raise Fault("race: a real transform in place needs a padded layout")
        poison_memory("the work area", work_area, plan.work_bytes if work_area else 0)
        values = x.read().astype(np.promote_types(x.values.dtype, "f8"))
        if values.dtype.kind == "f":
            y.write(np.fft.rfftn(values, axes=axes))
        elif y.values.dtype.kind == "f":
            y.write(_compute_irfft(values, plan.lengths, axes))
            poison_memory("the input", x.start, x.end - x.start)
        elif direction == _FORWARD:
            y.write(np.fft.fftn(values, axes=axes))
        else:
            y.write(np.fft.ifftn(values, axes=axes, norm="forward"))

    submit_library_call("cufftXtExec", plan.stream, compute)
