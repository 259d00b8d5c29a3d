import itertools
import random

import pytest

from thunkd_server.executable.thunks import BufferSlice
from thunkd_server.runtime.cuda.dependencies import DependencyTracker


def has_overlap(first, second):
    return any(
        a.allocation == b.allocation and max(a.offset, b.offset) < min(a.offset + a.size, b.offset + b.size)
        for a, b in itertools.product(first, second)
    )


@pytest.mark.parametrize("seed", range(20))
def test_edges_are_exactly_the_conflicts_with_none_implied(seed):
    rng = random.Random(seed)

    def make_random_slices():
        return [BufferSlice(rng.randrange(3), rng.randrange(40), rng.randrange(12)) for _ in range(rng.randrange(3))]

    tracker, steps, ancestors = DependencyTracker(), [], []
    for _ in range(60):
        reads, writes = make_random_slices(), make_random_slices()
        conflicts = {
            index
            for index, (old_reads, old_writes) in enumerate(steps)
            if has_overlap(old_writes, reads + writes) or has_overlap(old_reads, writes)
        }
        implied = set().union(*(ancestors[index] for index in conflicts))
        assert sorted(tracker.add_step(reads, writes)) == sorted(conflicts - implied)
        steps.append((reads, writes))
        ancestors.append(conflicts | implied)


def test_a_long_chain_has_one_edge_per_step():
    tracker, shared = DependencyTracker(), BufferSlice(1, 0, 8)
    tracker.add_step([], [shared])
    for step in range(10_000):
        assert tracker.add_step([shared, BufferSlice(0, 8 * step, 8)], [BufferSlice(0, 8 * step + 8, 8)]) == [step]
