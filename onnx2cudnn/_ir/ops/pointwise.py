"""Primitives whose every result element depends on one element of each operand."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx2cudnn._ir.ops.base import Op, common_dtype
from onnx2cudnn._ir.types import (
    BOOL,
    FLOATS,
    INTEGERS,
    SMALL_INTEGERS,
    Array,
    DType,
    TensorType,
    broadcast,
    compute_dtype,
    require,
)
from onnx2cudnn._util.errors import IndexFault, ModelError


@dataclass(frozen=True)
class Elementwise(Op):
    kind = "pointwise"


@dataclass(frozen=True)
class Pointwise(Elementwise):
    """Applies one of `FUNCTIONS` to operands that broadcast."""

    function: str

    @property
    def name(self) -> str:
        return self.function

    def infer(self, *inputs: TensorType) -> TensorType:
        typed = inputs
        if self.function == "where":
            require(inputs[0].dtype == BOOL, "the condition must be boolean")
            typed = inputs[1:]
        dtype = common_dtype(*typed)
        if dtype not in _DOMAINS.get(self.function, (dtype,)):
            raise ModelError(f"{self.function} is not defined on {dtype}")
        shape = broadcast(*(x.shape for x in inputs))
        return TensorType(BOOL if self.function in _PREDICATES else dtype, shape)

    def evaluate(self, *inputs: Array) -> Any:
        return FUNCTIONS[self.function](*inputs)


@dataclass(frozen=True)
class Cast(Elementwise):
    dtype: DType

    @property
    def name(self) -> str:
        return "cast"

    def wraps(self, source: DType) -> bool:
        """Whether it goes by way of int64."""
        is_narrow_integer = self.dtype in INTEGERS | SMALL_INTEGERS and self.dtype.itemsize < 8
        return is_narrow_integer and compute_dtype(source) in FLOATS

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        if self.wraps(x.dtype):
            x = x.astype(np.int64)  # values out of range then wrap, on every device
        return x.astype(self.dtype)


@dataclass(frozen=True)
class Copy(Elementwise):
    """The same numbers in another layout."""

    @property
    def name(self) -> str:
        return "copy"

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x


def checked_index(index: Array, size: Any, least: Any = None) -> Array:
    """Refuses indices out of range. With no `least`, they may count from the end."""
    bad = (index < (-size if least is None else least)) | (index >= size)
    if bad.any():
        first = [np.broadcast_to(x, bad.shape)[bad][0] for x in (index, size)]
        raise IndexFault(*map(int, first))
    return np.where(index < 0, index + size, index)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _divide(x: Array, y: Array) -> Any:
    """Integer division truncates, and by zero gives zero."""
    return x / y if x.dtype in FLOATS else (x - np.fmod(x, y)) // y


def _power(x: Array, y: Array) -> Any:
    if x.dtype in FLOATS:
        return np.power(x, y)
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.abs(y)))


def _scramble(x: Array) -> Any:
    """The output function of SplitMix64: counters give independent-looking 64-bit words."""
    x = x * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: Array) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _gelu_slope(x: Array) -> Any:
    density = np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return 0.5 * (1 + _erf(np.asarray(x * math.sqrt(0.5)))) + x * density


def _gelu_tanh_slope(x: Array) -> Any:
    steepness = math.sqrt(8 / math.pi)
    gate = _sigmoid(steepness * x * (1 + 0.044715 * x * x))
    return gate + x * gate * (1 - gate) * steepness * (1 + 3 * 0.044715 * x * x)


# Each takes the activation's input, the gradient at its result, and its parameter if it has one.
_GRADIENTS: dict[str, Callable[..., Any]] = {
    "relu_gradient": lambda x, dy: np.where(x > 0, dy, 0),
    "leaky_relu_gradient": lambda x, dy, slope: np.where(x > 0, dy, dy * slope),
    "elu_gradient": lambda x, dy, alpha: np.where(x > 0, dy, dy * alpha * np.exp(x)),
    "sigmoid_gradient": lambda x, dy: dy * _sigmoid(x) * _sigmoid(-x),
    "tanh_gradient": lambda x, dy: dy / np.cosh(x) ** 2,
    "softplus_gradient": lambda x, dy: dy * _sigmoid(x),
    "silu_gradient": lambda x, dy: dy * _sigmoid(x) * (1 + x * _sigmoid(-x)),
    "gelu_gradient": lambda x, dy: dy * _gelu_slope(x),
    "gelu_tanh_gradient": lambda x, dy: dy * _gelu_tanh_slope(x),
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **_GRADIENTS,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "logaddexp": np.logaddexp,
    "sqrt": np.sqrt,
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "gelu": lambda x: 0.5 * x * (1 + _erf(np.asarray(x * math.sqrt(0.5)))),
    "gelu_tanh": _gelu_tanh,
    "elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
}
_ON_BITS: dict[str, Callable[..., Any]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "scramble": _scramble,
    "checked_index": checked_index,
}
_PREDICATES: dict[str, Callable[..., Any]] = {
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "isnan": np.isnan,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "pow": _power,
    "mod": np.mod,
    "fmod": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "where": np.where,
    **_ON_FLOATS,
    **_ON_BITS,
    **_PREDICATES,
}
_DOMAINS = (
    dict.fromkeys(_ON_FLOATS, FLOATS)
    | dict.fromkeys(_ON_BITS, INTEGERS | {BOOL})
    | dict.fromkeys(("add", "sub", "mul", "div", "pow", "neg", "sign"), FLOATS | INTEGERS)
)
COMMUTATIVE = frozenset({"add", "mul", "min", "max", "and", "or", "xor", "equal"})

# gelu(x) = x * sigmoid(x * p(x * x)) to a relative error of 6e-4, about one float16 step, for the
# polynomial p with these coefficients, lowest first. It takes a third of the time of erf.
GELU_LOGIT = (1.59375441, 0.0748791024, -7.97786226e-4, -4.12754389e-6, 2.95195719e-7)
