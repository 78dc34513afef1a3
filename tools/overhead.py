"""Measures Python's share of a run with device inputs.

The model is one small kernel. A run is timed by the host's clock, and so is the least that the same
work can take: launching the run's own CUDA graph and waiting for it. Python's share is the gap
between the medians. A run on a stream does not wait, so its figure is the whole call.

Also times NumPy in and out for a large array, through a model that only negates it.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
import torch
from clock import median_seconds
from cuda.bindings import driver

import onnx2cudnn
from onnx2cudnn._api.internals import context_of


def median_us(run: Callable[[], object], between: Callable[[], object] = int) -> float:
    return median_seconds(run, between=between) * 1e6


def open_model(shape: str, body: str) -> onnx2cudnn.Session:
    header = '<ir_version: 10, opset_import: ["": 21]>'
    text = f"{header} g (float[{shape}] x) => (float[?,?] y) {{ {body} }}"
    return onnx2cudnn.Session(onnx.parser.parse_model(text), device="cuda")


def small_runs(session: onnx2cudnn.Session) -> None:
    x, side = torch.randn(8, 32, device="cuda"), torch.cuda.Stream()
    feeds = {"PyTorch": {"x": x}, "DeviceArray": {"x": session.run({"x": x})["y"]}}
    whole = {kind: median_us(lambda fed=fed: session.run(fed)) for kind, fed in feeds.items()}

    context = context_of(session)
    (variant,) = context.engine.variants
    *_, in_place = context.binding(variant).graphs_in_place.values()
    graph, stream = in_place.handle, context.device.stream.handle
    with context.device:
        bare = median_us(
            lambda: (driver.cuGraphLaunch(graph, stream), driver.cuStreamSynchronize(stream))
        )
    print(f"graph launch and wait   {bare:6.1f} us")
    for kind, microseconds in whole.items():
        share = microseconds - bare
        print(f"{kind + ' input':23} {microseconds:6.1f} us, of which Python {share:.1f}")

    with torch.cuda.stream(side):
        queued = median_us(lambda: session.run({"x": x}, stream=side), between=side.synchronize)
    print(f"PyTorch, on a stream    {queued:6.1f} us")
    taken = median_us(lambda: torch.from_dlpack(session.run({"x": x})["y"]))
    print(f"PyTorch in and out      {taken:6.1f} us")
    host = {"x": x.cpu().numpy()}
    print(f"NumPy in and out        {median_us(lambda: session.run(host)):6.1f} us")


def large_runs() -> None:
    x = np.random.default_rng(0).standard_normal((64, 3 * 224 * 224), np.float32)
    for title, body in (
        ("in", "a = Constant<value_ints=[1]>() y = ReduceMax(x, a)"),
        ("in and out", "y = Neg(x)"),
    ):
        with open_model("64,150528", body) as session:
            microseconds = median_us(lambda: session.run({"x": x}))
        print(f"{f'{x.nbytes / 1e6:.1f} MB {title}':23} {microseconds:6.0f} us")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    with open_model("8,32", "y = Neg(x)") as small:
        small_runs(small)
    large_runs()
