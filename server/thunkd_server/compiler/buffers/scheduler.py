"""Memory-minimizing scheduler: orders each instruction sequence to reduce copies and peak live bytes."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from thunkd_server.compiler.buffers.alias_analysis import (
    HloValue,
    InstructionSequence,
    ScheduledInstruction,
    find_in_place_source,
)

AliasPairs = Sequence[tuple[HloValue, HloValue]]
"""Pairs of a parameter and the result that should reuse its buffer."""

Heuristic = Callable[[int], int]
"""Ranks a ready step by the growth of live bytes that it causes. Lowest goes first; ties go in depth-first order."""

HEURISTICS: tuple[Heuristic, ...] = (
    lambda growth: growth > 0,  # depth first, but whatever frees memory goes at once
    lambda growth: growth,  # greedy
    lambda growth: 0,  # depth first
)


def schedule_sequence(sequence: InstructionSequence, alias_pairs: AliasPairs = ()) -> int:
    """Sets the steps of `sequence` and of all nested sequences. Returns an estimate of its peak bytes."""
    graph = _SchedulingGraph(sequence, alias_pairs)
    heuristics = HEURISTICS if len(graph.steps) > 2 else HEURISTICS[:1]
    schedulers = [_ListScheduler(graph, heuristic) for heuristic in heuristics]
    best = min(schedulers, key=lambda scheduler: (scheduler.copied_bytes, scheduler.peak_bytes))
    sequence.steps = best.order
    return best.peak_bytes


def _schedule_called_sequences(step: ScheduledInstruction) -> int:
    if step.opcode != "while":
        return max((schedule_sequence(branch) for branch in step.called_sequences), default=0)
    condition, body = step.called_sequences
    alias_pairs = [(body.parameters[index], body.results[index]) for _, index in step.in_place]
    return max(schedule_sequence(condition), schedule_sequence(body, alias_pairs))


def _get_producers(values: Iterable[HloValue]) -> list[ScheduledInstruction]:
    return list(dict.fromkeys(value.producer for value in values if value.producer))


def _compute_post_order(results: Iterable[HloValue]) -> list[ScheduledInstruction]:
    order: list[ScheduledInstruction] = []
    visited: set[ScheduledInstruction] = set()
    stack = [(step, False) for step in reversed(_get_producers(results))]
    while stack:
        step, is_expanded = stack.pop()
        if is_expanded:
            order.append(step)
        elif step not in visited:
            visited.add(step)
            stack.append((step, True))
            stack.extend((producer, False) for producer in reversed(_get_producers(step.inputs)))
    return order


class _SchedulingGraph:
    """The dependency graph of one instruction sequence, shared by all heuristics."""

    def __init__(self, sequence: InstructionSequence, alias_pairs: AliasPairs) -> None:
        self.steps = _compute_post_order(sequence.results)
        self.post_order_index = {step: index for index, step in enumerate(self.steps)}
        self.results = set(sequence.results)
        self.inputs = {step: list(dict.fromkeys(step.inputs)) for step in self.steps}
        self.producers = {step: _get_producers(step.inputs) for step in self.steps}
        self.transient_bytes = {
            step: sum(w.size for w in step.workspaces) + _schedule_called_sequences(step) for step in self.steps
        }
        self.value_users: dict[HloValue, list[ScheduledInstruction]] = defaultdict(list)
        self.successors: dict[ScheduledInstruction, list[ScheduledInstruction]] = defaultdict(list)
        for step in self.steps:
            for value in self.inputs[step]:
                self.value_users[value].append(step)
            for producer in self.producers[step]:
                self.successors[producer].append(step)
        # For each user of a value, the steps that would overwrite the value, and its size.
        self.overwriters: dict[ScheduledInstruction, list[tuple[ScheduledInstruction, int]]] = defaultdict(list)
        self._add_anti_dependencies(self._find_overwriters(alias_pairs))

    def _find_overwriters(self, alias_pairs: AliasPairs) -> dict[HloValue, ScheduledInstruction]:
        overwriter = {step.inputs[operand]: step for step in self.steps for _, operand in step.in_place}
        for parameter, result in alias_pairs:
            if producer := find_in_place_source(result).producer:
                overwriter[parameter] = producer
        return {
            value: step
            for value, step in overwriter.items()
            if value not in self.results and any(user is not step for user in self.value_users[value])
        }

    def _add_anti_dependencies(self, overwriter: dict[HloValue, ScheduledInstruction]) -> None:
        """Records write-after-read dependencies.

        Skips values with a user that depends on the overwriter: every order copies them.
        """
        step_masks = {step: 1 << index for index, step in enumerate(dict.fromkeys(overwriter.values()))}
        ancestor_masks: dict[ScheduledInstruction, int] = {}
        for step in self.steps:
            ancestor_masks[step] = step_masks.get(step, 0)
            for producer in self.producers[step]:
                ancestor_masks[step] |= ancestor_masks[producer]
        for value, step in overwriter.items():
            users = [user for user in self.value_users[value] if user is not step]
            if not any(ancestor_masks[user] & step_masks[step] for user in users):
                for user in users:
                    self.overwriters[user].append((step, value.size))


class _ListScheduler:
    """List scheduling by one `heuristic`.

    A step that would overwrite a value with unscheduled users has the lowest priority.
    """

    def __init__(self, graph: _SchedulingGraph, heuristic: Heuristic) -> None:
        self.order: list[ScheduledInstruction] = []
        self.peak_bytes = 0
        self.copied_bytes = 0
        self._graph = graph
        self._heuristic = heuristic
        self._live_bytes = 0
        self._scheduled: set[ScheduledInstruction] = set()
        self._remaining_uses = {value: len(users) for value, users in graph.value_users.items()}
        self._unscheduled_producers = {step: len(producers) for step, producers in graph.producers.items()}
        self._live_bytes_delta = {step: self._compute_initial_delta(step) for step in graph.steps}
        self._copy_cost_bytes = dict.fromkeys(graph.steps, 0)
        for overwriters in graph.overwriters.values():
            for step, size in overwriters:
                self._copy_cost_bytes[step] += size

        # A step is queued again whenever its rank improves, so only its first entry counts.
        self._queue: list[tuple[int, int, int]] = []
        for step in graph.steps:
            self._enqueue_if_ready(step)
        while self._queue:
            step = graph.steps[heapq.heappop(self._queue)[2]]
            if step not in self._scheduled:
                self._schedule_step(step)

    def _is_last_use(self, value: HloValue) -> bool:
        return self._remaining_uses[value] == 1 and value.producer is not None and value not in self._graph.results

    def _compute_initial_delta(self, step: ScheduledInstruction) -> int:
        live_output_bytes = sum(
            value.size for value in step.outputs if value in self._remaining_uses or value in self._graph.results
        )
        return live_output_bytes - sum(value.size for value in self._graph.inputs[step] if self._is_last_use(value))

    def _enqueue_if_ready(self, step: ScheduledInstruction) -> None:
        if not self._unscheduled_producers[step] and step not in self._scheduled:
            rank = self._heuristic(self._live_bytes_delta[step])
            heapq.heappush(self._queue, (self._copy_cost_bytes[step], rank, self._graph.post_order_index[step]))

    def _estimate_step_bytes(self, step: ScheduledInstruction) -> int:
        pairs = (*step.in_place, *step.may_share)
        reused = {operand: output for output, operand in pairs if self._is_last_use(step.inputs[operand])}
        shared_outputs = set(reused.values())
        allocated_bytes = sum(value.size for index, value in enumerate(step.outputs) if index not in shared_outputs)
        return self._live_bytes + allocated_bytes + self._graph.transient_bytes[step]

    def _schedule_step(self, step: ScheduledInstruction) -> None:
        graph = self._graph
        self.order.append(step)
        self._scheduled.add(step)
        self.copied_bytes += self._copy_cost_bytes[step]
        self.peak_bytes = max(self.peak_bytes, self._estimate_step_bytes(step))
        self._live_bytes += self._live_bytes_delta[step]
        for value in graph.inputs[step]:
            self._remaining_uses[value] -= 1
            if self._is_last_use(value):
                last_user = next(user for user in graph.value_users[value] if user not in self._scheduled)
                self._live_bytes_delta[last_user] -= value.size
                self._enqueue_if_ready(last_user)
        for overwriter, size in graph.overwriters.get(step, ()):
            self._copy_cost_bytes[overwriter] -= size
            self._enqueue_if_ready(overwriter)
        for successor in graph.successors.get(step, ()):
            self._unscheduled_producers[successor] -= 1
            self._enqueue_if_ready(successor)
