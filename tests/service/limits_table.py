"""Writes the table of limits in docs/security.md from the settings: `python -m tests.service.limits_table`."""

import re
from pathlib import Path

from thunkd_server.service.settings import SETTING_FIELDS, ByteSize, Settings

PATH = Path(__file__).parents[2] / "docs/security.md"
HEADER = "| limit | default | bounds |\n|---|---|---|\n"
UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}


def format_default(name):
    annotation, value = SETTING_FIELDS[name][0], getattr(Settings, name)
    if annotation is float:
        return f"{value:g} s"
    if annotation is ByteSize and value:
        for unit, size in UNITS.items():
            if value % size == 0:
                return f"{value // size} {unit}"
        return f"{value:,} bytes"
    return f"{value:,}"


def render_page():
    limits = {name: about for name, (_, about) in SETTING_FIELDS.items() if about.group == "Limits"}
    rows = "".join(f"| `{name}` | {format_default(name)} | {about.help} |\n" for name, about in limits.items())
    page, table_count = re.subn(re.escape(HEADER) + r"(\|.*\n)*", lambda _: HEADER + rows, PATH.read_text())
    assert table_count == 1
    return page


if __name__ == "__main__":
    PATH.write_text(render_page())
