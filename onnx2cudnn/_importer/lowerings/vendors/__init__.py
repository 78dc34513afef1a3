"""The ops that exporters write for TensorRT's plugins."""

from onnx2cudnn._importer.lowerings.vendors import mmdeploy, tensorrt  # noqa: F401
