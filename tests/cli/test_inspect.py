from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.cli.modules import make_two_stages
from tests.support.run import parse_hlo
from thunkd_server.hlo.fingerprint import compute_fingerprint


@pytest.fixture
def inspect(thunkd, write):
    write("m.hlo", make_two_stages())
    return lambda *flags: thunkd("inspect", "m.hlo", "--target", "sm_90", *flags)


class ParsedHtml(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return {attributes[attribute] for _, attributes in self.tags if attribute in attributes}


def test_the_default_view(inspect):
    output = inspect().out
    assert all(fragment in output for fragment in ("f32[600,600]", "kernel (column", "registers"))


def test_hlo_after_any_pass(inspect):
    assert compute_fingerprint(parse_hlo(inspect("--after", "input").out)) == compute_fingerprint(
        parse_hlo(make_two_stages())
    )
    passes = inspect("--passes", "--json").json["passes"]
    fuse = next(row for row in passes if row["pass"] == "fuse")
    assert fuse["changed"]
    assert " kernel(" not in inspect("--after", fuse["number"] - 1).out
    assert " kernel(" in inspect("--after", "fuse").out


def test_thunks_kernels_buffers_and_ptx_agree(inspect):
    report = inspect("--thunks", "--kernels", "--buffers", "--ptx", "--json").json
    for kernel in report["kernels"]:
        assert kernel["registers"] > 0
        assert f".entry {kernel['kernel']}" in report["ptx"][kernel["kernel"]]
        assert kernel["kernel"] in str(report["thunks"])
    allocations, values = report["buffers"]["allocations"], report["buffers"]["values"]
    assert all(value["offset"] + value["size"] <= allocations[value["allocation"]]["size"] for value in values)
    sums, result = (next(value for value in values if value["size"] == size) for size in (2400, 1_440_000))
    assert sums["first_step"] < sums["last_step"] == result["first_step"]


def test_why_two_instructions_were_not_fused(inspect):
    assert "sums is stored between them: " in inspect("--why", "sums", "%result").out
    assert "are in one kernel" in inspect("--why", "centred", "result").out


def test_the_html_report_is_complete_and_self_contained(inspect, write):
    write("model.py", "def f(x):\n    return x - x.sum(0)[:, None]\n")
    inspect("--html", "page.html")
    page = ParsedHtml("page.html")
    assert all(
        fragment in page.text for fragment in ("model.py:2", "return x - x.sum(0)", "jit(f)/centre", ".entry kernel_")
    )
    assert sum(tag == "rect" for tag, _ in page.tags) >= 2
    assert page.values("href") <= {f"#{name}" for name in page.values("id")}
    assert not page.values("src")


def test_the_html_report_escapes_module_text_and_excludes_other_files(thunkd, write):
    markup = "</title></pre><script>alert(1)</script>"
    secret = write("secret.txt", "\nhidden\n")
    for source_file in (f"x' onclick='alert(1)\\\" onclick=\\\"{markup}", secret):
        thunkd(
            "inspect", write("m.hlo", make_two_stages("tanh", markup, source_file)), "-t", "host", "--html", "page.html"
        )
        page = ParsedHtml("page.html")
        assert markup in page.text
        assert "hidden" not in page.text
        assert "script" not in dict(page.tags)
        assert not page.values("onclick")


def test_the_roofline_labels_its_estimates_and_can_measure(thunkd, write, tmp_path, simulator):
    write("scale.hlo", "ENTRY e { x = f32[4096] parameter(0)  ROOT y = f32[4096] multiply(x, x) }")
    output = thunkd("inspect", "scale.hlo", "--target", "sm_90", "--roofline", "--html", "page.html").out
    for text in (output, (tmp_path / "page.html").read_text()):
        assert all(phrase in text for phrase in ("limited by", "launch", "come from the performance model"))
    flags = "--target", "sm_90", "--roofline", "--json"
    (estimated,), (measured,) = (
        thunkd("inspect", "scale.hlo", *flags, *extra_flags).json["roofline"] for extra_flags in ([], ["--measure"])
    )
    assert 0 < estimated["floor_seconds"] < estimated["estimated_seconds"]
    assert estimated["measured_seconds"] is None and measured["measured_seconds"] > 0
    assert "no roofline" in thunkd("inspect", "scale.hlo", "--target", "host", "--roofline", code=2).err
