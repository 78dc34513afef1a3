"""What a report is about: the model, the shapes and the options."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnx2cudnn._device.target import Target
from onnx2cudnn._importer.model import Model
from onnx2cudnn._ir.interface import TensorInfo
from onnx2cudnn._ir.options import Options
from onnx2cudnn._report.run import Run
from onnx2cudnn._runtime.programs.engine import Engine
from onnx2cudnn._runtime.programs.variants import Variant
from onnx2cudnn._runtime.ranges import Ranges


@dataclass(frozen=True)
class Subject:
    """`predicted` where no GPU was asked, so that `target` is the one that the rules assume."""

    model: Model
    file_name: str | None
    ranges: Ranges
    options: Options
    memory_limit: int | None
    target: Target
    predicted: bool
    is_decoder: bool
    has_real_inputs: bool
    is_step: bool  # of a state

    @staticmethod
    def of(
        engine: Engine,
        file_name: str | None,
        ranges: Ranges,
        memory_limit: int | None,
        has_real_inputs: bool = False,
        is_step: bool = False,
    ) -> Subject:
        target, predicted = engine.device.target, engine.selector is None
        is_decoder = engine.decoder is not None
        return Subject(
            engine.model,
            file_name,
            ranges,
            engine.options,
            memory_limit,
            target,
            predicted,
            is_decoder,
            has_real_inputs,
            is_step,
        )

    @property
    def title(self) -> str:
        return self.file_name or self.model.metadata.graph_name or "model"

    def fields(self, run: Run) -> dict[str, Any]:
        """They lack the file's name, so that a compiled model has the report of its source."""
        model, metadata = self.model, self.model.metadata
        inputs = [x for x in (*model.inputs, *model.defaulted) if x.name in self.ranges]
        options = dataclasses.asdict(self.options) | {"keep_fp32": [*self.options.keep_fp32]}
        return {
            "precision": self.options.precision,
            "predicted": self.predicted,
            "gpu": self.target.name,
            "made_up_inputs": not self.has_real_inputs,
            "step": self.is_step,
            "nodes": len(run.nodes.in_file),
            "options": options | {"memory_limit": self.memory_limit},
            "model": {
                "name": metadata.graph_name,
                "producer": f"{metadata.producer_name} {metadata.producer_version}".strip(),
                "inputs": [self._input(x) for x in inputs],
                "outputs": [_output(y, run) for y in model.outputs],
            },
            "buckets": _buckets(run.variants),
            "pinned": _pins(run.variants),
        }

    def _input(self, info: TensorInfo) -> dict[str, Any]:
        shape = [low if low == high else [low, high] for low, high in self.ranges[info.name]]
        return _declared(info) | {"shape": shape}


def _declared(info: TensorInfo) -> dict[str, Any]:
    return {
        "name": info.name,
        "kind": info.kind,
        "dtype": None if info.dtype is None else str(info.dtype),
        "declared_shape": None if info.shape is None else list(info.shape),
    }


def _output(info: TensorInfo, run: Run) -> dict[str, Any]:
    if found := run.nodes.output_type(info.name):
        return _declared(info) | {"dtype": str(found.dtype), "shape": list(found.shape)}
    return _declared(info) | {"shape": None}


def _buckets(variants: Sequence[Variant]) -> list[dict[str, Any]]:
    found: dict[tuple[str, int, int], None] = {}
    for variant in variants:
        if (template := variant.template) and (sizes := variant.sizes):
            for symbol in template.used_symbols:
                found[template.scope.names[symbol], *sizes.bucket.ranges[symbol]] = None
    return [{"size": name, "least": least, "most": most} for name, least, most in found]


def _pins(variants: Sequence[Variant]) -> list[dict[str, Any]]:
    found = dict.fromkeys(
        (str(n), pin.cause, pin.reason) for x in variants for n, pin in x.pins.items()
    )
    return [{"size": name, "node": cause, "reason": reason} for name, cause, reason in found]
