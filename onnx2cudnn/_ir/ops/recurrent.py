"""Recurrent layers, in the form that cuDNN runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from onnx2cudnn._ir.ops.base import Op, common_dtype
from onnx2cudnn._ir.ops.pointwise import FUNCTIONS
from onnx2cudnn._ir.types import FLOATS, Array, Shape, TensorType, require

Cell: TypeAlias = Literal["relu", "tanh", "lstm", "gru"]
GATES: dict[Cell, int] = {"relu": 1, "tanh": 1, "lstm": 4, "gru": 3}
# ONNX's gates in the order that `Recurrent` has them.
GATE_ORDER: dict[Cell, list[int]] = {
    "relu": [0],
    "tanh": [0],
    "lstm": [0, 2, 3, 1],
    "gru": [1, 0, 2],
}


@dataclass(frozen=True)
class Recurrent(Op):
    """One layer over `x` of `[steps, batch, inputs]`.

    The states, `h` and for an LSTM `c`, are `[directions, batch, hidden]`; a second direction runs
    backwards. The results are `[steps, batch, directions * hidden]`, zero past each sample's
    length, and the last states.

    `weights` is one vector: each direction's input and recurrent matrices, then each direction's
    input and recurrent biases. An LSTM's gates are in the order input, forget, cell, output; a
    GRU's are reset, update, new, and it resets after the recurrent product.
    """

    kind = "rnn"
    cell: Cell
    lengths: Shape  # of each sample, at least 1

    @property
    def name(self) -> str:
        return self.cell if self.cell in ("lstm", "gru") else "rnn"

    def infer(self, x: TensorType, weights: TensorType, *states: TensorType) -> list[TensorType]:
        require(x.dtype in FLOATS, f"{self.name} is not defined on {x.dtype}")
        directions, batch, hidden = states[0].shape
        size = directions * GATES[self.cell] * hidden * (x.shape[2] + hidden + 2)
        fits = weights.size == size and batch == x.shape[1] and len(set(states)) == 1
        require(fits, f"the weights and states do not suit the input {x}")
        return [
            TensorType(common_dtype(x, weights, *states), (*x.shape[:2], directions * hidden)),
            *states,
        ]

    def evaluate(self, x: Array, weights: Array, *initial: Array) -> list[Array]:
        directions, batch, hidden = initial[0].shape
        rows = GATES[self.cell] * hidden
        matrices, biases = np.split(weights, [weights.size - directions * 2 * rows])
        y, states = np.zeros((len(x), batch, directions, hidden), x.dtype), np.stack(initial)
        for d, both in enumerate(matrices.reshape(directions, -1)):
            w, r = (m.reshape(rows, -1) for m in np.split(both, [rows * x.shape[2]]))
            w_bias, r_bias = biases.reshape(directions, 2, rows)[d]
            projected = x @ w.T + w_bias
            for t in range(len(x))[:: -1 if d else 1]:
                live = t < np.array(self.lengths)
                stepped = self._step(projected[t], states[0, d] @ r.T + r_bias, states[-1, d])
                states[:, d, live] = np.stack(stepped)[:, live]
                y[t, live, d] = states[0, d, live]
        return [y.reshape(len(x), batch, -1), *states]

    def _step(self, from_input: Array, from_state: Array, carried: Array) -> list[Array]:
        sigmoid, total = FUNCTIONS["sigmoid"], from_input + from_state
        if self.cell == "lstm":
            i, f, g, o = np.split(total, 4, axis=1)
            c = sigmoid(f) * carried + sigmoid(i) * np.tanh(g)
            return [sigmoid(o) * np.tanh(c), c]
        if self.cell == "gru":
            reset, update, _ = np.split(sigmoid(total), 3, axis=1)
            new = slice(2 * carried.shape[1], None)
            return [
                (1 - update) * np.tanh(from_input[:, new] + reset * from_state[:, new])
                + update * carried
            ]
        return [FUNCTIONS[self.cell](total)]
