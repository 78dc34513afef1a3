"""Producers write into a concatenation's buffer, and other readers take the pieces from there."""

import random

import numpy as np
import pytest

from onnx2cudnn import Session
from tests import inspection
from tests.runtime.recording import Recorder
from tests.support import TOLERANCES, assert_close, check, onnxruntime_session, parse, random_inputs

SAME = "<pads=[1,1,1,1]>"
WEIGHTS = "float[16,16,3,3] w, float[16] b, float[16,32,1,1] w32, float[16,48,1,1] w48"


def images(body, outputs="y"):
    return parse(
        "float[2,16,9,10] x",
        f"c0 = Conv{SAME}(x, w, b) a = Relu(c0) {body}",
        outputs,
        weights=WEIGHTS,
        scales=[1.0, 1.0, 2.0, 2.0],
    )


IN_PLACE = {
    "branches": images(f"c = Conv{SAME}(x, w) j = Concat<axis=1>(a, c) y = Conv(j, w32)"),
    "a piece is convolved": images(
        f"c = Conv{SAME}(a, w, b) r = Relu(c) j = Concat<axis=1>(a, r) y = Conv(j, w32)"
    ),
    "a piece is a residual": images(
        f"c = Conv{SAME}(a, w, b) s = Add(c, a) r = Relu(s) j = Concat<axis=1>(a, r) y = Conv(j, w32)"
    ),
    "split and joined again": images(
        "u, v = Split<axis=1, num_outputs=2>(a) c = Conv<pads=[1,1,1,1]>(a, w) "
        "j = Concat<axis=1>(u, v, c) y = Conv(j, w32)"
    ),
    "pools": images(
        "p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(a) q = AveragePool<kernel_shape=[3,3], "
        "pads=[1,1,1,1]>(p) j = Concat<axis=1>(a, p, q) y = Conv(j, w48)"
    ),
    "nested": images(
        f"c = Conv{SAME}(a, w) i = Concat<axis=1>(a, c) d = Conv(i, w32) j = Concat<axis=1>(i, d) "
        "y = Conv(j, w48)"
    ),
    "a growing list": images(
        f"c = Conv{SAME}(a, w) i = Concat<axis=1>(a, c) r = Tanh(i) d = Conv(r, w32) "
        "j = Concat<axis=1>(a, c, d) s = Tanh(j) y = Conv(s, w48)"
    ),
    "upsampled": images(
        'u = Resize(a, "", scales) v = Resize(x, "", scales) c = Conv<pads=[1,1,1,1]>(v, w) '
        "j = Concat<axis=1>(u, c) y = Conv(j, w32)"
    ),
    "along the batch": images(f"c = Conv{SAME}(a, w) j = Concat<axis=0>(a, c) y = Conv(j, w)"),
    "an output": parse("float[5,64] x", "a = Tanh(x) b = Softmax(a) y = Concat<axis=1>(a, b)", "y"),
}
WITH_A_COPY = {
    "twice": images("j = Concat<axis=1>(a, a) y = Conv(j, w32)"),
    "a piece is an output": images(
        f"c = Conv{SAME}(a, w) j = Concat<axis=1>(a, c) y = Conv(j, w32)", "y c"
    ),
    "a piece is an input": images("j = Concat<axis=1>(x, a) y = Conv(j, w32)"),
    "in two orders": images(
        f"c = Conv{SAME}(a, w) d = Conv{SAME}(c, w) i = Concat<axis=1>(a, c) "
        "j = Concat<axis=1>(d, a) p = Conv(i, w32) q = Conv(j, w32) y = Add(p, q)"
    ),
    "a piece is flattened": images(
        f"c = Conv{SAME}(a, w) j = Concat<axis=1>(a, c) y = Conv(j, w32) "
        "t = Transpose<perm=[0,2,3,1]>(c) f = Flatten(t) z = Softmax(f)",
        "y z",
    ),
    "a product": parse(
        "float[5,64] x",
        "a = Tanh(x) m = MatMul(a, w) r = Relu(m) s = Softmax(x) y = Concat<axis=1>(r, s)",
        weights="float[64,64] w",
    ),
}


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("name", IN_PLACE)
def test_a_concatenation_takes_no_step(device, name, precision):
    steps = check(IN_PLACE[name], device, precision)
    assert not any("concat" in step for step in steps)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("name", WITH_A_COPY)
def test_a_piece_that_cannot_move_is_copied(device, name, precision):
    steps = check(WITH_A_COPY[name], device, precision)
    assert any("copy" in step or "concat" in step for step in steps)


@pytest.mark.parametrize("name", IN_PLACE)
def test_the_buffer_lives_from_its_first_piece_to_its_last_reader(name):
    recorder = Recorder(IN_PLACE[name], precision="fp16", tune="off")
    recorder.run(**random_inputs(IN_PLACE[name]))
    (variant,) = recorder.engine.variants
    steps, lifetimes = variant.program.steps, variant.program.memory.lifetimes
    (home,) = {y.home for step in steps for y in step.partition.outputs if y.home}
    users = [i for i, s in enumerate(steps) if any(x.buffer is home for x in s.partition.operands)]
    assert lifetimes[home].first == users[0] and lifetimes[home].last >= users[-1]


def tangle(seed):
    """Concatenations that share, nest, repeat and split their pieces."""
    draw, widths, lines, weights = random.Random(seed), {"x": 16}, [], []
    for number in range(14):
        names, y = list(widths), f"v{number}"
        x, kind = draw.choice(names[-4:]), draw.choice("cccjjjpsar")
        widths[y] = widths[x]
        if kind == "c":
            widths[y] = draw.choice((8, 16, 32))
            weights.append(f"float[{widths[y]},{widths[x]},3,3] w{number}")
            lines.append(f"{y} = Conv{SAME}({x}, w{number})")
        elif kind == "j":
            pieces = sorted(draw.choices(names[-5:], k=draw.randint(2, 3)), key=names.index)
            widths[y] = sum(map(widths.get, pieces))
            lines.append(f"{y} = Concat<axis=1>({', '.join(pieces)})")
        elif kind == "s" and widths[x] > 8:
            widths[y] = widths[f"h{number}"] = widths[x] // 2
            lines.append(f"{y}, h{number} = Split<axis=1, num_outputs=2>({x})")
        elif kind == "a":
            lines.append(
                f"{y} = Add({x}, {draw.choice([n for n in names if widths[n] == widths[x]])})"
            )
        else:
            op = "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>" if kind == "p" else "Relu"
            lines.append(f"{y} = {op}({x})")
    ends = [
        name
        for name in widths
        if not any(f"{name}{end}" in line.split("=", 1)[1] for line in lines for end in ",)")
    ]
    weights += [f"float[8,{widths[name]},1,1] last_{name}" for name in ends]
    lines += [f"y_{name} = Conv({name}, last_{name})" for name in ends]
    outputs = " ".join(f"y_{name}" for name in ends)
    return parse("float[2,16,5,6] x", " ".join(lines), outputs, weights=", ".join(weights))


@pytest.mark.parametrize("seed", range(8))
def test_tangled_concatenations(placement, seed):
    model = tangle(seed)
    inputs = random_inputs(model)
    with Session(model, precision="fp16", tune="off", **placement) as session:
        got = list(session.run(inputs).values())
    assert_close(got, onnxruntime_session(model).run(None, inputs), TOLERANCES["fp16"])


def test_the_report_and_the_ir_show_the_join():
    model = IN_PLACE["nested"]
    assert sum("= join(" in line for line in inspection.ir(model, "program")) == 2
    with Session(model, device="cpu") as session:
        entries = session.report().to_dict()["partitions"]
    assert any("written into a concatenation" in x["reason"] for x in entries)


@pytest.mark.parametrize(
    "pieces",
    [
        "a = Gather(x, rows) b = Gather(x, others)",
        "s = Shape<end=1>(x) n = Cast<to=1>(s) a = Mul(fixed, n) b = Add(fixed, n)",
    ],
    ids=["rows", "a size"],
)
def test_pieces_of_fixed_shape_may_come_from_inputs_of_any_size(device, pieces):
    body = f"{pieces} y = Concat<axis=1>(a, b)"
    model = parse(
        "float[n,16] x", body, weights="float[3,16] fixed", rows=[0, -1, 1], others=[2, 2, 0]
    )
    check(model, device, x=np.arange(80, dtype=np.float32).reshape(5, 16))
