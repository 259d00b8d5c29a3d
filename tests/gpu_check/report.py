"""Summarises the rows of a check as Markdown: `python -m tests.gpu_check.report RESULTS.jsonl`."""

import statistics
import sys
from pathlib import Path

from tests.gpu_check.rows import read_rows

RATIOS = {
    "run": ("xla_ms", "thunkd_ms"),
    "run, cuDNN attention": ("cudnn_ms", "thunkd_ms"),
    "compile": ("xla_compile_s", "thunkd_compile_s"),
}
MEASUREMENT_FIELDS = ("xla_ms", "cudnn_ms", "thunkd_ms", "xla_compile_s", "thunkd_compile_s", "error")


def format_table(header, rows):
    cells = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in row) + " |" for row in cells)


def compute_ratio(row, baseline_field, thunkd_field):
    return row[baseline_field] / row[thunkd_field] if baseline_field in row and thunkd_field in row else None


def format_number(value):
    return "" if value is None else f"{value:.3g}"


def format_report(rows, expected_names=()):
    """A row named SUITE/PROGRAM is a timed program; any other is a step."""
    steps = [row for name, row in rows.items() if "/" not in name or row["status"] != "passed"]
    step_rows = [(row["name"], row["status"], row["seconds"], row["log"].rpartition("\n")[2][:160]) for row in steps]
    step_rows += [(name, "missing", "", "") for name in expected_names if name not in rows]
    timed = {name: row for name, row in rows.items() if "/" in name}
    program_rows = [
        (
            name,
            *(format_number(row.get(key)) for key in MEASUREMENT_FIELDS),
            format_number(compute_ratio(row, *RATIOS["run"])),
        )
        for name, row in sorted(timed.items())
    ]
    mean_rows = []
    for suite in dict.fromkeys(name.partition("/")[0] for name in timed):
        suite_rows = [row for name, row in timed.items() if name.startswith(f"{suite}/")]
        for label, fields in RATIOS.items():
            if ratios := [ratio for row in suite_rows if (ratio := compute_ratio(row, *fields))]:
                statistics_cells = map(format_number, (statistics.geometric_mean(ratios), min(ratios)))
                mean_rows.append((suite, label, len(ratios), *statistics_cells))
    tables = [
        format_table(("program", *MEASUREMENT_FIELDS, "run ratio"), program_rows),
        format_table(("suite", "baseline time / thunkd time", "programs", "geometric mean", "worst"), mean_rows),
        format_table(("step", "status", "seconds", "last line"), step_rows),
    ]
    return "\n\n".join(tables) + "\n"


if __name__ == "__main__":
    print(format_report(read_rows(Path(sys.argv[1]))))
