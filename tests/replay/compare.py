"""Shows that a refactoring changes no generated code: compares what two commits compile the same modules to.

    python -m tests.replay.compare BEFORE [AFTER]

Each commit runs its own tests/replay/record.py. Recordings are kept by commit, and `diff -r` shows the differences.
"""

import argparse
import filecmp
import io
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]


def write_modules(module_directory, corpus_path, corpus_stride):
    from benchmarks import suites

    module_directory.mkdir(parents=True)
    for name in suites.select_programs([]):
        traced = suites.trace_program(*suites.build_program(name, "gpu"))
        (module_directory / f"{name}.pb").write_bytes(suites.lower_to_hlo(traced))
    with zipfile.ZipFile(corpus_path) as corpus:
        members = sorted(member for member in corpus.namelist() if member.endswith("/module.hlo.pb"))
        for member in members[::corpus_stride]:
            (module_directory / f"{member.partition('/')[0]}.pb").write_bytes(corpus.read(member))


def record_commit(revision, module_directory):
    """Returns the directory of the recording."""
    commit = subprocess.check_output(["git", "rev-parse", "--short", revision], cwd=ROOT, text=True).strip()
    recording = module_directory.with_name(commit)
    if recording.exists():
        return recording
    with tempfile.TemporaryDirectory(dir=recording.parent) as checkout:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(checkout, filter="data")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(["proto", "client", "server"])}
        command = [sys.executable, "-m", "tests.replay.record", module_directory, "recording"]
        subprocess.run(command, cwd=checkout, env=environment, check=True)
        Path(checkout, "recording").rename(recording)
    return recording


def list_differences(before, after):
    names = sorted({path.name for directory in (before, after) for path in directory.iterdir()})
    _, different, missing = filecmp.cmpfiles(before, after, names, shallow=False)
    return sorted(different + missing)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("before", help="a git revision")
    parser.add_argument("after", nargs="?", default="HEAD")
    parser.add_argument("--corpus", type=Path, default=ROOT.parent / "shared/conformance/cases.zip")
    parser.add_argument("--corpus-stride", type=int, default=1, help="take one in this many conformance cases")
    parser.add_argument("--output", type=Path, default=ROOT / "build/replay")
    options = parser.parse_args()
    module_directory = options.output.resolve() / f"stride-{options.corpus_stride}" / "modules"
    if not module_directory.exists():
        write_modules(module_directory, options.corpus, options.corpus_stride)
    with ThreadPoolExecutor() as pool:
        before, after = pool.map(record_commit, (options.before, options.after), [module_directory] * 2)
    differences = list_differences(before, after)
    print(
        *differences, f"{len(differences)} of {len(list(after.iterdir()))} differ: diff -r {before} {after}", sep="\n"
    )
    sys.exit(bool(differences))


if __name__ == "__main__":
    main()
