"""The predictor and the deployment: alone, and on a real Ray cluster of this machine."""

import functools
import io
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests

from onnx2cudnn import InputError, Session
from onnx2cudnn.ray import Predictor, deployment
from tests.support import DIGIT, DIGITS, ROOT, assert_close, call, onnxruntime_session, parse


def nested(array):
    """As Ray gives a column of lists."""
    column = np.empty(len(array), object)
    column[:] = [nested(row) if np.ndim(row) > 1 else np.asarray(row) for row in array]
    return column


@pytest.mark.parametrize("batch", ["N", 1, 3, 7, 8])
@pytest.mark.parametrize("column", [np.asarray, nested])
def test_inputs_become_outputs_and_other_columns_stay(device, batch, column):
    x, ids = np.arange(42, dtype="f").reshape(7, 2, 3), np.array([*"abcdefg"], object)
    predictor = Predictor(parse(f"float[{batch},2,3] x", "y = Neg(x)"), device=device)
    got = predictor({"id": ids, "x": column(x)})
    assert list(got) == ["id", "y"] and got["id"] is ids
    np.testing.assert_array_equal(got["y"], -x, strict=True)


@pytest.mark.parametrize(
    ("body", "batch", "message"),
    [
        ("y = Neg(x)", {"data": np.ones((2, 3))}, "input 'x' is missing"),
        ("y = Neg(x)", {"x": np.ones((2, 3)), "y": np.ones(2)}, "would replace the column 'y'"),
        ("y = Neg(x)", {"x": nested([[1.0], [1.0, 2.0]])}, "differ in shape"),
        ("y = Transpose(x)", {"x": np.ones((2, 3))}, "one row for each of the 2"),
    ],
)
def test_a_batch_that_does_not_suit(body, batch, message):
    with pytest.raises(InputError, match=message):
        Predictor(parse("float[N,M] x", body), device="cpu")(batch)


def test_an_empty_batch_cannot_fill_a_fixed_one():
    with pytest.raises(InputError, match="the batch is empty"):
        Predictor(parse("float[4,3] x", "y = Neg(x)"), device="cpu")({"x": np.ones((0, 3))})


def test_options_beside_a_session_are_refused():
    with pytest.raises(InputError, match="precision"):
        Predictor(Session(DIGITS, device="cpu"), precision="fp16")


@pytest.fixture
def secluded(tmp_path_factory, monkeypatch):
    """An environment in which Ray starts a new cluster that talks only to itself."""
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on Linux too: use loopback
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Even so, Ray asks the clouds' metadata services where it runs, unless it finds this file.
    home = tmp_path_factory.getbasetemp()  # one for the process, as Ray keeps its token there
    monkeypatch.setenv("HOME", str(home))
    (home / "ray_bootstrap_config.yaml").write_text("{}")


@pytest.fixture
def ray(secluded):
    """Ray, with a cluster that counts two GPUs, real or not."""
    ray = pytest.importorskip("ray")

    # Each actor holds a CPU, and reading needs one more.
    ray.init("local", num_cpus=3, num_gpus=2, include_dashboard=False, object_store_memory=1 << 27)
    yield ray
    ray.shutdown()


@pytest.mark.timeout(300)  # Ray waits for ever for what it cannot schedule
def test_no_row_is_lost_or_doubled_when_an_actor_is_killed(ray, tmp_path):
    pytest.importorskip("ray.data")
    images = np.random.default_rng(0).random((500, 1, 8, 8), np.float32)
    victim, births = tmp_path / "victim", tmp_path / "births"

    class Mortal(Predictor):
        def __init__(self, session):
            super().__init__(session)
            with births.open("a") as file:
                print(os.environ["CUDA_VISIBLE_DEVICES"], file=file)

        def __call__(self, batch):
            outputs = super().__call__(batch)
            # Well into a block, so that some of the block's batches are already done.
            if 190 in batch["id"] and not victim.exists():
                victim.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return outputs

    dataset = ray.data.range(len(images), override_num_blocks=10)
    dataset = dataset.map_batches(lambda batch: batch | {"image": images[batch["id"]]})
    rows = dataset.map_batches(
        Mortal,
        fn_constructor_args=[Session(DIGITS, device="cpu", precision="fp32")],
        batch_size=16,
        num_gpus=1,
        compute=ray.data.ActorPoolStrategy(size=2),
    ).take_all()

    assert victim.exists()
    assert set(births.read_text().split()) == {"0", "1"}
    rows.sort(key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(len(images)))
    (expected,) = onnxruntime_session(DIGITS).run(None, {"image": images})
    assert_close(np.stack([row["logits"] for row in rows]), expected, 1e-5)


def test_only_serving_needs_ray():
    script = """if True:
        import sys
        sys.modules["ray"] = sys.modules["starlette"] = None
        from onnx2cudnn import Error
        from onnx2cudnn.ray import *
        Predictor(sys.argv[1], device="cpu")
        try:
            deployment(sys.argv[1])
        except Error as error:
            print(error)
    """
    assert "pip install 'ray[serve]'" in call(sys.executable, "-c", script, DIGITS)


@pytest.fixture
def serve(secluded):
    return pytest.importorskip("ray.serve")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_replicas": 2}, "no option 'num_replicas'; Ray Serve's go in serve_options"),
        ({"max_batch": 0}, "max_batch is 0"),
        ({"max_request_bytes": "1MiB"}, "max_request_bytes is '1MiB'"),
    ],
)
def test_a_wrong_option_is_refused_before_a_replica_starts(serve, options, message):
    with pytest.raises(InputError, match=message):
        deployment(DIGITS, **options)


@pytest.mark.filterwarnings("error:requests run one at a time")
def test_a_replica_takes_the_callers_word_for_independence():
    replica = pytest.importorskip("onnx2cudnn.ray._replica").Replica
    arguments = parse("float[n,2] x", "y = RandomUniformLike(x)"), {"device": "cpu"}
    replica(*arguments, {"assume_independent": True}, 1 << 16)
    with pytest.raises(RuntimeWarning, match="draws random numbers"):
        replica(*arguments, {"assume_independent": False}, 1 << 16)


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ({"num_replicas": "auto"}, 48),
        ({"autoscaling_config": {"max_replicas": 3}}, 48),
        ({"autoscaling_config": {"target_ongoing_requests": 7}}, 7),
    ],
)
def test_autoscaling_waits_for_a_full_batch(serve, options, target):
    app = deployment(DIGITS, max_batch=48, serve_options=options)
    assert (
        app._bound_deployment._deployment_config.autoscaling_config.target_ongoing_requests
        == target
    )


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def send(port, body, method="POST"):
    with requests.Session() as client:
        client.trust_env = False  # no proxy
        return client.request(method, f"http://127.0.0.1:{port}/", data=body, timeout=120)


def npz(save=np.savez, **arrays):
    save(content := io.BytesIO(), **arrays)
    return content.getvalue()


BAD_REQUESTS = [
    (b"", 400, "neither JSON nor an .npz"),
    (b"[" * 10_000, 400, "neither JSON nor an .npz"),
    (b"[[1, 2]]", 400, "give inputs by name"),
    (b"{}", 400, "input 'ids' is missing"),
    (b'{"idz": [[1, 2]]}', 400, "did you mean 'ids'?"),
    (b'{"ids": [1, 2]}', 400, "it lacks the batch axis"),
    (b'{"ids": [[1, 2], [3]]}', 400, "is not an array"),
    (b'{"ids": [["a", null]]}', 400, "the model takes int64"),
    (b'{"ids": [[1, 99]]}', 400, "out of range"),  # found only in the run, among good requests
    (npz(ids=[[1, 2]])[:-9], 400, "not an .npz file"),
    (npz(ids=np.array([[1, None]])), 400, "not an .npz file of numbers"),
    (npz(ids=np.ones((10_000, 2), int)), 413, "more than 65536 bytes"),
    (npz(np.savez_compressed, ids=np.ones((10_000, 2), int)), 413, "more than 65536 bytes"),
]


@pytest.mark.timeout(300)
def test_over_http_each_request_gets_its_own_answer(ray, serve, port):
    triton = pytest.importorskip("tritonclient.http")
    table = np.arange(150, dtype=np.float32).reshape(50, 3)
    body = "y = Gather(table, ids) file = Cast<to=16>(y)"  # 16 is bfloat16, which .npz lacks
    model = parse("int64[N,2] ids", body, "y file", table=table)
    options = {"num_replicas": 2, "ray_actor_options": {"num_gpus": 1}}
    app = deployment(
        model, device="cpu", max_wait_ms=50, max_request_bytes=1 << 16, serve_options=options
    )

    def ask_in_json(ids):
        return send(port, json.dumps({"ids": ids.tolist()})).json()

    def ask_in_npz(ids):
        return dict(np.load(io.BytesIO(send(port, npz(ids=ids)).content)))

    random, good, bad = np.random.default_rng(0), [], []
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        handle = serve.run(app)
        assert "GPU" not in ray.available_resources()

        def ask_the_handle(ids):
            return handle.run.remote({"ids": ids}).result()

        with ThreadPoolExecutor(16) as clients:
            for body, _, _ in BAD_REQUESTS:
                bad.append(clients.submit(send, port, body))
                for ask in ask_in_json, ask_in_npz, ask_the_handle:
                    ids = random.integers(0, len(table), (random.integers(1, 4), 2))
                    good.append((ids, clients.submit(ask, ids)))
        assert send(port, None, "GET").status_code == 405
        with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
            assert client.is_model_ready("model")
            ids = triton.InferInput("ids", [1, 2], "INT64").set_data_from_numpy(np.array([[4, 7]]))
            np.testing.assert_array_equal(
                client.infer("model", [ids]).as_numpy("y"), table[None, [4, 7]]
            )
        with pytest.raises(InputError, match="out of range"):
            ask_the_handle([[1, 99]])
    finally:
        serve.shutdown()

    for ids, answer in good:
        assert list(answer.result()) == ["y", "file"]
        for output in answer.result().values():
            np.testing.assert_array_equal(np.float32(output), table[ids], strict=True)
    for (_, status, message), reply in zip(BAD_REQUESTS, bad, strict=True):
        assert message in reply.result().json()["error"]
        assert reply.result().status_code == status


@pytest.mark.timeout(300)
def test_the_example_serves_until_it_is_interrupted(serve, port):
    command = [sys.executable, "examples/serve.py", DIGITS, "--device=cpu", f"--port={port}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A shell's background job ignores SIGINT, and its children would inherit that.
    heed_interrupts = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=ROOT, preexec_fn=heed_interrupts, **pipes) as server:
        try:
            assert any("is ready at" in line for line in server.stdout)
            reply = send(port, npz(image=np.load(DIGIT)))
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.communicate(timeout=90)
            finally:
                server.terminate()
    assert np.load(io.BytesIO(reply.content))["logits"].argmax() == 8
    with pytest.raises(requests.ConnectionError):
        send(port, b"")
