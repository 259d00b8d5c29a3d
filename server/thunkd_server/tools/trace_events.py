"""A profile in the Trace Event format, which Perfetto opens.

A device reports each thunk's total over a run, so the trace lays those end to end under their loops and branches.
"""

from collections.abc import Sequence
from typing import Any

from thunkd_server.executable.printer import describe_thunk
from thunkd_server.executable.thunks import SequenceThunk, Thunk
from thunkd_server.runtime.device import ThunkProfile
from thunkd_server.tools.compilation_trace import CompilationTrace
from thunkd_server.tools.modules import get_source_lines

_TRACK = {"pid": 1, "tid": 1}


def create_trace(compilation: CompilationTrace, times: Sequence[ThunkProfile], device: str) -> dict[str, Any]:
    times_by_thunk = {id(time.thunk): time for time in times}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "args": {"name": compilation.name}, **_TRACK},
        {"ph": "M", "name": "thread_name", "args": {"name": device}, **_TRACK},
    ]

    def add_events(thunk: Thunk, start: int) -> int:
        """Returns the end time. Times are integer nanoseconds, so rounding never ends a child after its parent."""
        thunk_time = times_by_thunk.get(id(thunk))
        event_index = len(events)
        end = start + (round(thunk_time.seconds * 1e9) if thunk_time else 0)
        for child in thunk.get_children():
            end = add_events(child, end)
        if not isinstance(thunk, SequenceThunk) and (thunk_time or end > start):
            timing = {"ph": "X", "ts": start / 1000, "dur": (end - start) / 1000, **_TRACK}
            details = _get_event_args(compilation, thunk, thunk_time)
            events.insert(
                event_index, {"name": thunk.label or thunk.kind, "cat": thunk.kind, "args": details, **timing}
            )
        return end

    add_events(compilation.executable.thunks, 0)
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _get_event_args(compilation: CompilationTrace, thunk: Thunk, time: ThunkProfile | None) -> dict[str, Any]:
    details: dict[str, Any] = {"thunk": describe_thunk(thunk)}
    if time:
        details["calls"] = time.calls
    if origin := compilation.get_origin(thunk):
        lines = get_source_lines(origin)
        details["operations"] = [name for names in lines.values() for name in names]
        details["source"] = [f"{file}:{line}" for file, line in lines if file]
    return details
