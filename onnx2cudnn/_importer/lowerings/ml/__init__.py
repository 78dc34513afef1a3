"""Classical models on numbers, of the domain ai.onnx.ml."""

from onnx2cudnn._importer.lowerings.ml import features, linear, trees  # noqa: F401
