"""Partitions as cuDNN graphs."""

from onnx2cudnn._backends.cudnn.family import FUSED, SPLIT, is_precompiled, may_gain_by_splitting

__all__ = ["FUSED", "SPLIT", "is_precompiled", "may_gain_by_splitting"]
