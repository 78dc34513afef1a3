"""Shows from a model's graph whether one position along an axis can affect another.

The model is traced once, with a symbol for that axis's size, and each primitive has a rule. The
verdict errs only towards "unknown".
"""

from onnx2cudnn._compile.analysis.independence.verdict import Finding, Verdict, analyse

__all__ = ["Finding", "Verdict", "analyse"]
