"""Files that break ONNX's rules in the ways that exporters do."""

import numpy as np
import onnx
import pytest

from onnx2cudnn import ModelError, Session, UnsupportedError
from tests.support import check, parse

TWO = "c = Constant<value_float=2.0>()"


@pytest.mark.parametrize("empty", [(0,), (0, 8), (1, 2, 0, 8), (0, 0, 0, 0, 0)])
@pytest.mark.parametrize("axis", [2, -2])
@pytest.mark.parametrize("batch", [1, 0])
def test_an_empty_cache_of_any_shape_adds_nothing(device, empty, axis, batch):
    if not batch:
        empty = empty[:2] if len(empty) != 4 else (0, 2, 0, 8)
    model = parse(f"float[] past, float[{batch},2,3,8] x", f"y = Concat<axis={axis}>(past, x, x)")
    x = np.arange(batch * 48, dtype="f").reshape(batch, 2, 3, 8)
    with Session(model, device=device, tune="off") as session:
        y = session.run({"past": np.empty(empty, "f"), "x": x})["y"]
    np.testing.assert_array_equal(y, np.concatenate([x, x], axis), strict=True)


def test_a_domain_that_is_not_imported(device):
    model = parse("float[2,4] x", "y = com.microsoft.BiasGelu(x, b)", weights="float[4] b")
    del model.opset_import[1:]
    check(model, device)


@pytest.mark.parametrize(
    ("body", "constants"),
    [(f"{TWO} a = Mul(x, c) {TWO} y = Add(a, c)", {}), (f"{TWO} y = Mul(x, c)", {"c": 2.0})],
)
def test_a_constant_written_twice(device, body, constants):
    check(parse("float[3] x", body, **constants), device)


def test_a_constant_written_twice_in_a_function(device):
    functions = f"""<domain: "local", opset_import: ["": 21]>
        F (a) => (b, c) {{ {TWO} {TWO} b = Mul(a, c) }}"""
    model, x = parse("float[1] x", "y, z = local.F(x)", "y z", functions=functions), np.float32([3])
    check(model, device, expected=[2 * x, np.array(2, "f")], x=x)


def test_a_constant_with_two_values_is_refused():
    with pytest.raises(ModelError, match="'c' is defined twice, with different values"):
        Session(parse("float[3] x", f"{TWO} y = Mul(x, c)", c=3.0), device="cpu")


@pytest.mark.parametrize(
    "node",
    [
        'MaxPool<auto_pad="", kernel_shape=[2], pads=[1,0]>(x)',
        "Relu<__note=1>(x)",
        "Squeeze(x, nothing)",
        "Slice(x, two, end, two, back)",
        "Slice(x, two, end32, two, back)",
        "MemcpyFromHost(x)",
    ],
)
def test_attributes_and_inputs_as_onnx_runtime_reads_them(device, node):
    numbers = {"two": [2], "back": [-1], "end": [2**63 - 1], "end32": [2**31 - 1]}
    check(parse("float[1,3,4] x", f"y = {node}", nothing=np.int64([]), **numbers), device)


def test_text_is_refused_only_where_it_is_read(device):
    labels = 'labels = Constant<value_strings=["cat"]>()'
    model = parse("float[3] x", f"{labels} y = Relu(x)", author=np.array(["me"], object))
    check(model, device)
    model.graph.output.add(name="author")
    with pytest.raises(UnsupportedError, match="string is not supported: initializer 'author'"):
        Session(model, device="cpu")


def test_a_body_that_lists_its_initializers_as_inputs(device):
    body = """y = Loop(trips, "", x) <body = g (int64 i, bool c, float[3] v, float k)
        => (bool more, float[3] next) { more = Identity(c)  next = Mul(v, k) }>"""
    model = parse("float[3] x", body, trips=2)
    model.graph.node[0].attribute[0].g.initializer.append(
        onnx.numpy_helper.from_array(np.float32(5), "k")
    )
    check(model, device)


def test_a_function_is_given_attributes_that_stand_for_its_own(device):
    functions = """<domain: "local", opset_import: ["": 21]> F <padding> (a) => (b) {
        b = MaxPool<kernel_shape=[2], auto_pad: string = @padding>(a) }"""
    check(
        parse("float[1,1,4] x", 'y = local.F<padding="SAME_UPPER">(x)', functions=functions), device
    )
