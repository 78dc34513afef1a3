"""The general path of a call, which compiles whatever it needs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

import numpy as np

from onnx2cudnn._api.diagnosis import Diagnosis
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._importer.model import Block
from onnx2cudnn._ir.types import FLOATS
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.decode.mismatch import blame_inputs
from onnx2cudnn._runtime.decode.state import zeros
from onnx2cudnn._runtime.devices.base import Datum, Tensor
from onnx2cudnn._runtime.executor import Executor
from onnx2cudnn._runtime.programs.pruning import PrunedBlocks
from onnx2cudnn._runtime.replay import Replay, find_replay
from onnx2cudnn._util.errors import Error, InputError, ModelError


class Execution:
    """`only` names the outputs to compute. With None it is all of them."""

    def __init__(self, context: Context) -> None:
        self._context, self._engine = context, context.engine
        self._diagnosis = Diagnosis(self._engine.model)
        self._pruned = PrunedBlocks(self._engine.model.main)

    def run(
        self, feeds: dict[str, Datum], only: frozenset[str] | None, to_host: bool
    ) -> tuple[dict[str, Datum], Replay | None]:
        """The results, and any quicker way to repeat the run."""
        engine, executor, block = self._engine, Executor(self._context), self._block(only)
        engine.before_run()
        try:
            computed = executor.run(block, feeds, to_host)
        except (InputError, ModelError) as error:
            if spec := engine.state_specs.usual:
                blame_inputs(error, spec, feeds)
            raise
        engine.after_run()
        repeats = engine.is_final(executor.last) and executor.last.spans(block)
        replay = find_replay(executor.last, block.outputs) if repeats else None
        return dict(zip(block.outputs, computed, strict=True)), replay

    def blame(self, error: Error, feeds: Mapping[str, Datum], only: frozenset[str] | None) -> None:
        """Raises an `InputError` that names the input at fault, or else returns."""
        if not all(isinstance(x, np.ndarray | DeviceArray) for x in feeds.values()):
            return
        (device := self._context.device).abandon()
        arrays = {
            name: zeros(x.dtype, x.shape) if x.dtype in FLOATS else device.to_host(x)
            for name, x in cast(dict[str, Tensor], feeds).items()
        }
        if cause := self._diagnosis.explain(error, self._block(only), arrays):
            raise InputError(f"{cause}\n  {error}") from None

    def _block(self, only: frozenset[str] | None) -> Block:
        return self._engine.model.main if only is None else self._pruned.computing(only)
