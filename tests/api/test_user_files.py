"""No file is lost, and a session stores just what it runs."""

import copy
import os
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx2cudnn import Error, ModelError, Session
from onnx2cudnn._api.archive import read_archive
from tests.support import invoke, parse

X = np.float32([[1, 2]])
COMMANDS = [("run", "-o"), ("compile", "-o"), ("report", "--html")]


def store_apart(tensor, path):
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
    path.write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, path.name)
    tensor.ClearField("raw_data")


def export(folder, weight=2):
    """y = x * weight + 1 + 10, with a file each for the graph's, a branch's and a function's."""
    body = """m = Mul(x, w) f = local.Shift(s)
        s = If(go) <then_branch = a () => (t) <float[1] one = {1}> { t = Add(m, one) },
                    else_branch = b () => (e) { e = Neg(m) }>"""
    shift = """<domain: "local", opset_import: ["": 21]>
        Shift (a) => (b) { ten = Constant<value = float[1] {10}>() b = Add(a, ten) }"""
    model = parse("float[n,2] x", body, "f", functions=shift, w=np.float32([weight] * 2), go=True)
    folder.mkdir(exist_ok=True)
    store_apart(model.graph.initializer[0], folder / "graph.data")
    store_apart(model.graph.node[2].attribute[0].g.initializer[0], folder / "branch.data")
    store_apart(model.functions[0].node[0].attribute[0].t, folder / "function.data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def other_names(path):
    (path.parent / "soft").symlink_to(path.name)
    (path.parent / "hard").hardlink_to(path)
    (path.parent / "here").symlink_to(".")
    routes = "soft", "hard", f"here/{path.name}", f"absent/../{path.name}"
    return [path, os.path.relpath(path), *(path.parent / route for route in routes)]


@pytest.mark.parametrize("victim", ["m.onnx", "graph.data", "branch.data", "function.data"])
def test_no_output_lands_on_the_model(tmp_path, victim):
    model = export(tmp_path)
    names, before = other_names(tmp_path / victim), contents(tmp_path)
    message = "is the model itself" if victim == "m.onnx" else "is the model's external data"
    for name in names:
        for command, flag in COMMANDS:
            result = invoke(command, model, flag, name, "--device", "cpu")
            assert result.exit_code == 1 and message in result.stderr
        with pytest.raises(Error, match=message):
            Session(model, device="cpu").save(name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("victim", ["x.npy", "x.npz", "x.pb", "x.data"])
def test_no_output_lands_on_an_input(tmp_path, victim):
    model, tensor = export(tmp_path), onnx.numpy_helper.from_array(X)
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "x.npz", x=X)
    store_apart(tensor, tmp_path / "x.data")
    onnx.save_tensor(tensor, tmp_path / "x.pb")
    names, before = other_names(tmp_path / victim), contents(tmp_path)
    command = "run", model, "--device", "cpu", "-i", f"x={tmp_path / victim.replace('data', 'pb')}"
    for name in names:
        result = invoke(*command, "-o", name)
        assert result.exit_code == 1 and "which is being read" in result.stderr
    assert contents(tmp_path) == before
    assert invoke(*command, "-o", tmp_path / "y.npz").exit_code == 0
    assert np.load(tmp_path / "y.npz")["f"].tolist() == [[13, 15]]


def test_only_compiling_may_replace_a_compiled_model(tmp_path):
    Session(export(tmp_path), device="cpu").save(file := tmp_path / "m.o2c")
    before = contents(tmp_path)
    for command, flag in [("run", "-o"), ("report", "--html")]:
        result = invoke(command, file, flag, file, "--device", "cpu")
        assert result.exit_code == 1 and "is the model itself" in result.stderr
    assert contents(tmp_path) == before
    assert invoke("compile", file, "-o", file, "--shape", "3x2", "--device", "cpu").exit_code == 0
    Session(file, device="cpu").save(file)
    assert Session(file, device="cpu").run({"x": X})["f"].tolist() == [[13, 15]]


@pytest.mark.parametrize("weights", ["small and external", "large"])
def test_a_compiled_model_replaces_itself_again_and_again(device, tmp_path, weights):
    model = export(tmp_path)
    if weights == "large":
        model = parse("float[n,2] x", "f = MatMul(x, w)", "f", weights="float[2,16384] w")
    Session(model, device=device, tune="off").save(file := tmp_path / "m.o2c")
    names = other_names(file)
    with Session(file, device=device) as session, Session(names[2], device=device) as linked:
        expected = session.run({"x": X})["f"]
        for rows, name in enumerate(names, 2):
            session.prepare({"x": (rows, 2)})
            session.save(name)
            for stored in map(copy.deepcopy, (session, linked)):
                np.testing.assert_array_equal(stored.run({"x": X})["f"], expected)
    assert [each["x"][0] for each in read_archive(file).settings.shapes] == [
        *range(1, len(names) + 2)
    ]


def test_a_compiled_model_that_another_model_has_replaced(tmp_path):
    Session(export(tmp_path / "two"), device="cpu").save(file := tmp_path / "m.o2c")
    (session := Session(file, device="cpu")).save(file)
    Session(export(tmp_path / "three", 3), device="cpu").save(file)
    for store in (pickle.dumps, lambda s: s.save(file)):
        with pytest.raises(ModelError, match="has changed or gone since it was opened"):
            store(session)
    assert Session(file, device="cpu").run({"x": X})["f"].tolist() == [[14, 17]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("n" * 300, "File name too long; give it a shorter name"),
        ("absent/out", "No such file or directory; make its folder first"),
        ("m.onnx/out", "Not a directory"),
        ("loop", "Too many levels of symbolic links"),
    ],
    ids=["long", "absent", "under a file", "loop"],
)
def test_a_place_that_cannot_be_written_is_refused_before_any_work(tmp_path, name, message):
    onnx.save(parse("float[n,c] x", "y = Relu(x)"), model := tmp_path / "m.onnx")  # needs a shape
    (tmp_path / "loop").symlink_to("loop")
    for command, flag in COMMANDS:
        result = invoke(command, model, flag, tmp_path / name, "--device", "cpu")
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
        assert message in result.stderr
    with pytest.raises(Error, match=message):
        Session(model, device="cpu").save(tmp_path / name)


def test_a_name_with_a_nul(tmp_path):
    with pytest.raises(Error, match="cannot write"):
        Session(export(tmp_path), device="cpu").save("a\0b")


def test_a_model_from_a_pipe_runs_and_cannot_be_stored():
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(parse("float[1,2] x", "y = Neg(x)").SerializeToString())
    with open(reading, "rb"), Session(f"/dev/fd/{reading}", device="cpu") as session:
        assert session.run({"x": X})["y"].tolist() == [[-1, -2]]
        with pytest.raises(ModelError, match="give a regular file"):
            pickle.dumps(session)


def rewrite_unseen(path, old, new):
    """Keeps the file's size, inode and time."""
    status, content = path.stat(), path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def number(value):
    return np.float32(value).tobytes()


CHANGES = {
    "weights": lambda at: rewrite_unseen(at / "graph.data", number(2), number(3)),
    "a branch's": lambda at: rewrite_unseen(at / "branch.data", number(1), number(3)),
    "a function's": lambda at: rewrite_unseen(at / "function.data", number(10), number(3)),
    "an op": lambda at: rewrite_unseen(at / "m.onnx", b"Mul", b"Div"),
    "replaced": lambda at: export(at / "new", 3).with_name("graph.data").replace(at / "graph.data"),
    "relinked": lambda at: (at.unlink(), at.symlink_to(export(at.parent / "new", 3).parent)),
    "removed": lambda at: (at / "m.onnx").unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_files_reach_neither_a_run_nor_a_copy(device, tmp_path, change):
    (latest := tmp_path / "latest").symlink_to(export(tmp_path / "old").parent)
    with Session(latest / "m.onnx", device=device) as session:
        CHANGES[change](latest)
        assert session.run({"x": X})["f"].tolist() == [[13, 15]]
        for store in (pickle.dumps, copy.deepcopy, lambda s: s.save(tmp_path / "m.o2c")):
            with pytest.raises(ModelError, match="has changed or gone since it was opened"):
                store(session)
    assert not (tmp_path / "m.o2c").exists()


@pytest.mark.parametrize("name", ["m.onnx", "m.o2c"])
def test_a_large_weight_that_changes_inside_the_file(tmp_path, name):
    for weight in (2, 3):
        (folder := tmp_path / str(weight)).mkdir()
        model = parse("float[1] x", "y = Mul(x, w)", w=np.full(1 << 15, weight, np.float32))
        onnx.save(model, folder / "m.onnx")
        Session(model, device="cpu").save(folder / "m.o2c")
    session = Session(path := tmp_path / "2" / name, device="cpu")
    rewrite_unseen(path, path.read_bytes(), (tmp_path / "3" / name).read_bytes())
    assert set(session.run({"x": [1]})["y"]) == {2}
    with pytest.raises(ModelError, match="has changed or gone since it was opened"):
        pickle.dumps(session)


def test_what_leaves_the_contents_alone_is_no_change(tmp_path, monkeypatch):
    monkeypatch.chdir(export(tmp_path / "opened").parent)
    session = Session("m.onnx", device="cpu")
    export(tmp_path / "opened").chmod(0o400)
    monkeypatch.chdir(export(tmp_path / "other", 3).parent)
    session.save(Path("m.o2c"))
    for stored in (pickle.loads(pickle.dumps(session)), Session("m.o2c", device="cpu")):
        assert stored.run({"x": X})["f"].tolist() == [[13, 15]]


def test_a_change_at_the_end_of_a_long_weight_is_seen(tmp_path):
    weight = np.append(np.ones(3 << 19, np.float32), np.float32(2))
    onnx.save(parse("float[1] x", "y = Mul(x, w)", w=weight), path := tmp_path / "m.onnx")
    pickle.dumps(session := Session(path, device="cpu"))
    rewrite_unseen(path, number(2), number(3))
    with pytest.raises(ModelError, match="has changed or gone since it was opened"):
        pickle.dumps(session)


def test_a_compiled_model_that_has_gone(tmp_path):
    Session(export(tmp_path), device="cpu").save(file := tmp_path / "m.o2c")
    by_path, by_content = Session(file, device="cpu"), Session(file.read_bytes(), device="cpu")
    file.unlink()
    with pytest.raises(ModelError, match="has changed or gone since it was opened"):
        by_path.save(file)
    copy.deepcopy(by_content).save(file)
    assert Session(file, device="cpu").run({"x": X})["f"].tolist() == [[13, 15]]
