"""Exports trained decoders, with the greedy tokens that transformers gives each prompt alone.

SmolLM2 goes through ONNX Runtime's model builder, and DistilGPT-2 through the dynamo exporter. It
needs onnxscript, and the environment that `builder_models.py` does.
"""

import json
from pathlib import Path

import builder_models
import numpy as np
import torch
import transformers
import zoo
from huggingface_hub import snapshot_download

FOLDER = Path(__file__).parent.parent / "models" / "real" / "trained"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
PROMPTS, LONGEST_PROMPT, MOST_NEW = 48, 300, 48


def greedy_tokens(repository: str, revision: str) -> list[tuple[list[int], list[int]]]:
    """For pieces of the manual. Every third starts at its top, so that they share pages."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository, revision=revision)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        repository, revision=revision, dtype=torch.float32
    )
    model.generation_config = transformers.GenerationConfig(do_sample=False)
    manual = (Path(__file__).parent.parent / "docs" / "usage.md").read_text("utf-8")
    text, random, found = tokenizer.encode(manual), np.random.default_rng(0), []
    for number in range(PROMPTS):
        start = random.integers(len(text) - LONGEST_PROMPT) if number % 3 else 0
        prompt = text[start : start + random.integers(1, LONGEST_PROMPT)]
        tokens, count = torch.tensor([prompt]), int(random.integers(1, MOST_NEW))
        whole = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count)
        found.append((prompt, whole[0, len(prompt) :].tolist()))
    return found


def main() -> None:
    transformers.logging.set_verbosity_error()
    files = snapshot_download(
        SMOLLM2[0], revision=SMOLLM2[1], allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    builder_models.build(Path(files), FOLDER / "smollm2", "fp32", "cpu")
    (FOLDER / "distilgpt2").mkdir(exist_ok=True)
    zoo.load("distilgpt2", trained=True).export(
        FOLDER / "distilgpt2" / "model.onnx", dynamo=True, opset=18
    )
    for name, checkpoint in ("smollm2", SMOLLM2), ("distilgpt2", zoo.CHECKPOINTS["distilgpt2"]):
        (FOLDER / name / "greedy.json").write_text(json.dumps(greedy_tokens(*checkpoint)))
        print(FOLDER / name)


if __name__ == "__main__":
    main()
