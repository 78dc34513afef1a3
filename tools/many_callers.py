"""Measures a `Generator` in fp16 on random prompts, with each token's greedy choice counted.

Each workload's figure is the better of two runs. No prompt is sent twice, so none finds its pages
in a cache. With `--vllm`, vLLM then runs the same workloads on random weights, for which a Hugging
Face `config.json` must lie beside MODEL.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

import onnx2cudnn

MOST_AT_ONCE = 128
Prompts = list[list[int]]
# Returns once each prompt has its count of new tokens.
Serve = Callable[[Prompts, Sequence[int]], object]
random = np.random.default_rng(0)


@dataclass
class Workloads:
    vocab_size: int
    shrink: int

    def __post_init__(self) -> None:
        mixed, count = np.random.default_rng(1), 512 // self.shrink
        self.lengths, self.counts = (
            -(-mixed.integers(16, most + 1, count) // self.shrink) for most in (1024, 256)
        )

    def prompts(self, lengths: Sequence[int]) -> Prompts:
        return [random.integers(3, self.vocab_size, length).tolist() for length in lengths]

    def seconds(self, serve: Serve, lengths: Sequence[int], counts: Sequence[int]) -> float:
        prompts, start = self.prompts(lengths), time.perf_counter()
        serve(prompts, counts)
        return time.perf_counter() - start

    def race(self, name: str, serve: Serve) -> None:
        def best(lengths: Sequence[int], counts: Sequence[int]) -> float:
            return min(self.seconds(serve, lengths, counts) for _ in range(2))

        length = 128 // self.shrink
        for requests in 1, 8, 32, 128:
            seconds = best([length] * requests, [length] * requests)
            click.echo(
                f"{name}, {requests} at once: {requests * length / seconds:,.0f} tokens a second, "
                f"{seconds / length * 1e3:.3f} ms for each of a request's"
            )
        rate = self.counts.sum() / best(self.lengths, self.counts)
        click.echo(f"{name}, mixed lengths: {rate:,.0f} tokens a second")
        first = best([2000 // self.shrink], [1])
        click.echo(f"{name}, first token after a long prompt: {first * 1e3:.1f} ms")

    def stream(self, generator: onnx2cudnn.Generator) -> None:
        def gaps(prompt: list[int], count: int) -> np.ndarray:
            return np.diff([time.perf_counter() for _ in generator.stream(prompt, count)])

        prompts, start = self.prompts(self.lengths), time.perf_counter()
        with ThreadPoolExecutor(MOST_AT_ONCE) as threads:
            found = np.concatenate([*threads.map(gaps, prompts, self.counts)]) * 1e3
        rate = self.counts.sum() / (time.perf_counter() - start)
        click.echo(
            f"mixed lengths, streamed to threads: {rate:,.0f} tokens a second, "
            f"gaps of {np.quantile(found, 0.99):.1f} ms at p99 and {found.max():.1f} at most"
        )

    def follow_memory(self, serve: Serve) -> None:
        from tools.changing_shapes import megabytes_in_use

        used = []
        for _ in range(10):
            self.seconds(serve, *random.integers(1, (128, 16), (1000, 2)).T)
            used.append(f"{megabytes_in_use():,.0f}")
        click.echo(f"MB on the device after each 1,000 requests: {', '.join(used)}")


def serving(generator: onnx2cudnn.Generator) -> Serve:
    return lambda *requests: [future.result() for future in [*map(generator.submit, *requests)]]


def start_vllm(folder: Path) -> Serve:
    from vllm import LLM, SamplingParams

    engine = LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="float16",
        max_model_len=4096,
        max_num_seqs=MOST_AT_ONCE,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=8 << 30,
        gpu_memory_utilization=0.15,
    )
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    return lambda prompts, counts: engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [SamplingParams(max_tokens=int(count), **greedy) for count in counts],
        use_tqdm=False,
    )


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.option("--vocab-size", default=32000, help="Prompts hold tokens below this.")
@click.option("--device", default="cuda")
@click.option("--prefer", default="fastest")
@click.option("--shrink", default=1, help="Divides lengths and counts, for a quick trial.")
@click.option("--vllm", is_flag=True)
def main(model: Path, vocab_size: int, device: str, prefer: str, shrink: int, vllm: bool) -> None:
    work, start = Workloads(vocab_size, shrink), time.perf_counter()
    with (
        onnx2cudnn.Session(model, device=device, precision="fp16", prefer=prefer) as session,
        onnx2cudnn.Generator(session, max_batch=MOST_AT_ONCE) as generator,
    ):
        generator.prepare(2000 // shrink, 48 // shrink)
        click.echo(f"onnx2cudnn is ready after {time.perf_counter() - start:.1f} s")
        work.race("onnx2cudnn", serving(generator))
        work.stream(generator)
        if device != "cpu":
            work.follow_memory(serving(generator))
    if vllm:
        start, serve = time.perf_counter(), start_vllm(model.parent)
        click.echo(f"vLLM is ready after {time.perf_counter() - start:.1f} s")
        work.race("vLLM", serve)


if __name__ == "__main__":
    main()
