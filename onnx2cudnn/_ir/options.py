"""The options that shape compilation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from onnx2cudnn._util.errors import InputError

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
Tune = Literal["off", "quick", "full"]
Prefer = Literal["fastest", "cudnn"]
Padding = Literal["exact", "skip"]
# In order. The IR can be printed after each.
Stage = Literal[
    "trace",
    "recognise",
    "fold",
    "merge",
    "pack",
    "pad",
    "halo",
    "8-bit",
    "layout",
    "partition",
    "program",
]


@dataclass(frozen=True)
class Options:
    precision: Precision = "tf32"
    tune: Tune = "quick"
    prefer: Prefer = "fastest"
    keep_fp32: tuple[str, ...] = ()  # ONNX node names, sorted
    padding: Padding = "exact"

    @property
    def is_narrow(self) -> bool:
        """Whether activations are stored in 16 bits."""
        return self.precision in ("fp16", "bf16")

    def __post_init__(self) -> None:
        kinds = {"precision": Precision, "tune": Tune, "prefer": Prefer, "padding": Padding}
        for name, kind in kinds.items():
            if (given := getattr(self, name)) not in get_args(kind):
                choices = ", ".join(map(repr, get_args(kind)))
                raise InputError(f"{name} is {given!r}; choose from {choices}")
        object.__setattr__(self, "keep_fp32", _node_names(self.keep_fp32))


def _node_names(given: object) -> tuple[str, ...]:
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        names = list(given)
        if all(isinstance(name, str) for name in names):
            return tuple(sorted(set(names)))
    raise InputError(f"keep_fp32 is {given!r}; give a list of node names")
