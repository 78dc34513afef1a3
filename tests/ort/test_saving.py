"""The file that `optimized_model_filepath` names."""

import shutil

import onnx
import pytest

import onnx2cudnn
import onnx2cudnn.ort as ort
from tests.support import assert_close, onnxruntime_session, parse, random_inputs


def layers():
    weights = "float[256,512] v, float[512,256] w"
    return parse("float[2,256] x", "a = MatMul(x, v) y = MatMul(a, w)", weights=weights)


def optimise(source, output, data_file=None):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(output)
    if data_file:
        key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(key, data_file)
    ort.InferenceSession(source, options, ["CPUExecutionProvider"])


@pytest.mark.parametrize(
    ("external", "data_file", "written"),
    [(False, None, []), (True, None, ["out.onnx.data"]), (True, "weights", ["weights"])],
)
def test_it_runs_without_the_original(external, data_file, written, tmp_path):
    (folder := tmp_path / "original").mkdir()
    onnx.save(layers(), folder / "in.onnx", save_as_external_data=external)
    for _ in range(2):
        with pytest.warns(UserWarning, match="the graph unchanged") as caught:
            optimise(folder / "in.onnx", tmp_path / "out.onnx", data_file)
    assert caught[0].filename == __file__
    shutil.rmtree(folder)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["out.onnx", *written]
    inputs = random_inputs(layers())
    got, expected = (
        onnxruntime_session(x).run(None, inputs) for x in (tmp_path / "out.onnx", layers())
    )
    assert_close(got, expected, 1e-6)


def test_a_model_given_as_bytes(tmp_path):
    with pytest.warns(UserWarning, match="the graph unchanged"):
        optimise(layers().SerializeToString(), tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == layers()


@pytest.mark.parametrize(
    ("output", "data_file", "message"),
    [
        ("in.onnx", None, "is the model itself"),
        ("out.onnx", "weights", "is the model's external data"),
        ("absent/out.onnx", None, "make its folder first"),
    ],
)
def test_a_place_that_cannot_be_written(output, data_file, message, tmp_path):
    onnx.save(layers(), tmp_path / "in.onnx", save_as_external_data=True, location="weights")
    with pytest.raises(onnx2cudnn.Error, match=message):
        optimise(tmp_path / "in.onnx", tmp_path / output, data_file)
