"""Runs one shard of a conformance corpus on cuda:0, with the corpus's own script as a library."""

import argparse
import importlib
import sys
import zipfile
from collections import Counter
from pathlib import Path

import thunkd

# The XLA corpus holds modules that thunkd rejects by name on every target; only a result or a crash tests the GPU.
FAILED_XLA_STATUSES = ("wrong value", "crash", "timeout")

# The corpus's comparison is invalid for these modules, so they are not run.
INCOMPARABLE_MODULES = (
    "elementwise/sign_bf16.hlo",  # XLA:CPU flushes a subnormal operand to zero; its sign is 1 or -1
    "elementwise/sign_f32.hlo",
    "scatter/sorted_unique_indices.hlo",  # random indices break its unique_indices=true, which is a race on a GPU
)


def run_stablehlo_corpus(directory, selection, options):
    """Yields the name, the status, the detail, and whether that is a failure."""
    script = importlib.import_module("check")
    with zipfile.ZipFile(directory / "cases.zip") as archive, thunkd.embedded(device="cuda:0") as client:
        for name in sorted(path.split("/")[0] for path in archive.namelist() if path.endswith("/case.json"))[selection]:
            status, detail = script.run_case(client, thunkd.Error, script.load_case(archive, name))
            yield name, status, detail, status != "passed"


def run_xla_corpus(directory, selection, options):
    script = importlib.import_module("xla_corpus")
    reference = script.ReferenceProcess(options.timeout)
    modules = list(script.read_modules(directory / "xla_modules.zip", "", script.BENCHMARK_PATH.pattern))
    # The modules that are large enough to be tuned are only compiled.
    with thunkd.embedded(device=options.device, autotune_budget=0) as client:
        for module in modules[selection]:
            if any(path in module.name for path in INCOMPARABLE_MODULES):
                yield module.name, "incomparable", "", False
                continue
            result = script.check_module(module, client, reference, options)
            yield result.name, result.status, result.detail, result.status in FAILED_XLA_STATUSES


def main():
    corpora = {"stablehlo": run_stablehlo_corpus, "xla": run_xla_corpus}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=corpora)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--shard", default="0/1", metavar="INDEX/COUNT")
    parser.add_argument("--max-run-bytes", type=int, default=1 << 20, help="the largest array of a module that is run")
    parser.set_defaults(device="cuda:0", proto=False, timeout=60, seed=0)
    options = parser.parse_args()
    sys.path.insert(0, str(options.directory))
    shard_index, shard_count = map(int, options.shard.split("/"))
    counts, failure_count = Counter(), 0
    selection = slice(shard_index, None, shard_count)
    for name, status, detail, is_failure in corpora[options.corpus](options.directory, selection, options):
        counts[status] += 1
        failure_count += is_failure
        if is_failure:
            print(f"{name}: {status}: {' '.join(detail.split())[:300]}", flush=True)
        if counts.total() % 100 == 0:
            print(f"{counts.total()} modules so far", flush=True)
    print(", ".join(f"{status}: {count}" for status, count in counts.most_common()))
    sys.exit(bool(failure_count) or not counts)


if __name__ == "__main__":
    main()
