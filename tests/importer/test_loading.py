import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from onnx2cudnn import ModelError, Session, UnsupportedError
from onnx2cudnn._cli import main
from onnx2cudnn._importer.loading.loader import load_model
from onnx2cudnn._importer.reading.outline import read_outline
from tests.support import check, parse


def dense():
    return parse("float[2,64] x", "y = MatMul(x, w)", weights="float[64,8] w")


def save_externally(folder):
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="weights.bin")
    return path


def test_everything_that_cannot_run_is_in_one_error():
    body = """[first] a = local.Mystery(x)  [second] b = local.Mystery(a)
              [third] c = Relu<leak=1>(b)  y = Pad<mode="mirror">(c, p)"""
    with pytest.raises(UnsupportedError) as caught:
        Session(parse("float[2] x, string[1] text", body, p=[1, 1]), device="cpu")
    assert str(caught.value).splitlines()[1:] == [
        "  local.Mystery: the operator is not supported: node 'first', node 'second'",
        "  Relu: attribute 'leak' is not supported: node 'third'",
        "  Pad: mode='mirror' is not supported: node 'Pad_3'",
        "  element type string is not supported: input 'text'",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch checkpoint"),
        (b"\x80\x02\x8a\nl\xfc\x9cF", "PyTorch checkpoint"),
        (b'\x48\0\0\0\0\0\0\0{"w":{"dtype":"F32"', "safetensors"),
        (b"\x1c\0\0\0ORTM\x14\0", "ONNX Runtime's own format"),
        (b"\x1f\x8b\x08\0", "gzip"),
        (b'<ir_version: 10, opset_import: ["" : 21]> g', "ONNX written as text"),
        (b'{\n  "ir_version": "10",', "ONNX written as text"),
        (b"Entry not found", "server's error message"),
        (b'{"error": "Unauthorized"}\n', "server's error message"),
        (dense().SerializeToString()[:-900], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_not_models(tmp_path, content, cause):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=cause) as caught:
        Session(path, device="cpu")
    result = CliRunner().invoke(main, ["run", str(path)])
    assert (result.exit_code, result.output) == (1, f"error: {caught.value}\n")


@pytest.mark.parametrize(("start", "cause"), [(b"GGUF", "GGUF"), (b"\x08\n", "external data")])
def test_a_file_larger_than_memory_is_refused_unread(tmp_path, start, cause):
    with (path := tmp_path / "model.onnx").open("wb") as file:
        file.write(start)
        file.truncate(1 << 40)
    with pytest.raises(ModelError, match=cause):
        Session(path, device="cpu")


def test_a_download_cut_off_anywhere_is_refused():
    content = parse("float[2] x", "y = Mul(x, w)", w=[2.0, 3.0]).SerializeToString()
    needed = content.index(b"B\x04\n\x00\x10\x15") + 6  # up to the default domain's opset
    for length in range(needed):
        with pytest.raises(ModelError, match=r"cut off|empty"):
            Session(content[:length], device="cpu")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Relu(y) y = Add(a, x)", "cycle through .*node 'Relu_0'"),
        ("y = Add(x, ghost)", "defines the value 'ghost'"),
        ("y = Relu(x) y = Neg(x)", "'y' is defined twice"),
        ('y = Concat<axis=0>(x, "", x)', "input 1 is absent"),
        ('y = Sum(x, "", x)', "input 1 is absent"),
        ("y = Concat(x, x)", "attribute 'axis' is missing"),
        ("y = Concat<axis=3>(x, x)", r"node 'Concat_0' \(Concat\): axis 3 is out of range"),
    ],
)
def test_broken_graphs(body, cause):
    with pytest.raises(ModelError, match=cause):
        Session(parse("float[2] x", body), device="cpu").report()


@pytest.mark.parametrize("opset", [6, 99])
def test_opsets_out_of_range(opset):
    with pytest.raises(UnsupportedError, match=f"opset {opset} is not supported"):
        Session(parse("float[2] x", "y = Add(x, x)", opset=opset), device="cpu")


def test_external_data_that_is_short_missing_or_elsewhere(tmp_path):
    path = save_externally(tmp_path / "m")
    with pytest.raises(ModelError, match="give the model by its path"):
        Session(path.read_bytes(), device="cpu")
    (path.parent / "weights.bin").write_bytes(b"short")
    with pytest.raises(ModelError, match="cut off"):
        Session(path, device="cpu")
    (path.parent / "weights.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match="which is a Git LFS pointer"):
        Session(path, device="cpu")
    (path.parent / "weights.bin").unlink()
    with pytest.raises(ModelError, match="put it beside the model"):
        Session(path, device="cpu")
    model = onnx.load(path, load_external_data=False)
    for location in ("../weights.bin", "a/../../w", "..\\w", "C:\\w", str(tmp_path / "w")):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ModelError, match="outside the model's folder"):
            Session(path, device="cpu")


def test_external_data_of_over_2_gb(device, tmp_path):
    model, rows = parse("int64[2] i", "y = Gather(table, i)"), (1 << 27) + 5
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, 4], data_location=1)
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "table.bin").open("wb") as file:  # all but its last row is a hole
        file.seek((rows - 1) * 16)
        file.write(np.float32([1, 2, 3, 4]).tobytes())
    with Session(tmp_path / "model.onnx", device=device, tune="off") as session:
        assert session.run({"i": [7, -1]})["y"].tolist() == [[0, 0, 0, 0], [1, 2, 3, 4]]


def test_any_byte_but_zero_is_true(device):
    model = parse("bool[3] x", "y = And(x, w)", w=np.uint8([0, 2, 255]).view(bool))
    with Session(model, device=device) as session:
        assert session.run({"x": [True] * 3})["y"].view(np.uint8).tolist() == [0, 1, 1]


def test_local_functions_nest_and_pass_attributes(device):
    functions = """
        <domain: "local", opset_import: ["": 21]>
        Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <inner> (a) => (c) { b = local.Leak<slope: float = @inner>(a) c = local.Leak(b) }"""
    model = parse("float[2] x", "y = local.Twice<inner=0.25>(x)", functions=functions)
    check(model, device, expected=[np.float32([-1, 8])], x=np.float32([-8, 8]))


CLIP = (
    '<domain: "local", opset_import: ["": 21]> F (a, low, high) => (b) { b = Clip(a, low, high) }'
)


@pytest.mark.parametrize("arguments", ["x", "x, end", 'x, "", end'])
def test_a_call_may_leave_out_optional_inputs(device, arguments):
    check(parse("float[9] x", f"y = local.F({arguments})", functions=CLIP, end=0.1), device)


@pytest.mark.parametrize(
    ("arguments", "cause"), [('"", x', "input 0 is absent"), ("x, x, x, x", "number of inputs")]
)
def test_a_call_with_inputs_that_do_not_fit(arguments, cause):
    with pytest.raises(ModelError, match=cause):
        Session(
            parse("float x", f"y = local.F({arguments})", functions=CLIP), device="cpu"
        ).report()


def test_zeros_in_attributes_keep_their_signs(device):
    functions = """<domain: "local", opset_import: ["": 21]> F () => (a, b) {
        p = Constant<value_float=0.0>()  n = Constant<value_float=-0.0>()
        a = Reciprocal(p)  b = Reciprocal(n) }"""
    body = "a, b = local.F() y = Add(x, a) z = Add(x, b)"
    check(parse("float[2] x", body, "y z", functions=functions), device)


def test_an_attribute_cannot_stand_for_a_tensor():
    with pytest.raises(UnsupportedError, match="attribute 'bias' is not supported"):
        Session(parse("float[2] x", "y = com.microsoft.FastGelu<bias=1.0>(x)"), device="cpu")


@pytest.mark.parametrize(("opset", "dtype"), [(9, np.float32), (10, np.bool_)])
def test_the_type_of_an_old_dropout_mask(device, opset, dtype):
    model, x = parse("float[3] x", "y, m = Dropout(x)", "y m", opset=opset), np.float32([1, 2, 3])
    check(model, device, expected=[x, np.ones(3, dtype)], x=x)


def test_nodes_out_of_order(device):
    check(parse("float[3] x", "y = Neg(a) a = Exp(x)"), device)


def test_old_opsets_take_attributes_in_place_of_inputs(device):
    body = """a = Slice<starts=[1], ends=[4], axes=[3]>(x)  b = Pad<pads=[0,0,1,0,0,0,0,1], value=2.0>(a)
              c = Clip<min=-0.5, max=1.0>(b)  d = Upsample<scales=[1.0,1.0,2.0,2.0]>(c)
              e = ReduceSum<axes=[1]>(d)  f = Squeeze<axes=[1]>(e)  y = Dropout<ratio=0.3>(f)"""
    check(parse("float[2,3,4,5] x", body, opset=7), device)


def test_dimensions_may_be_named_unnamed_or_negative():
    model = parse("float[batch,?,3,4] x", "y = Relu(x)")
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_value = -1
    (info,) = Session(model, device="cpu").inputs
    assert (info.name, info.dtype, info.shape) == ("x", np.float32, ("batch", None, 3, None))


def test_an_initializer_listed_as_an_input_is_a_default(device):
    with Session(
        parse("float[2] x, float[2] w", "y = Mul(x, w)", w=[2.0, 3.0]), device=device
    ) as session:
        assert [info.name for info in session.inputs] == ["x"]
        assert session.run({"x": [1, 1], "w": [5, 6]})["y"].tolist() == [5, 6]
        assert session.run({"x": [1, 1]})["y"].tolist() == [2, 3]


def test_metadata_is_kept_even_where_it_is_not_utf8():
    model = dense()
    model.producer_name, model.model_version, model.doc_string = "maker", 3, "caf\u00e9"
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}"})
    metadata = load_model(model.SerializeToString().replace(b"\xc3\xa9", b"\xe9!")).metadata
    assert (metadata.producer_name, metadata.graph_name, metadata.version) == ("maker", "g", 3)
    assert (metadata.description, metadata.properties) == ("caf\ufffd!", {"names": "{0: 'cat'}"})


def heavy():
    body = "m = MatMul(x, w) s = Add(m, b) y = MatMul(s, v)"
    return parse("float[2,300] x", body, weights="float[300,71] w, float[71] b, float[71,257] v")


@pytest.mark.parametrize(("name", "outlined"), [("größe 1.onnx", True), ("c:\\a.onnx", False)])
def test_large_weights_are_read_straight_from_the_file(name, outlined, tmp_path):
    model = heavy()
    model.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT  # as `onnx.load` leaves it
    onnx.save(model, path := tmp_path / name)
    assert (len(read_outline(path)) < 2000) == outlined
    constants = load_model(path).main.constants
    for tensor in model.graph.initializer:
        expected = onnx.numpy_helper.to_array(tensor)
        np.testing.assert_array_equal(constants[tensor.name].array, expected, strict=True)


def test_a_damaged_file_is_not_outlined(tmp_path):
    content, path = heavy().SerializeToString(), tmp_path / "model.onnx"
    for damaged in (content[:100_000], content + b"\xff" * 11, b"<html>" + content, bytes(99_999)):
        path.write_bytes(damaged)
        assert read_outline(path) == damaged
        with pytest.raises(ModelError, match=r"cut off|web page"):
            load_model(path)


def test_a_large_weight_of_the_wrong_length(tmp_path):
    model = heavy()
    model.graph.initializer[0].raw_data += bytes(4)
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="tensor 'v' is damaged"):
        load_model(path)
