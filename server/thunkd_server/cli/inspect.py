"""`thunkd inspect`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from thunkd.errors import InvalidArgumentError
from thunkd_server.cli import options, output

if TYPE_CHECKING:
    from thunkd_server.runtime.device import ThunkProfile
    from thunkd_server.tools.compilation_trace import CompilationTrace
    from thunkd_server.tools.modules import ModuleFile

_DEFAULT_GPU_TARGET = "sm_90"
_MAX_PRINTED_CONSTANT_SIZE = 64
_MEASURE_TIMEOUT_SECONDS = 120


def inspect(
    file: options.ModuleFile,
    target: options.OneTarget = None,
    passes: Annotated[bool, typer.Option("--passes", help="List the passes, and which changed the module.")] = False,
    after: Annotated[
        str | None, typer.Option(metavar="PASS", help="Print the HLO after a pass: its name, its number, or `input`.")
    ] = None,
    thunks: Annotated[bool, typer.Option("--thunks", help="Print the thunk tree.")] = False,
    kernels: Annotated[bool, typer.Option("--kernels", help="List the kernels and their resources.")] = False,
    buffers: Annotated[bool, typer.Option("--buffers", help="List the allocations and what lives in them.")] = False,
    ptx: Annotated[bool, typer.Option("--ptx", help=f"Print the PTX; with no GPU, for {_DEFAULT_GPU_TARGET}.")] = False,
    roofline: Annotated[
        bool, typer.Option("--roofline", help="List each thunk's floor, estimated time and limiting factor.")
    ] = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="For --roofline and --html: time each thunk on this machine's GPU.")
    ] = False,
    why: Annotated[
        tuple[str, str] | None, typer.Option(metavar="NAME NAME", help="Say why two instructions were not fused.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write all of it as one page.")] = None,
    deterministic: options.Deterministic = False,
    no_autotune: options.NoAutotune = False,
    disable_family: options.DisabledFamilies = None,
    cache_dir: options.CacheDir = None,
    as_json: options.Json = False,
) -> None:
    """Show what the compiler makes of a module. With no option: a summary, the thunks and the kernels.

    It follows the autotune database, and tunes nothing itself.
    """
    from thunkd_server.cache.compilation_cache import CompileRequest
    from thunkd_server.cli.compilation import open_compilation_cache, parse_families
    from thunkd_server.cli.html_report import render_html_report
    from thunkd_server.cli.targets import parse_target, resolve_target
    from thunkd_server.executable.target import CompileOptions
    from thunkd_server.hlo.printer import print_module
    from thunkd_server.tools.compilation_trace import CompilationTrace, explain_fusion_decision, run_passes
    from thunkd_server.tools.modules import ModuleFile

    options.check_outputs([html], inputs=[file])
    compile_target = resolve_target(target)
    compile_options = CompileOptions(deterministic, disabled_families=parse_families(disable_family))
    if (ptx or roofline) and not compile_target.is_gpu:
        if target:
            raise InvalidArgumentError(
                f"host code has no {'PTX' if ptx else 'roofline'}; try --target {_DEFAULT_GPU_TARGET}"
            )
        compile_target = parse_target(_DEFAULT_GPU_TARGET)
    view_flags = {
        "passes": passes,
        "thunks": thunks,
        "kernels": kernels,
        "buffers": buffers,
        "ptx": ptx,
        "roofline": roofline,
    }
    views = [view for view, is_requested in view_flags.items() if is_requested]
    if not (views or after or why or html):
        views = ["summary", "thunks", "kernels"]

    source = ModuleFile(file)
    report: dict[str, Any] = {}
    with output.show_progress("Compiling"), open_compilation_cache(cache_dir) as cache:
        task = cache.create_task(CompileRequest(compile_target, compile_options, not no_autotune))
        if after:
            module = run_passes(source.parse_module(), task, after)
            report["hlo"] = print_module(module, _MAX_PRINTED_CONSTANT_SIZE)
        if why:
            report["why"] = explain_fusion_decision(source.parse_module(), task, *why)
        if views or html:
            compilation = CompilationTrace(source.parse_module(), task)
            profile = _profile_on_gpu(source, compilation) if measure else []
            report |= {view: _create_view(compilation, view, profile, as_json) for view in views}
        if html:
            html.write_text(render_html_report(compilation, profile), "utf-8", "backslashreplace")
            report["html"] = str(html)
    if as_json:
        output.print_json(report)
        return
    for index, (view, content) in enumerate(report.items()):
        if index:
            print()
        _print_view(view, content)


def _profile_on_gpu(source: "ModuleFile", compilation: "CompilationTrace") -> list["ThunkProfile"]:
    from thunkd_server.runtime.devices import discover_devices
    from thunkd_server.tools.inputs import load_inputs
    from thunkd_server.tools.modules import get_arguments
    from thunkd_server.tools.runners import LocalRunner

    target = compilation.executable.target
    names = [spec.name for spec in discover_devices() if spec.target == target and target.is_gpu]
    if not names:
        raise InvalidArgumentError(f"--measure needs a GPU that runs the target {target.name}; this machine has none")
    arrays = load_inputs(get_arguments(source.parse_module()), [], randomize_missing=True, cast=False, seed=0)
    with contextlib.closing(LocalRunner(names[0], _MEASURE_TIMEOUT_SECONDS)) as runner:
        runner.load_executable(compilation.executable)
        return runner.profile_thunks(arrays)


def _create_view(compilation: "CompilationTrace", view: str, profile: list["ThunkProfile"], as_json: bool) -> Any:
    from thunkd_server.cli import summaries
    from thunkd_server.executable.printer import print_thunks
    from thunkd_server.tools.roofline import compute_roofline

    executable = compilation.executable
    match view:
        case "summary":
            return summaries.summarize_executable(executable)
        case "passes":
            passes = enumerate(compilation.passes, 1)
            return [{"number": index, "pass": name, "changed": changed} for index, (name, changed) in passes]
        case "thunks":
            return summaries.create_thunk_tree(executable.thunks) if as_json else print_thunks(executable.thunks)
        case "kernels":
            return [summaries.create_kernel_row(kernel, executable.target) for kernel in compilation.list_kernels()]
        case "roofline":
            rows = compute_roofline(compilation, profile)
            return [{**vars(row), "thunk": row.thunk.label or row.thunk.kind} for row in rows] if as_json else rows
        case "buffers":
            return summaries.create_buffer_rows(compilation)
    return {code.name: code.ptx for code in executable.code}


def _print_view(view: str, content: Any) -> None:
    from thunkd_server.cli import summaries

    match view:
        case "summary":
            summaries.print_summary(content)
        case "passes" | "kernels":
            output.print_rows(content)
        case "buffers":
            output.print_rows(content["allocations"])
            print()
            output.print_rows(content["values"])
        case "roofline":
            output.print_table(summaries.ROOFLINE_HEADINGS, map(summaries.format_roofline_row, content))
            output.print_line(summaries.describe_roofline(content))
        case "ptx":
            output.print_line("\n".join(content.values()))
        case "html":
            output.print_line(f"wrote {content}")
        case _:
            output.print_line(content)
