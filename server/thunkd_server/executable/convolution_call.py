"""The backend config of a cuDNN convolution call, which the compiler writes and the runtime reads."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, Literal

CONVOLUTION_CALL_TARGET = "convolution"

ConvolutionKind = Literal["forward", "backward-data", "backward-filter"]


@dataclass(frozen=True)
class ConvolutionCall:
    """Describes the cross-correlation y = x * w, whichever of the three arrays the call computes.

    The operands and the result are (x, w) -> y, (dy, w) -> dx, or (x, dy) -> dw. x is [batch, spatial..., channel],
    y is [batch, spatial..., feature], and w is [feature, spatial..., channel within its group].
    """

    kind: ConvolutionKind
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    low_padding: tuple[int, ...]
    high_padding: tuple[int, ...]
    allows_tf32: bool = False
    engine_rank: int = 0  # among the eligible engines that cuDNN's heuristic lists

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_json(text: str) -> "ConvolutionCall":
        fields: dict[str, Any] = json.loads(text)
        fields.update({key: tuple(value) for key, value in fields.items() if type(value) is list})
        return ConvolutionCall(**fields)
