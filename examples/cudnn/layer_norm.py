"""Layer norm over the last two axes of five, with no bias, and with its statistics."""

import numpy as np

from onnx2cudnn import cudnn

random = np.random.default_rng(0)
data, gain = random.standard_normal((2, 3, 4, 5, 6)), random.standard_normal((5, 6))

graph = cudnn.Graph()
x, scale = graph.tensor(data.shape, np.float32), graph.tensor(gain.shape, np.float32)
for tensor in graph.layer_norm(x, scale, axis=-2, epsilon=1e-5, statistics=True):
    graph.output(tensor)
with graph.build() as plan:
    result, mean, inverse_deviation = plan.run({x: data, scale: gain})
print(result.shape, mean.shape)
