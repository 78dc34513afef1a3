"""Random encoders on padded batches. Leaving out the padding must change no token that is read."""

import dataclasses
import random
import warnings

import numpy as np
import onnx

from onnx2cudnn import Session
from tests import inspection, offline
from tests.fuzzing import attention, padded
from tests.support import TOLERANCES, assert_close, parse

WIDTH = 64
# Each reads the tokens `h`. "tokens" shows their padding, and so is run with padding="skip".
HEADS = {
    "tokens": "y = Identity(h)",
    "first": "y = Gather<axis=1>(h, nought)",
    "masked mean": "f = Cast<to=1>(keep) g = Unsqueeze(f, last) p = Mul(h, g) y = ReduceSum(p, unit)",
}
_BEFORE = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
_AFTER = """e = MatMul(y, wo) r0 = Add(e, x) r1 = LayerNormalization(r0, gain) up = MatMul(r1, wu)
    act = Gelu(up) down = MatMul(act, wd) h = Add(down, r1)"""


def from_seed(seed):
    """The attention of its two layers, and its head."""
    draw, case = random.Random(seed), attention.from_seed(seed)
    lengths = [keys for *_, keys in case.shapes]
    case = dataclasses.replace(
        case,
        spelling="ops",
        padding=draw.choice(["right", "left", "holes"]),
        fill=draw.choice([attention.LOWEST, -1e9, -np.inf]),
        hiding="add",
        shapes=tuple((draw.choice([2, 3, 5]), n, n) for n in lengths),
    )
    # With no guard, a query that sees no key gives NaN, which the next layer spreads over its row.
    is_guarded = not case.sinks and (case.guarded or case.fill == -np.inf)
    return dataclasses.replace(case, guarded=is_guarded), draw.choice([*HEADS])


def model_of(case, head, shape=("b", "n")):
    inner, shared = case.heads * case.width, case.key_heads * case.width
    sizes = {"wq": (WIDTH, inner), "wk": (WIDTH, shared), "wv": (WIDTH, shared)}
    sizes |= {"wo": (inner, WIDTH), "wu": (WIDTH, 256), "wd": (256, WIDTH)}
    weights = ", ".join(f"float[{k},{n}] {name}" for name, (k, n) in sizes.items())
    declared = "float[{0},{1},{2}] x, int64[{0},{1}] keep".format(*shape, WIDTH)
    model = parse(declared, HEADS[head], weights=weights, opset=23, gain=np.ones(WIDTH, np.float32))
    core, ending = attention.model_of(case).graph, [*model.graph.node]
    layer = [*parse("", _BEFORE).graph.node, *core.node, *parse("", _AFTER).graph.node]

    def renamed(names):
        for node in layer:
            inputs, outputs = (
                [names.get(x, x) for x in each] for each in (node.input, node.output)
            )
            (copy := onnx.helper.make_node(node.op_type, inputs, outputs)).attribute.extend(
                node.attribute
            )
            yield copy

    made = [name for node in layer for name in node.output]
    first = {name: f"{name}_1" for name in made}
    second = {name: f"{name}_2" for name in made} | {"x": "h_1", "h": "h"}
    nodes = [*renamed(first), *renamed(second), *ending]
    graph = onnx.helper.make_graph(
        nodes,
        "g",
        model.graph.input,
        model.graph.output,
        [*model.graph.initializer, *core.initializer],
    )
    model.graph.CopyFrom(graph)
    return model


def request(case, shape, numbers):
    batch, length = shape
    place, lengths = np.arange(length), numbers.integers(0, length + 1, (batch, 1))
    keep = {
        "right": place < lengths,
        "left": place >= length - lengths,
        "holes": numbers.random(shape) < lengths / length,
    }[case.padding]
    return {"x": numbers.standard_normal((*shape, WIDTH), np.float32), "keep": np.int64(keep)}


def expected(model, head, inputs):
    """From the CPU executor in fp32, which fuses no attention and packs nothing."""
    with Session(model, device="cpu", precision="fp32") as plain:
        y = plain.run(inputs)["y"]
    return np.where(inputs["keep"][..., None], y, np.float32(0)) if head == "tokens" else y


def is_packed(session):
    return any(step.partition.kind == "token_order" for step in inspection.steps(session))


def compare(seed, device, prefer="fastest", compiles=False):
    """Gives "packed" or "padded". An odd seed is prepared, and so runs on tuned kernels."""
    (case, head), numbers = from_seed(seed), np.random.default_rng(seed)
    model, options = model_of(case, head), {"device": device, "precision": case.precision}
    options |= {"prefer": prefer, "padding": "skip" if head == "tokens" else "exact"}
    with Session(model, tune="off", **options) as session, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "output 'y' holds NaN")
        for batch, length, _ in case.shapes:
            if length == 1:
                continue
            if seed % 2:
                shape = (batch, batch + 1), (length, length + 1)
                session.prepare({"x": (*shape, WIDTH), "keep": shape})
            inputs = request(case, (batch, length), numbers)
            answer = expected(model, head, inputs)
            session.run({"x": inputs["x"] * np.nan, "keep": inputs["keep"] * 0 + 1})
            for _ in range(1 if device == "cpu" else 3):
                assert_close(session.run(inputs)["y"], answer, TOLERANCES[case.precision])
        if compiles:
            offline.compile_kernels(session, is_prepared=seed % 2 == 1)
        return "packed" if is_packed(session) else "padded"


def judge_graph(seed):
    """The graphs of `padded`, most of which let their padding show. The CPU's TF32 is exact."""
    layers, head, fill = padded.from_seed(seed)
    model = padded.model_of(["attention", *layers], head, fill)
    plain, session = (Session(model, device="cpu", precision=x) for x in ("fp32", "tf32"))
    with plain, session:
        for inputs in padded.requests(seed):
            answer = plain.run(inputs)["y"]
            # Padding that is not computed cannot spread its NaN.
            got = np.where(np.isfinite(answer), session.run(inputs)["y"], answer)
            assert_close(got, answer, 2e-4)
        return "packed" if is_packed(session) else "padded"
