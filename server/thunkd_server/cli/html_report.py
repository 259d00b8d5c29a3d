"""The report of `thunkd inspect --html`: one self-contained file with no scripts.

It is built as an element tree, so strings from the module are always escaped.
"""

import linecache
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from thunkd_server.cli import output, summaries
from thunkd_server.executable.printer import describe_thunk
from thunkd_server.executable.thunks import ConditionalThunk, KernelThunk, SequenceThunk, Thunk, WhileThunk
from thunkd_server.hlo.ir import Instruction, Module
from thunkd_server.hlo.printer import print_module
from thunkd_server.runtime.device import ThunkProfile
from thunkd_server.tools.compilation_trace import CompilationTrace, KernelUsage, ValueLiveRange
from thunkd_server.tools.modules import get_source_lines
from thunkd_server.tools.roofline import compute_roofline

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_PLOT_WIDTH, _PLOT_HEIGHT, _PLOT_LEFT, _PLOT_MARGIN = 960, 320, 80, 30
_MAX_LISTED_OPERATIONS = 12


def render_html_report(compilation: CompilationTrace, profile: Sequence[ThunkProfile] = ()) -> str:
    executable, kernels = compilation.executable, compilation.list_kernels()
    title = compilation.name or "module"
    summary = summaries.format_summary(summaries.summarize_executable(executable))
    passes = ((name, "changed the module" if changed else "") for name, changed in compilation.passes)
    sections = {
        "Thunks": [_create_element("ol", *_create_thunk_items(executable.thunks), css="thunks")],
        **({"Roofline": _create_roofline(compilation, profile)} if executable.target.is_gpu else {}),
        "Buffers": _create_buffer_section(compilation),
        "Kernels": [_create_kernel_section(kernel, compilation) for kernel in kernels]
        or [_create_element("p", "There are none.")],
        "Passes": [_create_table(("pass", ""), passes)],
    }
    head = _create_element(
        "head",
        _create_element("meta", charset="utf-8"),
        _create_element("meta", **{"http-equiv": "Content-Security-Policy", "content": _CONTENT_SECURITY_POLICY}),
        _create_element("meta", name="viewport", content="width=device-width"),
        _create_element("title", f"{title} - thunkd"),
        _create_element("style", resources.files("thunkd_server.cli").joinpath("page.css").read_text()),
    )
    body = _create_element(
        "body",
        _create_element("h1", title),
        _create_element("nav", *(_create_element("a", name, href=f"#{name.lower()}") for name in sections)),
        _create_definition_list(summary.items()),
        *(
            _create_element("section", _create_element("h2", name), *children, id=name.lower())
            for name, children in sections.items()
        ),
    )
    return "<!doctype html>\n" + tostring(_create_element("html", head, body, lang="en"), "unicode", method="html")


def _create_element(tag: str, /, *content: Element | str, css: str = "", **attributes: object) -> Element:
    element = Element(tag, {key: str(value) for key, value in attributes.items()} | ({"class": css} if css else {}))
    for child in content:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + output.escape_control_characters(child)
        else:
            element.text = (element.text or "") + output.escape_control_characters(child)
    return element


def _create_definition_list(items: Iterable[tuple[str, object]]) -> Element:
    return _create_element(
        "dl",
        *(
            _create_element("div", _create_element("dt", name), _create_element("dd", str(value)))
            for name, value in items
        ),
    )


def _create_table(headings: Sequence[str], rows: Iterable[Sequence[Element | str]]) -> Element:
    heading = _create_element("tr", *(_create_element("th", text) for text in headings))
    return _create_element(
        "table", heading, *(_create_element("tr", *(_create_element("td", cell) for cell in row)) for row in rows)
    )


def _create_collapsible(title: str, content: Element) -> Element:
    return _create_element("details", _create_element("summary", title), content)


def _create_thunk_items(thunk: Thunk) -> Iterator[Element]:
    if isinstance(thunk, SequenceThunk):
        for child in thunk.thunks:
            yield from _create_thunk_items(child)
        return
    label = thunk.label if thunk.label != thunk.kind else ""
    name = (
        _create_element("a", label, href=f"#{thunk.kernel}")
        if isinstance(thunk, KernelThunk)
        else _create_element("span", label)
    )
    fields = describe_thunk(thunk).removeprefix(thunk.kind).removeprefix(f" ({thunk.label})")
    item = _create_element("li", _create_element("b", thunk.kind), " ", name, _create_element("code", fields))
    for index, child in enumerate(thunk.get_children()):
        if isinstance(thunk, ConditionalThunk):
            item.append(_create_element("i", f"branch {index}"))
        elif isinstance(thunk, WhileThunk) and thunk.predicate:
            item.append(_create_element("i", ("condition", "body")[index]))
        item.append(_create_element("ol", *_create_thunk_items(child)))
    yield item


def _create_roofline(compilation: CompilationTrace, profile: Sequence[ThunkProfile]) -> list[Element]:
    rows = compute_roofline(compilation, profile)
    table = _create_table(summaries.ROOFLINE_HEADINGS, map(summaries.format_roofline_row, rows))
    return [_create_element("p", summaries.describe_roofline(rows)), table]


def _create_kernel_section(kernel: KernelUsage, compilation: CompilationTrace) -> Element:
    row = summaries.create_kernel_row(kernel, compilation.executable.target)
    title, name = row.pop("computes"), row.pop("kernel")
    children = [
        _create_element("h3", title, " ", _create_element("code", name)),
        _create_definition_list((key.replace("_", " "), value) for key, value in row.items()),
        _create_source_table(kernel.origins),
    ]
    if kernel.origins and kernel.origins[0].opcode == "kernel":
        children.append(
            _create_collapsible(
                "HLO", _create_element("pre", print_module(Module(kernel.origins[0].called[0], name), 64))
            )
        )
    if kernel.code.ptx:
        children.append(_create_collapsible("PTX", _create_element("pre", kernel.code.ptx)))
    return _create_element("article", *children, id=name)


def _create_source_table(origins: list[Instruction]) -> Element:
    locations: dict[tuple[str, int], dict[str, None]] = {}
    for origin in origins:
        for location, names in get_source_lines(origin).items():
            locations.setdefault(location, {}).update(dict.fromkeys(names))
    rows = (
        (
            _create_element(
                "span", f"{Path(file).name}:{line}" if file else "", title=output.escape_control_characters(file)
            ),
            _create_element("code", _read_source_line(file, line)),
            output.format_truncated_list(list(names), _MAX_LISTED_OPERATIONS),
        )
        for (file, line), names in sorted(locations.items())
    )
    return (
        _create_table(("source", "", "operations"), rows)
        if locations
        else _create_element("p", "The compiler made all of it.")
    )


def _read_source_line(file: str, line: int) -> str:
    """A module may name any file, and the report may be shared, so only Python files under the working directory are
    quoted.
    """
    try:
        path = Path(file).resolve()
        is_quotable = path.suffix == ".py" and path.is_relative_to(Path.cwd()) and path.is_file()
    except (OSError, ValueError):
        return ""
    return linecache.getline(str(path), line).strip() if is_quotable else ""


def _create_buffer_section(compilation: CompilationTrace) -> list[Element]:
    allocations, live_ranges = compilation.executable.allocations, compilation.list_live_ranges()
    rows = (
        (f"%{index}", allocation.kind, output.format_size(allocation.size))
        for index, allocation in enumerate(allocations)
    )
    listing = _create_collapsible(
        output.format_count(len(allocations), "allocation"), _create_table(("", "kind", "size"), rows)
    )
    if not live_ranges:
        return [listing]
    legend = _create_element(
        "p",
        "Each box is a value, from the step that writes it to the last that reads it. "
        "Point at one for details. It lies in ",
        _create_element("span", "scratch", css="key scratch"),
        ", in ",
        _create_element("span", "a result", css="key output"),
        " or in ",
        _create_element("span", "a donated argument", css="key argument"),
        ".",
    )
    return [legend, _plot_live_ranges(compilation, live_ranges), listing]


def _plot_live_ranges(compilation: CompilationTrace, live_ranges: list[ValueLiveRange]) -> Element:
    """Steps run to the right. The allocations that are written are stacked upwards, scratch first."""
    allocations = compilation.executable.allocations
    base_offsets, total_bytes = {}, 0
    for index in sorted(
        {live_range.buffer_slice.allocation for live_range in live_ranges},
        key=lambda n: (allocations[n].kind != "scratch", n),
    ):
        base_offsets[index], total_bytes = total_bytes, total_bytes + allocations[index].size
    steps = sorted({step for live_range in live_ranges for step in (live_range.first_step, live_range.last_step)})
    columns = {step: column for column, step in enumerate(steps)}
    step_width = (_PLOT_WIDTH - _PLOT_LEFT) / len(steps)
    bottom = _PLOT_HEIGHT - _PLOT_MARGIN
    byte_height = (bottom - _PLOT_MARGIN / 2) / total_bytes

    plot = _create_element(
        "svg", viewBox=f"0 0 {_PLOT_WIDTH} {_PLOT_HEIGHT}", role="img", **{"aria-label": "Buffer lifetimes"}
    )
    for quarter in range(5):
        size = total_bytes * quarter / 4
        y = round(bottom - size * byte_height, 2)
        plot.append(_create_element("line", x1=_PLOT_LEFT, x2=_PLOT_WIDTH, y1=y, y2=y))
        plot.append(_create_element("text", output.format_size(size), x=_PLOT_LEFT - 8, y=y + 4, css="end"))
    plot.append(_create_element("text", f"step {steps[0]}", x=_PLOT_LEFT, y=bottom + 20))
    plot.append(_create_element("text", f"step {steps[-1]}", x=_PLOT_WIDTH, y=bottom + 20, css="end"))
    for live_range in live_ranges:
        buffer_slice = live_range.buffer_slice
        height = max(buffer_slice.size * byte_height, 1)
        location = f"{output.format_size(buffer_slice.size)} at %{buffer_slice.allocation}[{buffer_slice.offset}]"
        box = _create_element(
            "rect",
            _create_element(
                "title",
                f"{live_range.description}: {location}, steps {live_range.first_step} to {live_range.last_step}",
            ),
            x=round(_PLOT_LEFT + columns[live_range.first_step] * step_width, 2),
            y=round(bottom - (base_offsets[buffer_slice.allocation] + buffer_slice.offset) * byte_height - height, 2),
            width=round((columns[live_range.last_step] - columns[live_range.first_step] + 1) * step_width, 2),
            height=round(height, 2),
            css=allocations[buffer_slice.allocation].kind,
        )
        plot.append(box)
    return plot
