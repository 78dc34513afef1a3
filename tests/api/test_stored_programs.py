"""A compiled model's programs, which run with no compiler."""

import io
import os
import pickle
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pytest

from onnx2cudnn import Batcher, InputError, ModelError, Session
from onnx2cudnn._api import archive, compiled_model
from onnx2cudnn._runtime.programs.storing import ProgramWriter
from tests import decoders, inspection
from tests.api.test_compiled import with_manifest
from tests.runtime.recording import Recorder
from tests.support import ROOT, assert_close, onnxruntime_session, parse

MODEL = parse(
    "float[n,16,h,8] x, int64[n] i",
    "c = Conv<pads=[1,1,1,1]>(x, k, b) r = Relu(c) p = ReduceMean<keepdims=0>(r, axes) e = Gather(table, i)"
    " s = Add(p, e) l = LayerNormalization(s, g, b) m = MatMul(l, w) y = Sigmoid(m)",
    weights="float[32,16,3,3] k, float[32] b, float[32] g, float[10,32] table, float[32,1024] w",
    axes=[2, 3],
    opset=21,
)
RANGE = {"x": ((1, 4), 16, (5, 8), 8), "i": ((1, 4),)}
EXACT = {"x": (6, 16, 8, 8), "i": (6,)}
ON_GPU = pytest.mark.parametrize(
    "prefer", [pytest.param(x, marks=pytest.mark.gpu) for x in ("fastest", "cudnn")]
)

_RUNS_IT = """
import pickle, sys, onnx2cudnn
with onnx2cudnn.Session(sys.argv[1], device="cuda") as session:
    results = [session.run(inputs) for inputs in pickle.load(sys.stdin.buffer)]
pickle.dump((results, [*sys.modules]), sys.stdout.buffer)
"""


def feeds(batch, height):
    random = np.random.default_rng(batch)
    return {
        "x": random.standard_normal((batch, 16, height, 8), "f"),
        "i": random.integers(10, size=batch),
    }


def assert_right(session, inputs):
    assert_close(session.run(inputs)["y"], onnxruntime_session(MODEL).run(None, inputs)[0], 4e-3)


def saved(path, **options):
    with Session(MODEL, device="cuda", precision="fp16", **options) as session:
        session.prepare(EXACT)
        session.prepare(RANGE)
        session.save(path)
    return path


@ON_GPU
def test_a_new_process_imports_no_compiler_and_compiles_nothing(prefer, tmp_path):
    requests = [feeds(*sizes) for sizes in [(6, 8), (1, 5), (3, 7), (4, 8), (3, 6), (6, 8), (6, 8)]]
    printed = subprocess.check_output(
        [
            sys.executable,
            "-W",
            "error",
            "-c",
            _RUNS_IT,
            saved(tmp_path / "model.o2c", prefer=prefer),
        ],
        input=pickle.dumps(requests),
        cwd=ROOT,
        env=os.environ | {"ONNX2CUDNN_CACHE_DIR": str(cache := tmp_path / "empty")},
    )
    results, modules = pickle.loads(printed)
    for inputs, outputs in zip(requests, results, strict=True):
        assert_close(outputs["y"], onnxruntime_session(MODEL).run(None, inputs)[0], 4e-3)
    compiler = {f"onnx2cudnn.{name}" for name in ("_importer", "_compile", "_backends", "_plan")}
    assert not {"onnx", "networkx", *compiler} & set(modules)
    assert not [path for path in cache.rglob("*") if path.is_file()]


@pytest.mark.gpu
@pytest.mark.parametrize("given", [[], ["-i", "inputs.npz"]])
def test_nor_does_the_command(given, tmp_path):
    np.savez(tmp_path / "inputs.npz", **feeds(6, 8))
    command = "-m", "onnx2cudnn", "run", saved(tmp_path / "model.o2c"), "-o", "out.npz", *given
    imported = subprocess.check_output(
        [sys.executable, "-X", "importtime", *command],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stderr=subprocess.STDOUT,
    ).split()
    assert b"numpy" in imported and not {b"onnx", b"networkx"} & set(imported)
    assert np.load(tmp_path / "out.npz")["y"].shape == (6, 1024)


@ON_GPU
def test_all_else_works_from_the_model_within_once_the_file_has_gone(prefer, tmp_path):
    path = saved(tmp_path / "model.o2c", prefer=prefer)
    with warnings.catch_warnings(action="error"), Session(path, device="cuda") as session:
        assert [x.name for x in session.inputs] == ["x", "i"]
        buffer = np.empty((2, 1024), "f")
        assert session.run(feeds(2, 6), outputs={"y": buffer})["y"] is buffer
        assert_close(buffer, session.run(feeds(2, 6), stream=0)["y"].numpy(), 0)
        session.synchronize()
        assert not inspection.has_compiler(session)
        path.rename(moved := tmp_path / "moved.o2c")
        with pytest.raises(InputError, match="input 'i'"):
            session.run(feeds(2, 6) | {"i": np.array([3, 10])})
        for sizes in (3, 7), (6, 8), (9, 12):
            assert_right(session, feeds(*sizes))
        with Batcher(session, max_batch=4) as batcher:
            assert_close(batcher.run(feeds(2, 6))["y"], buffer, 4e-3)
        moved.rename(path)
        session.prepare({"x": (9, 16, 12, 8), "i": (9,)})
        session.save(path)
    with Session(path, device="cuda") as session:
        for sizes in (3, 7), (6, 8), (9, 12):
            assert_right(session, feeds(*sizes))
        assert not inspection.has_compiler(session)


@ON_GPU
@pytest.mark.parametrize("style", decoders.LLAMAS)
def test_a_state_compiles_nothing(prefer, style, tmp_path):
    model, ids = decoders.LLAMAS[style], decoders.text(1, 7)
    with Session(model, device="cuda", precision="fp16", prefer=prefer) as session:
        session.prepare({"input_ids": (1, (1, 4)), "attention_mask": (1, (1, 64))})
        session.save(tmp_path / "model.o2c")
    with Session(tmp_path / "model.o2c", device="cuda") as session, session.state() as state:
        spans = (0, 4), (4, 5), (5, 6), (6, 7)
        logits = [state.run(decoders.feeds(model, ids[:, a:b], a))["logits"] for a, b in spans]
        assert not inspection.engine_of(session).templates.compiled
    assert_close(np.concatenate(logits, 1), decoders.logits_at_once(model, ids), 1e-2)


@pytest.mark.gpu
def test_another_release_rebuilds_them_with_a_warning(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "_release", lambda: "another")
        path = saved(tmp_path / "model.o2c")
    with pytest.warns(RuntimeWarning, match="compiled by another release"):
        session = Session(path, device="cuda")
    with session:
        assert_right(session, feeds(6, 8))


@pytest.fixture(scope="module")
def sealed():
    recorder, file = Recorder(MODEL), io.BytesIO()
    recorder.run(**feeds(6, 8))
    model, source, _ = compiled_model.Origin(MODEL).read()
    settings = archive.Settings(shapes=[EXACT], target="the CPU")
    compiled_model.pack(file, model, source, settings, ProgramWriter(recorder.engine))
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:the model was compiled")
def test_any_member_that_is_edited_or_removed_is_noticed(sealed):
    assert_right(Session(sealed, device="cpu"), feeds(6, 8))
    with zipfile.ZipFile(io.BytesIO(sealed)) as file:
        members = {name: file.read(name) for name in file.namelist()}
    assert {name.split("/")[0] for name in members} >= {"tensors", "weights", "programs", "seal"}
    for name, content in [*members.items()][1:]:
        for changed in content[:-1] + bytes([content[-1] ^ 1]), None:
            with zipfile.ZipFile(repacked := io.BytesIO(), "w") as file:
                for each, kept in (members | {name: changed}).items():
                    if kept is not None:
                        file.writestr(each, kept)
            with pytest.raises(ModelError, match=r"was altered|is cut off or damaged"):
                Session(repacked.getvalue(), device="cpu")


@pytest.mark.parametrize(
    "change", [{"options": {"precision": "fp32"}}, {"shapes": []}, {"format": 1}]
)
def test_an_edited_manifest_is_noticed(sealed, change):
    with pytest.raises(ModelError, match="was altered after it was compiled"):
        Session(with_manifest(sealed, lambda _: change), device="cpu")
