"""A batch-major LSTM's last step is its last hidden state. The first result has every step."""

import numpy as np

from onnx2cudnn import cudnn

batch, steps, inputs, hidden = 3, 5, 2, 4
random = np.random.default_rng(0)
x = random.standard_normal((batch, steps, inputs), np.float32)
w, r = (random.standard_normal((1, 4 * hidden, size)) for size in (inputs, hidden))

_, last_hidden, _ = cudnn.rnn("lstm", x, w, r, batch_first=True)
result = last_hidden[0]
print(result.shape)  # (3, 4)
