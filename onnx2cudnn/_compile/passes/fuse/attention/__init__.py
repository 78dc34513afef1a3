"""Fuses attention, however a model spells it."""

from onnx2cudnn._compile.passes.fuse.attention.recognition import rules
from onnx2cudnn._compile.passes.fuse.attention.spans import add_key_spans

__all__ = ["add_key_spans", "rules"]
