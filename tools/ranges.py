"""Times prepared ranges against exact shapes, and padded batches against full ones, in fp16.

A range is the top eighth of each open size, and is timed at both its ends. The row "padding" is
BERT-base at 32x512. Rows compile side by side, and then take turns at the GPU. Every output is
checked against PyTorch in float32.
"""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
import zoo
from clock import median_seconds
from torch import Tensor, nn

import onnx2cudnn

LARGEST_ERROR = 2e-2
# Each row's batch, and the least of each axis that is open.
ROWS = {
    "yolo": (16, {2: 576, 3: 576}),
    "wav2vec": (4, {1: 140_000}),
    "llama": (1, {1: 1792}),
    "bert512": (16, {0: 14, 1: 448}),
    "convnext_tiny": (64, {0: 56}),
    "vit": (32, {0: 28}),
    "resnet50": (64, {0: 56}),
}


class Request(NamedTuple):
    title: str
    inputs: dict[str, Tensor]
    expected: Tensor


class Setting(NamedTuple):
    """A session, what it is prepared for, and what it is timed on."""

    title: str
    open: Callable[..., onnx2cudnn.Session]
    shapes: dict[str, Any]
    requests: list[Request]


class _Pooled(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        weights = attention_mask[..., None].float()
        return (self.encoder(input_ids, attention_mask) * weights).sum(1) / weights.sum(1)


def _exported(specimen: zoo.Specimen, path: Path, prefer: str, **options: str) -> Any:
    specimen.export(path, batch=2)
    options |= {"device": "cuda", "precision": "fp16", "prefer": prefer}
    return functools.partial(onnx2cudnn.Session, path, **options)


def _shapes(request: Request) -> dict[str, Any]:
    return {name: tuple(x.shape) for name, x in request.inputs.items()}


def in_a_range(name: str, folder: Path, prefer: str) -> Iterator[Setting]:
    specimen, (batch, least) = zoo.load(name, trained=False), ROWS[name]
    top = {key: x.cuda() for key, x in specimen.inputs(batch).items()}
    corner = tuple(slice(least.get(axis)) for axis in range(max(least) + 1))
    bottom = {key: x[corner].contiguous() for key, x in top.items()}
    axes = {key: {axis: f"axis{axis}" for axis in least if axis} for key in top}
    open = _exported(dataclasses.replace(specimen, open_axes=axes), folder / "model.onnx", prefer)
    module = specimen.module.cuda()
    ends = [Request(end, x, module(*x.values())) for end, x in (("top", top), ("bottom", bottom))]
    yield from (Setting("exact", open, _shapes(end), [end]) for end in ends)
    ranges = {
        key: [(least.get(axis, size), size) for axis, size in enumerate(x.shape)]
        for key, x in top.items()
    }
    yield Setting("range", open, ranges, ends)


def with_padding(folder: Path, prefer: str) -> Iterator[Setting]:
    specimen = zoo.load("bert512", trained=False)
    pooled = dataclasses.replace(specimen, module=_Pooled(specimen.module).eval())
    skipping = _exported(specimen, folder / "tokens.onnx", prefer, padding="skip")
    pooling = _exported(pooled, folder / "pooled.onnx", prefer)
    ids, module = specimen.inputs(32)["input_ids"].cuda(), specimen.module.cuda()
    # The quantiles of a log-normal law, which fill 21% of the batch.
    lengths = torch.exp(0.7 * torch.special.ndtri(torch.linspace(1 / 64, 63 / 64, 32)))
    lengths = (lengths * 0.21 * 512 / lengths.mean()).round()[torch.randperm(32), None]
    tokens, means = [], []
    for title, mask in (
        ("full", ids**0),
        ("21% full", (torch.arange(512) < lengths).long().cuda()),
    ):
        inputs = {"input_ids": ids, "attention_mask": mask}
        tokens.append(Request(title, inputs, module(ids, mask) * mask[..., None]))
        means.append(Request(title, inputs, pooled.module(ids, mask)))
    yield Setting(
        "exact", functools.partial(skipping, padding="exact"), _shapes(tokens[0]), tokens[:1]
    )
    yield Setting("skip", skipping, _shapes(tokens[0]), tokens)
    yield Setting("pooled", pooling, _shapes(means[0]), means)


class _Built(Exception):
    pass


def _compile(setting: Setting) -> None:
    """Fills the compilers' caches. It stops short of timing, which needs a quiet GPU."""

    def stop(done: int, total: int) -> None:
        if done == total:
            raise _Built

    with suppress(_Built), setting.open(progress=stop) as session:
        session.prepare(setting.shapes)


def _timed(setting: Setting, profile: bool) -> Iterator[tuple[tuple[str, str], float]]:
    with setting.open() as session:
        session.prepare(setting.shapes)
        for request in setting.requests:
            title, inputs, expected = request
            run = functools.partial(session.run, inputs)
            milliseconds = median_seconds(run, duration=0.1) * 1e3
            error = (torch.from_dlpack(run()["output"]) - expected).norm() / expected.norm()
            if not error <= LARGEST_ERROR:
                raise ValueError(f"{setting.title}, {title}: its output is off by {error:.1e}")
            if profile and title == "top":
                click.echo(f"  {setting.title}: {_profile(session, request)}")
            yield (setting.title, title), milliseconds


def _profile(session: onnx2cudnn.Session, request: Request) -> str:
    totals: Counter[str] = Counter()
    for step in session.report(inputs=request.inputs, profile=True).to_dict()["partitions"]:
        totals[step["kind"]] += step["seconds"] * 1e3
    return ", ".join(f"{kind} {ms:.3f}" for kind, ms in totals.most_common())


@torch.no_grad()
def measure(row: str, prefer: str, profile: bool, compiled: Any, turn: Any) -> list[float]:
    """Gives the range's time over the exact shape's, at each end."""
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as folder:
        try:
            make = with_padding if row == "padding" else functools.partial(in_a_range, row)
            settings = [*make(Path(folder), prefer)]
            for setting in settings:
                _compile(setting)
        finally:
            compiled.wait()
        with turn:
            times = dict(x for each in settings for x in _timed(each, profile))
            cells = (f"{', '.join(titles)} {ms:.3f}" for titles, ms in times.items())
            click.echo(f"{row:14}{' | '.join(cells)}")
    return [ms / times["exact", end] for (title, end), ms in times.items() if title == "range"]


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice([*ROWS, "padding"]))
@click.option("--prefer", default="fastest")
@click.option(
    "--profile", is_flag=True, help="Also show where the time goes, by kind of partition."
)
def main(rows: tuple[str, ...], prefer: str, profile: bool) -> None:
    rows, context = rows or ("padding", *ROWS), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(rows), context) as pool:
        shared = manager.Barrier(len(rows)), manager.Lock()
        futures = [pool.submit(measure, row, prefer, profile, *shared) for row in rows]
        ratios = [ratio for future in futures for ratio in future.result()]
    if ratios:
        mean = statistics.geometric_mean(ratios)
        click.echo(f"range over exact: geometric mean {mean:.2f}, at most {max(ratios):.2f}")


if __name__ == "__main__":
    main()
