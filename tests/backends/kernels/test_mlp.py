"""Two products whose hidden rows stay on the chip."""

import dataclasses

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._backends.kernels.gemm.mlp.generator import generate, tilings
from onnx2cudnn._device.target import H100
from tests import inspection, offline
from tests.backends.kernels.test_tensor_cores import check_each
from tests.support import (
    TOLERANCES,
    assert_close,
    needs_hopper,
    onnxruntime_session,
    parse,
    partitions,
)

ROWS = 17_001  # which fill an H100


def mlp(rows, width, hidden, norm="LayerNormalization(x, g, c)", outputs="y", more=""):
    return parse(
        f"float[{rows},{width}] x",
        f"n = {norm} h = MatMul(n, v) s = Add(h, b) a = Gelu(s) p = MatMul(a, w) y = Add(p, x) {more}",
        outputs,
        weights=f"float[{width},{hidden}] v, float[{hidden}] b, float[{hidden},{width}] w, float[{width}] g, float[{width}] c",
        opset=23,
    )


MODELS = {
    "a layer norm": mlp(ROWS, 96, 384),
    "the widest rows": mlp(f"3,{ROWS // 3}", 128, 384, "RMSNormalization(x, g)"),
    "ragged panels": mlp(ROWS, 48, 160, "Identity(x)"),
    "convolutions": parse(
        "float[2,64,93,92] x",
        "h = Conv(x, v, b) a = Relu(h) c = Conv(a, w) y = Tanh(c)",
        weights="float[128,64,1,1] v, float[128] b, float[24,128,1,1] w",
    ),
}


def kinds(model, **options):
    found = partitions(model, **{"precision": "fp16"} | options)
    return [entry["kind"] for entry in found if entry["ops"] != ["copy"]]


@needs_hopper
@pytest.mark.parametrize("name", MODELS)
def test_every_tiling_is_right(device, name):
    def kernels_of(group):
        few = dataclasses.replace(H100, multiprocessors=7)
        return [generate(group, t, x) for x in (H100, few) for t in tilings(group, x)[:4]]

    precision = "bf16" if name == "convolutions" else "fp16"
    assert kinds(MODELS[name], precision=precision) == ["mlp"]
    check_each(MODELS[name], device, kernels_of, precision, kinds=["mlp"])


@pytest.mark.parametrize(
    ("model", "options", "why"),
    [
        (mlp(4000, 96, 384), {}, "its rows are too few"),
        (mlp(ROWS, 256, 1024), {}, "a partition of its own"),
        (mlp(ROWS, 128, 512), {}, "its weights do not fit"),
        (mlp(ROWS, 96, 384, outputs="y z", more="z = Softmax(a)"), {}, "read by 2 partitions"),
        (MODELS["a layer norm"], {"prefer": "cudnn"}, "cuDNN is preferred"),
        (MODELS["a layer norm"], {"precision": "tf32"}, "a partition of its own"),
    ],
    ids=["few rows", "wide rows", "large weights", "hidden rows read elsewhere", "cuDNN", "TF32"],
)
def test_products_stay_apart_where_that_is_quicker(model, options, why):
    found = partitions(model, **{"precision": "fp16"} | options)
    first, _ = (entry for entry in found if entry["kind"] == "matmul")
    assert why in first["reason"]


def test_a_norm_that_others_read_stays_apart():
    model = mlp(ROWS, 96, 384, outputs="y z", more="z = Softmax(n)")
    assert {*kinds(model)} == {"layernorm", "mlp", "softmax"}


def test_it_serves_a_prepared_range(placement):
    model, random = mlp("rows", 32, 128), np.random.default_rng(0)
    with Session(model, precision="fp16", **placement) as session:
        session.prepare({"x": ((20_000, 21_000), 32)})
        for rows in (20_000, 20_333, 21_000):
            inputs = {"x": random.standard_normal((rows, 32), np.float32)}
            expected = onnxruntime_session(model).run(None, inputs)
            assert_close([*session.run(inputs).values()], expected, TOLERANCES["fp16"])
        is_fused = "mlp" in [step.partition.kind for step in inspection.steps(session)]
        assert is_fused == (offline.card.has_wgmma and placement["prefer"] == "fastest")
        if placement["device"] == "cpu":
            assert offline.compile_kernels(session, is_prepared=True)
