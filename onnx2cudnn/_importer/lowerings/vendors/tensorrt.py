"""TensorRT's own ops: its FP8 pair, and the suppression that detectors are exported with."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
from onnx import TensorProto

from onnx2cudnn._importer.lowerings.onnx.arithmetic import bit_cast
from onnx2cudnn._importer.lowerings.onnx.indexing import gather_elements
from onnx2cudnn._importer.lowerings.onnx.ordering import top_k
from onnx2cudnn._importer.lowerings.onnx.quantization import dequantize, quantize_unrounded
from onnx2cudnn._importer.lowerings.onnx.reductions import position_of
from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT32, INT32, UINT8, require


@lowers("TRT_FP8QuantizeLinear", domain="trt")
def quantize_fp8(b: Tracer, x: Value, scale: Value) -> Value:
    require(scale.size == 1, f"it takes one scale, not {scale.type}")
    return quantize_unrounded(b, x, scale, output_dtype=TensorProto.FLOAT8E4M3FN)


@lowers("TRT_FP8DequantizeLinear", domain="trt")
def dequantize_fp8(b: Tracer, x: Value, scale: Value) -> Value:
    """Stored codes come as uint8, since the pair is older than ONNX's FP8."""
    require(scale.size == 1, f"it takes one scale, not {scale.type}")
    codes = bit_cast(b, x, to=TensorProto.FLOAT8E4M3FN) if x.dtype == UINT8 else x
    return dequantize(b, codes, scale)


def _just_below(limit: float) -> float:
    """`Suppress` asks whether a number passes a limit, and TensorRT whether it reaches it."""
    return float(np.nextafter(np.float32(limit), np.float32(-np.inf)))


def _logit(probability: float) -> float:
    if not 0 < probability < 1:
        return math.copysign(math.inf, probability - 0.5)
    return math.log(probability / (1 - probability))


@lowers("EfficientNMS_TRT", domain="TRT", pins=True)
def efficient_nms(
    b: Tracer,
    boxes: Value,
    scores: Value,
    *,
    background_class: int = -1,
    box_coding: Literal[0, 1] = 0,
    class_agnostic: Literal[0, 1] = 0,
    iou_threshold: float,
    max_output_boxes: int,
    plugin_namespace: Literal[""] = "",
    plugin_version: Literal["1"] = "1",
    score_activation: Literal[0, 1] = 0,
    score_threshold: float,
) -> tuple[Value, ...]:
    """Each image's count, and then its corners, scores and classes, best first and zero-padded."""
    require(scores.rank == 3 and scores.size, f"scores {scores.type} are not images of boxes")
    (images, count, classes), dtype = scores.shape, scores.dtype
    boxes = b.squeeze(boxes, 2) if boxes.shape[2:] == (1, 4) else boxes
    require(boxes.shape == (images, count, 4), f"boxes {boxes.type} do not suit {scores.type}")
    require(max_output_boxes > 0, "max_output_boxes must be positive")
    boxes, scores = b.cast(boxes, FLOAT32), b.move_axis(b.cast(scores, FLOAT32), 2, 1)
    if box_coding:
        centre, sides = b.split(boxes, 2, (2, 2))
        boxes = b.concat([b.add(centre, b.mul(sides, half)) for half in (-0.5, 0.5)], 2)
    if 0 <= background_class < classes:
        is_background = b.apply("equal", b.positions(scores.shape, 1), background_class)
        scores = b.where(is_background, -math.inf, scores)

    # Across classes, a box's best score suppresses its others.
    rivals = b.reduce("max", scores, [1]) if class_agnostic else scores
    least = _just_below(_logit(score_threshold) if score_activation else score_threshold)
    op = ops.Suppress(_just_below(iou_threshold), min(max_output_boxes, count), centred=False)
    kept = b.narrow(b.emit(op, boxes, rivals, b.constant(least, FLOAT32)), 2, 1, op.most)
    is_kept, kept = b.apply("less_equal", 0, kept), b.apply("max", kept, 0)
    own = b.where(is_kept, gather_elements(b, rivals, kept, axis=2), -math.inf)
    if class_agnostic:
        labels = gather_elements(b, position_of(b, "max", scores, 1), kept, axis=2)
    else:
        labels = b.expand(b.positions(kept.shape, 1), kept.shape)

    best, order = top_k(b, b.flatten(own, 1), min(max_output_boxes, own.size // images))
    kept, labels = (gather_elements(b, b.flatten(x, 1), order, axis=1) for x in (kept, labels))
    corners = gather_elements(b, boxes, b.expand(b.unsqueeze(kept, 2), (*kept.shape, 4)), axis=1)
    is_found = b.apply("less", -math.inf, best)

    def padded(x: Value) -> Value:
        found = b.where(b.reshape(is_found, (*is_found.shape, 1)[: x.rank]), x, 0)
        return b.pad(found, (0,) * x.rank, (0, max_output_boxes - x.shape[1], 0)[: x.rank])

    return (
        b.reduce("sum", b.cast(is_found, INT32), [1]),
        b.cast(padded(corners), dtype),
        b.cast(padded(b.apply("sigmoid", best) if score_activation else best), dtype),
        b.cast(padded(labels), INT32),
    )
