"""Shows from a graph that padding a sequence at its end changes nothing at its true positions.

The graph has one row, and one symbol: the length. Each primitive has a rule, which either keeps
that claim for its result or gives up. An attention mask is padded with zeros, and the rules follow
those to where they hide keys or drop out of a sum. Any other input repeats its last position.
"""

from onnx2cudnn._compile.analysis.padding.facts import PaddingShows, Precondition
from onnx2cudnn._compile.analysis.padding.rules import PaddingAnalysis

__all__ = ["PaddingAnalysis", "PaddingShows", "Precondition"]
