"""Measures a `Generator` on random prompts, with greedy choices. Every token's choice is counted.

Each workload runs twice, and the second run is shown. Mixed lengths may still meet a new bucket in
that, so their third is shown too. No prompt is sent twice, so none finds its pages in the cache.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np

import onnx2cudnn

MOST_AT_ONCE = 128
random = np.random.default_rng(0)


def prompts_of(lengths: Sequence[int], vocab_size: int) -> list[list[int]]:
    return [random.integers(3, vocab_size, length).tolist() for length in lengths]


def seconds_for(generator: onnx2cudnn.Generator, prompts: list[list[int]], count: int) -> float:
    start = time.perf_counter()
    for future in [generator.submit(prompt, count) for prompt in prompts]:
        future.result()
    return time.perf_counter() - start


def streamed(
    generator: onnx2cudnn.Generator, prompts: list[list[int]], counts: Sequence[int]
) -> tuple[float, float]:
    """The seconds for all, and the 99th percentile of the gaps between a request's tokens."""

    def gaps(prompt: list[int], count: int) -> np.ndarray:
        return np.diff([time.perf_counter() for _ in generator.stream(prompt, count)])

    start = time.perf_counter()
    with ThreadPoolExecutor(MOST_AT_ONCE) as threads:
        found = np.concatenate([*threads.map(gaps, prompts, counts)])
    return time.perf_counter() - start, float(np.quantile(found, 0.99))


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.option("--vocab-size", default=32000, help="Prompts hold tokens below this.")
@click.option("--device", default="cuda")
@click.option("--prefer", default="fastest")
@click.option("--shrink", default=1, help="Divides lengths and counts, for a quick trial.")
def main(model: Path, vocab_size: int, device: str, prefer: str, shrink: int) -> None:
    length, mixed = 128 // shrink, np.random.default_rng(1)
    lengths, counts = (mixed.integers(16, n + 1, 512 // shrink) // shrink + 1 for n in (1024, 256))
    with (
        onnx2cudnn.Session(model, device=device, precision="fp16", prefer=prefer) as session,
        onnx2cudnn.Generator(session, max_batch=MOST_AT_ONCE) as generator,
    ):

        def timed(lengths: Sequence[int], count: int) -> float:
            return [seconds_for(generator, prompts_of(lengths, vocab_size), count) for _ in "12"][1]

        for requests in 1, 8, 32, 128:
            first, whole = (timed([length] * requests, count) for count in (1, length))
            rate, step = requests * length / whole, (whole - first) / (length - 1) * 1e3
            click.echo(f"{requests} at once: {rate:,.0f} tokens a second, {step:.2f} ms a step")
        click.echo(f"first token after a long prompt: {timed([2000 // shrink], 1) * 1e3:.1f} ms")
        _, *rounds = (streamed(generator, prompts_of(lengths, vocab_size), counts) for _ in "123")
        for seconds, gap in rounds:
            rate = counts.sum() / seconds
            click.echo(f"mixed lengths: {rate:,.0f} tokens a second, p99 gap {gap * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
