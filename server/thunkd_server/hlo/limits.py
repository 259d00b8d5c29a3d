"""Size limits for a module. Each default is well above what real models need."""

from dataclasses import dataclass

from thunkd.errors import LimitError


@dataclass(frozen=True, slots=True)
class ModuleLimits:
    max_module_bytes: int = 2**31 - 1  # protobuf's maximum message size
    max_instructions: int = 1_000_000  # with every call inlined
    max_nesting_depth: int = 64  # of calls, and of tuples
    max_rank: int = 32
    max_array_bytes: int = 2**40

    def check_limit(self, limit_name: str, value: int, description: str) -> None:
        if value > (maximum := getattr(self, limit_name)):
            raise LimitError(f"{description} is {value}, above the limit {limit_name} of {maximum}")


DEFAULT_LIMITS = ModuleLimits()
