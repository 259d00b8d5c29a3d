"""`thunkd compile`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from thunkd_server.cli import options, output


def compile_file(
    file: options.ModuleFile,
    target: options.OneTarget = None,
    bundle: Annotated[Path | None, typer.Option("--output", "-o", help="Also write it as a bundle.")] = None,
    deterministic: options.Deterministic = False,
    no_autotune: options.NoAutotune = False,
    disable_family: options.DisabledFamilies = None,
    cache_dir: options.CacheDir = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache.")] = False,
    as_json: options.Json = False,
) -> None:
    """Compile one module into the cache, and show what a run of it costs. It needs no GPU."""
    from thunkd_server.autotuning.run_task import run_compile_task
    from thunkd_server.cache.bundle import create_bundle
    from thunkd_server.cache.keys import compute_module_digest
    from thunkd_server.cli.compilation import create_request, open_compilation_cache, parse_families
    from thunkd_server.cli.summaries import print_summary, summarize_executable
    from thunkd_server.cli.targets import resolve_target
    from thunkd_server.executable.serialization import deserialize_executable
    from thunkd_server.executable.target import CompileOptions
    from thunkd_server.hlo.fingerprint import compute_fingerprint
    from thunkd_server.tools.modules import ModuleFile
    from thunkd_server.tools.prebuild.sources import find_sources

    options.check_outputs([bundle], inputs=[file])
    compile_target = resolve_target(target)
    compile_options = CompileOptions(deterministic, disabled_families=parse_families(disable_family))
    source = ModuleFile(file)
    with output.show_progress("Compiling"), open_compilation_cache(cache_dir, uses_disk=not no_cache) as cache:
        request = create_request(cache, compile_target, compile_options, not no_autotune)
        start = time.perf_counter()
        module = source.parse_module()
        module_fingerprint, digest = compute_fingerprint(module), compute_module_digest(source.data)
        hit = cache.find_executable(module_fingerprint, request)
        cached = hit or cache.compile_and_store(request, lambda task: run_compile_task(module, task))
        cache.cache.put_alias(digest, module_fingerprint)
    data, stages = cached.data, cached.compile_result.stage_seconds if cached.compile_result else {}
    report: dict[str, Any] = {
        **summarize_executable(deserialize_executable(data)),
        "fingerprint": module_fingerprint,
        "size": len(data),
        "cache": cached.tier,
        "seconds": time.perf_counter() - start,
        "stage_seconds": stages,
    }
    if bundle:
        with create_bundle(bundle) as writer:
            writer.add_executable(data, module_fingerprint, deterministic, find_sources([file])[0].names, [digest])
            writer.write_bundle()
    if as_json:
        output.print_json(report)
        return
    print_summary(report)
    stage_summary = ", ".join(f"{stage} {output.format_seconds(seconds)}" for stage, seconds in stages.items())
    elapsed = output.format_seconds(report["seconds"])
    output.print_line(f"found in the cache in {elapsed}" if hit else f"compiled in {elapsed}: {stage_summary}")
    if bundle:
        output.print_line(f"wrote {bundle}")
