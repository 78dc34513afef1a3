import importlib.metadata
import json
import os
import subprocess
import sys

import pytest

from onnx2cudnn import DeviceError, Session
from onnx2cudnn._runtime.profile import count_bytes, count_flops
from tests import inspection
from tests.backends.kernels.test_quantised import product
from tests.support import DIGITS, ROOT, invoke, parse

ATTENTION = "float16[2,3,8,16] q, float16[2,3,8,16] k, float16[2,3,8,32] v"


@pytest.mark.parametrize(
    ("inputs", "body", "weights", "flops", "words"),
    [
        (
            "float[3,8,16] x",
            "y = MatMul(x, w)",
            "float[16,32] w",
            2 * 24 * 16 * 32,
            384 + 512 + 768,
        ),
        (
            "float[1,16,5,5] x",
            "y = Conv<group=2>(x, w)",
            "float[8,8,3,3] w",
            2 * 72 * 72,
            400 + 576 + 72,
        ),
        (
            "float[1,8,4,4] x",
            "y = ConvTranspose<strides=[2,2]>(x, w)",
            "float[8,16,2,2] w",
            2 * 128 * 64,
            128 + 512 + 1024,
        ),
        (ATTENTION, "y = Attention(q, k, v)", "", 2 * 6 * 64 * 48, 768 + 1536),
        (ATTENTION, "y = Attention<is_causal=1>(q, k, v)", "", 2 * 6 * 36 * 48, 768 + 1536),
        ("int32[2] i", "y = Gather(w, i)", "float[1000,8] w", 0, 2 + 16 + 16),
        ("float[4,8] x, float[8] b", "y = Add(x, b)", "", 0, 32 + 8 + 32),
    ],
)
def test_the_work_of_a_partition(inputs, body, weights, flops, words):
    session = Session(parse(inputs, body, weights=weights, opset=23), device="cpu")
    session.report()
    partitions = [step.partition for step in inspection.steps(session)]
    (main,) = [p for p in partitions if p.anchor] or partitions
    assert (count_flops(main), count_bytes(main)) == (flops, 4 * words)


def test_profiling_needs_a_gpu():
    with pytest.raises(DeviceError, match="profiling needs a GPU"):
        Session(DIGITS, device="cpu").report(profile=True)


@pytest.mark.gpu
def test_an_8_bit_product_is_profiled():
    with Session(product((512, 256), (256, 256))[0], device="cuda", tune="off") as session:
        entries = session.report(profile=True).to_dict()["partitions"]
    (entry,) = (each for each in entries if each["kind"] == "matmul")
    assert entry["flops"] == 2 * 512 * 256 * 256 and entry["floor_seconds"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_bench_profiles_every_partition(precision):
    arguments = "bench", DIGITS, "--profile", "--runs", 2, "--tune", "off", "--precision", precision
    profile = json.loads(invoke(*arguments, "--json").stdout)["profile"]
    for entry in profile["partitions"]:
        assert entry["seconds"] >= 0 and entry["floor_seconds"] > 0 and entry["bytes"] > 0
        assert (entry["flops"] > 0) == (entry["kind"] in ("conv", "matmul"))
    assert profile["seconds"] == sum(entry["seconds"] for entry in profile["partitions"]) > 0
    assert invoke(*arguments).stdout.splitlines()[-2].startswith("total")


@pytest.mark.gpu
@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
def test_the_total_counts_what_a_run_spends_outside_its_partitions(prefer):
    with Session(DIGITS, device="cuda", tune="off", prefer=prefer) as session:
        assert "seconds" not in session.report().to_dict()
        report = session.report(profile=True).to_dict()
    inside = sum(entry["seconds"] for entry in report["partitions"])
    assert report["seconds"] == inside + report["overhead_seconds"] >= inside > 0
    assert report["summary"][-1].startswith("A run takes")


@pytest.mark.gpu
def test_segments_and_indices_are_profiled_on_real_data():
    body = "g = Gather(table, i) e = Exp(g) n = NonZero(e) y = Neg(n)"
    with Session(parse("int64[64] i", body, weights="float[3,4] table"), device="cuda") as session:
        partitions = session.report(profile=True).to_dict()["partitions"]
        assert all(("seconds" in entry) == (entry["backend"] != "host") for entry in partitions)
        assert session.run({"i": [2] * 64})["y"].shape == (2, 256)


def test_nvtx_ranges_change_no_result(device):
    command = [
        sys.executable,
        "-m",
        "onnx2cudnn",
        "run",
        DIGITS,
        "-i",
        "models/digit.npy",
        "--device",
        device,
    ]
    environment = os.environ | {"ONNX2CUDNN_NVTX": "1"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    if any(importlib.metadata.distributions(name="nvidia-nvtx")) or not done.returncode:
        assert "top 5 at [8," in done.stdout
    else:
        assert "pip install 'nvidia-nvtx" in done.stderr
