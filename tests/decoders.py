"""Small decoders, spelled as Optimum and as ONNX Runtime's model builder write them."""

import numpy as np
import onnx

from tests.support import onnxruntime_session, parse, real_model

WORDS, WIDTH, HEADS, KEY_HEADS, HEAD, LAYERS = 48, 64, 4, 2, 16, 2
_ANGLES = np.outer(np.arange(1200), 0.3 ** np.arange(HEAD // 2))

_PLAIN_START = """
    total = Shape<start=1>(attention_mask) count = Shape<start=1>(input_ids)
    end = Squeeze(total) seen = Sub(total, count) begin = Squeeze(seen)
    keys = Range(zero, end, one) places = Range(begin, end, one) column = Unsqueeze(places, second)
    causal = LessOrEqual(keys, column) given = Cast<to=9>(attention_mask)
    padding = Unsqueeze(given, inner) visible = And(causal, padding) mask = Where(visible, nought, lowest)
    cos_rows = Gather(wide_cos, position_ids) c = Unsqueeze(cos_rows, second)
    sin_rows = Gather(wide_sin, position_ids) s = Unsqueeze(sin_rows, second)"""
_BUILDER_START = """
    lengths = ReduceSum<keepdims=0>(attention_mask, second) lasts = Sub(lengths, one)
    last = Cast<to=6>(lasts) size = Shape<start=1>(attention_mask) end = Squeeze(size) total = Cast<to=6>(end)"""


def _norm(x, y):
    return f"""{y}_2 = Mul({x}, {x}) {y}_m = ReduceMean({y}_2, back) {y}_e = Add({y}_m, epsilon)
    {y}_r = Sqrt({y}_e) {y}_n = Div({x}, {y}_r) {y} = Mul({y}_n, gain)"""


def _heads(x):
    return f"{x}_s = Reshape({x}, in_heads) {x}_h = Transpose<perm=[0,2,1,3]>({x}_s)"


def _rotated(x):
    return f"""{x}_1, {x}_2 = Split<axis=-1, num_outputs=2>({x}_h) {x}_n = Neg({x}_2)
    {x}_w = Concat<axis=-1>({x}_n, {x}_1) {x}_c = Mul({x}_h, c) {x}_z = Mul({x}_w, s) {x}_r = Add({x}_c, {x}_z)"""


def _cached(new, cache, y):
    return f""""present.{cache}" = Concat<axis=2>("past_key_values.{cache}", {new})
    {y}_u = Unsqueeze("present.{cache}", third) {y}_e = Expand({y}_u, repeats) {y} = Reshape({y}_e, repeated)"""


def _plain_attention(n):
    return f"""{_heads(f"q{n}")} {_heads(f"k{n}")} {_heads(f"v{n}")} {_rotated(f"q{n}")} {_rotated(f"k{n}")}
    {_cached(f"k{n}_r", f"{n}.key", f"K{n}")} {_cached(f"v{n}_h", f"{n}.value", f"V{n}")}
    T{n} = Transpose<perm=[0,1,3,2]>(K{n}) Q{n} = Mul(q{n}_r, root) S{n} = Mul(T{n}, root)
    raw{n} = MatMul(Q{n}, S{n}) masked{n} = Add(raw{n}, mask) p{n} = Softmax(masked{n})
    heads{n} = MatMul(p{n}, V{n}) tokens{n} = Transpose<perm=[0,2,1,3]>(heads{n}) a{n} = Reshape(tokens{n}, joined)"""


def _builder_attention(n):
    return f"""a{n}, "present.{n}.key", "present.{n}.value" = com.microsoft.GroupQueryAttention<
        num_heads={HEADS}, kv_num_heads={KEY_HEADS}, do_rotary=1>(
        q{n}, k{n}, v{n}, "past_key_values.{n}.key", "past_key_values.{n}.value", last, total, cos, sin)"""


def _llama(start, attention, inputs):
    body, weights = [start, "x0 = Gather(words, input_ids)"], [f"float[{WIDTH}] gain"]
    for n in range(LAYERS):
        body.append(f"""{_norm(f"x{n}", f"n{n}")}
        q{n} = MatMul(n{n}, wq{n}) k{n} = MatMul(n{n}, wk{n}) v{n} = MatMul(n{n}, wv{n}) {attention(n)}
        o{n} = MatMul(a{n}, wo{n}) h{n} = Add(x{n}, o{n}) {_norm(f"h{n}", f"m{n}")}
        g{n} = MatMul(m{n}, wg{n}) z{n} = Sigmoid(g{n}) f{n} = Mul(g{n}, z{n}) u{n} = MatMul(m{n}, wu{n})
        i{n} = Mul(f{n}, u{n}) d{n} = MatMul(i{n}, wd{n}) x{n + 1} = Add(h{n}, d{n})""")
        columns = {
            "q": WIDTH,
            "k": KEY_HEADS * HEAD,
            "v": KEY_HEADS * HEAD,
            "o": WIDTH,
            "g": 96,
            "u": 96,
        }
        weights += [f"float[{WIDTH},{size}] w{name}{n}" for name, size in columns.items()]
        weights.append(f"float[96,{WIDTH}] wd{n}")
    body.append(f"{_norm(f'x{LAYERS}', 'final')} logits = MatMul(final, head)")
    weights += [f"float[{WORDS},{WIDTH}] words", f"float[{WIDTH},{WORDS}] head"]
    caches = [f"{n}.{kind}" for n in range(LAYERS) for kind in ("key", "value")]
    inputs += "".join(
        f', float[batch,{KEY_HEADS},past,{HEAD}] "past_key_values.{x}"' for x in caches
    )
    cos, sin = np.float32(np.cos(_ANGLES)), np.float32(np.sin(_ANGLES))
    tables = {"cos": cos, "sin": sin, "wide_cos": np.tile(cos, 2), "wide_sin": np.tile(sin, 2)}
    numbers = {"zero": 0, "one": 1, "nought": 0.0, "epsilon": 1e-5, "root": HEAD**-0.25}
    axes = {"second": [1], "third": [2], "inner": [1, 2], "back": [-1], "joined": [0, 0, -1]}
    shapes = {
        "in_heads": [0, 0, -1, HEAD],
        "repeats": [1, 1, 2, 1, 1],
        "repeated": [0, HEADS, -1, HEAD],
    }
    constants = tables | numbers | axes | shapes | {"lowest": np.finfo(np.float32).min}
    model = parse(inputs, " ".join(body), "logits", weights=", ".join(weights), **constants)
    shape = "batch", KEY_HEADS, "total", HEAD
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(f"present.{x}", 1, shape) for x in caches
    )
    return model


_TOKENS = "int64[batch,new] input_ids, int64[batch,total] attention_mask"
LLAMAS = {
    "plain": _llama(_PLAIN_START, _plain_attention, f"{_TOKENS}, int64[batch,new] position_ids"),
    "builder": _llama(_BUILDER_START, _builder_attention, _TOKENS),
}


def feeds(model, ids, seen, mask=None):
    mask = np.ones((len(ids), seen + ids.shape[1]), np.int64) if mask is None else mask
    positions = np.maximum(mask.cumsum(1) - 1, 0)[:, seen:]
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return {x.name: inputs[x.name] for x in model.graph.input if x.name in inputs}


def no_past(model, batch):
    empty = np.zeros((batch, KEY_HEADS, 0, HEAD), np.float32)
    return {x.name: empty for x in model.graph.input if x.name.startswith("past")}


def logits_at_once(model, ids):
    """What ONNX Runtime gives for all tokens as one prompt."""
    return onnxruntime_session(model).run(
        ["logits"], feeds(model, ids, 0) | no_past(model, len(ids))
    )[0]


def text(batch, length, seed=0):
    return np.random.default_rng(seed).integers(0, WORDS, (batch, length))


BUILT = "gemma2", "gpt-oss", "lfm2", "lfm2-moe", "qwen3", "qwen3.5"


def builders_folder():
    return real_model("builder", "python tools/builder_models.py")


def built(name, form):
    """A file that `tools/builder_models.py` has made, some tokens, and their right logits."""
    folder = builders_folder() / name
    with np.load(folder / "logits.npz") as stored:
        return folder / form / "model.onnx", stored["tokens"], stored[form.partition("-")[0]]
