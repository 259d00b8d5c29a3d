"""`thunkd tune`."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Annotated

import typer

from thunkd_server.cli import options, output


def tune(
    file: options.ModuleFile,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="INPUT", help="As for `run`. With any, the module is also timed on them, before and after."
        ),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="The most timed runs of each candidate; the fastest counts.")] = 10,
    device: Annotated[str | None, typer.Option(help="Such as cuda:1 or host:0.", show_default="the first GPU")] = None,
    timeout: Annotated[float, typer.Option(min=0, help="Stop a run after this many seconds.")] = 60,
    cache_dir: options.CacheDir = None,
    remote_cache: options.RemoteCache = None,
    remote_cache_secret_file: options.RemoteCacheSecret = None,
    as_json: options.Json = False,
) -> None:
    """Time every candidate of every kernel of a module on this machine, with no budget, and keep the fastest.

    Servers and `thunkd prebuild` that use the cache directory then build those kernels so, in any module.
    """
    from thunkd_server.autotuning.run_task import run_compile_task
    from thunkd_server.cache.compile_task import AutotuneSettings
    from thunkd_server.cache.disk import DiskTier
    from thunkd_server.cache.settings import get_default_directory
    from thunkd_server.cli.compilation import create_request, open_compilation_cache
    from thunkd_server.cli.targets import find_device
    from thunkd_server.compiler.compile import compile_module
    from thunkd_server.executable.serialization import deserialize_executable
    from thunkd_server.executable.target import CompileOptions
    from thunkd_server.tools.inputs import load_inputs
    from thunkd_server.tools.modules import ModuleFile, get_arguments
    from thunkd_server.tools.runners import LocalRunner

    source, spec = ModuleFile(file), find_device(device)
    module = source.parse_module()
    arrays = load_inputs(get_arguments(module), inputs, randomize_missing=True, cast=False, seed=0) if inputs else None
    DiskTier(cache_dir or get_default_directory(), max_bytes=0).check_writable()
    with (
        output.show_progress("Tuning"),
        open_compilation_cache(cache_dir, remote_cache, remote_cache_secret_file) as cache,
    ):
        request = create_request(cache, spec.target, CompileOptions(), True, spec.name)
        settings = AutotuneSettings(math.inf, 0, timeout, runs)
        task = dataclasses.replace(
            cache.create_task(request), known_results={}, device=request.device, settings=settings
        )
        tuned = cache.compile_and_store(request, lambda task: run_compile_task(module, task), task)
        assert tuned.compile_result
        run_seconds = {}
        if arrays is not None:
            untuned = compile_module(source.parse_module(), task.target, task.options)
            with contextlib.closing(LocalRunner(spec.name, timeout)) as runner:
                for name, executable in (("untuned_seconds", untuned), ("seconds", deserialize_executable(tuned.data))):
                    runner.load_executable(executable)
                    run_seconds[name] = min(runner.time_runs(arrays, runs + 1))

    device_description, path = f"{spec.name}, {spec.description}", cache.database.get_path(spec.target)
    results = sorted(tuned.compile_result.new_results.values(), key=lambda result: -result.baseline_seconds)
    if as_json:
        kernels = [
            {
                "label": result.label,
                "candidate": result.candidate_index,
                "config": result.config,
                "untuned_seconds": result.baseline_seconds,
                "seconds": result.seconds,
            }
            for result in results
        ]
        output.print_json(
            {"device": device_description, "file": str(path), "kernels": kernels, "module": run_seconds or None}
        )
        return
    rows = (
        (
            output.format_seconds(result.baseline_seconds),
            output.format_seconds(result.seconds),
            result.label,
            " ".join(str(value) if name == "type" else f"{name}={value}" for name, value in result.config.items()),
        )
        for result in results
    )
    output.print_table(("untuned", "tuned", "kernel", "config"), rows)
    if run_seconds:
        output.print_line("the module: {} untuned, {} tuned".format(*map(output.format_seconds, run_seconds.values())))
    output.print_line(
        f"timed on {device_description}; wrote {path}"
        if results
        else f"nothing in this module has a choice on {device_description}"
    )
