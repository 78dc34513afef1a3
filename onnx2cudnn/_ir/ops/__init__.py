"""The primitives. Each has a type rule and a meaning in NumPy."""

from onnx2cudnn._ir.ops.attention import Attention, Expression, KeySpans
from onnx2cudnn._ir.ops.base import Op
from onnx2cudnn._ir.ops.caches import Append, Keep
from onnx2cudnn._ir.ops.movement import (
    BitCast,
    Concat,
    Gather,
    GatherElements,
    Interpolate,
    Join,
    Pad,
    Sample,
    Scatter,
)
from onnx2cudnn._ir.ops.ordering import ArgSort, Cumulative, ListKept, Suppress, Top
from onnx2cudnn._ir.ops.pointwise import Cast, Copy, Elementwise, Pointwise
from onnx2cudnn._ir.ops.products import MatMul
from onnx2cudnn._ir.ops.quantised import Dequantize, DynamicQuantize, Quantize, Unpack
from onnx2cudnn._ir.ops.recurrent import Recurrent
from onnx2cudnn._ir.ops.rows import Norm, NormWithStatistics, Reduce, RowMax, RowOp, Softmax
from onnx2cudnn._ir.ops.tokens import TokenOrder
from onnx2cudnn._ir.ops.views import Expand, Reshape, Slice, Transpose, View
from onnx2cudnn._ir.ops.windows import Conv, ConvTranspose, Pool, Unfold, Window

__all__ = [
    "Append",
    "ArgSort",
    "Attention",
    "BitCast",
    "Cast",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Copy",
    "Cumulative",
    "Dequantize",
    "DynamicQuantize",
    "Elementwise",
    "Expand",
    "Expression",
    "Gather",
    "GatherElements",
    "Interpolate",
    "Join",
    "Keep",
    "KeySpans",
    "ListKept",
    "MatMul",
    "Norm",
    "NormWithStatistics",
    "Op",
    "Pad",
    "Pointwise",
    "Pool",
    "Quantize",
    "Recurrent",
    "Reduce",
    "Reshape",
    "RowMax",
    "RowOp",
    "Sample",
    "Scatter",
    "Slice",
    "Softmax",
    "Suppress",
    "TokenOrder",
    "Top",
    "Transpose",
    "Unfold",
    "Unpack",
    "View",
    "Window",
]
