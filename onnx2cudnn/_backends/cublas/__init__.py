"""GEMMs on cuBLASLt, with its built-in bias, residual and activation."""

from onnx2cudnn._backends.cublas.family import FAMILY, REASON, takes_whole_epilogue

__all__ = ["FAMILY", "REASON", "takes_whole_epilogue"]
