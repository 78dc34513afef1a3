"""Loops, which the host drives one iteration at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

from onnx2cudnn._errors import UnsupportedError
from onnx2cudnn._importer.model import OnnxNode
from onnx2cudnn._ir.constants import (
    Constant,
)
from onnx2cudnn._runtime.executor import Tensor

if TYPE_CHECKING:
    from onnx2cudnn._runtime.runner import Runner

# What a name stands for while a model runs.
Datum: TypeAlias = Tensor | Constant | list[Tensor | Constant] | None


def run_stepwise(runner: Runner, node: OnnxNode, scope: Mapping[str, Datum]) -> list[Datum]:
    raise UnsupportedError(str(node))
