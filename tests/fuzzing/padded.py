"""Random graphs over sequences and their masks. Joined requests must get what each gets alone."""

import random

import numpy as np

from onnx2cudnn import Batcher, Session
from tests.support import assert_close, parse

# Each makes `{y}` of `{x}`, both [batch, length, 8]. Names that start with `{y}` are its own.
_ATTENTION = (
    "{y}q = MatMul({x}, w) {y}k = Transpose<perm=[0,2,1]>({x}) {y}s = MatMul({y}q, {y}k) "
    "%s {y}p = Softmax({y}m) {y} = MatMul({y}p, {x})"
)
LAYERS = {
    "dense": "{y}m = MatMul({x}, w) {y} = Tanh({y}m)",
    "shifted": "{y} = Add({x}, unit)",
    "norm": "{y} = LayerNormalization({x}, gain)",
    "unit length": "{y}n = ReduceL2({x}, last) {y} = Div({x}, {y}n)",
    "masked": "{y} = Mul({x}, weights)",
    "filled": "{y} = Where(kept, {x}, fill)",
    "filled pairs": "{y}t = Transpose<perm=[0,2,1]>({x}) {y}s = MatMul({x}, {y}t) {y}b = And(kept, seen) {y}m = Where({y}b, {y}s, fill) {y}r = ReduceMax({y}m, last) {y} = Add({x}, {y}r)",
    "attention to a table": "{y}k = Transpose(table) {y}s = MatMul({x}, {y}k) {y}p = Softmax({y}s) {y} = MatMul({y}p, table)",
    "positions": "{y}p = Gather(table, places) {y} = Add({x}, {y}p)",
    "positions from the end": "{y}r = Sub(n, places) {y}p = Gather(table, {y}r) {y} = Add({x}, {y}p)",
    "scaled by the length": "{y}n = Cast<to=1>(n) {y} = Div({x}, {y}n)",
    "running sum": "{y} = CumSum({x}, one)",
    "running sum from the end": "{y} = CumSum<reverse=1>({x}, one)",
    "reversed": "{y} = Slice({x}, last, least, second, last)",
    "plus the mean": "{y}m = ReduceMean({x}, second) {y} = Add({x}, {y}m)",
    "gated by the first": "{y}f = Slice({x}, first, second, second) {y} = Mul({x}, {y}f)",
    "convolved": "{y}t = Transpose<perm=[0,2,1]>({x}) {y}c = Conv<pads=[1,1]>({y}t, filter) {y} = Transpose<perm=[0,2,1]>({y}c)",
    "attention": _ATTENTION % "{y}m = Add({y}s, bias)",
    "attention by where": _ATTENTION % "{y}m = Where(seen, {y}s, fill)",
    "causal attention": _ATTENTION % "{y}c = And(seen, earlier) {y}b = Where({y}c, zero, fill) {y}m = Add({y}s, {y}b)",
    "attention by lengths": _ATTENTION % "{y}n = ReduceSum(mask, second) {y}l = Less(places, {y}n) {y}u = Unsqueeze({y}l, second) {y}m = Where({y}u, {y}s, fill)",
    "attention with masked queries": _ATTENTION % "{y}m = Where(kept, {y}s, fill)",
    "attention with no mask": _ATTENTION % "{y}m = Identity({y}s)",
}  # fmt: skip
HEADS = {
    "tokens": "y = Identity({x})",
    "pairs": "t = Transpose<perm=[0,2,1]>({x}) y = MatMul({x}, t)",
    "first": "y = Gather<axis=1>({x}, nought)",
    "final": "y = Slice({x}, last, most, second)",
    "last kept": "c = ReduceSum(mask, second) i = Sub(c, one) y = GatherND<batch_dims=1>({x}, i)",
    "sum": "y = ReduceSum({x}, second)",
    "mean": "y = ReduceMean({x}, second)",
    "masked mean": "p = Mul({x}, weights) t = ReduceSum(p, second) c = ReduceSum(weights, second) d = Max(c, unit) y = Div(t, d)",
    "masked maximum": "p = Where(kept, {x}, fill) y = ReduceMax(p, second)",
    "learnt pooling": "s = ReduceSum<keepdims=0>({x}, last) m = Where(flags, s, fill) p = Softmax(m) u = Unsqueeze(p, second) y = MatMul(u, {x})",
}
_PRELUDE = """shape = Shape(x) n = Gather(shape, one) places = Range(nought, n, one) flags = Cast<to=9>(mask)
    kept = Unsqueeze(flags, last) weights = Cast<to=1>(kept) seen = Unsqueeze(flags, second)
    bias = Where(seen, zero, fill) column = Unsqueeze(places, last) earlier = LessOrEqual(places, column)"""


def model_of(layers, head, fill=-1e9):
    names = ["x", *(f"h{i}_" for i in range(len(layers)))]
    body = [
        LAYERS[name].format(x=x, y=y) for name, x, y in zip(layers, names, names[1:], strict=False)
    ]
    return parse(
        "float[batch,length,8] x, int64[batch,length] mask",
        " ".join([_PRELUDE, *body, HEADS[head].format(x=names[-1])]),
        weights="float[8,8] w, float[8] gain, float[40,8] table, float[8,8,3] filter",
        nought=0, one=1, first=[0], second=[1], last=[-1], least=[-99], most=[99], zero=0.0, unit=1.0, fill=fill,
    )  # fmt: skip


def from_seed(seed):
    """Its layers, its head, and what its masks put in place of a hidden score."""
    draw = random.Random(seed)
    layers = draw.choices([*LAYERS, *["attention", "dense", "masked"] * 4], k=draw.randint(0, 3))
    is_filled = {"filled", "filled pairs"} & {*layers}
    lowest = -1e9 if is_filled else -3e38  # whose products would overflow in any order
    return layers, draw.choice([*HEADS]), draw.choice([-1e4, -1e9, lowest, -np.inf])


def requests(seed, with_gaps=True):
    """With gaps, some masks are padded already, at either end, and some hide everything."""
    numbers, found = np.random.default_rng(seed), []
    for length in (5, 1, 12, 3, 9, 7):
        mask = np.ones((numbers.integers(1, 3), length), np.int64)
        gap = numbers.choice(["none", "none", "left", "right", "all"]) if with_gaps else "none"
        mask[
            0,
            {"none": slice(0), "left": slice(1), "right": slice(2, None), "all": slice(None)}[gap],
        ] = 0
        found.append({"x": numbers.standard_normal((*mask.shape, 8), np.float32), "mask": mask})
    return found


def count_batches(model, asked, device="cpu", prefer="fastest"):
    """Checks every answer."""
    alone = Session(model, device="cpu", precision="fp32")
    session = Session(model, device=device, prefer=prefer, precision="fp32", tune="off")
    with session, Batcher(session, max_wait_ms=60_000, assume_independent=True) as batcher:
        futures = [*map(batcher.submit, asked)]
    for request, future in zip(asked, futures, strict=True):
        assert_close(list(future.result().values()), list(alone.run(request).values()), 2e-4)
    return batcher.stats()["batches"]


def judge(seed):
    asked = requests(seed)
    return "joined" if count_batches(model_of(*from_seed(seed)), asked) < len(asked) else "apart"
