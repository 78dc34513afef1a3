"""Measures a Batcher and `memory_limit` on the GPU, in fp16, with NumPy in and out.

python -m tools.serving batcher resnet50.onnx
python -m tools.serving memory minilm.onnx --megabytes 256
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np

import onnx2cudnn
from tests.support import onnxruntime_session
from tools.changing_shapes import (
    LARGEST_ERROR,
    Feeds,
    megabytes_in_use,
    relative_error,
    sentences,
    spread,
)
from tools.clock import median_seconds

DISTINCT_IMAGES, SECONDS, MAX_WAIT_MS, IN_FLIGHT = 32, 1.0, 1.0, 192
# The milliseconds that a request took, which image it had, and its result.
Served = tuple[float, int, np.ndarray]

model_argument = click.argument("model", type=click.Path(exists=True, path_type=Path))
prefer_option = click.option("--prefer", default="fastest")


@click.group(help=__doc__)
def main() -> None:
    pass


def from_threads(run: Callable[[Feeds], Feeds], requests: list[Feeds], count: int) -> list[Served]:
    """Each thread sends its next request when it has its answer."""
    end = time.perf_counter() + SECONDS

    def client(first: int) -> list[Served]:
        served = []
        for number in itertools.count(first):
            if (start := time.perf_counter()) > end:
                return served
            (result,) = run(requests[number % len(requests)]).values()
            served.append(((time.perf_counter() - start) * 1e3, number % len(requests), result))

    with ThreadPoolExecutor(count) as threads:
        return [*itertools.chain(*threads.map(client, range(count)))]


def pipelined(batcher: onnx2cudnn.Batcher, requests: list[Feeds], count: int) -> list[Served]:
    """Each thread goes on submitting, with a share of IN_FLIGHT requests unanswered."""
    end = time.perf_counter() + SECONDS

    def client(first: int) -> list[Served]:
        served, unanswered = [], deque()
        for number in itertools.count(first):
            if (now := time.perf_counter()) < end:
                image = number % len(requests)
                unanswered.append((now, image, batcher.submit(requests[image])))
            elif not unanswered:
                return served
            if now >= end or len(unanswered) == IN_FLIGHT // count:
                start, image, future = unanswered.popleft()
                (result,) = future.result().values()
                served.append(((time.perf_counter() - start) * 1e3, image, result))

    with ThreadPoolExecutor(count) as threads:
        return [*itertools.chain(*threads.map(client, range(count)))]


def race(session: onnx2cudnn.Session, batcher: onnx2cudnn.Batcher, model: Path) -> None:
    (info,), random, oracle = session.inputs, np.random.default_rng(0), onnxruntime_session(model)
    images = random.standard_normal((DISTINCT_IMAGES, 1, *info.shape[1:]), np.float32)
    requests = [{info.name: image * random.uniform(0.2, 3)} for image in images]
    expected = [oracle.run(None, request)[0] for request in requests]
    alone, batched = (median_seconds(lambda r=r: r.run(requests[0])) for r in (session, batcher))
    click.echo(f"a lone request: {batched * 1e3:.3f} ms, against {alone * 1e3:.3f} in the session")
    loads = [("run", partial(from_threads, batcher.run), count) for count in (16, 192)]
    loads += [("submit", partial(pipelined, batcher), count) for count in (1, 2, 4, 8)]
    for method, load, count in loads:
        start = time.perf_counter()
        served = load(requests, count)
        rate = len(served) / (time.perf_counter() - start)
        error = np.max([relative_error(result, expected[n]) for _, n, result in served])
        latency = spread([milliseconds for milliseconds, _, _ in served])
        title = f"{method} from {count} threads"
        click.echo(f"{title}: {rate:,.0f} a second; {latency}; largest error {error:.1e}")
        if not error <= LARGEST_ERROR:
            raise click.ClickException("some results were wrong")


@main.command("batcher")
@model_argument
@prefer_option
def measure_batcher(model: Path, prefer: str) -> None:
    session = onnx2cudnn.Session(model, device="cuda", precision="fp16", prefer=prefer)
    with session, onnx2cudnn.Batcher(session, max_wait_ms=MAX_WAIT_MS) as batcher:
        race(session, batcher, model)


@main.command("memory")
@model_argument
@prefer_option
@click.option("--megabytes", default=256)
def measure_memory(model: Path, prefer: str, megabytes: int) -> None:
    """The driver's count is taken after each of 1,000 requests, so nothing else may use the GPU."""
    requests = itertools.islice(sentences(model, np.random.default_rng(0)), 1000)
    before, most, oracle = megabytes_in_use(), 0.0, onnxruntime_session(model)
    options = {"precision": "fp16", "prefer": prefer, "memory_limit": megabytes * 10**6}
    with onnx2cudnn.Session(model, device="cuda", **options) as session:
        for number, request in enumerate(requests):
            result, *_ = session.run(request).values()
            if number % 100 == 0:
                if not relative_error(result, oracle.run(None, request)[0]) <= LARGEST_ERROR:
                    raise click.ClickException("a result was wrong")
            most = max(most, megabytes_in_use() - before)
    click.echo(f"at most {most:.0f} MB beyond the CUDA context, with a limit of {megabytes}")


if __name__ == "__main__":
    main()
