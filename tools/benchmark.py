"""Races onnx2cudnn against PyTorch and ONNX Runtime on one GPU.

Weights and inputs are random. Each runner's output is checked against PyTorch in float32, then
timed by the host's clock around a synchronised run. The figure is the median. ROWS, such as
resnet50:64 or bert:1:tf32, compile side by side, and then take turns at the GPU.
"""

from __future__ import annotations

import functools
import gc
import json
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import peers
import torch
import torch._inductor.config
import zoo
from clock import median_seconds
from peers import Runner

import onnx2cudnn

SUITE = (
    "resnet50:1 resnet50:64 mobilenet_v2:1 mobilenet_v2:64 efficientnet_b0:64 convnext_tiny:64 "
    "bert:1 bert:32 vit:1 vit:32 "
    "unet3d:1 vae:1 sdunet:2 llama:1 wav2vec:4 bert512:16 yolo:16 densenet121:32 "
    "sam:1 deberta:16 dlrm:4096 dit:8 modernbert:16 depth:1 deformable:2 "
    "resnet50:1:tf32 resnet50:64:tf32 bert:1:tf32 bert:32:tf32 vit:1:tf32 vit:32:tf32"
).split()
OURS, ON_CUDNN = "onnx2cudnn", "onnx2cudnn on cuDNN"
LARGEST_ERROR = 2e-2
Entrant = tuple[str, Callable[[], AbstractContextManager[Runner]]]


def free_megabytes() -> float:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] / 1e6


class _Built(Exception):
    pass


def build_candidates(path: Path, inputs: dict[str, Any], **options: Any) -> None:
    """Fills the compilers' caches. It stops short of timing, which needs a quiet GPU."""

    def stop(done: int, total: int) -> None:
        if done == total:
            raise _Built

    with suppress(_Built), onnx2cudnn.Session(path, progress=stop, **options) as session:
        session.run(inputs)


class Row:
    """Making one does all the compiling that can share the GPU."""

    def __init__(self, row: str, folder: Path, settings: dict[str, Any]) -> None:
        self.name, batch, precision = (*row.split(":"), "fp16")[:3]
        specimen, self.path = zoo.load(self.name, trained=False), folder / "model.onnx"
        specimen.export(self.path, batch=min(int(batch), 2))
        self.inputs = {key: x.cuda() for key, x in specimen.inputs(int(batch)).items()}
        self.expected = specimen.module.cuda()(*self.inputs.values())
        self.options: dict[str, Any] = {"device": "cuda"}
        self.profile: dict[str, dict[str, float]] = {}  # by the kind of partition
        self.weight_megabytes = 0.0
        is_usual = not settings["defaults"] and settings["compile_mode"] == "default"
        self._is_main_race = is_usual and precision == "fp16"
        self.entrants: list[Entrant] = [(OURS, self._ours)]
        if settings["defaults"]:
            self.inputs = {key: x.cpu().numpy() for key, x in self.inputs.items()}
            peer = functools.partial(peers.onnxruntime_default, self.path, self.inputs)
            if peers.has_onnxruntime():
                self.entrants.append(("onnxruntime", peer))
        else:
            self.options |= {"precision": precision, "tune": settings["tune"]}
            dtype = {"fp16": torch.half, "tf32": torch.float}[precision]
            self._enter_pytorch(specimen.module, settings["compile_mode"], dtype)
            if self._is_main_race and peers.has_onnxruntime():
                self._enter_onnxruntime()
        if self._is_main_race:
            self.entrants.append((ON_CUDNN, functools.partial(self._ours, "cudnn")))
            build_candidates(self.path, self.inputs, prefer="cudnn", **self.options)
        build_candidates(self.path, self.inputs, **self.options)
        torch.cuda.synchronize()

    def _enter_pytorch(self, module: torch.nn.Module, mode: str, dtype: torch.dtype) -> None:
        torch.set_float32_matmul_precision("high")  # TF32, now that the reference is computed
        inputs = [peers.converted(x, dtype) for x in self.inputs.values()]
        module = peers.for_pytorch(self.name, module, dtype)
        self.weight_megabytes = sum(x.nbytes for x in module.parameters()) / 1e6
        peers.compile_in_workers()
        compiled = torch.compile(module, mode=mode, dynamic=False)
        # PyTorch keeps its choice of cuDNN engines by thread. This thread shares the GPU with
        # other rows, so the engines are chosen again later, when the GPU is quiet.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(torch.no_grad()(compiled), *inputs).result()
        self.entrants.append(("torch.compile", lambda: peers.pytorch_graph(compiled, inputs)))
        if self.name == "lstm":
            self.entrants.append(("torch", lambda: peers.pytorch_eager(module, inputs)))

    def _enter_onnxruntime(self) -> None:
        shape = self.expected.shape
        content = peers.for_onnxruntime(self.name, self.path, batch=shape[0])
        for settings in peers.onnxruntime_settings(self.name):
            peer = functools.partial(peers.onnxruntime_bound, content, settings, self.inputs, shape)
            self.entrants.append(("onnxruntime", peer))

    @contextmanager
    def _ours(self, prefer: str = "fastest") -> Iterator[Runner]:
        with onnx2cudnn.Session(self.path, prefer=prefer, **self.options) as session:
            run = functools.partial(session.run, self.inputs)
            yield Runner(run, lambda: run()["output"])
            if self._is_main_race and prefer == "fastest":
                shapes = {key: x.shape for key, x in self.inputs.items()}
                for step in session.report(shapes, profile=True).to_dict()["partitions"]:
                    kind = "depthwise" if "depthwise" in step["engine"] else step["kind"]
                    totals = self.profile.setdefault(kind, {"ms": 0, "floor_ms": 0})
                    totals["ms"] += step["seconds"] * 1e3
                    totals["floor_ms"] += step["floor_seconds"] * 1e3

    def race(self) -> dict[str, Any]:
        """A runner's memory is what the device gets back when it goes."""
        results: dict[str, dict[str, float]] = {}
        for title, start in self.entrants:
            try:
                result = self._measure(start)
            except Exception as error:  # the others still count
                click.echo(f"{self.name}: {title} failed: {error!r:.400}", err=True)
                continue
            weights = self.weight_megabytes if title.startswith("torch") else 0  # they stay
            result["megabytes"] = free_megabytes() - result.pop("free") + weights
            results[title] = min(result, results.get(title, result), key=lambda r: r["ms"])
        return {"runners": results, "profile": self.profile, "gpu": torch.cuda.get_device_name()}

    def _measure(self, start: Callable[[], AbstractContextManager[Runner]]) -> dict[str, float]:
        with start() as (run, output):
            run()
            got = torch.from_dlpack(output()).cuda().float()
            error = ((got - self.expected).norm() / self.expected.norm()).item()
            if not error <= LARGEST_ERROR:
                raise ValueError(f"its output is off by {error:.1e}")
            return {"error": error, "ms": median_seconds(run) * 1e3, "free": free_megabytes()}


@torch.no_grad()
def measure(name: str, settings: dict[str, Any], prepared: Any, turn: Any) -> dict[str, Any]:
    torch.set_num_threads(2)
    torch.backends.cudnn.benchmark = True
    torch._inductor.config.freezing = True
    peers.autotune_in_turns(turn)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            row = Row(name, Path(scratch), settings)
            gc.collect()  # a collection over the compiler's objects would take longer than a run
            gc.freeze()
        finally:
            if prepared.wait() == 0:
                click.echo("compiled; now timing", err=True)
        with turn:
            result = {"row": name, **row.race()}
            click.echo(summary(result))
            return result


def speedup(result: dict[str, Any], runner: str = OURS) -> float | None:
    """Over the best peer."""
    times = {title: each["ms"] for title, each in result["runners"].items()}
    theirs = [ms for title, ms in times.items() if title not in (OURS, ON_CUDNN)]
    return min(theirs) / times[runner] if runner in times and theirs else None


def summary(result: dict[str, Any]) -> str:
    cells = [
        f"{title} {runner['ms']:.3f} ms, {runner['megabytes']:.0f} MB"
        for title, runner in result["runners"].items()
    ]
    return f"{result['row']:20}{' | '.join(cells)} | {speedup(result) or 0:.2f}x"


@click.command(help=__doc__)
@click.argument("rows", nargs=-1)
@click.option(
    "--tune", type=click.Choice(["off", "quick", "full"]), default="quick", show_default=True
)
@click.option(
    "--compile-mode",
    default="default",
    help="Race torch.compile alone in another mode, such as max-autotune-no-cudagraphs.",
)
@click.option(
    "--defaults",
    is_flag=True,
    help="Race ONNX Runtime with default options and NumPy arrays, not fp16 device tensors.",
)
@click.option("--json", "json_path", type=Path, help="Also write the results here.")
def main(rows: tuple[str, ...], json_path: Path | None, **settings: Any) -> None:
    rows = rows or tuple(SUITE)
    context, results = multiprocessing.get_context("spawn"), []
    with context.Manager() as manager, ProcessPoolExecutor(len(rows), context) as pool:
        shared = manager.Barrier(len(rows)), manager.RLock()
        futures = [pool.submit(measure, row, settings, *shared) for row in rows]
        for row, future in zip(rows, futures, strict=True):
            if error := future.exception():
                click.echo(f"{row} failed: {error!r}", err=True)
            else:
                results.append(future.result())
    if json_path:
        json_path.write_text(json.dumps(results, indent=1) + "\n")
    if len([*filter(None, map(speedup, results))]) < len(rows):
        raise click.ClickException("some rows failed")
    for runner in (OURS, ON_CUDNN):
        speedups = [speedup(x, runner) for x in results if not x["row"].endswith("tf32")]
        if speedups and all(speedups):
            mean = statistics.geometric_mean(speedups)
            click.echo(f"{runner}: geometric mean {mean:.2f}x on {results[0]['gpu']}")


if __name__ == "__main__":
    main()
