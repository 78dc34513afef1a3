"""Many GPUs through Ray: `Predictor` for a dataset, and `deployment` for HTTP.

This imports without Ray.
"""

from onnx2cudnn.ray._deployment import deployment
from onnx2cudnn.ray._predictor import Predictor

__all__ = ["Predictor", "deployment"]
