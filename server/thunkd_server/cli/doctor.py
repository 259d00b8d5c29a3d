"""`thunkd doctor`."""

import dataclasses
from typing import Annotated

import typer

from thunkd_server.cli import options, output


def doctor(
    quick: Annotated[bool, typer.Option("--quick", help="Run no kernels.")] = False,
    cache_dir: options.CacheDir = None,
    as_json: options.Json = False,
) -> None:
    """Say which devices, driver and libraries this machine has, and how to get what is missing.

    It also runs one kernel of each emitter on every GPU, or else on the host, and compares with the evaluator. It
    exits with 1 if anything failed.
    """
    from thunkd_server.cache.settings import get_default_directory
    from thunkd_server.tools.diagnostics import run_checks

    results = []
    for result in run_checks(cache_dir or get_default_directory(), runs_self_test=not quick):
        results.append(result)
        if not as_json:
            output.print_line(f"{result.status:7} {result.subject:20} {result.detail}")
            if result.remedy:
                output.print_line(f"{'':28} {result.remedy}")
    failure_count = sum(result.status == "failed" for result in results)
    if as_json:
        output.print_json({"healthy": not failure_count, "findings": [dataclasses.asdict(check) for check in results]})
    else:
        output.print_line(
            f"\n{output.format_count(failure_count, 'problem')} found" if failure_count else "\nno problems found"
        )
    if failure_count:
        raise typer.Exit(output.EXIT_FAILURE)
