"""Models of any length, in the forms that could make a compiler slow or make it recurse."""

from tests.support import parse


def _repeated(layer, first="v0 = Relu(x)", last="y = Relu(v{n})", x="float[1,8,8,8] x", **extra):
    """`layer` reads `v{i}` and gives `v{j}`, and any other name that it defines ends in `{j}`."""

    def build(nodes):
        count = nodes // layer.count(" = ")
        layers = (layer.format(i=i, j=i + 1, back=i // 2) for i in range(count))
        every = ", ".join(f"v{i}" for i in range(count + 1))
        body = "\n".join([first, *layers, last.format(n=count, every=every)])
        return parse(x, body, weights="float[8,8,1,1] w, float[8,8] m, float[8] b", **extra)

    return build


_VIEWS = "t{j} = Transpose<perm=[0,2,3,1]>(v{i}) v{j} = Slice(t{j}, start, end, axis, back)"
_REVERSING = {"start": [-1], "end": [-99], "axis": [1], "back": [-1]}
_ATTENTION = """q{j} = MatMul(v{i}, m) k{j} = Transpose<perm=[0,1,3,2]>(v{i}) s{j} = MatMul(q{j}, k{j})
    p{j} = Softmax(s{j}) a{j} = MatMul(p{j}, v{i}) r{j} = Add(a{j}, v{i})
    v{j} = LayerNormalization(r{j}, b)"""
_BRANCH = """v{j} = If(flag) <then_branch=t () => (a{j}) {{ a{j} = Tanh(v{i}) }},
    else_branch=e () => (b{j}) {{ b{j} = Neg(v{i}) }}>"""
_FUNCTION = '<domain: "local", opset_import: ["": 21]> F (a) => (b) { b = Tanh(a) }'

SHAPES = {
    "pointwise chain": _repeated("v{j} = Tanh(v{i})"),
    "residual blocks": _repeated(
        "c{j} = Conv(v{i}, w, b) r{j} = Add(c{j}, v{i}) v{j} = Tanh(r{j})"
    ),
    "attention layers": _repeated(_ATTENTION),
    "chain of views": _repeated(_VIEWS, "v0 = Add(x, x)", "y = MatMul(v{n}, m)", **_REVERSING),
    "reshapes and transposes": _repeated(
        "t{j} = Transpose<perm=[1,0]>(v{i}) v{j} = Reshape(t{j}, shape)",
        "v0 = Relu(x)",
        "y = Tanh(v{n})",
        x="float[6,8] x",
        shape=[6, 8],
    ),
    "views read at every step": _repeated(
        _VIEWS + " s{j} = Add(s{i}, v{j})",
        "v0 = Relu(x) s0 = Neg(x)",
        "y = Relu(s{n})",
        **_REVERSING,
    ),
    "scales into a convolution": _repeated("v{j} = Mul(v{i}, k)", "v0 = Conv(x, w)", k=-1.0),
    "scales into attention": _repeated(
        "v{j} = Mul(v{i}, k)", last="s = MatMul(v{n}, x) p = Softmax(s) y = MatMul(p, x)", k=1.0001
    ),
    "constant chain": _repeated(
        "v{j} = Tanh(v{i})", "v0 = Concat<axis=0>(m, m)", "y = MatMul(v{n}, x)"
    ),
    "repeats of one node": _repeated("t{j} = Tanh(x) v{j} = Max(v{i}, t{j})"),
    "one value read by all": _repeated(
        "t{j} = Add(v{i}, v0) v{j} = Softmax(t{j})", "v0 = Conv(x, w)"
    ),
    "long skips": _repeated("t{j} = Add(v{i}, v{back}) v{j} = Softmax(t{j})"),
    "all values joined": _repeated("v{j} = Softmax(v{i})", last="y = Concat<axis=0>({every})"),
    "branches on data": _repeated(_BRANCH, x="float[1,8,8,8] x, bool flag"),
    "function calls": _repeated("v{j} = local.F(v{i})", functions=_FUNCTION),
}
