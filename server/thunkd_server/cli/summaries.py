"""An executable as plain data, which the commands print as text, JSON or a page."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from thunkd.arrays import ArrayType
from thunkd_server.cli import output
from thunkd_server.cli.targets import format_target
from thunkd_server.compiler.performance.hlo_costs import ASSUMED_TRIP_COUNT
from thunkd_server.executable.executable import HOST_ENTRY, EntryBuffer, Executable
from thunkd_server.executable.printer import describe_thunk
from thunkd_server.executable.stats import compute_stats
from thunkd_server.executable.target import Target
from thunkd_server.executable.thunks import Thunk
from thunkd_server.tools.compilation_trace import CompilationTrace, KernelUsage
from thunkd_server.tools.roofline import RooflineRow

ROOFLINE_HEADINGS = ("executions", "floor", "estimate", "limited by", "measured", "thunk")


def summarize_executable(executable: Executable) -> dict[str, Any]:
    return {
        "target": format_target(executable.target),
        **({"devices": executable.spread.devices} if executable.spread else {}),
        "arguments": _format_types(executable.arguments),
        "results": _format_types(executable.results),
        **dataclasses.asdict(compute_stats(executable)),
        "distinct_kernels": sum(code.name != HOST_ENTRY for code in executable.code),
        "spilled_bytes": sum(code.spilled_bytes for code in executable.code),
    }


def format_summary(summary: dict[str, Any]) -> dict[str, str]:
    spills = (
        f", {output.format_size(summary['spilled_bytes'])} of registers spilled" if summary["spilled_bytes"] else ""
    )
    return {
        "target": summary["target"],
        **({"devices": f"{summary['devices']}; the rest is for each"} if "devices" in summary else {}),
        "arguments": output.format_truncated_list(summary["arguments"]),
        "results": output.format_truncated_list(summary["results"]),
        "launches": f"{summary['launches']} in a run",
        "kernels": f"{summary['distinct_kernels']} distinct{spills}",
        "scratch": output.format_size(summary["temp_bytes"]),
        "thunks": ", ".join(f"{count} {kind}" for kind, count in summary["thunks"].items()),
    }


def print_summary(summary: dict[str, Any]) -> None:
    for heading, text in format_summary(summary).items():
        output.print_line(f"{heading:10} {text}")


def create_thunk_tree(thunk: Thunk) -> dict[str, Any]:
    children = [create_thunk_tree(child) for child in thunk.get_children()]
    return {"kind": thunk.kind, "label": thunk.label, "description": describe_thunk(thunk), "children": children}


def create_kernel_row(kernel: KernelUsage, target: Target) -> dict[str, Any]:
    launch, code = kernel.launches[0], kernel.code
    on_gpu = {"threads": launch.threads, "registers": code.registers, "spilled_bytes": code.spilled_bytes}
    return {
        "kernel": code.name,
        "thunks": len(kernel.launches),
        "blocks": launch.blocks,
        **(on_gpu if target.is_gpu else {}),
        "shared_bytes": launch.shared_bytes,
        "code_bytes": len(code.binary),
        "computes": launch.label,
    }


def create_buffer_rows(compilation: CompilationTrace) -> dict[str, list[dict[str, Any]]]:
    allocations = enumerate(compilation.executable.allocations)
    return {
        "allocations": [{"allocation": index, "kind": item.kind, "size": item.size} for index, item in allocations],
        "values": [
            {
                **dataclasses.asdict(item.buffer_slice),
                "first_step": item.first_step,
                "last_step": item.last_step,
                "holds": item.description,
            }
            for item in compilation.list_live_ranges()
        ],
    }


def format_roofline_row(row: RooflineRow) -> tuple[str, ...]:
    floor, estimate = map(output.format_seconds, (row.floor_seconds, row.estimated_seconds))
    measured = "-" if row.measured_seconds is None else output.format_seconds(row.measured_seconds)
    return str(row.executions), floor, estimate, row.limiter, measured, row.thunk.label or row.thunk.kind


def describe_roofline(rows: Sequence[RooflineRow]) -> str:
    floor = output.format_seconds(sum(row.executions * row.floor_seconds for row in rows))
    estimate = output.format_seconds(sum(row.executions * row.estimated_seconds for row in rows))
    return (
        f"A run: floor {floor}, estimate {estimate}. Floors and estimates come from the performance model, not from a "
        f"device. A loop that ends on data counts as {ASSUMED_TRIP_COUNT} iterations."
    )


def _format_types(entry_buffers: Sequence[EntryBuffer]) -> list[str]:
    return [repr(ArrayType(buffer.type.dtype, buffer.type.dims)) for buffer in entry_buffers]
