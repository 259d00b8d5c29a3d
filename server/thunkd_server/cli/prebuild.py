"""`thunkd prebuild`."""

import contextlib
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from thunkd_server.cli import options, output

if TYPE_CHECKING:
    from thunkd_server.tools.prebuild.bundle_builder import BuildResult
    from thunkd_server.tools.prebuild.job import BuildExecutor


def prebuild(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH", help="Modules, directories of .hlo, .pb, .txt and .mlir files, or XLA dumps."),
    ],
    target: Annotated[list[str], typer.Option("--target", "-t", help=f"{options.TARGET_HELP} Repeatable.")],
    bundle: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The bundle to write.")],
    sign: options.SigningKey = None,
    deterministic: options.Deterministic = False,
    no_autotune: options.NoAutotune = False,
    gpu_model: Annotated[
        str,
        typer.Option(
            metavar="TEXT", help="Follow only results measured on GPUs with this in their name, such as H100."
        ),
    ] = "",
    disable_family: options.DisabledFamilies = None,
    custom_calls: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", envvar="THUNKD_CUSTOM_CALLS", help="The server's own custom calls. Repeatable."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Compiler processes.", show_default="one for each core")
    ] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Build on this Ray cluster.")] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Write the bundle even if some modules fail, without them.")
    ] = False,
    cache_dir: options.CacheDir = None,
    remote_cache: options.RemoteCache = None,
    remote_cache_secret_file: options.RemoteCacheSecret = None,
    as_json: options.Json = False,
) -> None:
    """Compile modules into a bundle that a server loads without compiling. It needs no GPU.

    A module is named by its path in its directory, without the suffix. What the cache or the earlier bundle already
    holds is not built again.
    """
    from thunkd_server.cache.bundle import create_bundle
    from thunkd_server.cache.compilation_cache import CompileRequest
    from thunkd_server.cache.signing import read_private_key
    from thunkd_server.cli.compilation import open_compilation_cache, parse_families
    from thunkd_server.cli.targets import parse_target
    from thunkd_server.executable.target import CompileOptions
    from thunkd_server.runtime.ffi.manifest import read_manifests
    from thunkd_server.tools.prebuild.bundle_builder import BundleBuilder, open_previous_entries
    from thunkd_server.tools.prebuild.sources import find_sources

    targets = list(dict.fromkeys(map(parse_target, target)))
    sources = find_sources(paths)
    options.check_outputs([bundle], inputs=[*(source.path for source in sources), *([sign] if sign else [])])
    registrations = read_manifests(custom_calls or ()).to_registrations_json()
    compile_options = CompileOptions(
        deterministic, custom_calls=registrations, disabled_families=parse_families(disable_family)
    )
    requests = [
        CompileRequest(build_target, compile_options, not no_autotune, gpu_model=gpu_model) for build_target in targets
    ]
    key = read_private_key(sign) if sign else None
    with (
        open_compilation_cache(cache_dir, remote_cache, remote_cache_secret_file) as cache,
        create_bundle(bundle) as writer,
        open_previous_entries(bundle, key) as previous_entries,
        contextlib.closing(_create_executor(ray, jobs)) as executor,
        output.show_progress("Building", len(sources) * len(targets)) as report_progress,
    ):
        builder = BundleBuilder(writer, executor, cache, previous_entries)
        results = builder.build_modules(
            sources, requests, lambda result: report_progress(f"{result.status} {_describe_build(result)}")
        )
        failures = [result for result in results if result.status == "failed"]
        writes_bundle = not failures or (keep_going and bool(writer.entries))
        if writes_bundle:
            writer.write_bundle(key)
    kernels = [digest for entry in writer.entries.values() for digest in entry.kernels]
    _print_report(results, kernels, bundle if writes_bundle else None, as_json)
    if failures:
        raise typer.Exit(output.EXIT_FAILURE)


def _create_executor(ray_address: str | None, jobs: int | None) -> "BuildExecutor":
    if ray_address:
        from thunkd_server.tools.prebuild.ray_executor import RayBuildExecutor

        return RayBuildExecutor(ray_address)
    from thunkd_server.tools.prebuild.local_executor import LocalBuildExecutor

    return LocalBuildExecutor(jobs or len(os.sched_getaffinity(0)))


def _describe_build(result: "BuildResult") -> str:
    from thunkd_server.cli.targets import format_target

    return f"{result.source.path} for {format_target(result.target)}"


def _print_report(results: list["BuildResult"], kernels: list[str], bundle: Path | None, as_json: bool) -> None:
    for result in results:
        if result.status == "failed":
            output.print_to_stderr(f"error: {_describe_build(result)}: {result.error}")
    status_counts = Counter(result.status for result in results)
    counts = {status: status_counts[status] for status in ("compiled", "reused", "failed")}
    if as_json:
        modules = [
            {
                "file": str(result.source.path),
                "names": result.source.names,
                "target": result.target.name,
                "status": result.status,
                "error": result.error or None,
            }
            for result in results
        ]
        kernel_counts = {"kernels": len(set(kernels)), "kernel_uses": len(kernels)}
        output.print_json({"bundle": bundle and str(bundle), **counts, **kernel_counts, "modules": modules})
        return
    output.print_line(", ".join(f"{count} {status}" for status, count in counts.items()))
    if bundle:
        size = output.format_size(bundle.stat().st_size)
        distinct, uses = output.format_count(len(set(kernels)), "kernel"), output.format_count(len(kernels), "use")
        output.print_line(f"wrote {bundle}: {size}, {distinct} for {uses}")
    else:
        output.print_line("No bundle was written. What did compile is cached; --keep-going writes a bundle of it.")
