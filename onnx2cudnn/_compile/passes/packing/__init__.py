"""Leaves out the work on a batch's padding."""

from onnx2cudnn._compile.passes.packing.rewriting import pack_tokens
from onnx2cudnn._compile.passes.packing.zeroing import zero_padding

__all__ = ["pack_tokens", "zero_padding"]
