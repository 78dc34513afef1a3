"""Mixtures of experts. Each token gathers its experts' matrices, which a pass then avoids."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from onnx2cudnn._importer.lowerings.microsoft.codes import in_rows, unpacked_codes
from onnx2cudnn._importer.lowerings.microsoft.general import DOMAIN
from onnx2cudnn._importer.lowerings.microsoft.nbits import unpack
from onnx2cudnn._importer.lowerings.onnx.activations import swish
from onnx2cudnn._importer.lowerings.onnx.ordering import top_k
from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import all_equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT32, UINT8, require
from onnx2cudnn._util.errors import ModelError, UnsupportedError

_ActivationType: TypeAlias = Literal["relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"]
_Bits: TypeAlias = Literal[2, 4, 8]

_GATED = "swiglu", "geglu"
_JITTER = 0.01  # of the sparse mixer, which the op has no attribute for


class _Routing(NamedTuple):
    """Both are `[tokens, k]`."""

    experts: Value
    weights: Value


def _routing(
    b: Tracer, logits: Value, given: Value | None, k: int, normalised: int, sparse: int
) -> _Routing:
    """The experts of the `k` highest logits, with a softmax of those unless weights are `given`."""
    require(logits.rank == 2 and k > 0, f"{k} experts cannot be chosen from {logits.type}")
    logits = b.widen(logits)
    best, experts = top_k(b, logits, k)
    if given:
        require(all_equal(given.shape, logits.shape), f"{given.type} does not suit {logits.type}")
        weights = b.emit(ops.GatherElements(1), b.widen(given), experts)
        total = b.reduce("sum", weights, [1])
        divisor = b.where(b.apply("equal", total, 0), 1, total)
        return _Routing(experts, b.div(weights, divisor) if normalised else weights)
    if sparse:
        require(k == 2 and not normalised, "the sparse mixer takes k=2, and is not normalised")
        return _Routing(experts, _sparse_mixer(b, logits, best, experts))
    weights = b.emit(ops.Softmax((1,)), best if normalised else logits)
    return _Routing(
        experts, weights if normalised else b.emit(ops.GatherElements(1), weights, experts)
    )


def _sparse_mixer(b: Tracer, logits: Value, best: Value, experts: Value) -> Value:
    """Each choice's share in a softmax of the logits that are left, and are close to its own."""
    logits, best = b.unsqueeze(logits, 1), b.unsqueeze(best, 2)
    gap, size = b.sub(best, logits), b.apply("max", b.apply("abs", logits), best)
    is_first = b.apply("equal", b.positions(logits.shape, 2), b.unsqueeze(experts, 2))
    is_taken = b.pad(b.narrow(is_first, 1, 0, 1), (0, 1, 0), (0, 0, 0))
    is_out = b.apply("or", b.apply("less", b.mul(size, 2 * _JITTER), gap), is_taken)
    total = b.reduce("sum", b.where(is_out, 0, b.apply("exp", b.apply("neg", gap))), [2])
    return b.div(1, b.squeeze(total, 2))


class _Activation(NamedTuple):
    type: _ActivationType
    fusion: int  # 1 if the first projection gives gates and values in turn, and 2 if in halves
    alpha: float
    beta: float
    limit: float
    limits_result: int

    def __call__(self, b: Tracer, x: Value, up: Value | None) -> Value:
        """`x` is the first projection, and `up` the third, if there is one."""
        if self.type in _GATED and not up:
            require(self.fusion, f"{self.type} needs swiglu_fusion, or a third projection")
            half = x.shape[2] // 2
            step, second = (2, 1) if self.fusion == 1 else (1, half)
            x, up = (b.narrow(x, 2, start, half, step) for start in (0, second))
        if self.type == "swiglu" and up:
            return self._swiglu(b, x, up)
        if self.type != "identity":
            names = {"gelu": "gelu_tanh", "geglu": "gelu_tanh", "relu2": "relu"}
            x = b.apply(names.get(self.type, self.type), x)
        x = b.mul(x, x) if self.type == "relu2" else x
        return b.mul(x, up) if up else x

    def _swiglu(self, b: Tracer, gate: Value, up: Value) -> Value:
        if math.isinf(self.limit):
            gate = swish(b, gate, alpha=self.alpha)
        elif self.limits_result:
            gate = b.apply("min", swish(b, gate, alpha=self.alpha), self.limit)
        else:
            gate = swish(b, b.apply("min", gate, self.limit), alpha=self.alpha)
        up = up if math.isinf(self.limit) else b.clamp(up, -self.limit, self.limit)
        return b.mul(gate, b.add(up, self.beta))


def _shapes(
    x: Value, logits: Value, second: int, activation: _Activation, has_third: bool
) -> list[tuple[int, int, int]]:
    """Each projection's experts, outputs and terms, from the count of the `second`'s weights."""
    require(x.rank in (2, 3) and logits.rank == 2, f"{logits.type} cannot route {x.type}")
    count, width = int(logits.shape[1]), int(x.shape[-1])
    inner = second // (count * width)
    first = 2 * inner if activation.type in _GATED and not has_third else inner
    return [(count, first, width), (count, width, inner), (count, inner, width)]


def _mixture(
    b: Tracer,
    x: Value,
    routing: _Routing,
    activation: _Activation,
    stacks: Sequence[Value | None],
    biases: Sequence[Value | None],
) -> Value:
    experts, rows = routing.experts, b.flatten(x, x.rank - 1)
    fits = all_equal(rows.shape[:1], experts.shape[:1])
    require(fits, f"the router has {experts.shape[0]} rows, and there are {rows.shape[0]} tokens")

    def projected(h: Value, stack: Value, bias: Value | None) -> Value:
        matrices = b.move_axis(b.emit(ops.Gather(0), stack, experts), 2, 3)
        y = b.squeeze(b.matmul(b.unsqueeze(h, 2), matrices), 2)
        return b.add(y, b.emit(ops.Gather(0), bias, experts)) if bias else y

    (first, second, third), rows = stacks, b.unsqueeze(rows, 1)
    assert first and second
    hidden = activation(
        b, projected(rows, first, biases[0]), third and projected(rows, third, biases[2])
    )
    terms = b.mul(b.widen(projected(hidden, second, biases[1])), b.unsqueeze(routing.weights, 2))
    return b.reshape(b.cast(b.reduce("sum", terms, [1]), x.dtype), x.shape)


@lowers("MoE", domain=DOMAIN)
def mixture_of_experts(
    b: Tracer,
    x: Value,
    logits: Value,
    first: Value,
    first_bias: Value | None = None,
    second: Value | None = None,
    second_bias: Value | None = None,
    third: Value | None = None,
    third_bias: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: _ActivationType = "relu",
    k: int = 1,
    normalize_routing_weights: Literal[0, 1] = 0,
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: Literal[0, 1] = 0,
    use_sparse_mixer: Literal[0, 1] = 0,
) -> Value:
    """Older files declare each matrix as transposed, and hold the same elements in one order."""
    if not second:
        raise ModelError("it needs fc2_experts_weights")
    swiglu = activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    activation = _Activation(activation_type, swiglu_fusion, *swiglu)
    shapes = _shapes(x, logits, second.size, activation, bool(third))
    stacks = []
    for w, shape in zip((first, second, third), shapes, strict=True):
        fits = not w or w.shape in (shape, (shape[0], shape[2], shape[1]))
        require(fits, f"its experts are {w and w.type}, and must be {list(shape)}")
        stacks.append(w and b.reshape(w, shape))
    routing = _routing(b, logits, None, k, normalize_routing_weights, use_sparse_mixer)
    return _mixture(b, x, routing, activation, stacks, (first_bias, second_bias, third_bias))


def _is_prepacked(x: Value, declared: int, stacks: Sequence[tuple[Value, int]]) -> bool:
    """`stacks` have each projection's packed weights, and its count of outputs.

    By default ONNX Runtime leaves the order to the device that runs the file. Weights that were
    prepacked for CUDA are declared as transposed, and have activations of 16 bits.
    """
    if declared != -1 or x.dtype == FLOAT32:
        return declared == 1
    if all(w.shape[1] == outputs == x.shape[-1] for w, outputs in stacks):
        raise UnsupportedError(
            "its matrices are square, so the file does not tell whether they are prepacked for "
            "CUDA; set the attribute weights_prepacked to 0 or 1"
        )
    return any(w.shape[1] != outputs for w, outputs in stacks)


def _dequantised(
    b: Tracer, packed: Value, scales: Value, zeros: Value | None, bits: int, block_size: int
) -> Value:
    *rows, terms = *packed.shape[:2], packed.shape[2] * 8 // bits
    blocks = scales.size // math.prod(rows)
    block = block_size if blocks > 1 and block_size > 0 else terms // max(blocks, 1)
    if not zeros:
        return unpack(b, bits, block, packed, b.reshape(scales, (*rows, blocks)))
    # With one scale for each row, a byte holds the zero points of several rows.
    counts = scales.shape
    zeros = b.narrow(unpacked_codes(b, zeros, bits), scales.rank - 1, 0, counts[-1])
    return unpack(b, bits, block, packed, *(b.reshape(x, (*rows, blocks)) for x in (scales, zeros)))


@lowers("QMoE", domain=DOMAIN)
def quantised_mixture_of_experts(
    b: Tracer,
    x: Value,
    logits: Value,
    first: Value,
    first_scales: Value | None = None,
    first_bias: Value | None = None,
    second: Value | None = None,
    second_scales: Value | None = None,
    second_bias: Value | None = None,
    third: Value | None = None,
    third_scales: Value | None = None,
    third_bias: Value | None = None,
    first_zeros: Value | None = None,
    second_zeros: Value | None = None,
    third_zeros: Value | None = None,
    router_weights: Value | None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: _ActivationType = "relu",
    block_size: int = 0,
    expert_weight_bits: _Bits = 4,
    fc1_expert_weight_bits: _Bits | None = None,
    fc2_expert_weight_bits: _Bits | None = None,
    fc3_expert_weight_bits: _Bits | None = None,
    k: int = 1,
    normalize_routing_weights: Literal[0, 1] = 0,
    quant_type: Literal["int"] = "int",
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: Literal[0, 1] = 0,
    use_sparse_mixer: Literal[0, 1] = 0,
    weights_prepacked: Literal[-1, 0, 1] = -1,
) -> Value:
    """`accuracy_level` is the least precision that it allows for `x`. The session's is used."""
    if not second:
        raise ModelError("it needs fc2_experts_weights")
    own_bits = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    widths = [bits or expert_weight_bits for bits in own_bits]
    swiglu = activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    activation = _Activation(activation_type, swiglu_fusion, *swiglu)
    shapes = _shapes(x, logits, second.size * 8 // widths[1], activation, bool(third))
    given = [(w, shape[1]) for w, shape in zip((first, second, third), shapes, strict=True) if w]
    require(all(w.rank == 3 and w.dtype == UINT8 for w, _ in given), "its experts must be packed")
    is_prepacked = _is_prepacked(x, weights_prepacked, given)

    def stack(n: int, w: Value | None, scales: Value | None, zeros: Value | None) -> Value | None:
        if not w:
            return None
        if not scales:
            raise ModelError(f"it needs fc{n + 1}_scales")
        (count, outputs, terms), bits = shapes[n], widths[n]
        packed = b.reshape(w, (count, outputs, terms * bits // 8))
        packed = in_rows(b, packed, bits) if is_prepacked else packed
        return _dequantised(b, packed, b.cast(scales, x.dtype), zeros, bits, block_size)

    stacks = [
        stack(0, first, first_scales, first_zeros),
        stack(1, second, second_scales, second_zeros),
        stack(2, third, third_scales, third_zeros),
    ]
    routing = _routing(b, logits, router_weights, k, normalize_routing_weights, use_sparse_mixer)
    return _mixture(b, x, routing, activation, stacks, (first_bias, second_bias, third_bias))
