"""Whole models: the classifiers that ship with `onnx`, and those that have been fetched."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx2cudnn import Session
from tests import offline
from tests.support import assert_close, onnxruntime_session, real_model

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
CLASSIFIERS = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512".split()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers_partition_with_no_host_step(name, precision):
    with Session(LIGHT / f"light_{name}.onnx", device="cpu", precision=precision) as session:
        backends = {step["backend"] for step in session.report().to_dict()["partitions"]}
        assert "cudnn" in backends
        assert "host" not in backends
        offline.ask_cudnn(session)
        assert offline.compile_kernels(session, [offline.HURRIED])


def test_resnet50_is_53_fused_convolutions_in_a_small_arena(device):
    with Session(
        LIGHT / "light_resnet50.onnx", device=device, precision="fp16", prefer="cudnn", tune="off"
    ) as session:
        report = session.report().to_dict()
    steps = report["partitions"]
    assert Counter(
        (step["backend"], " ".join(step["ops"])) for step in steps if step["kind"] == "conv"
    ) == {
        ("cudnn", "conv add relu"): 33,
        ("cudnn", "conv add add relu"): 16,
        ("cudnn", "conv add"): 4,
    }
    assert len(steps) <= 62
    assert 4 * report["memory"]["arena_bytes"] <= report["memory"]["unshared_bytes"]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
@pytest.mark.parametrize(
    "name",
    "resnet18 resnet50 mobilenet_v2 mobilenet_v3_large efficientnet_b0 densenet121 unet convnext_tiny vit".split(),
)
def test_image_models_match(device, name, precision, tolerance):
    path = real_model(f"{name}.onnx")
    inputs = {"input": np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)}
    with Session(path, device=device, precision=precision) as session:
        assert_close(
            list(session.run(inputs).values()),
            onnxruntime_session(path).run(None, inputs),
            tolerance,
        )
        if device == "cpu":
            offline.ask_cudnn(session)
