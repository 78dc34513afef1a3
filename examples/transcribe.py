"""Transcribes up to 30 seconds of English speech with Whisper.

    optimum-cli export onnx -m openai/whisper-tiny whisper
    python examples/transcribe.py whisper speech.wav

It needs librosa to read the sound, and transformers for Whisper's spectrogram.
"""

import argparse
from pathlib import Path

import librosa
import numpy as np
from tokenizers import Tokenizer
from transformers import WhisperFeatureExtractor

import onnx2cudnn

PROMPT = "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"
MOST_TOKENS = 448


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("sound", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp16")
    arguments = parser.parse_args()
    folder, options = (
        arguments.folder,
        {"device": arguments.device, "precision": arguments.precision},
    )

    extractor = WhisperFeatureExtractor.from_pretrained(folder)
    samples, rate = librosa.load(arguments.sound, sr=extractor.sampling_rate)
    features = extractor(samples, sampling_rate=rate, return_tensors="np").input_features
    with onnx2cudnn.Session(folder / "encoder_model.onnx", **options) as encoder:
        heard = encoder.run({"input_features": features})["last_hidden_state"]

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    tokens, seen = [*map(tokenizer.token_to_id, PROMPT)], 0
    decoder = onnx2cudnn.Session(folder / "decoder_model_merged.onnx", **options)
    with decoder, decoder.state() as state:
        while tokens[-1] != tokenizer.token_to_id("<|endoftext|>") and len(tokens) < MOST_TOKENS:
            inputs = {
                "input_ids": np.array([tokens[seen:]]),
                "encoder_hidden_states": heard,
                "use_cache_branch": np.array([seen > 0]),
                "cache_position": np.arange(seen, len(tokens)),
            }
            taken = {x.name: inputs[x.name] for x in decoder.inputs if x.name in inputs}
            seen = len(tokens)
            tokens.append(int(state.run(taken)["logits"][0, -1].argmax()))
    print(tokenizer.decode(tokens).strip())


if __name__ == "__main__":
    main()
