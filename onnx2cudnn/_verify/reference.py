"""Where the right outputs come from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx2cudnn._api import compiled_model
from onnx2cudnn._api.archive import is_compiled, read_archive
from onnx2cudnn._api.session import Session
from onnx2cudnn._importer.reading import files
from onnx2cudnn._util.errors import Error


class Unavailable(Error):
    """ONNX Runtime is missing, or cannot run the model."""


def from_onnxruntime(model: str, inputs: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Its name and the outputs. It runs the graph as written, on the CPU."""
    try:
        import onnxruntime
    except ImportError as error:
        raise Unavailable(f"ONNX Runtime does not load: {error}") from None

    source: Any = compiled_model.unpack(read_archive(model)) if is_compiled(model) else model
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        if isinstance(source, files.Unpacked):
            whole, data = files.read_model(source)
            files.embed_data(whole, data)
            source = whole.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        results = session.run(None, dict(inputs))
    except Exception as error:  # its errors share no base
        raise Unavailable(f"ONNX Runtime cannot run the model: {error}".strip()) from None
    names = (output.name for output in session.get_outputs())
    return f"ONNX Runtime {onnxruntime.__version__}", dict(zip(names, results, strict=True))


def from_cpu_executor(model: str, inputs: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    with Session(model, device="cpu", precision="fp32") as session:
        return "the CPU executor in fp32", session.run(inputs)
