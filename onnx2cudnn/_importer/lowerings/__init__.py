"""One function for each ONNX op, by domain. Importing a module registers its lowerings."""

from onnx2cudnn._importer.lowerings import microsoft, ml, onnx, vendors  # noqa: F401
