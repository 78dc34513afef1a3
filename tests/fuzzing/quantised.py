"""Random small networks, as ONNX Runtime's quantisers write them with random settings."""

import random
from dataclasses import dataclass, field

import numpy as np
import onnx

from onnx2cudnn import Session
from tests.fuzzing.differential import in_rounds
from tests.quantising import quantised
from tests.support import TOLERANCES, onnxruntime_session, parse, relative_error

WIDTHS = 3, 8, 16, 16, 24, 32, 32, 48, 64, 80, 144


@dataclass
class Case:
    form: str
    settings: dict
    precision: str
    body: str
    shapes: list  # of the input: for the first run, and for later ones
    original: onnx.ModelProto = field(repr=False)


class _Network:
    def __init__(self, choices, width):
        self.choose, self.width, self.last = choices.choice, width, "x"
        self.lines, self.weights = [], []

    def add(self, expression):
        self.last = f"t{len(self.lines)}"
        self.lines.append(f"{self.last} = {expression}")
        return self.last

    def weight(self, *shape):
        self.weights.append(f"float[{','.join(map(str, shape))}] w{len(self.weights)}")
        return f"w{len(self.weights) - 1}"

    def convolve(self, width, stride=1, groups=1):
        size, dilation = self.choose([1, 1, 3, 3, 5]), self.choose([1, 1, 2])
        pads = [size // 2 * dilation] * 4
        operands = [self.last, self.weight(width, self.width // groups, size, size)]
        operands += self.choose([[], [self.weight(width)]])
        attributes = (
            f"pads={pads}, strides={[stride] * 2}, dilations={[dilation] * 2}, group={groups}"
        )
        self.width = width
        return self.add(f"Conv<{attributes}>({', '.join(operands)})")

    def project(self, width):
        self.add(f"MatMul({self.last}, {self.weight(self.width, width)})")
        self.width = width
        return (
            self.add(f"Add({self.last}, {self.weight(width)})")
            if self.choose([0, 1])
            else self.last
        )

    def layer(self, is_image):
        linear, before, width = self.convolve if is_image else self.project, self.last, self.width
        kinds = ["plain", "residual", "branches"] + (
            ["strided", "pool", "depthwise"] if is_image else ["norm"]
        )
        kind = self.choose(kinds)
        if kind == "residual":
            self.add(
                "Add({}, {})".format(*self.choose([(linear(width), before), (before, self.last)]))
            )
        elif kind == "branches":
            first, self.last, self.width = linear(32), before, width
            self.add(f"Concat<axis={1 if is_image else -1}>({first}, {linear(16)})")
            self.width = 48
        elif kind == "pool":
            self.add(f"MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>({linear(width)})")
        elif kind == "norm":
            self.add(f"LayerNormalization({linear(width)}, {self.weight(width)})")
        elif kind == "depthwise":
            self.convolve(width, groups=width)
        elif kind == "strided":
            self.convolve(self.choose(WIDTHS), stride=2)
        else:
            linear(self.choose(WIDTHS))
        if activation := self.choose([None, "Relu", "Relu", "Sigmoid", "Tanh"]):
            self.add(f"{activation}({self.last})")


def from_seed(seed):
    choices = random.Random(seed)
    form, is_image = (
        choices.choice(["QDQ", "QDQ", "QOperator", "dynamic", "FP8"]),
        choices.random() < 0.6,
    )
    is_image, width = is_image and form != "FP8", choices.choice(WIDTHS)
    network = _Network(choices, width)
    for _ in range(choices.randint(1, 4)):
        network.layer(is_image)
    sizes = [[choices.randint(2, 20) for _ in range(2)] for _ in range(choices.choice([1, 1, 3]))]
    shapes = [(choices.randint(1, 3), width, a, b) if is_image else (a, b, width) for a, b in sizes]
    declared = f"n,{width},h,w" if is_image else f"n,length,{width}"
    body = " ".join([*network.lines, f"y = Identity({network.last})"])
    original = parse(f"float[{declared}] x", body, weights=", ".join(network.weights))
    # Without VNNI, ONNX Runtime's integer products overflow unless the weights have seven bits.
    settings = {
        "per_channel": form != "FP8" and choices.random() < 0.6,
        "reduce_range": form in ("QOperator", "dynamic"),
    }
    if form == "dynamic":
        settings["weight_type"] = choices.choice(["QInt8", "QUInt8"])
    elif form == "FP8":
        settings["op_types_to_quantize"] = ["MatMul"]
    else:
        types = choices.choice([("QInt8", "QInt8"), ("QUInt8", "QInt8"), ("QUInt8", "QUInt8")])
        settings |= dict(
            zip(("activation_type", "weight_type"), types, strict=True),
            symmetric=choices.random() < 0.4,
        )
    return Case(form, settings, choices.choice(["fp32", "tf32", "fp16"]), body, shapes, original)


def compare(case, device, prefer):
    """One code that rounds the other way moves later ones, so quantising's own error is the scale."""
    generator = np.random.default_rng(0)
    runs = [{"x": generator.standard_normal(shape, np.float32)} for shape in case.shapes]
    model = quantised(case.original, case.form, runs[:1], **case.settings)
    oracles = [*map(onnxruntime_session, (model, case.original))]
    tune = "quick" if len(runs) == 1 and case.shapes[0][0] == 1 else "off"
    with Session(
        model, device=device, precision=case.precision, prefer=prefer, tune=tune
    ) as session:
        rounds = in_rounds(session, runs)
    for inputs, *results in zip(runs, *rounds, strict=True):
        (expected,), (unrounded,) = (x.run(None, inputs) for x in oracles)
        share = 0.3 if case.precision == "fp32" else 1
        allowed = share * relative_error(expected, unrounded) + TOLERANCES[case.precision]
        for got in (result["y"] for result in results):
            assert got.shape == expected.shape
            assert (error := relative_error(got, expected)) <= allowed, (error, allowed)
    return "close"
