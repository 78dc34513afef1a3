"""Convolution, bias and ReLU as one plan."""

import numpy as np

from onnx2cudnn import cudnn

graph = cudnn.Graph()
x = graph.tensor((8, 64, 56, 56), np.float16, layout="channels_last")
w = graph.tensor((32, 64, 3, 3), np.float16, layout="channels_last")
bias = graph.tensor((1, 32, 1, 1), np.float16, layout="channels_last")
graph.output(graph.activation("relu", graph.conv(x, w, padding=1) + bias))

inputs = {t: np.random.default_rng(0).standard_normal(t.shape) for t in (x, w, bias)}
with graph.build() as plan:
    (result,) = plan.run(inputs)
print(result.shape, plan.engine)
