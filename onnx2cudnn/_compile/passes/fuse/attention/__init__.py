"""Fuses attention, however a model spells it."""

from onnx2cudnn._compile.passes.fuse.attention.recognition import rules
from onnx2cudnn._compile.passes.fuse.attention.structure import structure_masks

__all__ = ["rules", "structure_masks"]
