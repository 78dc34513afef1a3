"""LSTM, GRU and RNN: as one primitive where cuDNN can express them, and otherwise step by step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from onnx2cudnn._importer.lowerings.onnx.activations import (
    hard_sigmoid,
    softsign,
    thresholded_relu,
)
from onnx2cudnn._importer.lowerings.onnx.indexing import from_start
from onnx2cudnn._importer.lowerings.registry import Floats, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits, ops
from onnx2cudnn._ir.constants import is_filled_with
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.ops.recurrent import GATE_ORDER, GATES, Cell
from onnx2cudnn._ir.types import BFLOAT16, INT64, require
from onnx2cudnn._util.errors import InputError, UnsupportedError

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Callable[[Value], Value]

# Each activation's meaning, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], Floats]] = {
    "relu": (lambda b, x: b.apply("relu", x), ()),
    "tanh": (lambda b, x: b.apply("tanh", x), ()),
    "sigmoid": (lambda b, x: b.apply("sigmoid", x), ()),
    "softplus": (lambda b, x: b.apply("softplus", x), ()),
    "softsign": (softsign, ()),
    "leakyrelu": (lambda b, x, alpha: b.apply("leaky_relu", x, alpha), (0.01,)),
    "elu": (lambda b, x, alpha: b.apply("elu", x, alpha), (1.0,)),
    "thresholdedrelu": (lambda b, x, alpha: thresholded_relu(b, x, alpha=alpha), (1.0,)),
    "affine": (lambda b, x, alpha, beta: b.add(b.mul(x, alpha), beta), (1.0, 0.0)),
    "scaledtanh": (
        lambda b, x, alpha, beta: b.mul(b.apply("tanh", b.mul(x, beta)), alpha),
        (1.0, 1.0),
    ),
    "hardsigmoid": (
        lambda b, x, alpha, beta: hard_sigmoid(b, x, alpha=alpha, beta=beta),
        (0.2, 0.5),
    ),
}


@dataclass(frozen=True)
class _Layer:
    """A layer's operands, with steps first and every optional one filled in but `lengths`."""

    b: Tracer
    x: Value
    w: Value
    r: Value
    bias: Value
    lengths: Value | None
    states: list[Value]
    direction: Direction
    batch_first: bool

    @staticmethod
    def of(
        b: Tracer,
        gates: int,
        x: Value,
        w: Value,
        r: Value,
        bias: Value | None,
        lengths: Value | None,
        states: list[Value | None],
        direction: Direction,
        layout: int,
        hidden_size: int | None,
    ) -> _Layer:
        require(x.rank == w.rank == r.rank == 3, "X, W and R must have rank 3")
        x = b.move_axis(x, 1, 0) if layout else x
        directions, hidden = _direction_count(direction), hidden_size or r.shape[2]
        shape = (directions, x.shape[1], hidden)
        initial = [b.move_axis(s, layout, 0) if s else b.full(shape, 0, x.dtype) for s in states]
        bias = bias or b.full((directions, 2 * gates * hidden), 0, x.dtype)
        expected = [
            (w, (directions, gates * hidden, x.shape[2])),
            (r, (directions, gates * hidden, hidden)),
            (bias, (directions, 2 * gates * hidden)),
            *((state, shape) for state in initial),
        ]
        if lengths:
            expected.append((lengths, shape[1:2]))
        for operand, wanted in expected:
            require(
                operand and operand.shape == wanted,
                f"an input has shape {operand and operand.shape}, where {wanted} is needed",
            )
        return _Layer(b, x, w, r, bias, lengths, initial, direction, bool(layout))

    @property
    def suits_cudnn(self) -> bool:
        return self.x.size > 0 and self.x.dtype != BFLOAT16

    def activations(
        self, names: Sequence[str], alphas: Floats, betas: Floats, clip: float | None
    ) -> list[Activation]:
        """Each function takes the next alpha and beta that are left, if it has such parameters."""
        require(clip is None or clip >= 0, f"clip is {clip}, and must be 0 or more")
        b, supplies = self.b, (iter(alphas), iter(betas))

        def bound(name: str) -> Activation:
            if name not in _ACTIVATIONS:
                raise UnsupportedError(f"activation '{name}' is not supported")
            function, defaults = _ACTIVATIONS[name]
            parameters = [*map(next, supplies, defaults)]
            return lambda x: function(
                b, x if clip is None else b.clamp(x, -clip, clip), *parameters
            )

        return [*map(bound, names)]

    def on_cudnn(self, cell: Cell) -> tuple[Value, ...]:
        b, (steps, batch, _), (directions, _, hidden) = self.b, self.x.shape, self.states[0].shape
        limits.check_table(steps, batch)
        lengths = b.known(self.lengths)[0] if self.lengths else np.full(batch, steps)
        if lengths.min() < 0 or lengths.max() > steps:
            raise InputError(f"sequence_lens {lengths.tolist()} must lie between 0 and {steps}")

        def reordered(parameter: Value, groups: int = 1) -> Value:
            gated = b.reshape(
                parameter,
                (
                    directions * groups,
                    GATES[cell],
                    parameter.size // (directions * groups * GATES[cell]),
                ),
            )
            return b.reshape(
                b.take(gated, 1, GATE_ORDER[cell]), (directions, parameter.size // directions)
            )

        def reversed_in_time(x: Value) -> Value:
            if self.direction != "reverse":
                return x
            if (lengths == steps).all():
                return b.slice(x, 0, range(steps)[::-1])
            step = np.arange(steps)[:, None]
            source = np.where(step < lengths, lengths - 1 - step, step)
            return b.take(b.flatten(x, 2), 0, source * batch + np.arange(batch))

        parts = b.concat([reordered(self.w), reordered(self.r)], 1), reordered(self.bias, 2)
        weights = b.concat([b.reshape(part, (part.size,)) for part in parts], 0)
        op = ops.Recurrent(cell, tuple(np.maximum(lengths, 1).tolist()))
        y, *states = b.emit_all(op, reversed_in_time(self.x), weights, *self.states)
        y = reversed_in_time(y)
        if not lengths.all():
            y, *states = (
                b.where(b.constant(lengths[:, None] > 0), result, 0) for result in (y, *states)
            )
        return self._arranged(
            b.move_axis(b.reshape(y, (steps, batch, directions, hidden)), 2, 1), states
        )

    def stepped(
        self, step: Callable[[int, Value, Value, Value, list[Value]], list[Value]]
    ) -> tuple[Value, ...]:
        """`step` takes the direction, the projected input, R.T, R's bias and the states."""
        b, (steps, _, _), (directions, batch, hidden) = self.b, self.x.shape, self.states[0].shape
        lengths = self.lengths
        if lengths:
            lengths = from_start(b, b.unsqueeze(b.cast(lengths, INT64), 1), steps + 1)
        limits.check_primitives(directions * steps)
        outputs, finals = [], []
        for d in range(directions):
            w, r = (b.move_axis(b.select(m, 0, d), 0, 1) for m in (self.w, self.r))
            w_bias, r_bias = b.split(b.select(self.bias, 0, d), 0, [r.shape[1]] * 2)
            projected = b.add(b.matmul(self.x, w), w_bias)
            states, ys = [b.select(state, 0, d) for state in self.states], {}
            for t in range(steps)[:: -1 if d or self.direction == "reverse" else 1]:
                new = step(d, b.select(projected, 0, t), r, r_bias, states)
                ys[t] = new[0]
                if lengths:
                    live = b.apply("less", t, lengths)
                    ys[t] = b.where(live, new[0], 0)
                    new = [b.where(live, *pair) for pair in zip(new, states, strict=True)]
                states = new
            outputs.append(
                b.stack([ys[t] for t in range(steps)], 0)
                if steps
                else b.full((0, batch, hidden), 0, w.dtype)
            )
            finals.append(
                [b.where(b.apply("less", 0, lengths), s, 0) if lengths else s for s in states]
            )
        return self._arranged(
            b.stack(outputs, 1), [b.stack(each, 0) for each in zip(*finals, strict=True)]
        )

    def _arranged(self, y: Value, states: Sequence[Value]) -> tuple[Value, ...]:
        if not self.batch_first:
            return y, *states
        return self.b.move_axis(y, 2, 0), *(self.b.move_axis(state, 1, 0) for state in states)


def _direction_count(direction: Direction) -> int:
    return 2 if direction == "bidirectional" else 1


def _names(given: tuple[str, ...] | None, defaults: list[str], direction: Direction) -> list[str]:
    count = len(defaults) * _direction_count(direction)
    names = [name.lower() for name in given or defaults * 2][:count]
    require(len(names) == count, f"it needs {count} activations")
    return names


@lowers("RNN", pins=True)
def rnn(
    b: Tracer,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Value, ...]:
    layer = _Layer.of(b, 1, x, w, r, bias, lengths, [h], direction, layout, hidden_size)
    names = _names(activations, ["tanh"], direction)
    if layer.suits_cudnn and clip is None and set(names) in ({"tanh"}, {"relu"}):
        return layer.on_cudnn("tanh" if names[0] == "tanh" else "relu")
    functions = layer.activations(names, activation_alpha, activation_beta, clip)
    return layer.stepped(
        lambda d, x, r, r_bias, states: [
            functions[d](b.add(b.add(b.matmul(states[0], r), r_bias), x))
        ]
    )


@lowers("GRU", pins=True)
def gru(
    b: Tracer,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    layer = _Layer.of(b, 3, x, w, r, bias, lengths, [h], direction, layout, hidden_size)
    names = _names(activations, ["sigmoid", "tanh"], direction)
    if (
        layer.suits_cudnn
        and clip is None
        and linear_before_reset
        and names == _names(None, ["sigmoid", "tanh"], direction)
    ):
        return layer.on_cudnn("gru")
    functions = layer.activations(names, activation_alpha, activation_beta, clip)

    def step(d: int, x: Value, r: Value, r_bias: Value, states: list[Value]) -> list[Value]:
        (h,), (f, g) = states, functions[2 * d : 2 * d + 2]
        size = h.shape[1]
        (x_gates, x_new), (r_gates, r_new), (gates_bias, new_bias) = (
            b.split(v, v.rank - 1, [2 * size, size]) for v in (x, r, r_bias)
        )
        update, reset = map(
            f, b.split(b.add(b.add(b.matmul(h, r_gates), gates_bias), x_gates), 1, [size] * 2)
        )
        recurrent = b.add(b.matmul(h if linear_before_reset else b.mul(reset, h), r_new), new_bias)
        new = g(b.add(b.mul(reset, recurrent) if linear_before_reset else recurrent, x_new))
        return [b.add(new, b.mul(update, b.sub(h, new)))]

    return layer.stepped(step)


@lowers("LSTM", pins=True)
def lstm(
    b: Tracer,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    layer = _Layer.of(b, 4, x, w, r, bias, lengths, [h, c], direction, layout, hidden_size)
    usual = ["sigmoid", "tanh", "tanh"]
    names = _names(activations, usual, direction)
    peepholes = None if peepholes and is_filled_with(peepholes, 0) else peepholes
    if (
        layer.suits_cudnn
        and clip is None
        and not (peepholes or input_forget)
        and names == _names(None, usual, direction)
    ):
        return layer.on_cudnn("lstm")
    # The clip bounds the gates' inputs, and not the cell state.
    gates, unclipped = (
        layer.activations(names, activation_alpha, activation_beta, bound) for bound in (clip, None)
    )

    def step(d: int, x: Value, r: Value, r_bias: Value, states: list[Value]) -> list[Value]:
        (h, c), (f, g, _) = states, gates[3 * d : 3 * d + 3]
        size = h.shape[1]
        sums = b.split(b.add(b.add(b.matmul(h, r), r_bias), x), 1, [size] * 4)

        def gate(index: int, cell: Value) -> Value:
            if not peepholes:
                return f(sums[index])
            return f(
                b.add(
                    sums[index],
                    b.mul(b.split(b.select(peepholes, 0, d), 0, [size] * 3)[index], cell),
                )
            )

        forget = b.sub(1, gate(0, c)) if input_forget else gate(2, c)
        c = b.add(b.mul(forget, c), b.mul(gate(0, c), g(sums[3])))
        return [b.mul(gate(1, c), unclipped[3 * d + 2](c)), c]

    return layer.stepped(step)
