import pickle
import shutil

import numpy as np
import onnx
import pytest

from onnx2cudnn import ModelError, Session
from tests.support import assert_close, onnxruntime_session, parse, random_inputs

MODEL = parse(
    "float[n,128] x",
    "m = MatMul(x, w) s = Add(m, b) y = Relu(s)",
    weights="float[128,136] w, float[136] b",
)
INPUTS = random_inputs(MODEL, x=np.random.default_rng(0).standard_normal((3, 128), np.float32))
(EXPECTED,) = onnxruntime_session(MODEL).run(None, INPUTS)


def saved_with_external_data(folder):
    folder.mkdir()
    path, model = folder / "model.onnx", onnx.ModelProto.FromString(MODEL.SerializeToString())
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_a_pickle_needs_none_of_the_senders_files(device, tmp_path):
    path = saved_with_external_data(tmp_path / "sender")
    with Session(path, device=device, precision="fp16", keep_fp32=["Relu_2"]) as session:
        fresh = pickle.dumps(session)
        session.run(INPUTS)
        assert pickle.dumps(session) == fresh
    shutil.rmtree(path.parent)
    with pickle.loads(pickle.dumps(pickle.loads(fresh))) as received:
        assert (received._options, received.device) == (session._options, session.device)
        assert_close(received.run(INPUTS)["y"], EXPECTED, 4e-3)


def test_a_pickle_holds_the_model_as_it_was_opened(tmp_path):
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    onnx.save(model, tmp_path / "model.onnx")
    from_proto, from_file = (Session(x, device="cpu") for x in (model, tmp_path / "model.onnx"))
    model.graph.node[-1].op_type = "Tanh"
    model.doc_string = "exported again"
    onnx.save(model, tmp_path / "model.onnx")
    assert_close(pickle.loads(pickle.dumps(from_proto)).run(INPUTS)["y"], EXPECTED, 2e-3)
    with pytest.raises(ModelError, match="has changed or gone since it was opened"):
        pickle.dumps(from_file)
