"""Batch norm in training, with running statistics by ONNX's conventions."""

import numpy as np

from onnx2cudnn import cudnn

random = np.random.default_rng(0)
data = random.normal(1, 2, (4, 32, 16, 16))
parameters = random.uniform(0.5, 1.5, (4, 32))  # scale, bias, running mean, running variance

graph = cudnn.Graph()
x = graph.tensor(data.shape, np.float32)
vectors = [graph.tensor((32,), np.float32) for _ in parameters]
for tensor in graph.batch_norm(x, *vectors, momentum=0.9):
    graph.output(tensor)
with graph.build() as plan:
    result, running_mean, running_variance = plan.run(
        {x: data, **dict(zip(vectors, parameters, strict=True))}
    )
print(running_mean[:4], running_variance[:4])
