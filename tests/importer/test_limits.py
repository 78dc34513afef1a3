import subprocess
import sys

import numpy as np
import pytest

from onnx2cudnn import Session, UnsupportedError
from tests.graph_shapes import SHAPES
from tests.support import ROOT, check, parse


def calling(depth, calls):
    """Functions that each call the next one `calls` times."""
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    bodies = [
        " ".join(f"v{j + 1} = local.F{i + 1}(v{j})" for j in range(calls)) for i in range(depth)
    ]
    functions = [f"{header} F{i} (v0) => (v{calls}) {{ {body} }}" for i, body in enumerate(bodies)]
    functions.append(f"{header} F{depth} (a) => (b) {{ b = Neg(a) }}")
    return parse("float[2] x", "y = local.F0(x)", functions="\n".join(functions))


def sparse_giant():
    model = parse("float[1] x", "y = Add(x, w)", w=[1.0], at=[0])
    sparse = model.graph.sparse_initializer.add(dims=[1 << 33])
    sparse.indices.CopyFrom(model.graph.initializer.pop())
    sparse.values.CopyFrom(model.graph.initializer.pop())
    return model


def too_much():
    """Small files that ask for more than a limit allows, and what each is refused for."""
    image, big = "float[1,1,4,4] x", 1 << 30
    recursive = '<domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a) }'
    return [
        (calling(30, 2), "nodes, counting each function call in full"),
        (calling(32, 1), "nest more than 32 deep"),
        (parse(image, "y = local.F(x)", functions=recursive), "calls itself"),
        (parse(image, "y = Expand(x, s)", s=[big, big, 4, 4]), "elements in a tensor"),
        (parse(image, "y = Tile(x, s)", s=[0, big, big, 4]), "elements in a tensor"),
        (parse(f"float[{big},{big}] x", "y = Relu(x)"), "elements in a tensor"),
        (parse(image, "y = Unsqueeze(x, a)", a=range(40)), "axes in a tensor"),
        (parse(image, "y = ConstantOfShape(s)", s=[big, 4]), "elements in a constant"),
        (sparse_giant(), "elements in a constant"),
        (parse(image, "y = Range(a, b, c)", a=0, b=big, c=1), "elements in a table"),
        (parse(image, "y = OneHot(i, d, v)", i=[0], d=big, v=[0, 1]), "elements in a table"),
        (
            parse(image, 'y = Resize(x, "", "", s)', s=[1, 1, 1 << 17, 1 << 17]),
            "elements in a table",
        ),
        (parse(image, 'y = Pad<mode="edge">(x, p)', p=[0] * 7 + [big]), "elements in a table"),
        (parse("float[1,4,1] x", "y = DFT(x, n)", n=big), "elements in a table"),
        (parse(f"float[{big}] x", "y = SplitToSequence(x)"), "primitive operations"),
        (parse("float[1000000,1000000] x", "y = Det(x)"), "primitive operations"),
    ]


def refuse_all():
    for model, cause in too_much():
        with pytest.raises(UnsupportedError, match=cause):
            Session(model, device="cpu").report()


def test_what_is_past_a_limit_is_refused_in_little_memory():
    script = """
import re, resource
from tests.importer.test_limits import refuse_all
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (64 << 20),) * 2)
refuse_all()"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_the_deepest_nesting_runs():
    assert Session(calling(31, 1), device="cpu").run({"x": [1, 2]})["y"].tolist() == [-1, -2]


def test_a_chain_of_ten_thousand_nodes(device):
    model = parse(
        "int32[3] v0", " ".join(f"v{i + 1} = Add(v{i}, v0)" for i in range(10_000)), "v10000"
    )
    with Session(model, device=device, tune="off") as session:
        assert session.run({"v0": [1, 2, -3]})["v10000"].tolist() == [10_001, 20_002, -30_003]


@pytest.mark.parametrize("shape", SHAPES)
def test_no_pass_recurses_along_a_graph(shape):
    """Each graph is longer than Python's stack is deep."""
    with Session(
        SHAPES[shape](2 * sys.getrecursionlimit()), device="cpu", precision="fp16"
    ) as session:
        assert session.report().to_dict()["partitions"]


@pytest.mark.gpu
@pytest.mark.parametrize("open_shape", [False, True])
def test_a_tensor_of_more_than_2_to_the_31_elements(open_shape):
    """Three kernels write it, sum its rows, and gather from its far end."""
    rows, columns = (1 << 16) + 3, 1 << 15
    body = """big = Add(column, row)  wide = Cast<to=6>(big)  sums = ReduceSum<keepdims=0>(wide, last)
              flat = Reshape(big, all)  picked = Gather(flat, at)"""
    inputs = f"uint8[{'n' if open_shape else rows},1] column, uint8[{columns}] row, int64[4] at"
    random = np.random.default_rng(0)
    column, row = (random.integers(0, 100, shape, np.uint8) for shape in ((rows, 1), columns))
    at = np.array([5, (1 << 31) - 1, (1 << 31) + 77, rows * columns - 1])
    with Session(
        parse(inputs, body, "sums picked", last=[1], all=[-1]), device="cuda", tune="off"
    ) as session:
        got = session.run({"column": column, "row": row, "at": at})
    np.testing.assert_array_equal(got["sums"], column[:, 0].astype(int) * columns + int(row.sum()))
    np.testing.assert_array_equal(got["picked"], column[at // columns, 0] + row[at % columns])


@pytest.mark.gpu
def test_a_convolution_with_more_than_2_to_the_31_results():
    side, random = 5800, np.random.default_rng(0)
    x, w = (
        random.integers(-3, 4, s).astype(np.float16) for s in ((1, 1, side, side), (64, 1, 1, 1))
    )
    model = parse(
        f"float16[1,1,{side},{side}] x",
        "c = Conv(x, w) y = Slice(c, a, b, rows)",
        w=w,
        a=[-2],
        b=[side],
        rows=[2],
    )
    with Session(model, device="cuda", tune="off") as session:
        np.testing.assert_array_equal(session.run({"x": x})["y"], x[:, :, -2:] * w.swapaxes(0, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_products_that_write_and_read_more_than_2_to_the_31_elements(precision, prefer):
    """The numbers are small integers, and few are not zero, so every precision is exact."""
    rows, columns, random = (1 << 16) + 3, 1 << 15, np.random.default_rng(0)
    x, w, v = (
        random.integers(-2, 3, s).astype("f") for s in ((rows, 8), (8, columns), (columns, 8))
    )
    v[16:-16] = 0
    model = parse(f"float[{rows},8] x", "m = MatMul(x, w) r = Relu(m) y = MatMul(r, v)", w=w, v=v)
    with Session(model, device="cuda", precision=precision, prefer=prefer, tune="off") as session:
        got = session.run({"x": x})["y"]
    ends = np.r_[:16, -16:0]
    np.testing.assert_array_equal(got, np.maximum(x @ w[:, ends], 0) @ v[ends])


MANY = 70_001  # more blocks than the second or third axis of a CUDA grid can hold
PAST_THE_GRID = {
    "pointwise": (f"float[{MANY},8] x", "y = Tanh(x)", ""),
    "pointwise on many rows": (f"float[{MANY * 33},8] x", "y = Mul(x, w)", "float[8] w"),
    "pointwise on a long row": (f"float[{MANY * 8}] x", "y = Tanh(x)", ""),
    "pointwise on long rows": (f"float[2,{MANY},8] x", "y = Mul(x, w)", "float[2,1,1] w"),
    "batched product": (
        f"float[{MANY},8,8] x, float[{MANY},8,8] z",
        "m = MatMul(x, z) y = Elu(m)",
        "",
    ),
    "convolution": (f"float[{MANY},8,2,2] x", "c = Conv(x, w) y = Elu(c)", "float[8,8,1,1] w"),
    "depthwise": (f"float[{MANY},8,2,2] x", "y = Conv<group=8>(x, w)", "float[8,1,2,2] w"),
    "pooling": (
        f"float[{MANY},8,2,2] x",
        "c = Conv(x, w) p = MaxPool<kernel_shape=[2,2]>(c) y = Conv(p, w)",
        "float[8,8,1,1] w",
    ),
    "norm": (f"float[{MANY},16] x", "y = LayerNormalization(x, w)", "float[16] w"),
    "attention": (
        ", ".join(f"float[{MANY},1,2,8] {x}" for x in "qkv"),
        "y = Attention(q, k, v)",
        "",
    ),
    "heads": (", ".join(f"float[1,{MANY},2,8] {x}" for x in "qkv"), "y = Attention(q, k, v)", ""),
}


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("name", PAST_THE_GRID)
def test_sizes_past_the_short_axes_of_a_cuda_grid(device, name, precision):
    inputs, body, weights = PAST_THE_GRID[name]
    check(parse(inputs, body, weights=weights, opset=23), device, precision)
