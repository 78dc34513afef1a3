"""External data is read only from the model's folder, wherever its links lead."""

import os
import pickle

import numpy as np
import onnx
import pytest

from onnx2cudnn import ModelError, Session, ort
from tests.api.test_user_files import X, export, store_apart
from tests.support import invoke, parse

OUTSIDE = "leads outside the model's folder"
EXPECTED = [[13, 15]]


def move_and_link(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def result_of(model):
    return Session(model, device="cpu").run({"x": X})["f"].tolist()


@pytest.mark.parametrize("name", ["graph.data", "branch.data", "function.data"])
def test_every_reader_refuses_a_link_that_leaves(tmp_path, name):
    model = export(tmp_path / "model")
    move_and_link(model.with_name(name), tmp_path / "model-2" / name)  # its name starts the same
    with pytest.raises(ModelError, match=f"'{name}', which {OUTSIDE}"):
        Session(model, device="cpu")
    with pytest.raises(ort.InvalidGraph, match=OUTSIDE):
        ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    for command in ("run", "report", "verify", "bench"):
        result = invoke(command, model, "--device", "cpu")
        assert result.exit_code == 1 and OUTSIDE in result.stderr


@pytest.mark.parametrize("part", ["values", "indices"])
@pytest.mark.parametrize("form", ["initializer", "attribute"])
def test_a_sparse_tensor(tmp_path, form, part):
    values, indices = map(onnx.numpy_helper.from_array, (np.float32([5]), np.int64([1])), "wi")
    sparse = onnx.helper.make_sparse_tensor(values, indices, [2])
    (folder := tmp_path / "model").mkdir()
    store_apart(getattr(sparse, part), folder / "sparse.data")
    model = parse("float[1,2] x", "f = Add(x, w)", "f")
    if form == "initializer":
        model.graph.sparse_initializer.append(sparse)
    else:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], "w", sparse_value=sparse))
    (path := folder / "m.onnx").write_bytes(model.SerializeToString())
    assert result_of(path) == [[1, 7]]
    move_and_link(folder / "sparse.data", tmp_path / "elsewhere")
    with pytest.raises(ModelError, match=OUTSIDE):
        result_of(path)


def test_an_input_file(tmp_path):
    model, tensor = export(tmp_path / "model"), onnx.numpy_helper.from_array(X)
    (folder := tmp_path / "inputs").mkdir()
    store_apart(tensor, folder / "x.data")
    onnx.save_tensor(tensor, folder / "x.pb")
    move_and_link(folder / "x.data", tmp_path / "elsewhere")
    result = invoke("run", model, "--device", "cpu", "-i", f"x={folder / 'x.pb'}")
    assert result.exit_code == 1 and OUTSIDE in result.stderr


@pytest.mark.filterwarnings("ignore:optimized_model_filepath")
def test_a_tensor_that_never_runs_is_not_copied_out(tmp_path):
    path = export(tmp_path / "model")
    model = onnx.load(path, load_external_data=False)
    unused = model.training_info.add().algorithm.initializer.add()
    unused.CopyFrom(onnx.numpy_helper.from_array(X))
    store_apart(unused, path.with_name("unused.data"))
    move_and_link(path.with_name("unused.data"), tmp_path / "elsewhere")
    path.write_bytes(model.SerializeToString())
    session = Session(path, device="cpu")
    for store in (pickle.dumps, lambda s: s.save(tmp_path / "m.o2c")):
        with pytest.raises(ModelError, match=OUTSIDE):
            store(session)
    options = ort.SessionOptions(optimized_model_filepath=str(tmp_path / "copy.onnx"))
    with pytest.raises(ort.Fail, match=OUTSIDE):
        ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    assert {x.name for x in tmp_path.iterdir()} == {"model", "elsewhere"}


def test_a_link_that_is_made_after_opening(tmp_path):
    session = Session(model := export(tmp_path / "model"), device="cpu")
    move_and_link(model.with_name("graph.data"), tmp_path / "elsewhere")
    with pytest.raises(ModelError, match=OUTSIDE):
        pickle.dumps(session)


@pytest.mark.parametrize("location", ["up/outer.data", "chain", "dangling"])
def test_indirect_ways_out(tmp_path, location):
    model = export(folder := tmp_path / "model")
    move_and_link(folder / "graph.data", tmp_path / "outer.data")
    for name, target in {"up": "..", "chain": "graph.data", "dangling": "../absent"}.items():
        (folder / name).symlink_to(target)
    relocate(model, location)
    with pytest.raises(ModelError, match=OUTSIDE):
        result_of(model)


def test_links_that_stay_inside_a_linked_folder(tmp_path):
    model = export(folder := tmp_path / "mod\u00e8le 1")
    move_and_link(folder / "branch.data", folder / "parts" / "1")
    (folder / "up").symlink_to("..")
    (tmp_path / "latest").symlink_to(folder)
    relocate(model, "up/latest/graph.data")
    assert result_of(model) == result_of(tmp_path / "latest" / "m.onnx") == EXPECTED


def test_the_layout_of_the_hugging_face_cache(tmp_path):
    (tmp_path / "snapshots").mkdir()
    model = export(tmp_path / "snapshots" / "0a1b")
    for number, path in enumerate(sorted(model.parent.iterdir())):
        move_and_link(path, tmp_path / "blobs" / str(number))
    assert result_of(model) == EXPECTED
    Session(model, device="cpu").save(tmp_path / "m.o2c")
    assert result_of(tmp_path / "m.o2c") == EXPECTED
    move_and_link(tmp_path / "blobs" / "0", tmp_path / "token")
    with pytest.raises(ModelError, match=OUTSIDE):
        result_of(model)


def test_a_file_in_memory_holds_its_own_weights_and_has_no_folder(tmp_path):
    model = parse("float[1,2] x", "f = MatMul(x, w)", "f", w=np.ones((2, 1 << 14), np.float32))
    with open(os.memfd_create("model"), "wb", 0) as file:
        file.write(model.SerializeToString())
        path = f"/dev/fd/{file.fileno()}"
        assert result_of(path) == [[3] * (1 << 14)]
        store_apart(model.graph.initializer[0], tmp_path / "w")
        with (tmp_path / "w").open("rb") as other:
            model.graph.initializer[0].external_data[0].value = str(other.fileno())
            file.seek(file.truncate(0))
            file.write(model.SerializeToString())
            with pytest.raises(ModelError, match=OUTSIDE):
                result_of(path)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "not a regular file"),
        (lambda path: path.symlink_to(path.name), "Too many levels"),
    ],
    ids=["pipe", "folder", "loop"],
)
def test_data_that_is_no_file(tmp_path, make, cause):
    model = export(tmp_path)
    (tmp_path / "graph.data").unlink()
    make(tmp_path / "graph.data")
    with pytest.raises(ModelError, match=cause):
        result_of(model)
