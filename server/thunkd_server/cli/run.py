"""`thunkd run`."""

import contextlib
import json
import math
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from thunkd.errors import InvalidArgumentError
from thunkd_server.cli import options, output

if TYPE_CHECKING:
    import numpy as np

    from thunkd_server.hlo.comparison import ComparisonResult
    from thunkd_server.runtime.device import ThunkProfile

_MAX_PRINTED_VALUES = 6
_MAX_PRINTED_THUNKS = 10


def run(
    file: options.ModuleFile,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="INPUT", help=".npy, .npz or .safetensors files. With none, inputs are random."),
    ] = None,
    random: Annotated[bool, typer.Option("--random", help="Draw the arguments that no file gives.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="For the random inputs.")] = 0,
    cast: Annotated[bool, typer.Option("--cast", help="Convert input types; floats may be rounded.")] = False,
    save: Annotated[Path | None, typer.Option("--output", "-o", help="Write the results to this .npz file.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Compare with the evaluator; exit 1 if they differ.")] = False,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="For --check.", show_default="by the module's narrowest type")
    ] = None,
    timed: Annotated[bool, typer.Option("--time", help="Time further runs, with the inputs on the device.")] = False,
    runs: Annotated[int, typer.Option(min=1, help="How many runs --time makes.")] = 20,
    profile: Annotated[Path | None, typer.Option(help="Write a trace by thunk, for Perfetto, to this file.")] = None,
    device: Annotated[str | None, typer.Option(help="Such as cuda:1 or host:0.", show_default="the first GPU")] = None,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Run on this server instead.")] = None,
    timeout: Annotated[float | None, typer.Option(min=0, help="Stop a run after this many seconds.")] = None,
    deterministic: options.Deterministic = False,
    no_autotune: options.NoAutotune = False,
    cache_dir: options.CacheDir = None,
    as_json: options.Json = False,
) -> None:
    """Compile a module, run it and show its results.

    Arrays that are named for an argument, or for its position, go to that argument. The others fill what is left,
    in order.
    """
    import numpy as np

    from thunkd_server.cache.atomic_write import replace_atomically
    from thunkd_server.executable.target import CompileOptions
    from thunkd_server.hlo import comparison
    from thunkd_server.runtime.devices import discover_devices
    from thunkd_server.tools import runners
    from thunkd_server.tools.inputs import convert_for_npy, load_inputs
    from thunkd_server.tools.modules import ModuleFile, get_arguments

    if address and profile:
        raise InvalidArgumentError("--profile needs a device of this machine, so it cannot go with --address")
    if save and save.suffix.lower() in (".npy", ".safetensors"):
        raise InvalidArgumentError(f"--output writes a .npz archive, which could not be read back as {save}")
    options.check_outputs([save, profile], inputs=[file, *(inputs or ())])
    source = ModuleFile(file)
    module = source.parse_module()
    arrays = load_inputs(
        get_arguments(module), inputs or [], randomize_missing=random or not inputs, cast=cast, seed=seed
    )

    with contextlib.ExitStack() as stack:
        stack.enter_context(output.show_progress("Compiling and running"))
        runner: runners.ExecutableRunner
        if address:
            start = time.perf_counter()
            runner = runners.RemoteRunner(address, source.data, device, deterministic, not no_autotune, timeout)
            stack.callback(runner.close)
        else:
            # Only here, so that --address works where the compiler is not installed.
            from thunkd_server.cli.compilation import create_request, open_compilation_cache
            from thunkd_server.tools.compilation_trace import CompilationTrace
            from thunkd_server.tools.trace_events import create_trace

            device = device or discover_devices()[0].name
            runner = local = runners.LocalRunner(device, timeout)
            stack.callback(runner.close)
            cache = stack.enter_context(open_compilation_cache(cache_dir))
            request = create_request(cache, local.target, CompileOptions(deterministic), not no_autotune, device)
            start = time.perf_counter()
            task = cache.create_task(request)
            compilation = CompilationTrace(module, task)
            cache.record_results(task, compilation.new_results)
            local.load_executable(compilation.executable)
        report: dict[str, Any] = {
            "device": runner.description,
            "compile_seconds": time.perf_counter() - start,
            "launches": runner.launch_count,
            "seed": seed if arrays and (random or not inputs) else None,
        }
        results = runner.run_executable(arrays)
        report["results"] = [_summarize_result(result) for result in results]
        if save:
            with replace_atomically(save) as output_file:
                np.savez(output_file, *map(convert_for_npy, results))
        if timed:
            times = runner.time_runs(arrays, runs)
            report["time"] = {"runs": runs, "median_seconds": statistics.median(times), "min_seconds": min(times)}
        if profile:
            thunk_times = local.profile_thunks(arrays)
            profile.write_text(json.dumps(create_trace(compilation, thunk_times, runner.description)))
            report["profile"] = {"file": str(profile), "slowest": _list_slowest_thunks(thunk_times)}
        if check:
            report["check"] = _summarize_comparison(
                comparison.compare_with_evaluator(source.parse_module(), arrays, results, runner.on_gpu, tolerance)
            )

    (output.print_json if as_json else _print_report)(report)
    if check and not report["check"]["passed"]:
        raise typer.Exit(output.EXIT_FAILURE)


def _summarize_result(result: "np.ndarray") -> dict[str, Any]:
    from thunkd.arrays import ArrayType

    first_values = [_to_json_number(value) for value in result.flat[:_MAX_PRINTED_VALUES].tolist()]
    return {"type": repr(ArrayType.from_array(result)), "size": result.size, "first": first_values}


def _to_json_number(number: complex) -> complex | str:
    """JSON has no NaN, infinity or complex number."""
    return f"{number:.6g}" if isinstance(number, complex) or not math.isfinite(number) else number


def _list_slowest_thunks(times: list["ThunkProfile"]) -> list[dict[str, Any]]:
    return [
        {"thunk": entry.thunk.label or entry.thunk.kind, "calls": entry.calls, "seconds": entry.seconds}
        for entry in sorted(times, key=lambda entry: -entry.seconds)[:_MAX_PRINTED_THUNKS]
    ]


def _summarize_comparison(result: "ComparisonResult") -> dict[str, Any]:
    return {
        "passed": not result.mismatches,
        "tolerance": result.tolerance,
        "largest_error": _to_json_number(max(result.errors, default=0.0)),
        "problems": result.mismatches,
    }


def _print_report(report: dict[str, Any]) -> None:
    launches = output.format_count(report["launches"], "launch", "launches")
    output.print_line(
        f"ran on {report['device']}: {launches}, compiled in {output.format_seconds(report['compile_seconds'])}"
    )
    if report["seed"] is not None:
        output.print_line(f"random inputs, seed {report['seed']}")
    for position, result in enumerate(report["results"]):
        values = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in result["first"]]
        suffix = " ..." if result["size"] > len(values) else ""
        output.print_line(f"result {position}: {result['type']}  {' '.join(values)}{suffix}")
    if timing := report.get("time"):
        median, best = (output.format_seconds(timing[key]) for key in ("median_seconds", "min_seconds"))
        output.print_line(f"time: median {median}, best {best}, over {output.format_count(timing['runs'], 'run')}")
    if profile := report.get("profile"):
        rows = ((output.format_seconds(row["seconds"]), row["calls"], row["thunk"]) for row in profile["slowest"])
        output.print_table(("time", "calls", "thunk"), rows)
        output.print_line(f"wrote {profile['file']}; open it at ui.perfetto.dev")
    if check := report.get("check"):
        outcome = "passed" if check["passed"] else "FAILED"
        output.print_line(
            f"check {outcome}: largest error {float(check['largest_error']):.2g}, tolerance {check['tolerance']:g}"
        )
        for problem in check["problems"]:
            output.print_line(f"  {problem}")
