"""Fusion step 2, multi-output fusion: merges producer-consumer and sibling fusions that share a materialized value."""

import itertools
from collections.abc import Callable, Collection, Iterable

from thunkd_server.compiler.fusion.fusion_kind import MULTI_OUTPUT_KINDS, FusionKind
from thunkd_server.compiler.fusion.indexing_analysis import get_element_count
from thunkd_server.compiler.fusion.instruction_fusion import (
    MAX_FUSED_INSTRUCTIONS,
    MAX_FUSION_OPERANDS,
    FusionCandidate,
    InstructionFusion,
)
from thunkd_server.compiler.fusion.legality import FusionRejection, choose_fusion_kind
from thunkd_server.hlo.ir import Instruction

_MAX_VISITED_FUSIONS = 256  # bounds the search for a cycle
_MAX_COMPARED_CONSUMERS = 6
_MAX_OUTPUTS = 12


class FusionGraph:
    """The dependency graph of fusion candidates, with a topological order that is maintained across merges."""

    def __init__(self, instruction_fusion: InstructionFusion, disabled_families: Collection[str] = ()) -> None:
        self._disabled_families = disabled_families
        self.post_order_index, self.owner = instruction_fusion.post_order_index, instruction_fusion.owner
        self.rejection_reasons: dict[Instruction, str] = {}  # why a value's producer and user were not merged
        self.users: dict[Instruction, dict[FusionCandidate, None]] = {value: {} for value in self.owner}
        self._on_gpu = instruction_fusion.cost_model.on_gpu
        self._root = instruction_fusion.computation.root
        self._rejection_cache: dict[tuple[FusionCandidate, int, FusionCandidate, int], FusionRejection] = {}
        for fusion in instruction_fusion.get_fusions():
            for value in fusion.inputs:
                self.users[value][fusion] = None

    def get_outputs(self, fusion: FusionCandidate) -> list[Instruction]:
        return [value for value in fusion.materialized if self.users[value] or value is self._root]

    def get_producers(self, fusion: FusionCandidate) -> Iterable[FusionCandidate]:
        return dict.fromkeys(self.owner[value] for value in fusion.inputs)

    def get_consumers(self, fusion: FusionCandidate) -> Iterable[FusionCandidate]:
        return dict.fromkeys(user for value in fusion.materialized for user in self.users[value])

    def remove_dead_fusions(self) -> list[FusionCandidate]:
        """Returns the live fusions in topological order, and removes the dead ones from `users`.

        A merge leaves a fusion dead when its consumer now computes the value itself.
        """
        live = []
        for fusion in sorted(set(self.owner.values()), key=lambda fusion: -fusion.position):
            if self.get_outputs(fusion):
                live.append(fusion)
            else:
                for value in fusion.inputs:
                    self.users[value].pop(fusion, None)
        return live[::-1]

    def merge_fusions(self) -> None:
        # The largest values first: they save the most traffic.
        values = sorted(self.owner, key=lambda value: (-value.shape.nbytes, self.post_order_index[value]))
        for _ in range(3):
            if not sum(self._merge_at_value(value) for value in values if not value.shape.is_tuple):
                break

    def _merge_at_value(self, value: Instruction) -> int:
        merge_count = 0
        for user in self._get_earliest_users(value):
            if user in self.users[value]:
                merge_count += self._try_merge(self.owner[value], user, value)
        for first, second in itertools.combinations(self._get_earliest_users(value), 2):
            if (
                first in self.users[value]
                and second in self.users[value]
                and _is_sibling_fusion_profitable(value, first, second)
            ):
                merge_count += self._try_merge(first, second, None)
        return merge_count

    def _get_earliest_users(self, value: Instruction) -> list[FusionCandidate]:
        users = (user for user in self.users[value] if user.kind in MULTI_OUTPUT_KINDS)
        return sorted(users, key=lambda user: user.position)[:_MAX_COMPARED_CONSUMERS]

    def _try_merge(self, first: FusionCandidate, second: FusionCandidate, intermediate: Instruction | None) -> bool:
        first, second = sorted((first, second), key=lambda fusion: fusion.position)
        cache_key = (first, len(first.instructions), second, len(second.instructions))
        if first.kind not in MULTI_OUTPUT_KINDS:
            return False
        decision = self._rejection_cache.get(cache_key) or self._choose_merged_kind(first, second)
        if isinstance(decision, FusionRejection):
            self._rejection_cache[cache_key] = decision
        elif self._try_make_adjacent(first, second):
            self._merge_pair(first, second, decision)
            return True
        if intermediate:
            self.rejection_reasons[intermediate] = (
                decision.reason if isinstance(decision, FusionRejection) else "a kernel must run between them"
            )
        return False

    def _choose_merged_kind(self, first: FusionCandidate, second: FusionCandidate) -> FusionKind | FusionRejection:
        instructions, materialized = first.instructions | second.instructions, first.materialized + second.materialized
        if len(instructions) > MAX_FUSED_INSTRUCTIONS or len(first.inputs | second.inputs) > MAX_FUSION_OPERANDS:
            return FusionRejection("the kernel would be too large")
        pair = (first, second)
        outputs = [
            value
            for value in materialized
            if value is self._root or any(user not in pair for user in self.users[value])
        ]
        if len(outputs) > _MAX_OUTPUTS:
            return FusionRejection("the kernel would have too many results")
        non_duplicable = [value for value in materialized if value.opcode not in ("broadcast", "iota")]
        kind = choose_fusion_kind(
            sorted(instructions, key=self.post_order_index.__getitem__), outputs, non_duplicable, self._on_gpu
        )
        return FusionRejection(f"{kind} kernels are disabled") if kind in self._disabled_families else kind

    def _find_reachable_between(
        self,
        start: FusionCandidate,
        end: FusionCandidate,
        get_neighbours: Callable[[FusionCandidate], Iterable[FusionCandidate]],
    ) -> list[FusionCandidate] | None:
        """Returns the fusions reachable from `start` that are ordered between `start` and `end`.

        Returns None if one of them leads to `end`, or if the search exceeds _MAX_VISITED_FUSIONS.
        """
        low, high = sorted((start.position, end.position))
        visited: dict[FusionCandidate, None] = {}
        worklist = [start]
        while worklist:
            fusion = worklist.pop()
            for neighbour in get_neighbours(fusion):
                if (neighbour is end and fusion is not start) or len(visited) > _MAX_VISITED_FUSIONS:
                    return None
                if low < neighbour.position < high and neighbour not in visited:
                    visited[neighbour] = None
                    worklist.append(neighbour)
        return sorted(visited, key=lambda fusion: fusion.position)

    def _try_make_adjacent(self, first: FusionCandidate, second: FusionCandidate) -> bool:
        """Makes `first` and `second` adjacent in the topological order (Pearce-Kelly).

        False if merging creates a cycle.
        """
        descendants = self._find_reachable_between(first, second, self.get_consumers)
        ancestors = None if descendants is None else self._find_reachable_between(second, first, self.get_producers)
        if descendants is None or ancestors is None:
            return False
        reordered = [*ancestors, first, second, *descendants]
        for fusion, position in zip(reordered, sorted(fusion.position for fusion in reordered), strict=True):
            fusion.position = position
        return True

    def _merge_pair(self, first: FusionCandidate, second: FusionCandidate, kind: FusionKind) -> None:
        for fusion in (first, second):
            for value in fusion.inputs:
                del self.users[value][fusion]
        second.kind = kind
        second.instructions |= first.instructions
        second.materialized += first.materialized
        second.inputs = {value: None for value in first.inputs | second.inputs if value not in second.instructions}
        for value in second.inputs:
            self.users[value][second] = None
        for instruction in first.instructions:
            if self.owner.get(instruction) is first:
                self.owner[instruction] = second


def _is_sibling_fusion_profitable(value: Instruction, *users: FusionCandidate) -> bool:
    """Whether reading `value` once instead of twice saves a significant fraction of the memory traffic of `users`."""
    if any(user.kind == FusionKind.GEMM for user in users):
        return False
    return all(8 * get_element_count(value) >= max(map(get_element_count, user.materialized)) for user in users)
