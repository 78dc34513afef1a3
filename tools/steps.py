"""Times a decoder's step at several batch sizes, in fp16, with its logits left on the device.

    python -m tools.steps MODEL... [--batch N]...

A model takes `input_ids` and `attention_mask`, as the model builder's do. Its cache holds 64 to
256 tokens. The first row's logits are compared with those that it gets alone.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator

import click
import numpy as np

import onnx2cudnn
from tests.support import relative_error

UNTIMED, TOKENS, LARGEST_ERROR = 64, 256, 1e-2
LEGACY_STREAM = 1  # any stream keeps the outputs on the device


def prepare(session: onnx2cudnn.Session, batch: int) -> None:
    session.prepare({"input_ids": (batch, 1), "attention_mask": (batch, (1, TOKENS))})


def _feeds(batch: int) -> Iterator[dict[str, np.ndarray]]:
    ids = np.random.default_rng(0).integers(1000, size=(batch, TOKENS))
    for length in range(1, TOKENS + 1):
        yield {"input_ids": ids[:, [length - 1]], "attention_mask": np.ones_like(ids[:, :length])}


def step_seconds(session: onnx2cudnn.Session, batch: int) -> tuple[float, np.ndarray]:
    """The median, and the first row's last logits."""
    times = []
    with session.state(capacity=TOKENS) as state:
        for feeds in _feeds(batch):
            start = time.perf_counter()
            logits = state.run(feeds, stream=LEGACY_STREAM)["logits"]
            times.append(time.perf_counter() - start)
    return statistics.median(times[UNTIMED:]), logits.numpy()[0]


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--batch", "batches", multiple=True, default=[8, 16, 32, 64])
def main(models: tuple[str, ...], batches: tuple[int, ...]) -> None:
    for model in models:
        with onnx2cudnn.Session(model, device="cuda", precision="fp16") as session:
            logits = {}
            for batch in (1, *batches):
                prepare(session, batch)
                seconds, logits[batch] = step_seconds(session, batch)
                error = relative_error(logits[batch], logits[1])
                click.echo(f"{model}, batch {batch}: {seconds * 1e3:.3f} ms, error {error:.1e}")
                if not error <= LARGEST_ERROR:
                    raise click.ClickException("the result is wrong")


if __name__ == "__main__":
    main()
