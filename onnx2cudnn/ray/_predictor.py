"""Runs a model over a Ray dataset. Ray places the actors, feeds them and restarts them.

dataset.map_batches(Predictor, fn_constructor_args=[model], num_gpus=1, batch_size=256)
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx2cudnn._api.inputs import check_names
from onnx2cudnn._api.session import Session
from onnx2cudnn._importer.reading.files import ModelSource
from onnx2cudnn._ir.types import Array
from onnx2cudnn._util.errors import InputError
from onnx2cudnn.ray._opening import open_session


class Predictor:
    """Replaces the columns that are named as the model's inputs with its outputs.

    Args:
        model: A `Session`, or what one opens. A path must exist on every machine.
        options: Those of `Session`. `device` defaults to "cuda": the GPU that Ray gave the actor.
    """

    def __init__(self, model: Session | ModelSource, **options: Any) -> None:
        self.session = open_session(model, options)
        first_sizes = [info.shape[0] for info in self.session.inputs if info.shape]
        self._fixed_rows = next((n for n in first_sizes if isinstance(n, int)), None)

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        names = {info.name for info in self.session.inputs}
        inputs = {name: _dense(name, column) for name, column in batch.items() if name in names}
        kept = {name: column for name, column in batch.items() if name not in names}
        check_names(self.session._model, inputs)
        for info in self.session.outputs:
            if info.name in kept:
                raise InputError(f"an output would replace the column {info.name!r}; rename that")

        rows = len(next(iter(batch.values())))
        if self._fixed_rows is None or self._fixed_rows == rows:
            return kept | self._run(inputs, rows)
        if not rows:
            raise InputError(f"the batch is empty, and the model takes {self._fixed_rows} rows")
        # The last row fills the last run.
        padded = np.arange(rows + -rows % self._fixed_rows).clip(max=rows - 1)
        runs = [
            self._run({name: column[chosen] for name, column in inputs.items()}, len(chosen))
            for chosen in padded.reshape(-1, self._fixed_rows)
        ]
        return kept | {name: np.concatenate([run[name] for run in runs])[:rows] for name in runs[0]}

    def _run(self, inputs: Mapping[str, Array], rows: int) -> dict[str, Array]:
        outputs = self.session.run(inputs)
        for name, output in outputs.items():
            if not isinstance(output, np.ndarray) or output.shape[:1] != (rows,):
                raise InputError(
                    f"output {name!r} does not have one row for each of the {rows} that went in; "
                    "call a Session from a class of your own, which arranges it into rows"
                )
        return outputs


def _dense(name: str, column: Array) -> Array:
    """Ray gives a column of lists as an array of arrays."""
    if column.dtype != object:
        return column
    try:
        return np.stack([_dense(name, np.asarray(row)) if np.ndim(row) else row for row in column])
    except ValueError:
        raise InputError(f"the rows of column {name!r} differ in shape; pad them") from None
