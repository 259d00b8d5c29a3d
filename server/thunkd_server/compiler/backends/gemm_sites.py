"""Finds each dot and convolution, with the prologue and the epilogue that a kernel could fuse into it."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from thunkd_server.compiler.backends.interface import Site
from thunkd_server.compiler.fusion.fusion_analysis import get_fusion_kind, is_fusible, is_non_duplicable
from thunkd_server.compiler.fusion.gemm.gemm_shape import get_accumulator_type, get_gemm_shape, get_tensor_core_type
from thunkd_server.compiler.fusion.outlining import collect_fused_instructions
from thunkd_server.compiler.fusion.strided_layout import skip_reshapes
from thunkd_server.compiler.performance.gemm import GemmDescription
from thunkd_server.compiler.performance.hlo_costs import count_operations, count_read_bytes
from thunkd_server.compiler.performance.model import Estimate, Workload, estimate_time
from thunkd_server.executable.target import DeviceDescription
from thunkd_server.hlo.ir import Computation, Instruction, build_user_map
from thunkd_server.hlo.opcodes import ELEMENTWISE

_MAX_PROLOGUE_LENGTH = 8
_MAX_EPILOGUE_LENGTH = 48
_VIEWS = ("reshape", "transpose")
_FREE_PROLOGUE = (*_VIEWS, "broadcast", "concatenate", "reverse", "pad")


@dataclass(eq=False, kw_only=True)
class GemmSite(Site):
    prologue: set[Instruction]
    epilogue: set[Instruction]
    updates_in_place: bool  # its result becomes part of a larger array
    is_measurable: bool = True

    def describe_gemm(self, fuses_prologue: bool, fuses_epilogue: bool) -> GemmDescription:
        hero = self.hero
        fused = {hero} | (self.prologue if fuses_prologue else set()) | (self.epilogue if fuses_epilogue else set())
        memory_bytes = _count_bytes(fused, self.outputs if fuses_epilogue else [hero])
        gemm_shape = get_gemm_shape(hero)
        if hero.opcode == "convolution":  # the zeros that base dilation inserts are not multiplied
            phase_count = math.prod(window.base_dilation for window in hero.attrs["window"])
            gemm_shape = replace(gemm_shape, k=max(gemm_shape.k // phase_count, 1))
        return GemmDescription(gemm_shape, get_accumulator_type(hero), get_tensor_core_type(hero), memory_bytes)

    def estimate_epilogue_kernel(self, gpu: DeviceDescription) -> list[Estimate]:
        """Empty if there is no epilogue."""
        return _estimate_kernel(self.epilogue, self.outputs, gpu)

    def estimate_operand_kernel(self, operand: Instruction, gpu: DeviceDescription) -> list[Estimate]:
        """Estimates materializing an operand that the GEMM emitter would fuse. Empty if it is only a view."""
        return _estimate_kernel(self.prologue, [operand], gpu)


def estimate_copy(value: Instruction, gpu: DeviceDescription) -> Estimate:
    return estimate_time(Workload(2 * value.shape.nbytes), gpu)


def _count_bytes(fused: set[Instruction], outputs: list[Instruction]) -> int:
    return count_read_bytes(*collect_fused_instructions(outputs, fused.__contains__)) + sum(
        output.shape.nbytes for output in outputs
    )


def _estimate_kernel(fused: set[Instruction], outputs: list[Instruction], gpu: DeviceDescription) -> list[Estimate]:
    computed, _ = collect_fused_instructions(outputs, fused.__contains__)
    if all(fused_instruction.opcode in _VIEWS for fused_instruction in computed):
        return []
    return [estimate_time(Workload(_count_bytes(fused, outputs), count_operations(computed)), gpu)]


def find_gemm_sites(computation: Computation, execution_count: float) -> Iterator[GemmSite]:
    instructions = computation.get_instructions()
    heroes = [
        instruction
        for instruction in instructions
        if instruction.opcode in ("dot", "convolution") and get_fusion_kind(instruction)
    ]
    if not heroes:
        return
    users = build_user_map(instructions)
    updates = {
        skip_reshapes(instruction.operands[1])
        for instruction in instructions
        if instruction.opcode == "dynamic-update-slice"
    }
    # The longest chain of kernels before each value. An epilogue can read only what is ready when its GEMM is.
    depths: Counter[Instruction] = Counter()
    for instruction in instructions:
        depths[instruction] = max(map(depths.__getitem__, instruction.operands), default=0) + _starts_kernel(
            instruction
        )
    for hero in heroes:
        prologue = _find_prologue(hero)
        epilogue, outputs = _find_epilogue(hero, users, depths)
        yield GemmSite(
            hero,
            {hero} | prologue | epilogue,
            outputs,
            execution_count,
            prologue=prologue,
            epilogue=epilogue,
            updates_in_place=hero in updates,
        )


def _starts_kernel(instruction: Instruction) -> bool:
    return bool(instruction.operands) and (not is_fusible(instruction) or is_non_duplicable(instruction))


def _is_scalar_constant(instruction: Instruction) -> bool:
    return instruction.opcode == "constant" and not instruction.shape.dims


def _is_dequantization(instruction: Instruction) -> bool:
    """A widening convert, or its product with a broadcast scale."""
    if instruction.opcode == "multiply":
        first, second = sorted(instruction.operands, key=lambda operand: operand.opcode != "broadcast")
        return first.opcode == "broadcast" and second.opcode == "convert" and _is_dequantization(second)
    return instruction.opcode == "convert" and instruction.operands[0].shape.dtype.bits < instruction.shape.dtype.bits


def _find_prologue(hero: Instruction) -> set[Instruction]:
    """Returns the producers that the GEMM emitter fuses at no cost, but a library call must materialize."""
    prologue: set[Instruction] = set()
    worklist = list(hero.operands)
    while worklist and len(prologue) < 2 * _MAX_PROLOGUE_LENGTH:
        value = worklist.pop(0)
        if value.opcode in _FREE_PROLOGUE or _is_dequantization(value) or _is_scalar_constant(value):
            prologue.add(value)
            worklist += value.operands
    return prologue


def _find_epilogue(
    hero: Instruction, users: dict[Instruction, list[Instruction]], depths: Counter[Instruction]
) -> tuple[set[Instruction], list[Instruction]]:
    """Returns the fused instructions and the outputs, excluding those that a later kernel fuses at no cost."""
    chain = [hero]
    for value in chain:
        for user in users[value]:
            is_elementwise_user = user.opcode == "reshape" or (
                user.opcode in ELEMENTWISE and user.shape.size == hero.shape.size
            )
            if (
                is_elementwise_user
                and depths[user] == depths[hero]
                and user not in chain
                and len(chain) < _MAX_EPILOGUE_LENGTH
            ):
                chain.append(user)

    def requires_materialization(user: Instruction) -> bool:
        return user.opcode in ("dot", "convolution") or not is_fusible(user)

    fused = set(chain)
    materialized = [value for value in chain if not users[value] or any(map(requires_materialization, users[value]))]
    required = set(collect_fused_instructions(materialized, fused.__contains__)[0]) | {hero}
    outputs = [
        value for value in chain if value in required and not (users[value] and required.issuperset(users[value]))
    ]
    epilogue = required - {hero}
    worklist = [operand for fused_instruction in epilogue for operand in fused_instruction.operands]
    while worklist:  # a bias or a constant is not read at the result's size
        value = worklist.pop()
        if value not in required and (value.opcode == "broadcast" or _is_scalar_constant(value)):
            epilogue.add(value)
            worklist += filter(_is_scalar_constant, value.operands)
    return epilogue, outputs
