"""`onnx2cudnn serve` in a process of its own, with Triton's real client."""

import gzip
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from tests.support import DIGIT, DIGITS, ROOT, call, invoke, parse, readme_blocks

requests = pytest.importorskip("requests")
triton = pytest.importorskip("tritonclient.http")
parser = pytest.importorskip("prometheus_client.parser")
pytestmark = pytest.mark.timeout(240)

TYPES = {
    "BOOL": "bool", "FP16": "float16", "FP32": "float", "FP64": "double", "BF16": "bfloat16",
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)},
}  # fmt: skip
TABLE = np.arange(150, dtype=np.float32).reshape(50, 3)
ODD_NAME = 'a"b\\c {x}'
MODELS = {
    "words": parse(
        "int64[batch,length] ids", "y = Gather(table, ids) z = Neg(y)", "y z", table=TABLE
    ),
    "total": parse("float[n,2] x", "y = ReduceSum(x, first)", first=[0]),
    "echo": parse(
        ", ".join(f"{kind}[n,2] {name}" for name, kind in TYPES.items()),
        " ".join(f"{name}_out = Identity({name})" for name in TYPES),
        " ".join(f"{name}_out" for name in TYPES),
    ),
}


@contextmanager
def running(*arguments, device="cpu", **environment):
    command = [
        sys.executable,
        "-m",
        "onnx2cudnn",
        "serve",
        *map(str, arguments),
        "--port=0",
        f"--device={device}",
    ]
    pipes = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | environment}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        try:
            process.port = int(re.search(r"127.0.0.1:(\d+)", process.stderr.readline())[1])
            yield process
        finally:
            process.kill()


def until_ready(process):
    assert any(line.startswith("ready") for line in process.stderr)
    return process


def send(server, path, body=None, **headers):
    with requests.Session() as client:
        client.trust_env = False  # no proxy
        data = json.dumps(body) if isinstance(body, dict) else body
        method, url = "GET" if body is None else "POST", f"http://127.0.0.1:{server.port}{path}"
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return client.request(method, url, data=data, headers=headers, timeout=120)


def words(ids, **more):
    return {
        "inputs": [
            {"name": "ids", "datatype": "INT64", "shape": [1, len(ids)], "data": ids, **more}
        ]
    }


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name, model in MODELS.items():
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
    return {name: folder / f"{name}.onnx" for name in MODELS}


@pytest.fixture(scope="module")
def server(files):
    flags = (
        "--dim",
        "length=1..4",
        "--max-batch=8",
        "--max-wait-ms=20",
        "--max-request-bytes=64kB",
        "--body-seconds=1",
    )
    with running(*files.values(), f"{ODD_NAME}={DIGITS}", *flags) as process:
        yield until_ready(process)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as opened:
        yield opened


def test_health_and_metadata(client):
    assert (
        client.is_server_live() and client.is_server_ready() and client.is_model_ready("words", "1")
    )
    assert not client.is_model_ready("nothing") and not client.is_model_ready("words", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("words")["inputs"] == [
        {"name": "ids", "datatype": "INT64", "shape": [-1, -1]}
    ]
    batched, alone = map(client.get_model_config, ("words", "total"))
    assert (batched["max_batch_size"], batched["input"][0]["dims"]) == (8, [-1])
    assert (alone["max_batch_size"], alone["input"][0]["dims"]) == (0, [-1, 2])


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("as_binary", [True, False])
def test_every_type_comes_back_whole(client, as_binary, compression):
    from tritonclient.utils import triton_to_np_dtype

    arrays, inputs, outputs = {}, [], []
    for name in TYPES:
        dtype, is_binary = np.dtype(triton_to_np_dtype(name)), as_binary or name == "BF16"
        ends = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1.5)
        arrays[name] = np.array([ends, ends[::-1]], dtype)
        inputs.append(
            triton.InferInput(name, [2, 2], name).set_data_from_numpy(arrays[name], is_binary)
        )
        outputs.append(triton.InferRequestedOutput(f"{name}_out", is_binary))
    result = client.infer(
        "echo", inputs, outputs=outputs, request_id="7", request_compression_algorithm=compression
    )
    assert result.get_response()["id"] == "7"
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), array, strict=True)


def test_only_the_outputs_that_are_asked_for(server):
    reply = send(server, "/v2/models/words/infer", words([2, 3]) | {"outputs": [{"name": "z"}]})
    assert reply.json()["outputs"] == [
        {"name": "z", "datatype": "FP32", "shape": [1, 2, 3], "data": [-6, -7, -8, -9, -10, -11]}
    ]


def test_a_model_that_mixes_its_rows_runs_each_request_alone(server):
    def total(n):
        x = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [[n, 1], [n, 2]]}
        return send(server, "/v2/models/total/infer", {"inputs": [x]}).json()["outputs"][0]["data"]

    with ThreadPoolExecutor(8) as clients:
        assert [*clients.map(total, range(16))] == [[2 * n, 3] for n in range(16)]


BINARY = json.dumps(
    {
        "inputs": [
            {
                "name": "ids",
                "datatype": "INT64",
                "shape": [1, 2],
                "parameters": {"binary_data_size": 16},
            }
        ]
    }
).encode()
LENGTH = {"Inference_Header_Content_Length": str(len(BINARY))}
BAD_REQUESTS = [
    (b"", {}, 400, "not JSON"),
    (b"[" * 10_000, {}, 400, "not JSON"),
    (b"[1]", {}, 400, "an object with"),
    ({}, {}, 400, "'inputs' must be a list"),
    ({"inputs": []}, {}, 400, "input 'ids' is missing"),
    ({"inputs": words([1])["inputs"] * 2}, {}, 400, "given twice"),
    (words([1], name="\ud800\n"), {}, 400, "there is no input"),
    (words([1], datatype="BYTES"), {}, 400, "choose from BF16"),
    (words([1.0], datatype="FP32"), {}, 400, "the model takes int64"),
    (words([1.5]), {}, 400, "must be INT64 values"),
    (words([2**63]), {}, 400, "must be INT64 values"),
    (words([1], data=[[1], [2, 3]]), {}, 400, "evenly nested"),
    (words([1], shape=[1, -1]), {}, 400, "none negative"),
    (words([1], shape=[2**30, 2**30]), {}, 400, "do not make the shape"),
    (words([1, 99]), {}, 400, "input 'ids' holds 99"),  # found only in the run, among good requests
    (words([1]) | {"outputs": [{"name": "w"}]}, {}, 400, "there is no output 'w'"),
    (
        words([1]) | {"outputs": [{"name": "y", "parameters": {"classification": 2}}]},
        {},
        400,
        "not supported",
    ),
    (BINARY + bytes(15), LENGTH, 400, "and 15 are left"),
    (BINARY + bytes(17), LENGTH, 400, "1 bytes follow"),
    (BINARY, {"Inference_Header_Content_Length": "-1"}, 400, "and the body has"),
    (b"plain", {"Content_Encoding": "gzip"}, 400, "not gzip"),
    (gzip.compress(b"{}")[:-4], {"Content_Encoding": "gzip"}, 400, "cut off"),
    (b"{}", {"Content_Encoding": "br"}, 415, "gzip or deflate"),
    (bytes(70_000), {}, 413, "more than 64000 bytes"),
    (gzip.compress(bytes(10**7)), {"Content_Encoding": "gzip"}, 413, "more than 64000 bytes"),
]


def test_good_and_bad_requests_together(server):
    path, random, good, bad = "/v2/models/words/infer", np.random.default_rng(0), [], []
    with ThreadPoolExecutor(16) as clients:
        for body, headers, _, _ in BAD_REQUESTS:
            bad.append(clients.submit(send, server, path, body, **headers))
            ids = random.integers(0, 50, random.integers(1, 5)).tolist()
            good.append((ids, clients.submit(send, server, path, words(ids))))
    for ids, reply in good:
        assert reply.result().json()["outputs"][0]["data"] == TABLE[ids].ravel().tolist()
    for (_, _, status, message), reply in zip(BAD_REQUESTS, bad, strict=True):
        assert message in reply.result().json()["error"] and reply.result().status_code == status
    assert [send(server, x).status_code for x in (path, "/v2/models/x", "/x")] == [405, 404, 404]


def test_a_slow_body_times_out_and_holds_up_nobody(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as slow:
        slow.sendall(
            b"POST /v2/models/words/infer HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{"
        )
        assert send(server, "/v2/models/words/infer", words([1])).status_code == 200
        assert slow.recv(999).startswith(b"HTTP/1.1 408")


def test_metrics_parse_whatever_a_model_is_called(server, client):
    image = triton.InferInput("image", [1, 1, 8, 8], "FP32").set_data_from_numpy(np.load(DIGIT))
    assert client.infer(ODD_NAME, [image]).as_numpy("logits").argmax() == 8
    families = parser.text_string_to_metric_families(send(server, "/metrics").text)
    own = {
        x.name: x.value for each in families for x in each.samples if x.labels["model"] == ODD_NAME
    }
    assert (
        own["onnx2cudnn_requests_total"]
        == own["onnx2cudnn_rows_total"]
        == own["onnx2cudnn_ready"]
        == 1
    )


def test_a_full_queue_answers_503_and_sigterm_answers_what_is_queued(files):
    flags = "--max-queued=2", "--max-wait-ms=3000", "--dim=length=1"
    with running(files["words"], *flags) as server, ThreadPoolExecutor(2) as clients:
        until_ready(server)
        queued = [
            clients.submit(send, server, "/v2/models/words/infer", words([n])) for n in (1, 2)
        ]
        while 'onnx2cudnn_queued{model="words"} 2' not in send(server, "/metrics").text:
            assert not any(reply.done() for reply in queued)
        assert send(server, "/v2/models/words/infer", words([3])).status_code == 503
        server.send_signal(signal.SIGTERM)
        assert [reply.result().json()["outputs"][0]["data"][0] for reply in queued] == [3, 6]
        assert server.wait(60) == 0


def test_it_is_live_before_it_is_ready_and_only_health_needs_no_key(tmp_path):
    os.mkfifo(pipe := tmp_path / "late.onnx")  # which is read only once it is written
    with running(pipe, ONNX2CUDNN_API_KEY="sesame") as server:
        assert [send(server, f"/v2/health/{x}").status_code for x in ("live", "ready")] == [
            200,
            400,
        ]
        assert (
            send(server, "/v2/models/late/infer", {}, Authorization="Bearer sesame").status_code
            == 503
        )
        pipe.write_bytes(DIGITS.read_bytes())
        while send(server, "/v2/models/late/ready").status_code != 200:
            time.sleep(0.05)
        for path in ("/v2", "/metrics", "/v2/models/late", "/v2/models/late/config"):
            tokens = "", "Bearer sesam", "Bearer s\xe9same", "Bearer sesame"
            assert [send(server, path, Authorization=x).status_code for x in tokens] == [
                401,
                401,
                401,
                200,
            ]
        assert send(server, "/v2/models/late/infer", {}).status_code == 401


def test_what_cannot_be_served_ends_it_with_one_error(files, tmp_path):
    (sequence := tmp_path / "s.onnx").write_bytes(
        parse("seq(float[2]) x", "y = SequenceLength(x)").SerializeToString()
    )
    for arguments, problem in [
        ([sequence], "'x' is a sequence or an optional"),
        ([files["words"], "--dim=width=3"], "no model has the dimension 'width'"),
    ]:
        with running(*arguments) as server:
            assert problem in server.stderr.read() and server.wait(60) == 1
    assert "two models are called 'digits'" in invoke("serve", DIGITS, DIGITS).output
    assert "cannot name a model" in invoke("serve", f"a/b={DIGITS}").output
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in invoke("serve", DIGITS, "--port", taken.getsockname()[1]).output


def test_the_readme_serves_the_sample_to_its_client():
    (command,) = (x for x in readme_blocks("sh") if x.startswith("onnx2cudnn serve"))
    (client,) = (x for x in readme_blocks("python") if "tritonclient" in x)
    with running(*command.split()[2:]) as process:
        code = client.replace(":8000", f":{until_ready(process).port}")
        assert call(sys.executable, "-c", code, cwd=ROOT) == "8\n"
