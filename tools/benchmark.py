"""Races onnx2cudnn against PyTorch and ONNX Runtime, in fp16, on one GPU.

Inputs are random and on the device. Each runner's output is checked against PyTorch in float32,
then timed by the host's clock around a synchronised run. The figure is the median.
"""

from __future__ import annotations

import copy
import gc
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import torch._inductor.config
import zoo

import onnx2cudnn

SUITE = (
    "resnet50:1 resnet50:64 mobilenet_v2:1 mobilenet_v2:64 efficientnet_b0:64 convnext_tiny:64 "
    "bert:1 bert:32 vit:1 vit:32"
).split()
LARGEST_ERROR = 2e-2
# Runs once and waits for the GPU; then gives the output.
Runner = tuple[Callable[[], object], Callable[[], torch.Tensor]]


def median_ms(run: Callable[[], object], seconds: float = 0.4) -> float:
    for _ in range(10):
        run()
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 30 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def synchronised(launch: Callable[[], object]) -> Callable[[], None]:
    stream = torch.cuda.current_stream()

    def run() -> None:
        launch()
        stream.synchronize()

    return run


def halved(x: torch.Tensor) -> torch.Tensor:
    x = x.half() if x.is_floating_point() else x
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def replayed(module: Callable[..., torch.Tensor], inputs: list[torch.Tensor]) -> Runner:
    for _ in range(3):
        module(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = module(*inputs)
    return synchronised(graph.replay), lambda: output


def onnxruntime_model(name: str, path: Path) -> bytes | None:
    """In fp16, after the transformer optimiser where that applies. None with no CUDA provider."""
    try:
        import onnxruntime as ort
    except ImportError:
        return None
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        return None
    import onnx
    from onnxruntime.transformers import float16, optimizer

    transformer = name in ("bert", "vit")
    model = (
        optimizer.optimize_model(str(path), name, opt_level=0).model
        if transformer
        else onnx.load(path)
    )
    return float16.convert_float_to_float16(model).SerializeToString()


def onnxruntime_runners(
    name: str, content: bytes, inputs: dict[str, torch.Tensor], like: torch.Tensor
) -> Iterator[tuple[str, Runner]]:
    """With IO binding and a CUDA graph, and for convolutions both with and without NHWC."""
    import onnxruntime as ort

    ort.set_default_logger_severity(3)
    fed = {key: x.half() if x.is_floating_point() else x for key, x in inputs.items()}
    for nhwc in (False,) if name in ("bert", "vit", "lstm") else (False, True):
        options = {"enable_cuda_graph": int(name != "lstm"), "prefer_nhwc": int(nhwc)}
        session = ort.InferenceSession(content, providers=[("CUDAExecutionProvider", options)])
        binding, output = (
            session.io_binding(),
            torch.empty_like(like, dtype=torch.half, memory_format=torch.contiguous_format),
        )
        for key, x in (*fed.items(), ("output", output)):
            bind = binding.bind_output if x is output else binding.bind_input
            dtype = np.float16 if x.is_floating_point() else np.int64
            bind(key, "cuda", 0, dtype, tuple(x.shape), x.data_ptr())
        torch.cuda.synchronize()
        yield (
            "onnxruntime",
            (lambda s=session, b=binding: s.run_with_iobinding(b), lambda y=output: y),
        )


@torch.no_grad()
def measure(row: str, settings: dict[str, Any], prepared: Any, turn: Any) -> dict[str, Any]:
    name, batch = row.split(":")
    torch.set_num_threads(2)
    torch.backends.cudnn.benchmark = True
    torch._inductor.config.freezing = True
    with tempfile.TemporaryDirectory() as scratch:
        try:
            specimen, path = zoo.load(name, trained=False), Path(scratch) / "model.onnx"
            specimen.export(path)
            try:
                peer_model = onnxruntime_model(name, path)
            except Exception as error:
                peer_model = None
                click.echo(f"{row}: ONNX Runtime could not convert it: {error!r:.400}", err=True)
            inputs = {key: x.cuda() for key, x in specimen.inputs(int(batch)).items()}
            half_inputs = [*map(halved, inputs.values())]
            expected = specimen.module.cuda()(*inputs.values())
            module = copy.deepcopy(specimen.module).half().to(memory_format=torch.channels_last)
            compiled = torch.compile(module, mode=settings["compile_mode"])
            # PyTorch keeps its choice of cuDNN engines by thread. This thread shares the GPU with
            # other rows, so the engines are chosen again below, when the GPU is quiet.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(torch.no_grad()(compiled), *half_inputs).result()
            torch.cuda.synchronize()
        finally:
            prepared.wait()

        def runners() -> Iterator[tuple[str, Runner]]:
            with onnx2cudnn.Session(
                path, device="cuda", precision="fp16", tune=settings["tune"]
            ) as session:
                yield (
                    "onnx2cudnn",
                    (
                        lambda: session.run(inputs),
                        lambda: torch.from_dlpack(session.run(inputs)["output"]),
                    ),
                )
            yield "compile + graph", replayed(compiled, half_inputs)
            yield (
                "eager",
                (synchronised(lambda: module(*half_inputs)), lambda: module(*half_inputs)),
            )
            if peer_model:
                yield from onnxruntime_runners(name, peer_model, inputs, expected)

        times: dict[str, float] = {}
        errors: dict[str, float] = {}
        with turn:
            gc.collect()  # a collection over the compiler's objects would take longer than a run
            gc.freeze()
            try:
                for title, (run, output) in runners():
                    run()
                    errors[title] = ((output().float() - expected).norm() / expected.norm()).item()
                    if errors[title] <= LARGEST_ERROR:
                        times[title] = min(median_ms(run), times.get(title, float("inf")))
            except Exception as error:  # the runners before it still count
                click.echo(f"{row} stopped after {list(errors)}: {error!r:.400}", err=True)
    return {"row": row, "ms": times, "errors": errors, "gpu": torch.cuda.get_device_name()}


@click.command()
@click.argument("rows", nargs=-1)
@click.option(
    "--tune", type=click.Choice(["off", "quick", "full"]), default="quick", show_default=True
)
@click.option(
    "--compile-mode",
    default="default",
    show_default=True,
    help="Such as max-autotune-no-cudagraphs.",
)
@click.option("--json", "json_path", type=Path, help="Also write the results here.")
def main(rows: tuple[str, ...], json_path: Path | None, **settings: Any) -> None:
    """Measures ROWS, such as resnet50:64. They compile side by side, and are timed in turn."""
    rows = rows or tuple(SUITE)
    context, results = multiprocessing.get_context("spawn"), []
    with context.Manager() as manager, ProcessPoolExecutor(len(rows), context) as pool:
        shared = manager.Barrier(len(rows)), manager.Lock()
        futures = [pool.submit(measure, row, settings, *shared) for row in rows]
        for row, future in zip(rows, futures, strict=True):
            if error := future.exception():
                click.echo(f"{row} failed: {error!r}", err=True)
                continue
            results.append(result := future.result())
            times = result["ms"]
            cells = [
                f"{title} {times[title]:.3f} ms"
                if title in times
                else f"{title} WRONG ({error:.1e})"
                for title, error in result["errors"].items()
            ]
            peers = [ms for title, ms in times.items() if title != "onnx2cudnn"]
            if peers and "onnx2cudnn" in times:
                result["speedup"] = min(peers) / times["onnx2cudnn"]
                cells.append(f"{result['speedup']:.2f}x the best peer")
            click.echo(f"{row:20}" + " | ".join(cells))
    if json_path:
        json_path.write_text(json.dumps(results, indent=1))
    if len(speedups := [r["speedup"] for r in results if "speedup" in r]) < len(rows):
        raise click.ClickException("some rows failed")
    click.echo(f"geometric mean {statistics.geometric_mean(speedups):.2f}x on {results[0]['gpu']}")


if __name__ == "__main__":
    main()
