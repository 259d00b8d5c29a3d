"""Fusion step 1, producer-consumer fusion: decides which values are materialized, and fuses producers into each."""

from dataclasses import dataclass, field

from thunkd_server.compiler.fusion.cost_model import FusionCostModel, RecomputeCost, get_reduction_size
from thunkd_server.compiler.fusion.fusion_analysis import (
    count_operand_evaluations,
    get_fusion_kind,
    get_in_place_operands,
    is_fusible,
    is_non_duplicable,
)
from thunkd_server.compiler.fusion.fusion_kind import REDUCTION_KINDS, ROOT_ONLY_KINDS, FusionKind
from thunkd_server.compiler.fusion.gemm.operand_materialization import get_gemm_materialization_reason
from thunkd_server.compiler.fusion.indexing_analysis import IDENTITY_INDEXING_OPCODES, get_element_count
from thunkd_server.hlo.ir import Computation, Instruction, build_user_map

MAX_FUSED_INSTRUCTIONS = 512
MAX_FUSION_OPERANDS = 192
_ALWAYS_RECOMPUTED = ("constant", "iota", "broadcast", "reshape")


@dataclass(eq=False)
class FusionCandidate:
    """The instructions of a future kernel. If `kind` is None, a single instruction that stays unfused."""

    kind: FusionKind | None
    instructions: dict[Instruction, None]
    materialized: list[Instruction]  # the instructions that other fusions may read
    position: int  # in topological order
    inputs: dict[Instruction, None] = field(default_factory=dict)
    children: list["FusionCandidate"] = field(default_factory=list)  # of a horizontal fusion

    def add_instruction(self, instruction: Instruction) -> None:
        self.instructions[instruction] = None
        self.inputs.pop(instruction, None)
        self.inputs.update((operand, None) for operand in instruction.operands if operand not in self.instructions)


Utilization = dict[tuple[FusionCandidate, int], float]
"""How many elements of a value are evaluated, keyed by fusion and by the id of the indexing path to the value."""


class InstructionFusion:
    def __init__(self, computation: Computation, cost_model: FusionCostModel) -> None:
        self.computation, self.cost_model = computation, cost_model
        self.order = computation.get_instructions()
        self.post_order_index = {instruction: index for index, instruction in enumerate(self.order)}
        self.owner: dict[Instruction, FusionCandidate] = {}
        self.materialization_reasons: dict[Instruction, str] = {}  # why each value is materialized
        self._users = build_user_map(self.order)
        self._recompute_costs: dict[Instruction, RecomputeCost] = {}
        self._utilization: dict[Instruction, Utilization] = {}
        self._path_ids: dict[object, int] = {}
        self._in_place_updaters: dict[Instruction, list[FusionCandidate]] = {}
        self._must_materialize = {computation.root: "it is the result"}
        self._estimate_recompute_costs()
        for instruction in reversed(self.order):
            self._assign_instruction(instruction)

    def get_fusions(self) -> list[FusionCandidate]:
        return sorted(set(self.owner.values()), key=lambda fusion: fusion.position)

    def _estimate_recompute_costs(self) -> None:
        """Predicts in post order which values will be materialized, to estimate the cost of recomputing each user."""
        costs: dict[Instruction, RecomputeCost] = {}
        for instruction in self.order:
            cost = RecomputeCost.from_materialized(instruction)
            if is_fusible(instruction) and not is_non_duplicable(instruction):
                fused_cost = RecomputeCost.from_fused(instruction, [costs[operand] for operand in instruction.operands])
                self._recompute_costs[instruction] = fused_cost
                size, users = get_element_count(instruction), self._users[instruction]
                utilization = [
                    count_operand_evaluations(user, user.operands.index(instruction), get_element_count(user))
                    for user in users[:3]
                    if is_fusible(user)
                ]
                is_reused = len(users) > 1 or sum(utilization) > size
                is_profitable = not is_reused or self.cost_model.should_recompute(
                    instruction, fused_cost, utilization, len(utilization)
                )
                if instruction.opcode in _ALWAYS_RECOMPUTED or (is_profitable and all(map(is_fusible, users))):
                    cost = fused_cost
            costs[instruction] = cost

    def _assign_instruction(self, instruction: Instruction) -> None:
        utilization = self._utilization.pop(instruction, {})
        if updaters := self._in_place_updaters.get(instruction):  # these need the materialized buffer
            utilization = {key: elements for key, elements in utilization.items() if key[0] not in updaters}
        if _is_fused_tuple_element(instruction):
            return
        reason = self._get_materialization_reason(instruction, utilization)
        if reason is None or (instruction.opcode in _ALWAYS_RECOMPUTED and is_fusible(instruction)):
            self._fuse_into_consumers(instruction, utilization)
        if reason is None:
            return
        self.materialization_reasons[instruction] = reason
        is_unfused = not is_fusible(instruction) or instruction.opcode in ("constant", "reshape")
        fusion = FusionCandidate(
            None if is_unfused else get_fusion_kind(instruction) or FusionKind.LOOP,
            {},
            [instruction],
            self.post_order_index[instruction],
        )
        self.owner[instruction] = fusion
        if is_unfused:
            fusion.add_instruction(instruction)
            self._must_materialize.update(
                (operand, f"{instruction.opcode} needs it in memory") for operand in instruction.operands
            )
            return
        if instruction.shape.is_tuple:
            elements = self._users[instruction]
            fusion.instructions.update(dict.fromkeys(elements))
            self.owner.update(dict.fromkeys(elements, fusion))
            fusion.materialized = list(elements)
        self._materialize_in_place_hazards(instruction)
        self._fuse_into_consumers(instruction, {(fusion, 0): get_element_count(instruction)})

    def _get_materialization_reason(self, instruction: Instruction, utilization: Utilization) -> str | None:
        if not is_fusible(instruction):
            return f"{instruction.opcode} is not computed by a fused kernel"
        if instruction in self._must_materialize:
            return self._must_materialize[instruction]
        if is_non_duplicable(instruction):
            return f"this {instruction.opcode} starts a kernel"
        if instruction.opcode in _ALWAYS_RECOMPUTED:
            return None
        by_fusion: dict[FusionCandidate, float] = {}
        for (fusion, _), elements in utilization.items():
            by_fusion[fusion] = by_fusion.get(fusion, 0) + elements
        kinds = [fusion.kind for fusion in by_fusion]
        if reason := get_gemm_materialization_reason(instruction, kinds, self._users, self.cost_model):
            return reason
        for fusion, elements in by_fusion.items():
            if fusion.kind == FusionKind.GEMM and self.cost_model.is_costly_in_gemm(instruction, elements):
                return "a GEMM would recompute it many times"
            if (
                len(fusion.instructions) >= MAX_FUSED_INSTRUCTIONS
                or len(fusion.inputs) + len(instruction.operands) > MAX_FUSION_OPERANDS
            ):
                return "its consumer's fusion is at the instruction or operand limit"
        if len(utilization) == 1 and sum(utilization.values()) <= get_element_count(instruction):
            return None
        cost = self._recompute_costs[instruction]
        if self.cost_model.should_recompute(instruction, cost, list(by_fusion.values()), len(utilization)):
            return None
        return f"recomputing it for {len(utilization)} use(s) would cost more than materializing it"

    def _fuse_into_consumers(self, instruction: Instruction, utilization: Utilization) -> None:
        """Adds `instruction` to each fusion in `utilization`, and propagates the utilization to its operands."""
        for fusion, _ in utilization:
            fusion.add_instruction(instruction)
        is_identity = instruction.opcode in IDENTITY_INDEXING_OPCODES
        unroll_factor = 1 if is_identity or get_fusion_kind(instruction) else min(get_reduction_size(instruction), 2)
        for operand_index, operand in enumerate(instruction.operands):
            operand_utilization = self._utilization.setdefault(operand, {})
            for (fusion, path), elements in utilization.items():
                if is_identity or get_element_count(operand) == 1:  # a scalar is index-independent
                    key = (fusion, path if get_element_count(operand) > 1 else 0)
                    operand_utilization[key] = max(operand_utilization.get(key, 0), elements)
                    continue
                for copy_index in range(unroll_factor):
                    key = (fusion, self._extend_path(instruction, operand_index, path, copy_index))
                    operand_utilization[key] = (
                        count_operand_evaluations(instruction, operand_index, elements) / unroll_factor
                    )

    def _extend_path(self, instruction: Instruction, operand_index: int, path: int, copy_index: int) -> int:
        if get_fusion_kind(instruction) in REDUCTION_KINDS:
            return path
        is_shareable = instruction.opcode in ("broadcast", "transpose", "slice")
        step = (
            (instruction.shape.dims, *instruction.attrs.values())
            if is_shareable
            else (instruction, operand_index, copy_index)
        )
        return self._path_ids.setdefault((path, step), len(self._path_ids) + 1)

    def _materialize_in_place_hazards(self, update: Instruction) -> None:
        """Materializes the operands of `update` that read an array that it writes in place, to avoid a data race."""
        bases = {update.operands[operand_index] for operand_index in get_in_place_operands(update)}
        for base in bases:
            self._must_materialize[base] = "it is updated in place"
            self._in_place_updaters.setdefault(base, []).append(self.owner[update])
        for operand in update.operands if bases else ():
            if operand not in bases and self._may_read(operand, bases, update):
                self._must_materialize[operand] = "it reads an array that its consumer updates in place"
                self._in_place_updaters.setdefault(operand, []).append(self.owner[update])

    def _may_read(self, start: Instruction, bases: set[Instruction], update: Instruction) -> bool:
        aliases = set(bases)
        for alias in bases:
            while alias.opcode == "reshape":
                aliases.add(alias := alias.operands[0])
        earliest = min(self.post_order_index[alias] for alias in aliases)
        worklist, seen = [(start, start is update.operands[1])], set[tuple[Instruction, bool]]()
        while worklist:
            state = instruction, in_place = worklist.pop()
            if instruction in aliases or len(seen) > 4 * MAX_FUSED_INSTRUCTIONS:
                return True
            if (
                state in seen
                or self.post_order_index[instruction] < earliest
                or instruction not in self._recompute_costs
            ):
                continue
            seen.add(state)
            if not (in_place and _is_read_of_updated_slice(instruction, update)):
                worklist += [
                    (operand, in_place and instruction.opcode in IDENTITY_INDEXING_OPCODES)
                    for operand in instruction.operands
                ]
        return False


def _is_fused_tuple_element(instruction: Instruction) -> bool:
    return instruction.opcode == "get-tuple-element" and is_fusible(instruction.operands[0])


def _is_read_of_updated_slice(instruction: Instruction, update: Instruction) -> bool:
    if instruction.opcode != "dynamic-slice" or update.opcode in ROOT_ONLY_KINDS:
        return False
    base, values, *starts = update.operands
    return instruction.operands == (base, *starts) and instruction.shape.dims == values.shape.dims
