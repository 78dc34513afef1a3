"""An INT8 convolution whose int32 sums are scaled, shifted, rectified and stored as int8."""

import numpy as np

from onnx2cudnn import cudnn

graph = cudnn.Graph()
x = graph.tensor((8, 64, 28, 28), np.int8, layout="channels_last")
w = graph.tensor((32, 64, 3, 3), np.int8, layout="channels_last")
scale, bias = (graph.tensor((1, 32, 1, 1), np.float32, layout="channels_last") for _ in range(2))
graph.output(graph.activation("relu", graph.conv(x, w, padding=1) * scale + bias), np.int8)

random = np.random.default_rng(0)
inputs = {
    x: random.integers(-128, 128, x.shape, np.int8),
    w: random.integers(-127, 128, w.shape, np.int8),
    # The scale of x, times that of each filter, over that of the result.
    scale: 2.0 ** random.integers(-13, -10, scale.shape),
    bias: random.integers(-20, 20, bias.shape),  # in steps of the result
}
with graph.build() as plan:
    (result,) = plan.run(inputs)
print(result.dtype, result.shape, "on", plan.engine)
