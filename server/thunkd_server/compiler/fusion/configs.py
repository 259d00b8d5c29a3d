"""Backend configs: the candidate implementations of an instruction. The selected one is its `config` attribute."""

import dataclasses
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


@dataclass(frozen=True)
class Config:
    measured_seconds: float | None = field(default=None, kw_only=True, compare=False, repr=False)  # for reports

    def __str__(self) -> str:
        name, *values = self.to_json().values()
        return f"{name.removesuffix('Config')}({', '.join(map(str, values))})"

    def to_json(self) -> dict[str, Any]:
        parameters = {entry.name: getattr(self, entry.name) for entry in dataclasses.fields(self) if entry.compare}
        return {"type": type(self).__name__, **parameters}


@dataclass(frozen=True)
class DefaultConfig(Config):
    """Uses the emitter's default parameters."""


@dataclass(frozen=True)
class UnrollConfig(Config):
    vector_count: int  # per thread and iteration


@dataclass(frozen=True)
class TransposeConfig(Config):
    tile_rows: int
    tile_columns: int


@dataclass(frozen=True)
class ColumnReductionConfig(Config):
    min_blocks_per_sm: int  # blocks are made narrower until there are this many


@dataclass(frozen=True)
class AttentionConfig(Config):
    key_tile_size: int
    min_blocks_per_sm: int


@dataclass(frozen=True)
class GemmTilingConfig(Config):
    """The tiling of a dot or convolution in the GEMM emitter."""

    tile_rows: int
    tile_columns: int
    split_k: int
    uses_tensor_cores: bool
    fuses_epilogue: bool = True


@dataclass(frozen=True)
class GemvConfig(Config):
    """A matrix times a vector, as a multiply and a reduce."""


@dataclass(frozen=True)
class CublasLtConfig(Config):
    algorithm_rank: int = 0
    fuses_epilogue: bool = True


@dataclass(frozen=True)
class CudnnConfig(Config):
    engine_rank: int = 0


class WhileForm(StrEnum):
    SINGLE_KERNEL = "single-kernel"
    COOPERATIVE = "cooperative"
    GRAPH = "graph"


@dataclass(frozen=True)
class WhileConfig(Config):
    form: WhileForm
    max_blocks_per_sm: int = 0  # of a cooperative kernel: fewer blocks make its barriers cheaper
