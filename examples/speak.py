"""Turns phonemes into a WAV file with a Piper voice.

    python tools/fetch_models.py piper
    python examples/speak.py models/real/piper.onnx -o hello.wav
    python examples/speak.py models/real/piper.onnx --time 30

Phonemes are IPA, as `espeak-ng -q --ipa "Some text"` prints them.
"""

import argparse
import functools
import json
import statistics
import sys
import time
import wave
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import onnx2cudnn

SENTENCE = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ. "  # noqa: RUF001

Inputs = dict[str, Any]


def encode(phonemes: str, voice: Mapping[str, Any]) -> Inputs:
    """Piper marks the start and the end, and puts a blank after each symbol but the last."""
    table, settings = voice["phoneme_id_map"], voice["inference"]
    if unknown := sorted(set(phonemes) - table.keys()):
        sys.exit(f"error: the voice has no phoneme {unknown[0]!r}; give IPA, not text")
    ids = [number for symbol in "_".join(f"^{phonemes}$") for number in table[symbol]]
    scales = [settings[name] for name in ("noise_scale", "length_scale", "noise_w")]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array(scales, np.float32),
    }


def save(path: Path, samples: Any, rate: int) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())


def time_sentences(name: str, run: Callable[[Inputs], object], sentences: list[Inputs]) -> None:
    times = []
    for inputs in sentences:
        start = time.perf_counter()
        run(inputs)
        times.append((time.perf_counter() - start) * 1e3)
    first, *later = times
    print(f"{name:36} {first:9.1f} {statistics.median(later):9.1f} {max(later):9.1f}")


def compare(session: onnx2cudnn.Session, model: Path, voice: Mapping[str, Any], count: int) -> None:
    """Each runtime meets the same sentences, no two of one length."""
    import onnxruntime

    lengths = np.random.default_rng(0).permutation(range(40, 40 + max(count + 1, 100)))[: count + 1]
    sentences = [encode((SENTENCE * n)[:n], voice) for n in lengths]
    print(f"{'ms for a sentence of a new length':36} {'first':>9} {'median':>9} {'worst':>9}")
    time_sentences(f"onnx2cudnn, {session.device}", session.run, sentences)
    for provider in ("CUDAExecutionProvider", "CPUExecutionProvider"):
        if provider in onnxruntime.get_available_providers():
            peer = onnxruntime.InferenceSession(model, providers=[provider])
            name = f"ONNX Runtime, {peer.get_providers()[0]}"
            time_sentences(name, functools.partial(peer.run, None), sentences)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a voice, with its .onnx.json beside it")
    parser.add_argument("phonemes", nargs="?", default=SENTENCE)
    parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="tf32")
    parser.add_argument("--tune", default="off")
    parser.add_argument(
        "--time", type=int, default=0, metavar="N", help="time N sentences beside ONNX Runtime"
    )
    arguments = parser.parse_args()
    options = {name: getattr(arguments, name) for name in ("device", "precision", "tune")}
    try:
        voice = json.loads(Path(f"{arguments.model}.json").read_text("utf-8"))
        with onnx2cudnn.Session(arguments.model, **options) as session:
            if arguments.time > 0:
                return compare(session, arguments.model, voice, arguments.time)
            samples = session.run(encode(arguments.phonemes, voice))["output"].ravel()
        rate = voice["audio"]["sample_rate"]
        save(arguments.output, samples, rate)
    except (OSError, onnx2cudnn.Error) as error:
        sys.exit(f"error: {error}")
    print(f"wrote {samples.size / rate:.1f} s of speech to {arguments.output}")


if __name__ == "__main__":
    main()
