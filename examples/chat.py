"""Answers a question with a small language model that takes ChatML, one token at a time.

    optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct smollm2
    python examples/chat.py smollm2 "What is a GPU?"

A folder from ONNX Runtime's model builder serves as well.
"""

import argparse
from pathlib import Path

from tokenizers import Tokenizer

import onnx2cudnn


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="with model.onnx and tokenizer.json")
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp16")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    prompt = f"<|im_start|>user\n{arguments.question}<|im_end|>\n<|im_start|>assistant\n"
    options = {"device": arguments.device, "precision": arguments.precision}
    end = tokenizer.token_to_id("<|im_end|>")
    choices = {"temperature": arguments.temperature, "stop": end}
    answer, shown = [], 0
    with (
        onnx2cudnn.Session(arguments.folder / "model.onnx", **options) as session,
        onnx2cudnn.Generator(session, max_batch=1) as generator,
    ):
        for token in generator.stream(tokenizer.encode(prompt).ids, arguments.tokens, **choices):
            if token == end:
                break
            answer.append(token)
            # A character can span tokens, so an unfinished one waits.
            text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")
            print(text[shown:], end="", flush=True)
            shown = len(text)
    print()


if __name__ == "__main__":
    main()
