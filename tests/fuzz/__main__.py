"""The long run: `python -m tests.fuzz host 20000` or `python -m tests.fuzz sim 2000`."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.fuzz.seeds import MAX_SIZES, run_seed


def main():
    parser = argparse.ArgumentParser(description="Compares random modules with the evaluator.")
    parser.add_argument("device", choices=MAX_SIZES)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--brief", action="store_true", help="give one line for each failure, not a shrunk module")
    arguments = parser.parse_args()
    pass_counts, failed_seeds, worker = Counter(), [], ProcessPoolExecutor(1)  # a wrong kernel can kill its process
    for completed_count, seed in enumerate(range(arguments.first, arguments.first + arguments.count), start=1):
        try:
            machine, failure_report = worker.submit(run_seed, seed, arguments.device, not arguments.brief).result()
        except BrokenProcessPool:
            failure_report, worker = f"seed {seed} crashes or hangs", ProcessPoolExecutor(1)
        if failure_report:
            failed_seeds.append(seed)
            print(failure_report, flush=True)
        else:
            pass_counts[machine] += 1
        if completed_count % 250 == 0 or completed_count == arguments.count:
            print(
                f"seeds {arguments.first} to {seed}: agreed {dict(pass_counts)}, failed {len(failed_seeds)}", flush=True
            )
    sys.exit(bool(failed_seeds))


if __name__ == "__main__":
    main()
