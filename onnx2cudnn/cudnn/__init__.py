"""A typed builder for cuDNN operation graphs: the same one that the runtime uses."""

from onnx2cudnn.cudnn._graph import Graph
from onnx2cudnn.cudnn._refusal import Refusal
from onnx2cudnn.cudnn._run import Plan, rnn
from onnx2cudnn.cudnn._tensor import Tensor

__all__ = ["Graph", "Plan", "Refusal", "Tensor", "rnn"]
