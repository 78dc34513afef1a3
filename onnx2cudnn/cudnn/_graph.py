"""Declares cuDNN operation graphs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from numpy.typing import DTypeLike

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.types import BOOL, INT32, DType, Shape, broadcast, with_axis, with_rank
from onnx2cudnn._util.errors import InputError, ModelError
from onnx2cudnn.cudnn._core import GraphCore, Nested, expect
from onnx2cudnn.cudnn._enums import Attr, Kind, Mode, NormMode, NormPhase, Type
from onnx2cudnn.cudnn._library import data_type
from onnx2cudnn.cudnn._run import Plan
from onnx2cudnn.cudnn._settings import (
    ARITHMETIC,
    BINARY,
    PROPAGATE_NAN,
    LayoutName,
    Sizes,
    activation_settings,
    convolution_settings,
    factor_setting,
    per_axis,
    pointwise_settings,
    positions_of,
    stored_type,
    strides_of,
    sum_type,
    window_of,
)
from onnx2cudnn.cudnn._tensor import Tensor, packed_strides


class Graph(GraphCore):
    """Tensors and ops for cuDNN to run as one plan.

    Results are virtual, and never touch memory, until they are passed to `output`. Arithmetic is
    in float32, or in float64 for float64 tensors. Products of 8-bit integers are summed in int32.
    """

    __module__ = "onnx2cudnn.cudnn"

    def tensor(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        *,
        layout: LayoutName | Sequence[int] = "row_major",
        name: str | None = None,
    ) -> Tensor:
        """Declares an input. `layout` may also give strides, in elements."""
        shape = tuple(shape)
        expect(shape and min(shape) > 0, f"cuDNN takes no tensor of shape {shape}")
        tensor = self._new(shape, stored_type(dtype), strides_of(shape, layout), "input")
        tensor._name = name or tensor._name
        return tensor

    def output(
        self,
        tensor: Tensor,
        dtype: DTypeLike | None = None,
        *,
        layout: LayoutName | Sequence[int] | None = None,
    ) -> Tensor:
        """Has a result stored. By default it has the first input's type, and its own layout.

        Storing as an integer or as float8 rounds to the nearest, ties to even, and saturates.
        """
        expect(
            tensor._graph is self and tensor._role == "virtual",
            f"{tensor} is not a pending result of this graph",
        )
        tensor._role = "output"
        fixed = tensor._fixed_dtype
        tensor.dtype = stored_type(
            (self._tensors[0].dtype if fixed is None else fixed) if dtype is None else dtype
        )
        expect(
            fixed is None or fixed == tensor.dtype, f"{tensor._name} can only be stored as {fixed}"
        )
        if layout is not None:
            tensor.strides = strides_of(tensor.shape, layout)
        self._outputs.append(tensor)
        return tensor

    def conv(
        self,
        x: Tensor,
        w: Tensor,
        *,
        padding: Sizes = 0,
        end_padding: Sizes | None = None,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        flip: bool = False,
        alpha: float = 1.0,
        beta: float = 0.0,
        onto: Tensor | None = None,
    ) -> Tensor:
        """`alpha * conv(x, w) + beta * onto`, for `w` of `[outputs, inputs / groups, ...]`.

        `flip` mirrors the filter, which gives true convolution in place of cross-correlation.
        """
        expect(x.shape[1] % w.shape[1] == 0, f"the channels of {w} do not divide those of {x}")
        expect(onto or not beta, "beta needs a tensor, `onto`, to scale")
        window = window_of(w.shape[2:], stride, dilation, padding, end_padding)
        y = self._result((x.shape[0], w.shape[0], *positions_of(window, x.shape[2:])), x)
        y.dtype = sum_type(x)
        self._add(
            "conv",
            Kind.OPERATION_CONVOLUTION_FORWARD,
            y,
            {
                Attr.OPERATION_CONVOLUTION_FORWARD_X: x,
                Attr.OPERATION_CONVOLUTION_FORWARD_W: w,
                Attr.OPERATION_CONVOLUTION_FORWARD_Y: y,
                Attr.OPERATION_CONVOLUTION_FORWARD_CONV_DESC: convolution_settings(window, y, flip),
                Attr.OPERATION_CONVOLUTION_FORWARD_ALPHA: factor_setting(alpha, y),
                Attr.OPERATION_CONVOLUTION_FORWARD_BETA: factor_setting(beta, y),
            },
        )
        if beta and onto:
            self._accumulated = onto, y
        return y

    def conv_transpose(
        self,
        x: Tensor,
        w: Tensor,
        size: Sequence[int],
        *,
        groups: int = 1,
        padding: Sizes = 0,
        end_padding: Sizes | None = None,
        stride: Sizes = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """The data gradient of `conv` on an input whose spatial axes are `size`."""
        window = window_of(w.shape[2:], stride, dilation, padding, end_padding)
        expect(
            positions_of(window, tuple(size)) == x.shape[2:],
            f"convolving {size} does not give {x}",
        )
        y = self._result((x.shape[0], w.shape[1] * groups, *size), x)
        return self._add(
            "conv_transpose",
            Kind.OPERATION_CONVOLUTION_BACKWARD_DATA,
            y,
            {
                Attr.OPERATION_CONVOLUTION_BWD_DATA_DY: x,
                Attr.OPERATION_CONVOLUTION_BWD_DATA_W: w,
                Attr.OPERATION_CONVOLUTION_BWD_DATA_DX: y,
                Attr.OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC: convolution_settings(
                    window, y, False
                ),
                Attr.OPERATION_CONVOLUTION_BWD_DATA_ALPHA: factor_setting(1, y),
                Attr.OPERATION_CONVOLUTION_BWD_DATA_BETA: factor_setting(0, y),
            },
        )

    def pool(
        self,
        x: Tensor,
        function: Literal["max", "mean", "mean_inside"],
        size: Sizes,
        *,
        padding: Sizes = 0,
        end_padding: Sizes | None = None,
        stride: Sizes = 1,
    ) -> Tensor:
        """`mean` counts the padding, and `mean_inside` does not."""
        window = window_of(per_axis(size, len(x.shape) - 2), stride, 1, padding, end_padding)
        y = self._result((*x.shape[:2], *positions_of(window, x.shape[2:])), x)
        mode, fill = {"max": (3, 1), "mean": (2, 0), "mean_inside": (4, 0)}[function]
        resample = {
            Attr.RESAMPLE_MODE: (Type.RESAMPLE_MODE, mode),
            Attr.RESAMPLE_PADDING_MODE: (Type.PADDING_MODE, fill),
            Attr.RESAMPLE_COMP_TYPE: data_type(y.dtype),
            Attr.RESAMPLE_NAN_PROPAGATION: PROPAGATE_NAN,
            Attr.RESAMPLE_SPATIAL_DIMS: window.rank,
            Attr.RESAMPLE_WINDOW_DIMS: list(window.size),
            Attr.RESAMPLE_STRIDES: list(window.strides),
            Attr.RESAMPLE_PRE_PADDINGS: list(window.before),
            Attr.RESAMPLE_POST_PADDINGS: list(window.after),
        }
        return self._add(
            f"{function}_pool",
            Kind.OPERATION_RESAMPLE_FWD,
            y,
            {
                Attr.OPERATION_RESAMPLE_FWD_XDESC: x,
                Attr.OPERATION_RESAMPLE_FWD_YDESC: y,
                Attr.OPERATION_RESAMPLE_FWD_DESC: Nested(Kind.RESAMPLE, resample),
            },
        )

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """`[batch, M, K]` by `[batch, K, N]`."""
        return self._matmul(a, b)

    def _matmul(self, a: Tensor, b: Tensor, **true_sizes: Tensor | None) -> Tensor:
        """`true_sizes` give each matrix of the batch its own M, N or K."""
        expect(len(b.shape) > 1 and a.shape[-1] == b.shape[-2], f"{a} and {b} cannot be multiplied")
        batch = tuple(map(max, a.shape[:-2], b.shape[:-2]))
        y = self._result((*batch, *a.shape[-2:-1], b.shape[-1]), a, row_major=True)
        y.dtype = sum_type(a)
        return self._add(
            "matmul",
            Kind.OPERATION_MATMUL,
            y,
            {
                Attr.OPERATION_MATMUL_ADESC: a,
                Attr.OPERATION_MATMUL_BDESC: b,
                Attr.OPERATION_MATMUL_CDESC: y,
                Attr.OPERATION_MATMUL_DESC: Nested(
                    Kind.MATMUL, {Attr.MATMUL_COMP_TYPE: data_type(y.dtype)}
                ),
                **{
                    Attr[f"OPERATION_MATMUL_GEMM_{x}_OVERRIDE_DESC"]: n
                    for x, n in true_sizes.items()
                },
            },
        )

    def pointwise(
        self, function: str, x: Tensor | float, other: Tensor | float | None = None
    ) -> Tensor:
        """Applies add, sub, mul, div, pow, min or max to two operands of one rank, or to one
        operand neg, abs, sqrt, exp, log, sin, cos, tan, erf, floor, ceil or identity."""
        expect(
            function in ARITHMETIC,
            f"no pointwise op is named {function!r}: {', '.join(ARITHMETIC)}",
        )
        expect(
            (other is not None) == (function in BINARY), f"wrong number of operands for {function}"
        )
        return self._pointwise(function, ARITHMETIC[function], [x] if other is None else [x, other])

    def activation(self, function: str, x: Tensor, parameter: float | None = None) -> Tensor:
        """Applies relu, leaky_relu, sigmoid, tanh, elu, softplus, swish, gelu or gelu_tanh.

        `parameter` is leaky ReLU's slope, ELU's alpha or swish's beta.
        """
        stem, settings = activation_settings(function, parameter)
        return self._pointwise(function, Mode[f"{stem}_FWD"], [x], settings)

    def activation_gradient(
        self, function: str, x: Tensor, dy: Tensor, parameter: float | None = None
    ) -> Tensor:
        """The gradient at an activation's input `x`, from the gradient `dy` at its result."""
        stem, settings = activation_settings(function, parameter)
        expect(x.shape == dy.shape, f"{x} and {dy} differ in shape")
        dx = self._result(x.shape, x)
        return self._add(
            f"{function}_gradient",
            Kind.OPERATION_POINTWISE,
            dx,
            {
                Attr.OPERATION_POINTWISE_XDESC: x,
                Attr.OPERATION_POINTWISE_DYDESC: dy,
                Attr.OPERATION_POINTWISE_DXDESC: dx,
                Attr.OPERATION_POINTWISE_PW_DESCRIPTOR: pointwise_settings(
                    Mode[f"{stem}_BWD"], dx.dtype, settings
                ),
            },
        )

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        bias: Tensor | None = None,
        causal: bool = False,
        window: int | None = None,
        lengths: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """`softmax(scale * q @ k.T + bias) @ v` on `[batch, heads, length, width]`.

        With a `window`, a causal query sees only so many keys, its own included. `lengths` count
        each row's queries and its keys, as int32 of `[batch, 1, 1, 1]`. cuDNN skips the rest.
        """
        expect(window is None or (causal and window > 0), "a window must be positive, and causal")
        for x in lengths or ():
            suits = (x.shape, x.dtype) == ((q.shape[0], 1, 1, 1), INT32)
            expect(suits, f"{x} is not one int32 for each row of {q}")
        expect(
            len(q.shape) == len(k.shape) == len(v.shape) == 4, "attention takes tensors of rank 4"
        )
        factor = self._scalar(q.shape[3] ** -0.5 if scale is None else scale, q)
        if not (bias or causal or lengths):
            y = self._result((*q.shape[:3], v.shape[3]), q)
            return self._add(
                "attention",
                Kind.OPERATION_SDPA_FWD,
                y,
                {
                    Attr.OPERATION_SDPA_FWD_QDESC: q,
                    Attr.OPERATION_SDPA_FWD_KDESC: k,
                    Attr.OPERATION_SDPA_FWD_VDESC: v,
                    Attr.OPERATION_SDPA_FWD_SCALEDESC: factor,
                    Attr.OPERATION_SDPA_FWD_ODESC: y,
                },
            )
        # cuDNN 9.19's attention op takes no mask. It recognises this graph, and no variation on it.
        swap = ops.Transpose((0, 1, 3, 2)).permute
        queries, keys = lengths or (None, None)
        transposed = self._alias(k, swap(k.shape), swap(k.strides))
        scores = self._matmul(q, transposed, M=queries, N=keys) * factor
        if bias:
            scores = scores + bias
        if lengths:
            within = (
                self._pointwise("less", Mode.CMP_LT, pair, compute=BOOL)
                for pair in zip(self._positions(scores, INT32), lengths, strict=True)
            )
            scores = self._hidden_unless("and", Mode.LOGICAL_AND, [*within], scores)
        if causal:
            scores = self._hidden_unless("at_least", Mode.CMP_GE, self._positions(scores), scores)
        if window:
            row, column = self._positions(scores)
            scores = self._hidden_unless("greater", Mode.CMP_GT, [column + window, row], scores)
        peak = self._reduce("max", scores)
        weights = self.pointwise("exp", scores - peak)
        total = self._reduce("sum", weights)
        self.pointwise("add", peak, self.pointwise("log", total))
        weights = weights / total
        weights.dtype = v.dtype
        return self._matmul(weights, v, M=queries, K=keys)

    def layer_norm(
        self,
        x: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
        statistics: bool = False,
    ) -> tuple[Tensor, ...]:
        """Normalises over the axes from `axis` on, which `scale` and `bias` span.

        Gives the result and, with `statistics`, the mean and the inverse standard deviation.
        """
        return self._row_norm(NormMode.LAYER, x, scale, bias, axis, epsilon, statistics)

    def rms_norm(
        self,
        x: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
    ) -> Tensor:
        return self._row_norm(NormMode.RMS, x, scale, bias, axis, epsilon, False)[0]

    def batch_norm(
        self,
        x: Tensor,
        scale: Tensor,
        bias: Tensor,
        running_mean: Tensor,
        running_variance: Tensor,
        *,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Batch norm in training. Gives the result, and the new running mean and variance.

        These follow ONNX: `momentum` weights the old value, and the variance is the biased one.
        cuDNN's own do neither, so small plans that run afterwards compute them.
        """
        y, mean, inverse_deviation = self._batch_norm(x, scale, bias, epsilon)
        updated = []
        for old, statistic in ((running_mean, mean), (running_variance, inverse_deviation)):
            expect(
                old._role == "input" and old._is_vector(x.shape[1]),
                f"{old} does not suit the channels of {x}",
            )
            statistic._role, new = "output", self._result(old.shape, old)
            sequel = Graph()
            own_old, own = (sequel.tensor((x.shape[1],), t.dtype) for t in (old, statistic))
            batch = own if statistic is mean else sequel.pointwise("pow", own, -2) - epsilon
            blend = sequel.output(batch * (1 - momentum) + own_old * momentum, old.dtype)
            self._sequels.append((sequel, {own_old: old, own: statistic, blend: new}))
            new._fixed_dtype = old.dtype
            updated.append(new)
        return y, updated[0], updated[1]

    def build(self, *, device: int = 0, tf32: bool = False) -> Plan:
        """Takes the first of cuDNN's engines that builds on the GPU `device`, or raises `Refusal`.

        `tf32` lets float32 products use tensor cores, which most fusions need.
        """
        expect(self._outputs, "the graph has no output; pass a result to Graph.output")
        if self._accumulated:
            onto, y = self._accumulated
            alike = (onto.shape, onto.dtype, onto.strides) == (y.shape, y.dtype, y.strides)
            expect(
                alike and (onto._role, y._role) == ("input", "output"),
                f"{y} must be an output, and lie as the input {onto} does",
            )
        return Plan(self, device, tf32)

    # What follows is not public.

    def _positions(self, scores: Tensor, compute: DType | None = None) -> list[Tensor]:
        """Each score's query, and its key."""
        positions = [
            self._pointwise("index", Mode.GEN_INDEX, [scores], {Attr.POINTWISE_AXIS: axis}, compute)
            for axis in (2, 3)
        ]
        for x in positions:
            x.dtype = INT32
        return positions

    def _hidden_unless(
        self, name: str, test: Mode, operands: Sequence[Tensor], scores: Tensor
    ) -> Tensor:
        seen = self._pointwise(name, test, operands, compute=BOOL)
        return self._pointwise("select", Mode.BINARY_SELECT, [scores, -math.inf, seen])

    def _row_norm(
        self,
        mode: NormMode,
        x: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        axis: int,
        epsilon: float,
        statistics: bool,
    ) -> tuple[Tensor, ...]:
        rank = len(x.shape)
        expect(-rank <= axis < rank, f"axis {axis} is out of range for {x}")
        expect(
            all(t._is_packed(range(len(t.shape))) for t in (x, *self._used())),
            "a norm needs row-major tensors",
        )
        self._normalised_from = axis = axis % rank
        row, rows = with_rank(x.shape[axis:], rank), x.shape[:axis] + (1,) * (rank - axis)
        affine = self._parameter(scale, row), bias and self._parameter(bias, row)
        return self._norm(mode, x, *affine, epsilon, rows if statistics else None)

    def _batch_norm(
        self, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float
    ) -> tuple[Tensor, ...]:
        expect(len(x.shape) > 1, f"{x} has no channel axis")
        channels = with_axis((1,) * len(x.shape), 1, x.shape[1])
        affine = (
            self._parameter(scale, channels, x._order),
            self._parameter(bias, channels, x._order),
        )
        return self._norm(NormMode.BATCH, x, *affine, epsilon, channels)

    def _parameter(self, tensor: Tensor, shape: Shape, order: Shape | None = None) -> Tensor:
        expect(
            tensor._is_vector(math.prod(shape)),
            f"{tensor} must hold {math.prod(shape)} elements, with no gaps",
        )
        return self._alias(tensor, shape, packed_strides(shape, order or range(len(shape))))

    def _pointwise(
        self,
        name: str,
        mode: Mode,
        operands: Sequence[Tensor | float],
        settings: Mapping[Attr, Any] | None = None,
        compute: DType | None = None,
    ) -> Tensor:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        expect(tensors, f"{name} needs a tensor")
        like = max(tensors, key=lambda x: math.prod(x.shape))
        try:
            shape = broadcast(*(x.shape for x in tensors))
        except ModelError as error:
            raise InputError(f"{name}: {error}") from None
        slots = (
            Attr.OPERATION_POINTWISE_XDESC,
            Attr.OPERATION_POINTWISE_BDESC,
            Attr.OPERATION_POINTWISE_TDESC,
        )
        inputs = [x if isinstance(x, Tensor) else self._scalar(x, like) for x in operands]
        y = self._result(shape, like, row_major=len(shape) != len(like.shape))
        y.dtype = compute or y.dtype
        return self._add(
            name,
            Kind.OPERATION_POINTWISE,
            y,
            {
                **dict(zip(slots, inputs, strict=False)),
                Attr.OPERATION_POINTWISE_YDESC: y,
                Attr.OPERATION_POINTWISE_PW_DESCRIPTOR: pointwise_settings(
                    mode, y.dtype, settings or {}
                ),
            },
        )

    def _reduce(self, function: Literal["sum", "max"], x: Tensor) -> Tensor:
        y = self._result((*x.shape[:-1], 1), x)
        reduction = {
            Attr.REDUCTION_OPERATOR: (Type.REDUCTION_OPERATOR_TYPE, {"sum": 0, "max": 3}[function]),
            Attr.REDUCTION_COMP_TYPE: data_type(y.dtype),
        }
        return self._add(
            f"reduce_{function}",
            Kind.OPERATION_REDUCTION,
            y,
            {
                Attr.OPERATION_REDUCTION_XDESC: x,
                Attr.OPERATION_REDUCTION_YDESC: y,
                Attr.OPERATION_REDUCTION_DESC: Nested(Kind.REDUCTION, reduction),
            },
        )

    def _norm(
        self,
        mode: NormMode,
        x: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        epsilon: float,
        statistics_shape: Shape | None,
    ) -> tuple[Tensor, ...]:
        """The result and, if a shape is given for them, the mean and the inverse deviation."""
        y = self._result(x.shape, x)
        statistics = (
            [self._result(statistics_shape, x) for _ in range(2)] if statistics_shape else []
        )
        for statistic in statistics:
            statistic._fixed_dtype = statistic.dtype
        slots = Attr.OPERATION_NORM_FWD_MEAN_DESC, Attr.OPERATION_NORM_FWD_INV_VARIANCE_DESC
        phase = NormPhase.TRAINING if statistics else NormPhase.INFERENCE
        self._add(
            f"{mode.name.lower()}_norm",
            Kind.OPERATION_NORM_FORWARD,
            y,
            {
                Attr.OPERATION_NORM_FWD_MODE: (Type.NORM_MODE, mode),
                Attr.OPERATION_NORM_FWD_PHASE: (Type.NORM_FWD_PHASE, phase),
                Attr.OPERATION_NORM_FWD_XDESC: x,
                Attr.OPERATION_NORM_FWD_SCALE_DESC: scale,
                Attr.OPERATION_NORM_FWD_BIAS_DESC: bias,
                Attr.OPERATION_NORM_FWD_EPSILON_DESC: self._scalar(epsilon, x),
                Attr.OPERATION_NORM_FWD_YDESC: y,
                **dict(zip(slots, statistics, strict=False)),
            },
            *statistics,
        )
        return y, *statistics
