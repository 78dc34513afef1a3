"""Float64 computations that share nothing with the package."""

import math

import numpy as np

erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.where(x > 0, x, 0.01 * x),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "swish": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def slope(function, x):
    x = x.astype(np.float64)
    return (function(x + 1e-6) - function(x - 1e-6)) / 2e-6


def correlate(x, w, padding=0):
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))
    return np.tensordot(windows, w.astype(np.float64), [(1, 4, 5), (1, 2, 3)]).transpose(0, 3, 1, 2)


def normalise(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    mean, factor = x.mean(axes, keepdims=True), 1 / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return (x - mean) * factor, mean, factor


def batch_norm(x, scale, bias, mean, variance, momentum=0.9):
    x, axes = x.astype(np.float64), (0, *range(2, x.ndim))
    y = np.moveaxis(np.moveaxis(normalise(x, axes)[0], 1, -1) * scale + bias, -1, 1)
    return (
        y,
        momentum * mean + (1 - momentum) * x.mean(axes),
        momentum * variance + (1 - momentum) * x.var(axes),
    )


def lstm_last_step(x, w, r):
    """For batch-major `x`, and one direction's weights in ONNX's gate order."""
    h = c = np.zeros((len(x), r.shape[1]))
    for step in x.astype(np.float64).swapaxes(0, 1):
        i, o, f, g = np.split(step @ w.T + h @ r.T, 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
    return h
