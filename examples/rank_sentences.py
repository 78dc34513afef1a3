"""Ranks sentences by how close their meaning is to a question's. Needs `tokenizers`.

python tools/fetch_models.py minilm
python examples/rank_sentences.py models/real/minilm.onnx
"""

from pathlib import Path

import click
import numpy as np
from tokenizers import Tokenizer

import onnx2cudnn

QUESTION = "How do I get my bread to rise?"
SENTENCES = [
    "The night train to the coast leaves at ten.",
    "Let the dough rest somewhere warm until the yeast has doubled it.",
    "Interest rates rose again this quarter.",
    "Sourdough keeps for days in a paper bag.",
]


def embed(session: onnx2cudnn.Session, tokenizer: Tokenizer, sentences: list[str]) -> np.ndarray:
    encoded = [tokenizer.encode(s) for s in sentences]  # its file pads them to one length
    mask = np.array([e.attention_mask for e in encoded])
    inputs = {
        "input_ids": [e.ids for e in encoded],
        "attention_mask": mask,
        "token_type_ids": mask * 0,
    }
    pooled = (session.run(inputs)["last_hidden_state"] * mask[..., None]).sum(axis=1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.option("--device", default="auto")
def main(model: Path, device: str) -> None:
    tokenizer = Tokenizer.from_file(str(model.with_suffix(".tokenizer.json")))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 encodes only in this form
        tokenizer = tokenizer.compile()
    with onnx2cudnn.Session(model, device=device, precision="fp16") as session:
        scores = embed(session, tokenizer, SENTENCES) @ embed(session, tokenizer, [QUESTION])[0]
    print(QUESTION)
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
