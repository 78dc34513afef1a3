"""cuDNN's backward activations take the forward input and the gradient of the forward result."""

import numpy as np

from onnx2cudnn import cudnn

data, upstream = np.random.default_rng(0).normal(0, 2, (2, 2, 3, 4, 5))
gradients = {}
for name in [
    "relu",
    "leaky_relu",
    "sigmoid",
    "tanh",
    "elu",
    "softplus",
    "swish",
    "gelu",
    "gelu_tanh",
]:
    graph = cudnn.Graph()
    x, dy = graph.tensor(data.shape, np.float32), graph.tensor(data.shape, np.float32)
    graph.output(graph.activation_gradient(name, x, dy))
    with graph.build() as plan:
        (gradients[name],) = plan.run({x: data, dy: upstream})
    print(name, gradients[name].flat[0])
