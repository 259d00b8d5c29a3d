"""The fusion cost model: whether to recompute a value in its consumers or materialize it.

Costs are in bytes of memory traffic.
"""

from dataclasses import dataclass

from thunkd_server.compiler.fusion.indexing_analysis import get_element_count
from thunkd_server.executable.target import Target
from thunkd_server.hlo.ir import Instruction

_ZERO_COST_OPCODES = (
    "broadcast",
    "reshape",
    "transpose",
    "slice",
    "reverse",
    "dynamic-slice",
    "constant",
    "get-tuple-element",
)
_TRANSCENDENTAL_OPCODES = ("exponential", "exponential-minus-one", "log", "log-plus-one", "logistic", "tanh", "erf")
_FLOPS_PER_ELEMENT = {
    **dict.fromkeys(_ZERO_COST_OPCODES, 0),
    **dict.fromkeys(("divide", "sqrt", "rsqrt", "gather"), 8),
    **dict.fromkeys(_TRANSCENDENTAL_OPCODES, 16),
    **dict.fromkeys(("sine", "cosine"), 32),
    **dict.fromkeys(("power", "atan2", "cbrt", "tan", "remainder"), 100),
}
_LATENCY_HIDDEN_FLOPS = 4  # per element, overlapped with memory latency
_MAX_DUPLICATED_INSTRUCTIONS = 24  # code growth allowed for recomputing one value
_CODE_GROWTH_THRESHOLD_LAUNCHES = 32  # a larger saving allows proportionally more code growth
_MAX_CODE_GROWTH_FACTOR = 8


def estimate_flops_per_element(instruction: Instruction) -> int:
    """Estimates the cost of one result element, in simple arithmetic operations."""
    return _FLOPS_PER_ELEMENT.get(instruction.opcode, 1)


def get_reduction_size(instruction: Instruction) -> int:
    """Returns how many operand elements are combined into one result element."""
    dims, attrs = instruction.operands[0].shape.dims if instruction.operands else (), instruction.attrs
    count = 1
    match instruction.opcode:
        case "reduce":
            count = get_element_count(instruction.operands[0]) // get_element_count(instruction)
        case "reduce-window":
            for window_dim in attrs["window"]:
                count *= window_dim.size
        case "dot":
            for axis in attrs["dims"].lhs_contracting:
                count *= dims[axis]
        case "convolution":
            weights = instruction.operands[1].shape
            count = weights.size // weights.dims[attrs["dims"].kernel_output_feature]
    return count


@dataclass(frozen=True, slots=True)
class RecomputeCost:
    """The cost of computing all of a value from the materialized values that it depends on."""

    bytes_read: dict[Instruction, float]  # per materialized value
    flops_per_element: float
    instruction_count: int

    @staticmethod
    def from_materialized(instruction: Instruction) -> "RecomputeCost":
        return RecomputeCost({instruction: instruction.shape.nbytes}, 0, 0)

    @staticmethod
    def from_fused(instruction: Instruction, operands: list["RecomputeCost"]) -> "RecomputeCost":
        bytes_read: dict[Instruction, float] = {}
        op_flops, reduction_size = estimate_flops_per_element(instruction), get_reduction_size(instruction)
        flops, code_size, size = float(op_flops * reduction_size), min(op_flops, 4), get_element_count(instruction)
        for operand, cost in dict(zip(instruction.operands, operands, strict=True)).items():
            fraction = min(1.0, size * reduction_size / get_element_count(operand))
            for source, byte_count in cost.bytes_read.items():
                bytes_read[source] = min(source.shape.nbytes, bytes_read.get(source, 0) + byte_count * fraction)
            flops += cost.flops_per_element * reduction_size
            code_size += cost.instruction_count
        if len(bytes_read) > 16:
            bytes_read = {instruction: sum(bytes_read.values())}
        return RecomputeCost(bytes_read, min(flops, 1e9), min(code_size * min(reduction_size, 16), 1 << 20))


@dataclass(frozen=True)
class FusionCostModel:
    launch_overhead_bytes: float  # kernel launch latency times memory bandwidth
    flops_per_byte: float
    on_gpu: bool

    @staticmethod
    def from_target(target: Target) -> "FusionCostModel":
        return (
            FusionCostModel(2e-6 * target.gpu.bytes_per_second, 8, True)
            if target.is_gpu
            else FusionCostModel(16384, 3, False)
        )

    def is_costly_in_gemm(self, value: Instruction, elements: float) -> bool:
        """Whether evaluating `elements` elements of `value` inside a GEMM kernel would slow it down.

        A GEMM is compute-bound, and a GPU can use asynchronous copies only for materialized operands.
        """
        is_large = elements * value.shape.dtype.itemsize > 4 * self.launch_overhead_bytes
        return estimate_flops_per_element(value) > 0 and elements > 3 * get_element_count(value) and is_large

    def should_recompute(
        self, value: Instruction, cost: RecomputeCost, utilization: list[float], copy_count: int
    ) -> bool:
        """Whether recomputing `value` is cheaper than materializing it.

        `utilization` has the element count that each consumer kernel evaluates; `copy_count` is how often the code is
        emitted.
        """
        size = get_element_count(value)
        read_count = sum(min(1.0, elements / size) for elements in utilization)
        extra_traffic = (read_count - 1) * sum(cost.bytes_read.values())
        extra_compute = (
            (sum(utilization) - size) * max(0, cost.flops_per_element - _LATENCY_HIDDEN_FLOPS) / self.flops_per_byte
        )
        saving = (1 + read_count) * value.shape.nbytes + self.launch_overhead_bytes - extra_traffic - extra_compute
        growth_factor = min(
            max(saving / (_CODE_GROWTH_THRESHOLD_LAUNCHES * self.launch_overhead_bytes), 1), _MAX_CODE_GROWTH_FACTOR
        )
        return saving >= 0 and (copy_count - 1) * cost.instruction_count <= _MAX_DUPLICATED_INSTRUCTIONS * growth_factor
