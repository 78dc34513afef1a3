"""Keeps an output from replacing a model's own files."""

from __future__ import annotations

import os
from pathlib import Path

from onnx2cudnn._api.archive import is_compiled
from onnx2cudnn._util.atomic import check_spares, check_writable
from onnx2cudnn._util.late_import import importing


def check_output(output: Path, model: os.PathLike[str] | None, recompiles: bool = False) -> None:
    """Refuses a place that cannot be written, or that holds the model or its weights.

    A compiled model may replace itself if the writer `recompiles` it, which loses nothing.
    """
    if model and os.path.isfile(model):
        compiled = is_compiled(model)
        if not (compiled and recompiles):
            check_spares(output, [Path(model)], "the model itself")
        if not compiled:
            with importing:
                from onnx2cudnn._importer.reading import files
            file = files.OnnxFile.of(model)
            data = file.data_paths(files.read_model(file)[0])
            check_spares(output, data, "the model's external data")
    check_writable(output)
