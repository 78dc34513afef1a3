"""Writes the file that `SessionOptions.optimized_model_filepath` names."""

from __future__ import annotations

import warnings
from pathlib import Path

import onnx

from onnx2cudnn._api.compiled_model import Origin
from onnx2cudnn._importer.reading import files
from onnx2cudnn._util.atomic import output_file
from onnx2cudnn.ort._settings import SessionOptions

_DATA_FILE = "session.optimized_model_external_initializers_file_name"


def save_optimized_model(origin: Origin, settings: SessionOptions) -> None:
    """The graph is written as it came, since onnx2cudnn's own rewrites have no form in ONNX.

    Tools such as Optimum's `ORTOptimizer` read it back, and make their own fusions in Python.
    """
    path, entries = Path(settings.optimized_model_filepath), settings._entries
    if entries.get("session.save_model_format", path.suffix[1:]).lower() == "ort":
        message = "onnx2cudnn writes no file for optimized_model_filepath in the .ort format"
        warnings.warn(message, stacklevel=3)
        return
    origin.check_output(path)
    model, source, _ = origin.read()
    # The reader shows large weights in the model's own file as external data too.
    external = [x for x in files.tensors_within(model) if x.data_location == x.EXTERNAL]
    if isinstance(source, files.OnnxFile) and source.data_paths(model) - {source.path}:
        location = entries.get(_DATA_FILE, f"{path.name}.data")
        origin.check_output(path.parent / location)
        _copy_weights(external, source, path.parent, location)
    else:
        files.embed_data(model, source)
    with output_file(path) as file:
        file.write(model.SerializeToString())
    message = "optimized_model_filepath gets the graph unchanged; it is optimised when opened"
    warnings.warn(message, stacklevel=3)


def _copy_weights(
    tensors: list[onnx.TensorProto], source: files.OnnxFile, folder: Path, location: str
) -> None:
    with output_file(folder / location) as file:
        for tensor in tensors:
            offset, length = file.tell(), file.write(files.external_bytes(tensor, source))
            files.point_at(tensor, location, offset=offset, length=length)
