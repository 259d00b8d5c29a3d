"""Kernels that can run long poll the cancel flag, and short ones do not."""

import contextlib
import math
import threading
import time

import numpy as np
import pytest

from tests.codegen.variants import CASES
from tests.support.run import assert_matches_evaluator, compile_hlo, get_device, get_thunks, parse_hlo, run_executable
from tests.support.tracing import trace_hlo
from thunkd.errors import CancelledError
from thunkd_server.compiler.codegen import cancellation
from thunkd_server.compiler.compile import compile_module
from thunkd_server.executable.target import Target

ADD = "add { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }"
LONG_BODIES = {
    "window": "ROOT y = f32[4] reduce-window(x, zero), window={size=100000000001 pad=100000000000_0}, to_apply=add",
    "nested_window": """square = f32[2,2] reshape(x)
        ROOT y = f32[2,2] reduce-window(square, zero), window={size=1000001x1000001 pad=1000000_0x1000000_0},
          to_apply=add""",
    "rows": """i = f32[200,1000000000] iota(), iota_dimension=1
        scale = f32[200,1000000000] broadcast(first), dimensions={}
        ROOT y = f32[200] reduce(f32[200,1000000000] multiply(i, scale), zero), dimensions={1}, to_apply=add""",
}


def build_module(body):
    return f"""{ADD} ENTRY e {{ x = f32[4] parameter(0) zero = f32[] constant(0)
      head = f32[1] slice(x), slice={{[0:1]}} first = f32[] reshape(head)
      {body} }}"""


def is_cancellable(executable):
    return any(thunk.cancellable for thunk in get_thunks(executable, "kernel"))


@pytest.mark.parametrize("name", LONG_BODIES)
def test_cancel_stops_a_long_kernel(name, device, monkeypatch):
    monkeypatch.setattr(cancellation, "OPERATIONS_BETWEEN_POLLS", 2**8)  # the simulator is slow
    executable, opened = compile_hlo(build_module(LONG_BODIES[name]), device), get_device(device)
    assert is_cancellable(executable)
    timer, start_time = threading.Timer(0.5, opened.cancel), time.monotonic()
    timer.start()
    try:
        with pytest.raises(CancelledError):
            run_executable(executable, [np.ones(4, np.float32)], device)
    finally:
        timer.join()
        opened.resume()
    assert time.monotonic() - start_time < 30
    assert_matches_evaluator(build_module("ROOT y = f32[4] negate(x)"), device=device)


def test_short_kernels_do_not_poll(device):
    body = "ROOT y = f32[4] reduce-window(x, zero), window={size=1001 pad=1000_0}, to_apply=add"
    assert not is_cancellable(assert_matches_evaluator(build_module(body), device=device))


def test_launch_of_many_short_blocks_polls_on_a_gpu():
    body = "ROOT y = f32[999990004] reduce-window(x, zero), window={size=10001 pad=500000000_500000000}, to_apply=add"
    assert is_cancellable(compile_module(parse_hlo(build_module(body)), Target("sm_90")))


@pytest.mark.parametrize("variant", CASES)
def test_polls_change_no_result_and_a_cancel_breaks_no_barrier(variant, device, monkeypatch):
    """With the thresholds at zero every loop of every emitter polls. The simulator faults on a divergent barrier."""
    for name in ("LONG_LOOP_OPERATIONS", "LONG_LAUNCH_OPERATIONS", "OPERATIONS_BETWEEN_POLLS"):
        monkeypatch.setattr(cancellation, name, 0)
    function, *arrays = CASES[variant][0]()
    assert_matches_evaluator(trace_hlo(function, *arrays), arrays, device)

    monkeypatch.setattr(cancellation, "LONG_LAUNCH_OPERATIONS", math.inf)  # so that the loops see the flag
    executable, opened = compile_hlo(trace_hlo(function, *arrays), device), get_device(device)
    opened.cancel()
    try:
        with pytest.raises(CancelledError) if is_cancellable(executable) else contextlib.suppress(CancelledError):
            run_executable(executable, arrays, device)
    finally:
        opened.resume()
