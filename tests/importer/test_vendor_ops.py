"""TensorRT's and mmdeploy's ops, against the standard ones that they spell or a plain reference."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import check, onnxruntime_session, parse, random_inputs


def check_as(device, inputs, theirs, standard, **more):
    twin = parse(inputs, standard, **more)
    expected = onnxruntime_session(twin).run(None, random_inputs(twin))
    return check(parse(inputs, theirs, **more), device, expected=expected)


@pytest.mark.parametrize(
    ("mode", "padding"), [*enumerate(["reflection", "zeros", "border"])], ids=str
)
def test_grid_sampler(device, mode, padding):
    code, name = (
        ["zeros", "border", "reflection"].index(padding),
        ["linear", "nearest", "cubic"][mode],
    )
    check_as(
        device,
        "float[2,4,7,9] x, float[2,5,3,2] g",
        f"y = mmdeploy.grid_sampler<align_corners=1, interpolation_mode={mode}, padding_mode={code}>(x, g)",
        f'y = GridSample<align_corners=1, mode="{name}", padding_mode="{padding}">(x, g)',
    )


@pytest.mark.parametrize(
    ("op", "padding", "theirs", "standard"),
    [
        ("MMCVModulatedDeformConv2d", "1,2", "x, o, m, w, b", "x, w, o, b, m"),
        ("MMCVDeformConv2d", "1,1,2,2", "x, o, w", "x, w, o"),
    ],
)
def test_deformable_convolutions(device, op, padding, theirs, standard):
    check_as(
        device,
        "float[2,4,8,6] x, float[2,36,4,6] o, float[2,18,4,6] m",
        f"y = mmdeploy.{op}<stride=[2,1], padding=[{padding}], dilation=[1,2], groups=2, deform_groups=2>({theirs})",
        f"y = DeformConv<strides=[2,1], pads=[1,2,1,2], dilations=[1,2], group=2, offset_group=2>({standard})",
        weights="float[6,2,3,3] w, float[6] b",
    )


def test_the_fp8_pair_saturates_and_reads_stored_codes(device):
    fp8, x = ml_dtypes.float8_e4m3fn, np.float32([[0.013, -1.7, 300, -1e4]])
    codes = np.arange(-8, 8).reshape(4, 4).astype(fp8)
    body = """q = trt.TRT_FP8QuantizeLinear(x, s) d = trt.TRT_FP8DequantizeLinear(q, s)
        v = trt.TRT_FP8DequantizeLinear(w, s) y = MatMul(d, v)"""
    expected = (x * 2).clip(-448, 448).astype(fp8).astype("f") @ codes.astype("f") / 4
    model = parse("float[1,4] x", body, s=0.5, w=codes.view(np.uint8))
    check(model, device, expected=[expected], x=x)


def overlap(a, b):
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def detections(boxes, scores, most, background_class=-1, class_agnostic=0):
    kept = []
    for box, label in sorted(np.ndindex(scores.shape), key=lambda at: -scores[at]):
        rivals = (other for other, its in kept if class_agnostic or its == label)
        if scores[box, label] >= 0.75 and label != background_class and len(kept) < most:
            if all(overlap(boxes[box], boxes[other]) < 0.25 for other in rivals):
                kept.append((box, label))
    corners, best, labels = np.zeros((most, 4), "f"), np.zeros(most, "f"), np.zeros(most, "i")
    for at, (box, label) in enumerate(kept):
        corners[at], best[at], labels[at] = boxes[box], scores[box, label], label
    return np.int32([len(kept)]), corners, best, labels


@pytest.mark.parametrize("most", [3, 70])
@pytest.mark.parametrize(
    "option", ["", "background_class", "class_agnostic", "box_coding", "score_activation"]
)
def test_efficient_nms(device, most, option):
    random = np.random.default_rng(0)
    low, sides = random.integers(0, 6, (3, 20, 2)), random.integers(1, 5, (3, 20, 2))
    boxes, scores = np.float32(np.dstack([low, low + sides])), random.random((3, 20, 3), "f")
    scores[1] /= 2  # an image with nothing in it
    if option != "score_activation":  # both thresholds are met exactly
        boxes[0, :2], scores[0, :2, 0] = [[9, 9, 13, 10], [9, 9, 10, 10]], (0.9, 0.8)
        boxes[0, 2], scores[0, 2] = [20, 20, 21, 21], (0.75, 0, 0)
    plain = {option: 1} if option in ("background_class", "class_agnostic") else {}
    each = (detections(*image, most, **plain) for image in zip(boxes, scores, strict=True))
    expected = [*map(np.stack, zip(*each, strict=True))]
    if option == "box_coding":
        low, high = np.split(boxes, 2, 2)
        boxes = np.dstack([(low + high) / 2, high - low])
    if option == "score_activation":
        scores = np.log(scores / (1 - scores))
    settings = f"iou_threshold=0.25, score_threshold=0.75, max_output_boxes={most}"
    body = (
        f"n, c, s, k = TRT.EfficientNMS_TRT<{settings}{option and f', {option}=1'}>(boxes, scores)"
    )
    model = parse("float[3,20,4] boxes, float[3,20,3] scores", body, "n c s k")
    check(model, device, expected=expected, boxes=boxes, scores=scores)
