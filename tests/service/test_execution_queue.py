"""Uses mocks to test a race that is too rare to reproduce on a real device."""

from unittest import mock

import pytest

import thunkd
from thunkd_server.service.settings import Settings
from thunkd_server.service.worker.execution_queue import ExecutionQueue


def test_no_run_starts_on_arguments_that_a_late_failure_has_freed():
    device, program, session, failures = mock.Mock(), mock.Mock(), mock.Mock(max_in_flight=8), []
    queue = ExecutionQueue(device, Settings())
    queue.prepare_launch(is_exclusive=False)
    queue.launch_executable(session, 1, 10, program, [], failures.append)

    queue.prepare_launch(is_exclusive=False)
    device.synchronize.side_effect = thunkd.ExecutionError("the first run failed")
    queue.synchronize()  # as when memory must be freed for the second run
    with pytest.raises(thunkd.ExecutionError, match="first run"):
        queue.launch_executable(session, 2, 10, program, [], failures.append)
    assert (program.launch.call_count, len(failures)) == (1, 1)


def test_stopping_a_host_run_spares_the_runs_that_ended_before_it():
    device, program, session = mock.Mock(), mock.Mock(), mock.Mock(max_in_flight=8)
    device.target.is_gpu = False
    queue, first_failures, second_failures = ExecutionQueue(device, Settings()), [], []
    queue.launch_executable(session, 1, 10, program, [], first_failures.append)
    program.launch.side_effect = lambda arguments: queue.check_cancellation()  # it finds the second run cancelled
    queue.launch_executable(session, 2, 10, program, [], second_failures.append)
    device.synchronize.side_effect = thunkd.CancelledError("the run was cancelled")
    queue.synchronize()
    assert (len(first_failures), len(second_failures)) == (0, 1)


def test_a_library_call_that_outlasts_max_run_timeout_is_a_hang():
    queue = ExecutionQueue(mock.Mock(), Settings())
    with mock.patch("time.monotonic", return_value=0.0) as clock:
        queue.launch_executable(mock.Mock(), 1, 10, mock.Mock(), [], mock.Mock(), has_blocking_call=True)
        reasons = []
        for clock.return_value in (0.0, Settings.max_run_timeout - 1, Settings.max_run_timeout + 1):
            reasons.append(queue.check_cancellation())
    assert reasons == [None, None, "a kernel or library call went on for over max_run_timeout (900 s)"]
