"""A plain float32 NCHW convolution. The builder asks cuDNN's heuristics for the engine."""

import numpy as np

from onnx2cudnn import cudnn

image = np.zeros((1, 3, 4, 4), np.float32)
image[..., 1:3, 1:3] = 1
kernel = np.tile(np.float32([1, 0, 1]), (1, 3, 3, 1))

graph = cudnn.Graph()
x, w = graph.tensor(image.shape, np.float32), graph.tensor(kernel.shape, np.float32)
graph.output(graph.conv(x, w))
with graph.build() as plan:
    (result,) = plan.run({x: image, w: kernel})
print(result)  # four sixes
