"""Random attention, with every part of its structure, in three spellings and at series of shapes."""

import dataclasses
import random
import warnings

import numpy as np

from onnx2cudnn import Session
from tests import inspection, offline
from tests.support import TOLERANCES, assert_close, parse

LOWEST = float(np.finfo(np.float32).min)
_LENGTHS = 1, 2, 7, 16, 33, 64, 100, 128, 129, 200, 256, 257, 300, 384, 500, 700


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    spelling: str  # "ops" as the exporters write it, "Attention" or "GroupQueryAttention"
    precision: str
    heads: int
    key_heads: int
    width: int
    causal: bool
    window: int | None  # the keys that a query sees, up to its own
    padding: str | None
    cap: float
    sinks: bool
    slopes: bool  # ALiBi's bias for each head
    fill: float  # what the mask adds to a hidden key's score
    hiding: str  # "add", or "where" to replace the score
    guarded: bool  # whether rows that see no key give zeros
    shapes: tuple[tuple[int, int, int], ...]  # batch, queries and keys


def from_seed(seed):
    draw = random.Random(seed)
    spelling = draw.choice(["ops", "ops", "Attention", "GroupQueryAttention"])
    is_ops, is_grouped = spelling == "ops", spelling == "GroupQueryAttention"
    key_heads, shapes, keys = draw.choice([1, 2, 3]), [], draw.choice(_LENGTHS)
    for _ in range(3):
        queries = draw.choice([keys, keys, keys, 1, draw.randint(1, keys)])
        shapes.append((draw.choice([1, 2, 3]), queries, keys))
        keys = draw.choice([draw.choice(_LENGTHS), max(keys - draw.randint(1, 9), 1)])
    sinks = spelling != "Attention" and draw.random() < 0.35
    fill = draw.choice([-np.inf, LOWEST, -1e9]) if is_ops else -np.inf
    return Case(
        seed,
        spelling,
        precision=draw.choice(["fp16", "fp16", "fp16", "bf16", "tf32"]),
        heads=key_heads * draw.choice([1, 2]),
        key_heads=key_heads,
        width=draw.choice([16, 40, 64, 64, 128]),
        causal=is_grouped or draw.random() < 0.6,
        window=draw.choice([None, None, 1, 20, 150]),
        padding=None if is_grouped else draw.choice([None, "right", "left", "holes"]),
        cap=draw.choice([0, 0, 2.0, 50.0, 1e5]),
        sinks=sinks,
        slopes=is_ops and draw.random() < 0.2,
        fill=fill,
        hiding="where" if is_ops and fill != -1e9 and draw.random() < 0.25 else "add",
        guarded=not sinks and (not is_ops or draw.random() < 0.5),
        shapes=tuple(shapes),
    )


def _visibility(case):
    """Nodes that make `seen` from positions and `keep`, as transformers does."""
    lines = """q_shape = Shape(q) k_shape = Shape(k) n = Gather(q_shape, one) m = Gather(k_shape, one)
        past = Sub(m, n) places = Range(past, m, one) all_keys = Range(nought, m, one)
        row = Reshape(places, column) key = Reshape(all_keys, line) ahead = Sub(key, row)
        kept = Cast<to=9>(keep) seen0 = Unsqueeze(kept, middle)"""
    tests = ["LessOrEqual(key, row)"] * case.causal + ["Greater(ahead, back)"] * bool(case.window)
    for i, test in enumerate(tests):
        lines += f" test{i} = {test} seen{i + 1} = And(seen{i}, test{i})"
    return f"{lines} seen = Identity(seen{len(tests)})"


def _spelled_out(case):
    lines = [
        "qs = Reshape(q, split) qh = Transpose<perm=[0,2,1,3]>(qs)",
        *(
            f"""{x}s = Reshape({x}, split_keys) {x}t = Transpose<perm=[0,2,1,3]>({x}s)
            {x}u = Unsqueeze({x}t, two) {x}e = Expand({x}u, groups) {x}h = Reshape({x}e, heads)"""
            for x in "kv"
        ),
        "turned = Transpose<perm=[0,1,3,2]>(kh) r = MatMul(qh, turned) s0 = Mul(r, scale)",
        "d = Div(s0, cap) t = Tanh(d) s1 = Mul(t, cap)" if case.cap else "s1 = Identity(s0)",
        "f = Cast<to=1>(ahead) alibi = Mul(f, slopes) s2 = Add(s1, alibi)" * case.slopes
        or "s2 = Identity(s1)",
        "mask = Where(seen, zero, fill) s = Add(s2, mask)" * (case.hiding == "add")
        or "s = Where(seen, s2, fill)",
    ]
    if case.sinks:
        lines.append("""rows = Shape<end=3>(qh) size = Concat<axis=0>(rows, unit) sink4 = Reshape(sinks, by_head)
            sink = Expand(sink4, size) both = Concat<axis=-1>(s, sink) top = ReduceMax(both, last)
            lowered = Sub(both, top) all = Softmax(lowered) p = Slice(all, first, last, last)""")
    elif case.guarded:
        lines.append("all = Softmax(s) bad = IsNaN(all) p = Where(bad, zero, all)")
    else:
        lines.append("p = Softmax(s)")
    return " ".join(
        [*lines, "o = MatMul(p, vh) ot = Transpose<perm=[0,2,1,3]>(o) y = Reshape(ot, joined)"]
    )


def _slopes(case):
    return np.float32(2.0 ** -np.arange(4, 4 + case.heads)).reshape(-1, 1, 1)


def _sinks(case):
    return np.float32(np.linspace(-1, 4, case.heads))


def model_of(case):
    heads, key_heads, width = case.heads, case.key_heads, case.width
    inputs = f"float[b,n,{heads * width}] q, float[b,m,{key_heads * width}] k, float[b,m,{key_heads * width}] v"
    if case.spelling == "GroupQueryAttention":
        cache = f"float[b,{key_heads},p,{width}]"
        inputs = f"{inputs.replace(',m,', ',n,')}, {cache} past_k, {cache} past_v, int32[b] last, int32 total"
        settings = f"num_heads={heads}, kv_num_heads={key_heads}, softcap={case.cap:.1f}, local_window_size={case.window or -1}"
        sinks = ', "", "", "", "", sinks' * case.sinks
        body = f"y, keys, values = com.microsoft.GroupQueryAttention<{settings}>(q, k, v, past_k, past_v, last, total{sinks})"
        return parse(inputs, body, sinks=_sinks(case))
    if case.spelling == "Attention":
        settings = f"q_num_heads={heads}, kv_num_heads={key_heads}, softcap={case.cap:.1f}"
        body = f"y = Attention<{settings}>(q, k, v, seen)"
    else:
        body = _spelled_out(case)
    return parse(
        f"{inputs}, int64[b,m] keep", f"{_visibility(case)} {body}", opset=23,
        nought=0, one=1, two=[2], unit=[1], first=[0], last=[-1], middle=[1, 2], back=-(case.window or 0),
        column=[1, 1, -1, 1], line=[1, 1, 1, -1], by_head=[1, -1, 1, 1], joined=[0, 0, heads * width],
        split=[0, 0, heads, width], split_keys=[0, 0, key_heads, width], groups=[1, 1, heads // key_heads, 1, 1],
        heads=[0, heads, -1, width], scale=width**-0.5, cap=float(case.cap), zero=0.0, fill=case.fill,
        slopes=_slopes(case), sinks=_sinks(case),
    )  # fmt: skip


def request(case, shape, numbers):
    """The model's inputs, and the result that they should give."""
    batch, queries, keys = shape
    q, k, v = (
        numbers.standard_normal((batch, count, heads, case.width), np.float32)
        for count, heads in ((queries, case.heads), (keys, case.key_heads), (keys, case.key_heads))
    )
    key, lengths = np.arange(keys), numbers.integers(0, keys + 1, (batch, 1))
    keep = {
        None: np.ones((batch, keys), bool),
        "right": key < lengths,
        "left": key >= keys - lengths,
        "holes": numbers.random((batch, keys)) < 0.8,
    }[case.padding]
    expected = _reference(case, q, k, v, keep)
    if case.hiding == "where":  # which keeps NaN in the padding from every result
        k[~keep] = np.nan
    elif batch > 1 and not (case.padding or case.guarded or case.sinks):
        v[-1] = expected[-1] = np.nan  # and the samples before it must not read that
    if case.spelling != "GroupQueryAttention":
        flat = {
            name: x.reshape(batch, len(x[0]), -1) for name, x in zip("qkv", (q, k, v), strict=True)
        }
        return flat | {"keep": np.int64(keep)}, expected
    fed = {"last": np.full(batch, keys - 1, np.int32), "total": np.array(keys, np.int32)}
    for name, x in (("q", q), ("k", k), ("v", v)):
        fed[name] = x[:, -queries:].reshape(batch, queries, -1)
        fed |= {} if name == "q" else {f"past_{name}": x[:, :-queries].swapaxes(1, 2)}
    return fed, expected


def _reference(case, q, k, v, keep):
    q, k, v = (x.repeat(case.heads // x.shape[2], 2).swapaxes(1, 2) for x in (q, k, v))
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    ahead = np.arange(keys) - np.arange(keys - queries, keys)[:, None]
    seen = (
        keep[:, None, None] & ((ahead <= 0) | (not case.causal)) & (ahead > -(case.window or keys))
    )
    scores = q @ k.swapaxes(2, 3) * case.width**-0.5
    scores = case.cap * np.tanh(scores / case.cap) if case.cap else scores
    scores = scores + np.float32(ahead) * _slopes(case) if case.slopes else scores
    scores = np.where(seen, scores, scores + np.float32(case.fill))
    sinks = _sinks(case) if case.sinks else np.full(heads, -np.inf, np.float32)
    scores = np.concatenate(
        [scores, np.broadcast_to(sinks[:, None, None], (batch, heads, queries, 1))], 3
    )
    with np.errstate(all="ignore"):
        weights = np.exp(scores - scores.max(3, keepdims=True))
        weights = (weights / weights.sum(3, keepdims=True))[..., :-1]
    y = (np.nan_to_num(weights) if case.guarded else weights) @ v
    return y.swapaxes(1, 2).reshape(batch, queries, -1)


def compare(case, device, prefer="fastest", compiles=False):
    """Gives "fused" or "apart". With tuning, its first shape is exact and the rest are in buckets."""
    numbers, tune = np.random.default_rng(case.seed), "quick" if case.seed % 3 == 0 else "off"
    options = {"device": device, "precision": case.precision, "prefer": prefer, "tune": tune}
    with Session(model_of(case), **options) as session, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "output 'y' holds NaN")
        for shape in case.shapes:
            inputs, expected = request(case, shape, numbers)
            if device != "cpu":  # whose executor fills the slack with NaN by itself
                session.run(
                    {n: x * np.nan if x.dtype.kind == "f" else x for n, x in inputs.items()}
                )
            for _ in range(1 if device == "cpu" else 3):
                assert_close(session.run(inputs)["y"], expected, TOLERANCES[case.precision])
        if compiles:
            offline.compile_kernels(session)
            offline.ask_cudnn(session)
        is_apart = any(step.partition.kind == "softmax" for step in inspection.steps(session))
    return "apart" if is_apart else "fused"
