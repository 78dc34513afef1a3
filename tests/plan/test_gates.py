import numpy as np
import pytest

from onnx2cudnn import Session
from tests import inspection
from tests.support import TOLERANCES, assert_close, check, onnxruntime_session, parse, partitions

TWO = "g = MatMul(x, v) u = MatMul(x, w) s = Sigmoid(g) a = Mul(g, s) h = Mul(a, u)"
ONE = "m = MatMul(x, both) c = Add(m, b) u, g = Split<axis=-1, num_outputs=2>(c) a = Gelu(g) h = Mul(u, a)"
WEIGHTS = "float[64,96] v, float[64,96] w, float[64,192] both, float[192] b, float[96,64] down"


def network(gate, rows="2,70", outputs="y"):
    return parse(f"float[{rows},64] x", f"{gate} y = MatMul(h, down)", outputs, weights=WEIGHTS)


def kinds(model, **options):
    found = partitions(model, **{"precision": "fp16"} | options)
    return [entry["kind"] for entry in found if entry["ops"] != ["copy"]]


@pytest.mark.parametrize("gate", [TWO, ONE], ids=["two products", "one that is split"])
def test_a_gate_runs_in_one_kernel_with_its_products(device, gate):
    model = network(gate)
    assert kinds(model) == ["gated_matmul", "matmul"]
    assert kinds(model, prefer="cudnn") == kinds(model, precision="tf32") == ["matmul"] * 3
    for precision in ("fp32", "fp16", "bf16"):
        check(model, device, precision)


@pytest.mark.parametrize(("gate", "also"), [(TWO, "u"), (TWO, "a"), (ONE, "c"), (ONE, "m")])
def test_products_stay_apart_where_more_reads_them(device, gate, also):
    body = f"{gate} t = Softmax({also}) r = ReduceSum(h)"
    model = network(body, outputs="y t r")
    assert "gated_matmul" not in kinds(model)
    check(model, device, "fp16")


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize(
    ("product", "x", "weights"),
    [
        ("MatMul", "128,16", "float[16,128] w, float[1,1,128] b"),
        ("Conv", "128,16,3", "float[128,16,1] w, float[1,1,128,1] b"),
    ],
)
def test_a_bias_may_add_an_axis_before_the_halves_are_cut(device, product, x, weights, axis):
    body = f"""m = {product}(x, w) c = Add(m, b) u, g = Split<axis={axis}, num_outputs=2>(c)
        a = Sigmoid(g) y = Mul(u, a)"""
    check(parse(f"float[{x}] x", body, weights=weights), device, "fp16")


def test_a_gate_serves_a_prepared_range(placement):
    model, random = network(TWO, "batch,length"), np.random.default_rng(0)
    peer = onnxruntime_session(model)
    with Session(model, precision="fp16", **placement) as session:
        session.prepare({"x": ((1, 2), (33, 64), 64)})
        for shape in ((1, 33, 64), (2, 50, 64), (2, 64, 64)):
            inputs = {"x": random.standard_normal(shape, np.float32)}
            assert_close(session.run(inputs)["y"], peer.run(None, inputs)[0], TOLERANCES["fp16"])
        steps = [step for built in inspection.built_programs(session) for step in built.steps]
        joins = inspection.engine_of(session).device.target.has_wgmma
    is_joined = any(step.partition.group for step in steps)
    assert is_joined == (joins and placement["prefer"] == "fastest")
