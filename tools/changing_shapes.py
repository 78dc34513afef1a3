"""Measures traffic that brings a new shape with nearly every request, with NumPy in and out.

FOLDER is where `fetch_models.py` put the models. ONNX Runtime answers the same requests first, in
float32, and every result is compared with its result. Its CUDA provider is timed, where it has one.
Each of the ROWS starts with an empty disk cache.
"""

from __future__ import annotations

import functools
import gc
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import onnxruntime
from cuda.bindings import driver
from PIL import Image, ImageDraw

import onnx2cudnn
from onnx2cudnn._device.gpu import open_gpu

Feeds = dict[str, np.ndarray]
LARGEST_ERROR, LARGEST_SPECTRAL_ERROR = 2e-2, 5e-2
PEER_SECONDS = 10
FRAME = 256  # samples of Piper's


def sentences(_: Path, random: np.random.Generator) -> Iterator[Feeds]:
    while True:
        batch, length = random.integers(1, 33), random.integers(4, 257)
        mask = (np.arange(length) < random.integers(1, length + 1, (batch, 1))).astype(np.int64)
        ids = random.integers(1000, 20000, mask.shape)
        yield {"input_ids": ids, "attention_mask": mask, "token_type_ids": mask * 0}


def pages(_: Path, random: np.random.Generator) -> Iterator[Feeds]:
    page = Image.new("RGB", (960, 960), "white")
    for top in range(20, 920, 60):
        line = " ".join(map(str, random.integers(10, 10**6, 7)))
        ImageDraw.Draw(page).text((20, top), line, "black", font_size=28)
    pixels = np.asarray(page, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1
    while True:
        height, width = 32 * random.integers(10, 31, 2)
        yield {"x": np.ascontiguousarray(pixels[..., :height, :width])}


def phonemes(model: Path, random: np.random.Generator) -> Iterator[Feeds]:
    """With the voice's noise turned off, so that its sound can be compared."""
    table = json.loads(model.with_suffix(".onnx.json").read_bytes())["phoneme_id_map"]
    sounds = [table[symbol][0] for symbol in "abdefhiklmnopstuvwzæðŋɐɔəɛɪɹʃʊʌ "]  # noqa: RUF001
    while True:
        ids = random.choice(sounds, (1, random.integers(40, 161)))
        ids[:, 1::2] = table["_"][0]
        yield {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([0, 1, 0])}


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    if got.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def spectral_error(got: np.ndarray, expected: np.ndarray) -> float:
    """Of the length and the mean spectrum, in which two sentences differ by about 0.3.

    TF32 shifts a voice's phase, and rounds some durations to another number of frames.
    """
    frames = (y.reshape(-1, FRAME) * np.hanning(FRAME) for y in (got, expected))
    spectra = (np.abs(np.fft.rfft(each)).mean(0) for each in frames)
    return max(relative_error(*spectra), abs(got.size / expected.size - 1))


class Traffic(NamedTuple):
    model: str
    source: Callable[[Path, np.random.Generator], Iterator[Feeds]]
    count: int
    ranges: dict[str, tuple[int | tuple[int, int], ...]]

    def requests(self, folder: Path, count: int) -> Iterator[Feeds]:
        source = self.source(folder / self.model, np.random.default_rng(0))
        return (next(source) for _ in range(count))


TOKENS = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], ((1, 32), (4, 256)))
TEXT = Traffic("minilm.onnx", sentences, 1000, TOKENS)
OCR = Traffic("ppocr-detector.onnx", pages, 1000, {"x": (1, 3, (320, 960), (320, 960))})
SPEECH = Traffic("piper.onnx", phonemes, 100, {})
# The traffic, whether its ranges are prepared, and the session's options.
ROWS: dict[str, tuple[Traffic, bool, dict[str, Any]]] = {
    "minilm": (TEXT, True, {"precision": "fp16"}),
    "minilm-unprepared": (TEXT, False, {"precision": "fp16"}),
    "minilm-cudnn": (TEXT, True, {"precision": "fp16", "prefer": "cudnn"}),
    "ocr": (OCR, True, {"precision": "fp16"}),
    "ocr-unprepared": (OCR, False, {"precision": "fp16"}),
    "ocr-cudnn": (OCR, True, {"precision": "fp16", "prefer": "cudnn"}),
    "piper": (SPEECH, False, {"precision": "tf32"}),
    "piper-fp32": (SPEECH, False, {"precision": "fp32"}),
    "piper-cudnn": (SPEECH, False, {"precision": "tf32", "prefer": "cudnn"}),
}


def timed(run: Callable[[Feeds], Any], feeds: Feeds, times: list[float]) -> Any:
    start = time.perf_counter()
    outputs = run(feeds)
    times.append((time.perf_counter() - start) * 1e3)
    return outputs


def spread(times: Sequence[float]) -> str:
    figures = np.percentile(times, [50, 90, 99, 100])
    return "median {:.2f} ms, p90 {:.2f}, p99 {:.2f}, slowest {:.0f}".format(*figures)


def peer_answers(traffic: Traffic, folder: Path, count: int) -> list[np.ndarray]:
    """The CUDA provider can take seconds for a new shape, so the CPU answers what it leaves."""
    onnxruntime.set_default_logger_severity(3)
    path, requests, answers = folder / traffic.model, traffic.requests(folder, count), []
    cuda = "CUDAExecutionProvider", {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
    if cuda[0] in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()
        peer, times = onnxruntime.InferenceSession(path, providers=[cuda]), []
        for feeds in requests:
            # Copied, so that each runtime gets its last output's memory back.
            answers.append(timed(functools.partial(peer.run, None), feeds, times)[0].copy())
            if sum(times) > PEER_SECONDS * 1e3:
                break
        click.echo(f"{path.name}, {len(times)} on {peer.get_providers()[0]}: {spread(times)}")
    peer, known = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), {}
    for feeds in requests:
        if (key := hash(tuple((x.shape, x.tobytes()) for x in feeds.values()))) not in known:
            known[key] = peer.run(None, feeds)[0]
        answers.append(known[key])
    return answers


def megabytes_in_use() -> float:
    with open_gpu(0):
        _, free, total = driver.cuMemGetInfo()
    return (total - free) / 1e6


def measure(row: str, folder: Path, answers: Sequence[np.ndarray], soak: int) -> bool:
    """Gives whether every result was right."""
    traffic, prepares, options = ROWS[row]
    is_inexact_speech = traffic is SPEECH and options["precision"] != "fp32"
    error_of = spectral_error if is_inexact_speech else relative_error
    largest = LARGEST_SPECTRAL_ERROR if is_inexact_speech else LARGEST_ERROR
    gc.collect()  # what the last model left is no part of this one's time
    with onnx2cudnn.Session(folder / traffic.model, device="cuda", **options) as session:
        if prepares:
            start = time.perf_counter()
            session.prepare(traffic.ranges)
            click.echo(f"{row}: prepared in {time.perf_counter() - start:.1f} s")
        times, errors = [], []
        requests = traffic.requests(folder, max(soak, len(answers)))
        for expected, feeds in zip(answers, requests, strict=False):
            got, *_ = timed(session.run, feeds, times).values()
            errors.append(error_of(got, expected))
        wrong = sum(not error <= largest for error in errors)
        click.echo(f"{row}: {spread(times)}; largest error {np.max(errors):.1e}, {wrong} wrong")
        if soak:
            before = megabytes_in_use()
            for feeds in requests:
                session.run(feeds)
            click.echo(f"{row}: {before:.0f} MB in use, then {megabytes_in_use():.0f} at {soak}")
    return not wrong


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("rows", nargs=-1, type=click.Choice(ROWS))
@click.option("--requests", type=int, help="Instead of 1,000, or 100 for Piper.")
@click.option("--soak", default=0, help="Take the first row to so many requests, and show memory.")
def main(folder: Path, rows: Sequence[str], requests: int | None, soak: int) -> None:
    last, answers, right = None, [], True
    for row in rows or ROWS:
        if (traffic := ROWS[row][0]) is not last:
            last, answers = traffic, peer_answers(traffic, folder, requests or traffic.count)
        with tempfile.TemporaryDirectory() as os.environ["ONNX2CUDNN_CACHE_DIR"]:
            right &= measure(row, folder, answers, soak)
        soak = 0
    if not right:
        raise click.ClickException("some results were wrong")


if __name__ == "__main__":
    main()
