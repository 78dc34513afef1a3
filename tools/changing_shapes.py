"""Measures what new input shapes cost, on MiniLM and DistilGPT-2 in fp16, with NumPy in and out.

ONNX Runtime runs the same requests in float32, on its CUDA provider where it has one. Every result
is compared with its result.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np
import onnxruntime
from cuda.bindings import driver

import onnx2cudnn

Arrays = list[np.ndarray]
Run = Callable[[Arrays], Arrays]
LARGEST_ERROR = 1e-2
PROMPT, VOCABULARY = (464, 3290, 3332, 319, 262), 50257


def timed(run: Run, inputs: Arrays, times: list[float]) -> Arrays:
    start = time.perf_counter()
    outputs = run(inputs)
    times.append((time.perf_counter() - start) * 1e3)
    return outputs


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def spread(times: Sequence[float]) -> str:
    figures = np.mean(times), *np.percentile(times, [50, 90, 100])
    return "mean {:.2f} ms, median {:.2f}, p90 {:.2f}, most {:.1f}".format(*figures)


def check(got: np.ndarray, expected: np.ndarray) -> float:
    if not (error := relative_error(got, expected)) <= LARGEST_ERROR:
        raise click.ClickException(f"a result is off by {error:.1e}")
    return error


@contextmanager
def runners(path: Path) -> Iterator[tuple[Run, Run]]:
    """Ours and ONNX Runtime's. Each takes the inputs in the model's order."""
    gc.collect()  # what the last model left is no part of this one's time
    onnxruntime.set_default_logger_severity(3)
    providers = [("CUDAExecutionProvider", {"use_tf32": 0})]
    on_gpu = providers[0][0] in onnxruntime.get_available_providers()
    peer = onnxruntime.InferenceSession(path, providers=providers if on_gpu else None)
    click.echo(f"{path.name}: onnx2cudnn | {peer.get_providers()[0]}")
    with onnx2cudnn.Session(path, device="cuda", precision="fp16") as session:
        names = [x.name for x in session.inputs]
        yield (
            lambda arrays: [*session.run(dict(zip(names, arrays, strict=True))).values()],
            lambda arrays: peer.run(None, dict(zip(names, arrays, strict=True))),
        )


def encode(path: Path, requests: int) -> None:
    random, worst = np.random.default_rng(0), 0.0
    first_seen: dict[tuple[int, int], list[float]] = {}
    with runners(path) as both:
        for request in range(1, requests + 1):
            batch, length = int(random.integers(1, 33)), int(random.integers(4, 257))
            mask = (np.arange(length) < random.integers(1, length + 1, (batch, 1))).astype(np.int64)
            inputs, times = [random.integers(1000, 20000, mask.shape), mask, mask * 0], []
            worst = max(worst, check(*(timed(run, inputs, times)[0] for run in both)))
            first_seen.setdefault((batch, length), times)
            if request % (requests // 4) == 0:
                _, free, total = driver.cuMemGetInfo()
                click.echo(f"  after {request} requests both hold {(total - free) / 1e6:.0f} MB")
    later = zip(*[*first_seen.values()][10:], strict=True)
    click.echo(f"  a new shape after the first ten: {' | '.join(map(spread, later))}")
    click.echo(f"  largest relative error {worst:.1e}")


def generate(run: Run, count: int, tokens: list[int]) -> tuple[list[float], np.ndarray]:
    """The time and logits of each step after the prompt. `tokens` is followed, then extended."""
    times: list[float] = []
    logits = np.ones((count + 1, VOCABULARY), np.float32)
    past = [np.zeros((1, 12, 0, 64), np.float32)] * 12
    for step in range(count + 1):
        seen, total = past[0].shape[2], len(PROMPT) + step
        ids, mask = np.int64([tokens[seen:total]]), np.ones((1, total), np.int64)
        scores, *past = timed(run, [ids, mask, np.arange(seen, total)[None], *past], times)
        logits[step] = scores[0, -1]
        if len(tokens) == total:
            tokens.append(int(logits[step].argmax()))
    return times[1:], logits


def decode(path: Path, count: int) -> None:
    """Logits are compared about their mean, which softmax ignores.

    GPT-2's share an offset of up to -100, whose rounding error remains where it is near 0.
    """
    tokens, worst, worst_raw = [*PROMPT], 0.0, 0.0
    with runners(path) as both:
        for title in ("first", "second"):
            times, logits = zip(*(generate(run, count, tokens) for run in both), strict=True)
            click.echo(f"  a token the {title} time: {' | '.join(map(spread, times))}")
            worst = max(worst, *map(check, *(y - y.mean(-1, keepdims=True) for y in logits)))
            worst_raw = max(worst_raw, *map(relative_error, *logits))
    click.echo(f"  largest relative error {worst:.1e}, or {worst_raw:.1e} with the mean")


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
