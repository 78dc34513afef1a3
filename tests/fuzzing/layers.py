"""Random layers of the kinds that run as one group, or that a pass restates for a kernel.

Each is a function of its random choices. It gives a body, constants, and its inputs' shapes for a
batch and a length, which a series of shapes changes.
"""

import random

import numpy as np
import onnx

from tests.fuzzing.generated import Case
from tests.support import dims, parse

_ATTEND = "kt = Transpose<perm=[0,1,3,2]>(k) r = MatMul({q}, kt) t = Mul(r, scale) {scores} p = Softmax(s) y = MatMul(p, v)"
_LENGTHS = 9, 49, 64, 130, 200, 256, 300, 520


def _noise(*shape, fan=1):
    return np.float32(np.random.default_rng(sum(shape)).standard_normal(shape) / np.sqrt(fan))


def _heads(draw, bias, more, **constants):
    heads, width = draw.choice([1, 3]), draw.choice([16, 40, 64, 72, 128])
    body = _ATTEND.format(q="q", scores=f"{bias} s = Add(t, bias)")

    def shapes(batch, length):
        return dict.fromkeys("qkv", (batch, heads, length, width)) | more(batch, heads, length)

    return body, constants | {"scale": width**-0.5}, shapes


def separable_bias(draw):
    """As SAM's: one term for a key's row in its image, and one for its column."""
    side = draw.choice([3, 7, 8])
    body, constants, shapes = _heads(
        draw,
        "both = Add(down, across) bias = Reshape(both, flat)",
        lambda b, h, n: {"down": (b, h, n, n // side, 1), "across": (b, h, n, 1, side)},
        flat=[0, 0, 0, -1],
    )
    return body, constants, lambda batch, length: shapes(batch, -(-length // side) * side)


def gathered_bias(draw):
    """As DeBERTa's: scores for each distance, from the queries and from the keys."""
    reach = draw.choice([4, 50, 200])
    return _heads(
        draw,
        """size = Shape<end=3>(q) count = Gather(size, two) places = Range(nought, count, one)
        rows = Unsqueeze(places, last) ahead = Sub(rows, places) near = Clip(ahead, least, most)
        place = Sub(near, least) columns = Unsqueeze(count, first) whole = Concat<axis=0>(size, columns)
        indices = Expand(place, whole) a = GatherElements<axis=3>(own, indices)
        b = GatherElements<axis=3>(other, indices) c = Transpose<perm=[0,1,3,2]>(b)
        d = Add(a, c) bias = Mul(d, scale)""",
        lambda b, h, n: dict.fromkeys(["own", "other"], (b, h, n, 2 * reach)),
        nought=0, one=1, two=2, first=[0], last=[-1], least=-reach, most=reach - 1,
    )  # fmt: skip


def shifted_bias(draw):
    """As Transformer-XL's: each row of scores for distances starts one place sooner."""
    return _heads(
        draw,
        """wide = Pad(distances, pads) size = Shape<start=3>(wide) count = Shape<start=2, end=3>(q)
        tall = Concat<axis=0>(kept, size, count) a = Reshape(wide, tall) b = Slice(a, one, size, two)
        back = Shape(distances) c = Reshape(b, back) bias = Slice(c, first, count, last)""",
        lambda b, h, n: {"distances": (b, h, n, 2 * n - 1)},
        pads=[0, 0, 0, 1, 0, 0, 0, 0], kept=[0, 0], one=[1], two=[2], first=[0], last=[-1],
    )  # fmt: skip


def rotation(draw, normalises=False):
    heads, width = draw.choice([1, 4]), draw.choice([16, 40, 64, 96, 128])
    lines = []
    for x in "qk":
        norm = draw.choice(["RMSNormalization", "LayerNormalization"])
        lines.append(f"""{x}n = {f"{norm}({x}0, gain)" if normalises else f"Identity({x}0)"}
            {x}h = Transpose<perm=[0,2,1,3]>({x}n) {x}a, {x}b = Split<axis=3, num_outputs=2>({x}h)
            {x}m = Neg({x}b) {x}s = Concat<axis=3>({x}m, {x}a) {x}c = Mul({x}h, cos) {x}t0 = Mul({x}s, sin)
            {x} = Add({x}c, {x}t0)""")
    lines.append(_ATTEND.format(q="q", scores="s = Identity(t)"))

    def shapes(batch, length):
        projected = dict.fromkeys(["q0", "k0"], (batch, length, heads, width))
        tables = dict.fromkeys(["cos", "sin"], (length, width))
        return projected | tables | {"v": (batch, heads, length, width)}

    return " ".join(lines), {"gain": _noise(width), "scale": 1 / width}, shapes


def normalised_rotation(draw):
    return rotation(draw, normalises=True)


def _convolution(draw, channels, outputs, sizes, groups=1, after="y = Tanh(c)"):
    dilations = [draw.choice([1, 1, 2]) for _ in sizes]
    pads = [draw.randint(0, size // 2 + 1) for size in sizes * 2]
    attributes = f"pads=[{dims(pads)}], dilations=[{dims(dilations)}], group={groups}"
    filters = outputs, channels // groups, *sizes
    constants = {"w": _noise(*filters, fan=np.prod(filters[1:])), "b": _noise(outputs)}

    def shapes(batch, length):
        sides = [length + 24] if len(sizes) == 1 else [length % 7 + 18, length // 16 + 18]
        return {"x": (batch, channels, *sides)}

    return f"c = Conv<{attributes}>(x, w, b) {after}", constants, shapes


def gated_convolution(draw):
    gate = draw.choice(["Sigmoid", "Gelu", "Identity"])
    after = f"u, g = Split<axis=1, num_outputs=2>(c) a = {gate}(g) y = Mul(u, a)"
    sizes = draw.choice([[1], [5], [1, 1], [3, 3]])
    return _convolution(draw, draw.choice([16, 72]), draw.choice([128, 208]), sizes, after=after)


def few_outputs(draw):
    sizes = draw.choice([[7], [11], [5, 5], [3, 9]])
    return _convolution(draw, draw.choice([32, 44]), draw.randint(1, 3), sizes)


def small_groups(draw):
    groups, sizes = draw.randint(2, 5), draw.choice([[3], [11], [3, 3], [5, 2]])
    channels, outputs = (groups * draw.choice([8, 16, 24, 56]) for _ in range(2))
    return _convolution(draw, channels, outputs, sizes, groups)


def long_filter(draw):
    return _convolution(
        draw, draw.choice([16, 32, 72]), draw.choice([8, 40]), [draw.randint(2, 12)]
    )


def perceptron(draw):
    """With rows enough to fill a GPU."""
    inputs, outputs = draw.choice([16, 48, 64, 96]), draw.choice([8, 40, 96])
    hidden, is_conv = draw.choice([192, 224, 320]), draw.random() < 0.3
    norm = draw.choice(["Identity(x)", "LayerNormalization(x, g, g)", "RMSNormalization(x, g)"])
    activation, ending = draw.choice(["Relu", "Gelu", "Tanh"]), draw.choice(["Add", "Mul"])
    if is_conv:
        weights = {
            "v": _noise(hidden, inputs, 1, fan=inputs),
            "w": _noise(outputs, hidden, 1, fan=hidden),
        }
        body = f"s = Conv(x, v, b) a = {activation}(s) c = Conv(a, w)"
    else:
        weights = {
            "v": _noise(inputs, hidden, fan=inputs),
            "w": _noise(hidden, outputs, fan=hidden),
        }
        body = f"n = {norm} h = MatMul(n, v) s = Add(h, b) a = {activation}(s) c = MatMul(a, w)"

    def shapes(batch, length):
        rows, order = length + 17_000 // batch, -1 if is_conv else 1
        return {"x": (batch, *(rows, inputs)[::order]), "r": (batch, *(rows, outputs)[::order])}

    return (
        f"{body} y = {ending}(c, r)",
        weights | {"g": _noise(inputs), "b": _noise(hidden)},
        shapes,
    )


LAYERS = (
    *(separable_bias, gathered_bias, shifted_bias, rotation, normalised_rotation),
    *(gated_convolution, few_outputs, small_groups, long_filter, perceptron),
)


def case_of(layer, draw, sizes, precision="fp16"):
    """`sizes` are pairs of a batch and a length."""
    (body, constants, shapes), numbers = layer(draw), np.random.default_rng(0)
    first, *later = (
        {name: numbers.standard_normal(shape, np.float32) for name, shape in shapes(*each).items()}
        for each in sizes
    )
    declared = ", ".join(f"float[{dims(x.shape)}] {name}" for name, x in first.items())
    model = parse(declared, body, opset=23, **constants)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return Case(model, first, precision, f"{declared}\n{body}", tuple(later))


def from_seed(seed, most_steps=None):
    draw = random.Random(seed)
    count, precision = draw.choice([1, 1, 3]), draw.choice(["fp16"] * 4 + ["tf32", "fp32"])
    sizes = [(draw.randint(1, 3), draw.choice(_LENGTHS)) for _ in range(count)]
    return case_of(LAYERS[seed % len(LAYERS)], draw, sizes, precision)
