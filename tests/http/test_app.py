"""Inference takes a shortcut past the router, and must answer as the router does."""

import asyncio
import json

import pytest

from onnx2cudnn import Session
from onnx2cudnn._http.model import ServedModel
from tests.support import parse

app = pytest.importorskip("onnx2cudnn._http.app")
bodies = pytest.importorskip("onnx2cudnn._http.bodies")

REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [2]}]}
ROUTES = ["/v2/models/m/infer", "/v2/models/m/versions/1/infer"]


@pytest.fixture
def model():
    served = ServedModel("m", max_batch=1, max_queued=4)
    served.start(Session(parse("float[1] x", "y = Neg(x)"), device="cpu"), None)
    yield served
    served.close()


def post(model, path, root_path=""):
    """The status, the reply, and what the application raised."""
    sent = []

    async def receive():
        return {"type": "http.request", "body": json.dumps(REQUEST).encode()}

    async def send(message):
        sent.append(message)

    async def exchange():
        scope = {"type": "http", "method": "POST", "headers": [], "query_string": b""}
        served = app.Endpoints([model], bodies.Bodies(1000, 5)).app()
        call = served(scope | {"path": path, "root_path": root_path}, receive, send)
        return await asyncio.gather(call, return_exceptions=True)

    (raised,) = asyncio.run(exchange())
    start, body = sent
    return start["status"], json.loads(body["body"]), raised


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("prefix", ["", "/mounted"])
def test_each_route_answers(model, path, prefix):
    status, reply, raised = post(model, prefix + path, prefix)
    assert (status, reply["outputs"][0]["data"], raised) == (200, [-2], None)


def test_a_prefix_is_no_part_of_a_route(model):
    assert post(model, ROUTES[0], root_path="/v2")[0] == 404


@pytest.mark.parametrize("path", ROUTES)
def test_a_defect_is_logged_and_kept_from_the_client(model, path, monkeypatch):
    monkeypatch.setattr(model, "run", lambda _: {}["secret"])
    status, reply, raised = post(model, path)
    assert (status, reply, type(raised)) == (500, {"error": "Internal Server Error"}, KeyError)
