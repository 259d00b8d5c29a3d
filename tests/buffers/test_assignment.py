import random

import pytest

from tests.buffers import programs
from tests.buffers.checker import check_assignment
from tests.buffers.programs import (
    SIZE_BYTES,
    bitcast,
    conditional,
    constant,
    make_elementwise_fusion,
    make_fusion,
    make_in_place_update,
    make_opaque_fusion,
    while_loop,
)
from thunkd_server.compiler.buffers import heap_simulator
from thunkd_server.compiler.buffers.assignment import assign_buffers


def assign_and_verify(build, arguments=1, donations=None, concurrent=False):
    sizes = [SIZE_BYTES] * arguments if isinstance(arguments, int) else arguments
    module = programs.build_module(build, sizes, donations)
    assignment = assign_buffers(module, programs.get_workspace_sizes, concurrent)
    check_assignment(module, assignment)
    return assignment


def count_copies(sequence):
    return sum(step.opcode == "copy" for step in sequence.walk())


def count_loop_body_copies(assignment):
    return sum(count_copies(step.called_sequences[1]) for step in assignment.entry.steps if step.opcode == "while")


def get_temp_bytes(assignment):
    return sum(allocation.size for allocation in assignment.allocations if allocation.kind == "scratch")


def test_results_that_repeat_or_are_inputs_are_copied():
    def build(x):
        y = make_opaque_fusion(x)
        return y, bitcast(y), x, constant()

    assert count_copies(assign_and_verify(build).entry) == 3


def test_temporaries_reuse_outputs_and_donated_arguments():
    def build(x):
        return [make_opaque_fusion(make_opaque_fusion(make_opaque_fusion(x)), size=2 * SIZE_BYTES)]

    assert get_temp_bytes(assign_and_verify(build)) == SIZE_BYTES
    assert get_temp_bytes(assign_and_verify(build, donations={0: None})) == 0


def test_small_independent_chains_share_no_memory_on_a_concurrent_target():
    assignment = assign_and_verify(
        lambda x: [
            make_opaque_fusion(make_opaque_fusion(make_opaque_fusion(x))),
            make_opaque_fusion(make_opaque_fusion(make_opaque_fusion(x))),
        ],
        concurrent=True,
    )
    assert len({assignment.slices[step.outputs[0]] for step in assignment.entry.steps}) == 6


def test_a_workspace_lives_for_its_step_only():
    assignment = assign_and_verify(lambda x: [make_opaque_fusion(make_fusion([x], [4], workspace=SIZE_BYTES)[0])])
    assert get_temp_bytes(assignment) == 4


def test_other_users_are_scheduled_before_an_in_place_update():
    assignment = assign_and_verify(
        lambda x: [make_in_place_update(x), make_opaque_fusion(make_opaque_fusion(x))], donations={0: 0}
    )
    assert count_copies(assignment.entry) == 0
    assert assignment.results[0].allocation == assignment.arguments[0].allocation


@pytest.mark.parametrize(
    "build",
    [
        lambda y: [make_opaque_fusion(y, make_in_place_update(y))],
        lambda y: [make_in_place_update(y, bitcast(y))],
        lambda y: [make_in_place_update(y), y],
    ],
)
def test_an_update_copies_an_operand_that_is_still_live(build):
    assert count_copies(assign_and_verify(lambda x: build(make_opaque_fusion(x))).entry) == 1


def test_zeros_are_rematerialized_rather_than_copied():
    def build(x):
        zeros = make_opaque_fusion()
        return make_in_place_update(zeros, x), make_in_place_update(zeros, x), zeros

    assert count_copies(assign_and_verify(build).entry) == 0


@pytest.mark.parametrize("named", [True, False])
def test_donated_arguments_are_updated_in_place(named):
    def build(w, m):
        gradient = make_opaque_fusion(w, m)
        return make_elementwise_fusion(w, gradient), make_elementwise_fusion(m, make_opaque_fusion(w, gradient))

    assignment = assign_and_verify(build, 2, {0: 0, 1: 1} if named else {0: None, 1: None})
    assert count_copies(assignment.entry) == 0
    reused = [entry_buffer.allocation for entry_buffer in assignment.results if entry_buffer.allocation < 2]
    assert reused == [0, 1] if named else reused


def test_loop_state_stays_in_the_output_and_invariants_in_the_argument():
    def body(counter, total, weights):
        return (
            make_elementwise_fusion(counter),
            make_in_place_update(total, make_opaque_fusion(counter, weights, size=4)),
            weights,
        )

    assignment = assign_and_verify(
        lambda x: [while_loop([make_opaque_fusion(size=4), make_opaque_fusion(x), x], body)[1]]
    )
    assert count_copies(assignment.entry) == 0
    assert get_temp_bytes(assignment) < SIZE_BYTES


def test_state_that_is_invariant_in_nested_loops_is_never_copied():
    def outer(x, weights):
        return while_loop([x, weights], lambda x, weights: (make_elementwise_fusion(x, weights), weights))

    assert (
        count_copies(assign_and_verify(lambda x: while_loop([make_opaque_fusion(x), constant()], outer)[:1]).entry) == 0
    )


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda a, b, c: (b, a, c), 3),
        (lambda a, b, c: (b, c, a), 4),
        (lambda a, b, c: (b, c, make_elementwise_fusion(a)), 3),
        (lambda a, b, c: (make_opaque_fusion(), a, b), 3),
        (lambda a, b, c: (make_opaque_fusion(a), b, c), 1),
        (lambda a, b, c: (make_opaque_fusion(make_opaque_fusion(a)), b, c), 0),
    ],
)
def test_permuted_loop_state_needs_few_copies(body, expected):
    assert count_loop_body_copies(assign_and_verify(lambda *state: while_loop(state, body), 3)) <= expected


@pytest.mark.parametrize("trips", [6, 7])
@pytest.mark.parametrize(
    "body", [lambda a, b: (make_opaque_fusion(a), b), lambda a, b: (b, make_elementwise_fusion(a, b))]
)
def test_a_counted_loop_alternates_between_two_buffers(body, trips):
    assert count_loop_body_copies(assign_and_verify(lambda *state: while_loop(state, body, trip_count=trips), 2)) == 0


def test_a_branch_updates_loop_state_in_place():
    def body(cache, x):
        branches = ([cache, x], lambda cache, x: [make_in_place_update(cache, x)]), ([cache], lambda cache: [cache])
        return *conditional(make_opaque_fusion(x, size=1), *branches), x

    assert count_loop_body_copies(assign_and_verify(lambda *state: while_loop(state, body), 2)) == 0


def test_the_schedule_frees_large_values_early():
    def build(x):
        large = [make_opaque_fusion(x, size=64 * SIZE_BYTES) for _ in range(8)]
        return [
            make_opaque_fusion(*(make_opaque_fusion(value, size=4) for value in large), size=4),
            *(make_opaque_fusion(value, size=4) for value in large),
        ]

    assert get_temp_bytes(assign_and_verify(build)) < 2 * 64 * SIZE_BYTES


def test_a_long_chain_needs_no_recursion_and_little_memory(monkeypatch):
    monkeypatch.setattr(heap_simulator, "BATCH_SIZE", 1000)

    def build(x):
        for _ in range(3000):
            x = make_opaque_fusion(x)
        return [x]

    assert get_temp_bytes(assign_and_verify(build)) <= 6 * SIZE_BYTES


class RandomProgramBuilder:
    SIZES = (4, 300, 1024)

    def __init__(self, seed):
        self.random = random.Random(seed)

    def build_results(self, values, sizes, depth):
        values = list(values)
        for _ in range(self.random.randrange(7)):
            values += self._build_instruction(values, depth)
        return [self._sample_value_of_size(values, size) for size in sizes]

    def _sample_value_of_size(self, values, size):
        candidates = [value for value in values if value.shape.size == size]
        if candidates and self.random.random() < 0.9:
            return self.random.choice(candidates)
        return make_opaque_fusion(*self._sample_values(values), size=size)

    def _sample_values(self, values, min_count=0):
        return self.random.sample(values, min(len(values), self.random.randint(min_count, 3)))

    def _sample_sizes(self):
        return self.random.choices(self.SIZES, k=self.random.randint(1, 3))

    def _build_instruction(self, values, depth):
        kind = self.random.randrange(8 if depth < 3 else 6)
        if kind == 0:
            return [bitcast(self.random.choice(values)), constant(self.random.choice(self.SIZES))]
        if kind == 6:
            return self._build_loop(self.random.choices(values, k=self.random.randint(1, 5)), depth + 1)
        if kind == 7:
            return self._build_conditional(values, depth + 1)
        operands, sizes = self._sample_values(values), self._sample_sizes()
        pairs = [(o, i) for o, size in enumerate(sizes) for i, x in enumerate(operands) if x.shape.size == size]
        aliasing = {"in_place": pairs[:1]} if kind < 3 else {"may_share": self._sample_values(pairs, 1)}
        return make_fusion(operands, sizes, workspace=self.random.choice((0, 0, 500)), **aliasing)

    def _build_loop(self, state, depth):
        def body(*values):
            results = self.build_results(values, [value.shape.size for value in values], depth)
            return [old if self.random.random() < 0.3 else new for old, new in zip(values, results, strict=True)]

        trip_count = self.random.choice((None, None, 0, 1, 2, 5))
        return while_loop(state, body, lambda *values: self.build_results(values, [4], depth + 1)[0], trip_count)

    def _build_conditional(self, values, depth):
        sizes = self._sample_sizes()
        branches = [
            (self.random.choices(values, k=3), lambda *arguments: self.build_results(arguments, sizes, depth))
            for _ in range(self.random.randint(2, 3))
        ]
        return conditional(self._sample_value_of_size(values, 4), *branches)


@pytest.mark.parametrize("batch", range(4))
def test_no_live_value_is_overwritten_in_random_programs(batch):
    for seed in range(150 * batch, 150 * (batch + 1)):
        program = RandomProgramBuilder(seed)
        sizes = [*program.SIZES, 1024]
        donations = {n: program.random.choice((n, None)) for n in range(4) if program.random.random() < 0.5}
        assign_and_verify(
            lambda *values, program=program, sizes=sizes: program.build_results(values, sizes, 0), sizes, donations
        )
