"""Fuses attention, however a model spells it."""

from onnx2cudnn._compile.passes.fuse.attention.recognition import ANALYSIS_RULES, rules
from onnx2cudnn._compile.passes.fuse.attention.structure import structure_masks

__all__ = ["ANALYSIS_RULES", "rules", "structure_masks"]
