"""The options that shape compilation."""

from dataclasses import dataclass
from typing import Literal, get_args

from onnx2cudnn._errors import InputError

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
Tune = Literal["off", "quick", "full"]
Prefer = Literal["fastest", "cudnn"]


@dataclass(frozen=True)
class Options:
    precision: Precision = "tf32"
    tune: Tune = "quick"
    prefer: Prefer = "fastest"
    architecture: int = 90  # the GPU's compute capability; predictions are for Hopper

    def __post_init__(self) -> None:
        for name, kind in (("precision", Precision), ("tune", Tune), ("prefer", Prefer)):
            if (given := getattr(self, name)) not in get_args(kind):
                choices = ", ".join(map(repr, get_args(kind)))
                raise InputError(f"{name} is {given!r}; choose from {choices}")
