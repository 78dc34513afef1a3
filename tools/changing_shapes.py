"""Measures what new input shapes cost, on MiniLM and DistilGPT-2 in fp16, with NumPy in and out.

ONNX Runtime runs the same requests in float32, on its CUDA provider where it has one. Every result
is compared with its result.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import onnxruntime
from cuda.bindings import driver

import onnx2cudnn

Arrays = dict[str, np.ndarray]
LARGEST_ERROR = 1e-2


def timed(
    run: Callable[[Arrays], list[np.ndarray]], inputs: Arrays, times: list[float]
) -> list[np.ndarray]:
    start = time.perf_counter()
    outputs = run(inputs)
    times.append((time.perf_counter() - start) * 1e3)
    return outputs


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def spread(times: list[float]) -> str:
    return "median {:.2f} ms, p90 {:.2f}, most {:.0f}".format(*np.percentile(times, [50, 90, 100]))


class Race:
    """With `logits`, results are compared about their mean, which softmax ignores.

    GPT-2's logits share an offset of up to -100, whose rounding error remains where it is near 0.
    """

    def __init__(self, path: Path, logits: bool = False) -> None:
        self.logits, self.worst_raw = logits, 0.0
        onnxruntime.set_default_logger_severity(3)
        self.session = onnx2cudnn.Session(path, device="cuda", precision="fp16")
        providers = [("CUDAExecutionProvider", {"use_tf32": 0})]
        on_gpu = providers[0][0] in onnxruntime.get_available_providers()
        self.peer = onnxruntime.InferenceSession(path, providers=providers if on_gpu else None)
        self.ours: list[float] = []
        self.theirs: list[float] = []
        self.worst = 0.0

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        got = timed(lambda x: list(self.session.run(x).values()), inputs, self.ours)
        expected = timed(lambda x: self.peer.run(None, x), inputs, self.theirs)
        pair = got[0], expected[0]
        self.worst_raw = max(self.worst_raw, relative_error(*pair))
        error = relative_error(*(y - y.mean(-1, keepdims=True) if self.logits else y for y in pair))
        if not error <= LARGEST_ERROR:
            raise click.ClickException(f"a result is off by {error:.1e}")
        self.worst = max(self.worst, error)
        return got

    def show(self, title: str, which: list[int] | range) -> None:
        ours, theirs = (spread([times[i] for i in which]) for times in (self.ours, self.theirs))
        click.echo(f"{title}: {ours} | {self.peer.get_providers()[0]}: {theirs}")


def encode(path: Path, requests: int) -> None:
    race, random = Race(path), np.random.default_rng(0)
    first_seen: dict[tuple[int, int], int] = {}
    for request in range(requests):
        batch, length = int(random.integers(1, 33)), int(random.integers(4, 257))
        mask = (np.arange(length) < random.integers(1, length + 1, (batch, 1))).astype(np.int64)
        ids = random.integers(1000, 20000, mask.shape)
        race.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": mask * 0})
        first_seen.setdefault((batch, length), request)
        if (request + 1) % (requests // 4) == 0:
            _, free, total = driver.cuMemGetInfo()
            click.echo(
                f"  after {request + 1} requests both runtimes hold {(total - free) / 1e6:.0f} MB"
            )
    race.show("MiniLM, a new shape after the first ten", list(first_seen.values())[10:])
    click.echo(f"  largest relative error {race.worst:.1e}")


def decode(path: Path, tokens: int) -> None:
    race = Race(path, logits=True)
    for round_, title in enumerate(("first", "second")):
        ids, past = (
            np.int64([[464, 3290, 3332, 319, 262]]),
            [np.zeros((1, 12, 0, 64), np.float32)] * 12,
        )
        for _ in range(tokens + 1):
            seen, total = past[0].shape[2], past[0].shape[2] + ids.shape[1]
            values = ids, np.ones((1, total), np.int64), np.arange(seen, total)[None], *past
            logits, *past = race.run(
                {x.name: value for x, value in zip(race.session.inputs, values, strict=True)}
            )
            ids = logits[:, -1:].argmax(-1)
        start = round_ * (tokens + 1) + 1
        race.show(f"DistilGPT-2, a token the {title} time", range(start, start + tokens))
    click.echo(f"  largest relative error {race.worst:.1e}, or {race.worst_raw:.1e} with the mean")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--requests", default=1000, show_default=True)
@click.option("--tokens", default=100, show_default=True)
def main(folder: Path, requests: int, tokens: int) -> None:
    if requests:
        encode(folder / "minilm.onnx", requests)
    if tokens:
        decode(folder / "distilgpt2.onnx", tokens)


if __name__ == "__main__":
    main()
