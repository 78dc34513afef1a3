"""Measures a Batcher and `memory_limit` on the GPU, in fp16, with NumPy in and out.

python -m tools.serving batcher resnet50.onnx
python -m tools.serving sentences minilm.onnx
python -m tools.serving http minilm.onnx
python -m tools.serving memory minilm.onnx --megabytes 256
"""

from __future__ import annotations

import itertools
import json
import multiprocessing
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import click
import numpy as np
import onnx

import onnx2cudnn
from onnx2cudnn._http.protocol import JSON_LENGTH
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
CLIENT_PROCESSES = 8
# The milliseconds that a request took, which image it had, and its result.
Served = tuple[float, int, np.ndarray]
http_requests: list[Feeds] = []  # the clients' processes inherit these, so no pickling is timed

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
        for number in itertools.count(first * len(requests) // count):
            if (start := time.perf_counter()) > end:
                return served
            (result,) = run(requests[number % len(requests)]).values()
            served.append(((time.perf_counter() - start) * 1e3, number % len(requests), result))

    with ThreadPoolExecutor(count) as threads:
        return [*itertools.chain(*threads.map(client, range(count)))]


def pipelined(
    batcher: onnx2cudnn.Batcher, requests: list[Feeds], count: int, in_flight: int = IN_FLIGHT
) -> list[Served]:
    """Each thread goes on submitting, with a share of `in_flight` requests unanswered."""
    end = time.perf_counter() + SECONDS

    def client(first: int) -> list[Served]:
        served, unanswered = [], deque()
        for number in itertools.count(first):
            if (now := time.perf_counter()) < end:
                image = number % len(requests)
                unanswered.append((now, image, batcher.submit(requests[image])))
            elif not unanswered:
                return served
            if now >= end or len(unanswered) == in_flight // count:
                start, image, future = unanswered.popleft()
                (result,) = future.result().values()
                served.append(((time.perf_counter() - start) * 1e3, image, result))

    with ThreadPoolExecutor(count) as threads:
        return [*itertools.chain(*threads.map(client, range(count)))]


def measure(title: str, load: Callable[[], list[Served]], expected: list[np.ndarray]) -> None:
    start = time.perf_counter()
    served = load()
    rate = len(served) / (time.perf_counter() - start)
    error = np.max([relative_error(result, expected[n]) for _, n, result in served])
    latency = spread([milliseconds for milliseconds, _, _ in served])
    click.echo(f"{title}: {rate:,.0f} a second; {latency}; largest error {error:.1e}")
    if not error <= LARGEST_ERROR:
        raise click.ClickException("some results were wrong")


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
        measure(f"{method} from {count} threads", partial(load, requests, count), expected)


@main.command("batcher")
@model_argument
@prefer_option
def measure_batcher(model: Path, prefer: str) -> None:
    session = onnx2cudnn.Session(model, device="cuda", precision="fp16", prefer=prefer)
    with session, onnx2cudnn.Batcher(session, max_wait_ms=MAX_WAIT_MS) as batcher:
        race(session, batcher, model)


def with_mean_pooling(path: Path) -> onnx.ModelProto:
    """The encoder, with the mean of each sentence's tokens as its only output."""
    model = onnx.version_converter.convert_version(onnx.load(path), 13)
    mean = onnx.parser.parse_graph(f"""mean () => (float[batch,width] embedding) {{
        pool_mask = Cast<to=1>(attention_mask) pool_last = Constant<value_ints=[2]>()
        pool_weights = Unsqueeze(pool_mask, pool_last) pool_axis = Constant<value_ints=[1]>()
        pool_kept = Mul({model.graph.output[0].name}, pool_weights)
        pool_sum = ReduceSum<keepdims=0>(pool_kept, pool_axis)
        pool_count = ReduceSum<keepdims=0>(pool_weights, pool_axis)
        embedding = Div(pool_sum, pool_count) }}""")
    model.graph.node.extend(mean.node)
    del model.graph.output[:]
    model.graph.output.extend(mean.output)
    return model


def single_sentences(pooled: onnx.ModelProto) -> tuple[list[Feeds], list[np.ndarray]]:
    """Of log-normal lengths, with a median of 51 tokens and at most 256, and their embeddings."""
    random, requests = np.random.default_rng(0), []
    for length in np.clip(random.lognormal(np.log(256 / 5), 0.7, 500), 4, 256).astype(int):
        ids = random.integers(1000, 20000, (1, length))
        requests.append({"input_ids": ids, "attention_mask": ids**0, "token_type_ids": ids * 0})
    oracle = onnxruntime_session(pooled)
    return requests, [oracle.run(None, request)[0] for request in requests]


@main.command("sentences")
@model_argument
@prefer_option
def measure_sentences(model: Path, prefer: str) -> None:
    requests, expected = single_sentences(pooled := with_mean_pooling(model))
    with onnx2cudnn.Session(pooled, device="cuda", precision="fp16", prefer=prefer) as session:
        session.prepare(dict.fromkeys(requests[0], ((1, 64), (4, 256))))
        with onnx2cudnn.Batcher(session, max_wait_ms=MAX_WAIT_MS) as batcher:
            for count, in_flight in ((1, 192), (1, 192), (1, 1024), (4, 1024)):
                load = partial(pipelined, batcher, requests, count, in_flight)
                measure(f"{in_flight} in flight from {count} threads", load, expected)
            stats = batcher.stats()
            measure("one at a time", partial(from_threads, batcher.run, requests, 1), expected)
    click.echo(f"{stats['requests'] / stats['batches']:.1f} requests in a batch")


def http_clients(port: int, count: int) -> list[Served]:
    """Threads that each keep a connection, and send binary tensors."""
    local = threading.local()

    def run(inputs: Feeds) -> Feeds:
        if not hasattr(local, "connection"):
            local.connection = HTTPConnection("127.0.0.1", port)
        tensors = [
            {"name": name, "datatype": "INT64", "shape": x.shape}
            | {"parameters": {"binary_data_size": x.nbytes}}
            for name, x in inputs.items()
        ]
        text = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}}).encode()
        body = b"".join([text, *(x.tobytes() for x in inputs.values())])
        local.connection.request("POST", "/v2/models/pooled/infer", body, {JSON_LENGTH: len(text)})
        reply = local.connection.getresponse()
        return {"": np.frombuffer(reply.read(), "f", offset=int(reply.headers[JSON_LENGTH]))[None]}

    return from_threads(run, http_requests, count)


def race_over_http(port: int, requests: list[Feeds], expected: list[np.ndarray]) -> None:
    """Each length and each bucket is new to the server once, so the first rounds are slower."""
    http_requests.extend(requests)
    with multiprocessing.get_context("fork").Pool(CLIENT_PROCESSES) as pool:

        def load(threads: int) -> list[Served]:
            shares = [(port, threads)] * CLIENT_PROCESSES
            return [*itertools.chain(*pool.starmap(http_clients, shares, chunksize=1))]

        for threads in 1, 3, 8, 16, 8, 8:
            measure(f"{threads * CLIENT_PROCESSES} clients", partial(load, threads), expected)
    for _ in range(3):
        measure("one client", partial(http_clients, port, 1), expected)


@contextmanager
def serving(pooled: onnx.ModelProto, *options: str) -> Iterator[int]:
    """The port of a server that is ready."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(pooled, path := Path(folder, "pooled.onnx"))
        command = [sys.executable, "-m", "onnx2cudnn", "serve", path, "--port=0", *options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                port = int(server.stderr.readline().rpartition(":")[2])
                if not any(line.startswith("ready") for line in server.stderr):
                    raise click.ClickException("the server did not start")
                yield port
            finally:
                server.terminate()


@main.command("http")
@model_argument
@prefer_option
def measure_http(model: Path, prefer: str) -> None:
    options = "--device=cuda", "--precision=fp16", f"--prefer={prefer}"
    with serving(
        pooled := with_mean_pooling(model), *options, "--dim=sequence_length=4..256"
    ) as port:
        race_over_http(port, *single_sentences(pooled))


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
