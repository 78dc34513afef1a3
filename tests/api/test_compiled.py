import contextlib
import copy
import io
import json
import pickle
import shutil
import warnings
import zipfile

import numpy as np
import onnx
import pytest

from onnx2cudnn import Error, ModelError, Session
from onnx2cudnn._runtime.devices.recording import RecordingDevice
from tests import inspection
from tests.runtime.recording import Recorder
from tests.support import (
    DIGITS,
    ROOT,
    assert_close,
    invoke,
    onnxruntime_session,
    parse,
    random_inputs,
)

FORMAT_1 = ROOT / "tests" / "api" / "format-1.o2c"
MODEL = parse(
    "float[n,128] x",
    "m = MatMul(x, w) s = Add(m, b) y = Relu(s)",
    weights="float[128,136] w, float[136] b",
)
INPUTS = random_inputs(MODEL, x=np.random.default_rng(0).standard_normal((3, 128), np.float32))
(EXPECTED,) = onnxruntime_session(MODEL).run(None, INPUTS)


def saved_with_external_data(folder):
    folder.mkdir()
    path, model = folder / "model.onnx", copy.deepcopy(MODEL)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_a_pickle_needs_none_of_the_senders_files(placement, tmp_path):
    path = saved_with_external_data(tmp_path / "sender")
    with Session(path, precision="fp16", keep_fp32=["Relu_2"], **placement) as session:
        fresh = pickle.dumps(session)
        session.run(INPUTS)
        assert pickle.dumps(session) == fresh
    shutil.rmtree(path.parent)
    with pickle.loads(pickle.dumps(pickle.loads(fresh))) as received:
        assert inspection.options_of(received) == inspection.options_of(session)
        assert received.device == session.device
        assert_close(received.run(INPUTS)["y"], EXPECTED, 4e-3)


def test_a_pickle_holds_the_model_as_it_was_opened(tmp_path):
    model = copy.deepcopy(MODEL)
    onnx.save(model, tmp_path / "model.onnx")
    from_proto, from_file = (Session(x, device="cpu") for x in (model, tmp_path / "model.onnx"))
    model.graph.node[-1].op_type = "Tanh"
    model.doc_string = "exported again"
    onnx.save(model, tmp_path / "model.onnx")
    assert_close(pickle.loads(pickle.dumps(from_proto)).run(INPUTS)["y"], EXPECTED, 2e-3)
    with pytest.raises(ModelError, match="has changed or gone since it was opened"):
        pickle.dumps(from_file)


@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
def test_a_compiled_model_stands_alone_and_tunes_nothing(device, prefer, tmp_path, monkeypatch):
    path, file = saved_with_external_data(tmp_path / "source"), tmp_path / "model.o2c"
    shapes = [{"x": (3, 128)}, {"x": (64, 128)}]
    with Session(path, device=device, precision="fp16", prefer=prefer) as session:
        for each in shapes:
            session.prepare(each)
        session.save(file)
        reports, y = [session.report(each).to_dict() for each in shapes], session.run(INPUTS)["y"]
    shutil.rmtree(path.parent)
    assert list(tmp_path.iterdir()) == [file]

    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path / "empty"))
    builds = []
    with warnings.catch_warnings(action="error"):
        opened = Session(file, device=device, progress=lambda *n: builds.append(n))
        for session in (opened, pickle.loads(pickle.dumps(opened))):
            with session:
                assert [session.report(each).to_dict() for each in (None, shapes[1])] == reports
                assert_close(session.run(INPUTS)["y"], y, 0)
    assert_close(y, EXPECTED, 4e-3)
    assert not builds


def test_the_commands_take_options_and_shapes_from_the_file(device, tmp_path):
    file, on = tmp_path / "digits.o2c", ("--device", device, "--json")
    invoke("compile", DIGITS, "-o", file, "--precision", "fp16", "--shape", "2x1x8x8", *on)
    added = invoke("compile", file, "-o", file, "--shape", "5x1x8x8", *on)
    assert json.loads(added.stdout)["shapes"] == [{"image": [2, 1, 8, 8]}, {"image": [5, 1, 8, 8]}]
    ran = json.loads(invoke("run", file, *on).stdout)
    assert (ran["precision"], ran["outputs"][0]["shape"]) == ("fp16", [2, 10])
    assert json.loads(invoke("run", file, "--precision", "tf32", *on).stdout)["precision"] == "tf32"


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path, file = saved_with_external_data(tmp_path / "source"), tmp_path / "model.o2c"
    session = Session(path, device="cpu")
    session.save(file)
    content = file.read_bytes()
    (path.parent / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r"weights\.bin"):
        session.save(file)
    assert file.read_bytes() == content and sorted(tmp_path.iterdir()) == [file, path.parent]
    with pytest.raises(Error, match="cannot write"):
        Session(MODEL, device="cpu").save(tmp_path / "missing" / "model.o2c")


def assert_is_the_format_1_model(session):
    """y = relu(x @ [[1, 2], [3, 4]] - [0, 9]), in fp16, for two rows."""
    assert session.report().to_dict()["precision"] == "fp16"
    assert session.run({"x": [[1, 1], [0, 4]]})["y"].tolist() == [[4, 0], [12, 7]]


@pytest.mark.filterwarnings("ignore:the model was compiled for")
def test_format_1_still_opens(device):
    """Never write this file again: it stands for those that users have stored."""
    assert_is_the_format_1_model(Session(FORMAT_1, device=device))


def test_a_session_that_the_first_release_pickled_still_opens():
    assert_is_the_format_1_model(pickle.loads(FORMAT_1.with_suffix(".pickle").read_bytes()))


def tuned_by_the_first_release():
    """A small CNN in fp16, tuned on an H200: its file, its manifest and its model."""
    with zipfile.ZipFile(file := FORMAT_1.with_name("format-1-tuned.o2c")) as archive:
        manifest, model = archive.read("onnx2cudnn.json"), archive.read("model.onnx")
    return file, json.loads(manifest), onnx.load_from_string(model)


@pytest.mark.filterwarnings("ignore:the model was compiled for")
def test_a_model_that_the_first_release_tuned_still_opens(device):
    file, _, model = tuned_by_the_first_release()
    inputs = {"x": np.random.default_rng(0).standard_normal((2, 16, 16, 16), np.float32)}
    with Session(file, device=device) as session:
        got = [*session.run(inputs).values()]
    assert_close(got, onnxruntime_session(model).run(None, inputs), 4e-3)


@pytest.mark.filterwarnings("ignore:the model was compiled")
def test_a_model_with_the_programs_of_an_earlier_release_still_opens(device):
    """A convolution in fp16, prepared for a range on an H200."""
    with zipfile.ZipFile(file := FORMAT_1.with_name("format-2.o2c")) as archive:
        model = onnx.load_from_string(archive.read("model.onnx"))
        assert "programs/heap" in archive.namelist()
    inputs = {"x": np.random.default_rng(0).standard_normal((2, 16, 7, 8), np.float32)}
    with Session(file, device=device) as session:
        assert_close(
            session.run(inputs)["y"], onnxruntime_session(model).run(None, inputs)[0], 4e-3
        )


def test_the_choices_of_the_first_release_are_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path))
    (_, manifest, model), device = tuned_by_the_first_release(), RecordingDevice()
    device.identity, choices = manifest["target"], manifest["choices"]
    recorder = Recorder(model, device, choices, precision="fp16")
    recorder.run(x=(2, 16, 16, 16))
    in_use = recorder.engine.selector.saved.bundle()
    assert recorder.engine.selector.saved.newly_made == len(in_use) == len(choices)


def with_manifest(content, change):
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(changed, "w") as new:
        manifest = json.loads(old.read("onnx2cudnn.json"))
        new.writestr("onnx2cudnn.json", json.dumps(manifest | change(manifest)))
        for name in old.namelist()[1:]:
            if name != "seal" or "programs" not in change(manifest):
                new.writestr(name, old.read(name))
    return changed.getvalue()


@pytest.mark.parametrize("where", ["auto", "cpu"])
def test_elsewhere_it_is_rebuilt_with_one_warning(where):
    content = with_manifest(FORMAT_1.read_bytes(), lambda _: {"target": "another GPU"})
    with pytest.warns(RuntimeWarning, match="compiled for another GPU, and is rebuilt") as caught:
        assert_is_the_format_1_model(Session(content, device=where))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "has format 3, and this release reads up to 2; upgrade"),
        ({"options": {"precision": "fp4"}}, "damaged"),
        ({"shapes": [{"x": [2, 5]}]}, "damaged"),
        ({"shapes": 3}, "damaged"),
        ({"choices": None}, "damaged"),
    ],
)
def test_a_manifest_that_makes_no_sense(change, message):
    with pytest.raises(ModelError, match=message):
        Session(with_manifest(FORMAT_1.read_bytes(), lambda _: change), device="cpu")


def test_damage_anywhere_is_a_model_error_or_harmless():
    content = FORMAT_1.read_bytes()
    for at in range(len(content)):
        with pytest.raises(ModelError):
            Session(content[:at], device="cpu")
        for bits in (0x01, 0xFF):
            with contextlib.suppress(ModelError):
                damaged = content[:at] + bytes([content[at] ^ bits]) + content[at + 1 :]
                assert_is_the_format_1_model(Session(damaged, device="cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry: entry | {"family": "one that is gone"},
        lambda entry: entry | {"plans": [plan | {"engine": "another"} for plan in entry["plans"]]},
        lambda entry: entry | {"plans": [plan | {"recipe": 999} for plan in entry["plans"]]},
        lambda entry: entry | {"plans": [plan | {"recipe": [{}]} for plan in entry["plans"]]},
        lambda entry: list(entry),
    ],
)
def test_a_choice_that_no_longer_holds_is_rebuilt(spoil, tmp_path, monkeypatch):
    with Session(MODEL, device="cuda") as session:
        session.prepare({"x": (3, 128)})
        session.save(tmp_path / "model.o2c")
    content = with_manifest(
        (tmp_path / "model.o2c").read_bytes(),
        lambda manifest: {
            "choices": {key: spoil(x) for key, x in manifest["choices"].items()},
            "programs": None,
        },
    )
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path / "empty"))
    builds = []
    with pytest.warns(RuntimeWarning, match="plans no longer held") as caught:
        session = Session(content, device="cuda", progress=lambda *n: builds.append(n))
    with session:
        assert_close(session.run(INPUTS)["y"], EXPECTED, 2e-3)
    assert builds
    assert [warning.filename for warning in caught] == [__file__]
