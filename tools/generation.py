"""Measures greedy generation in fp16 at batch 1, with the logits read on the host at each token.

Each FOLDER is an export by Optimum or by ONNX Runtime's model builder. A language model takes 64
tokens of prompt and gives 1,000, in the first generation after `prepare`. Whisper takes 30 seconds
of sound and gives 100. ONNX Runtime is then fed the same tokens, and all its logits are compared.
Its CUDA provider is timed, with its caches bound on the device.
"""

from __future__ import annotations

import functools
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
import onnxruntime
from onnxruntime import OrtValue

import onnx2cudnn
from tools.changing_shapes import Feeds, megabytes_in_use, relative_error, spread

PROMPT, NEW_TOKENS, SPOKEN_TOKENS, TRANSCRIPTIONS = 64, 1000, 100, 7
WHISPER_PROMPT = [50258, 50259, 50359, 50363]
LARGEST_ERROR = 2e-2
# Takes new tokens and the count of those before them, and gives the logits of the last.
Step = Callable[[Sequence[int], int], np.ndarray]


def feeds(names: Iterable[str], tokens: Sequence[int], seen: int) -> Feeds:
    total = seen + len(tokens)
    makers = {
        "input_ids": lambda: np.array([tokens]),
        "attention_mask": lambda: np.ones((1, total), np.int64),
        "position_ids": lambda: np.arange(seen, total)[None],
        "cache_position": lambda: np.arange(seen, total),
        "use_cache_branch": lambda: np.array([seen > 0]),
    }
    return {name: makers[name]() for name in names if name in makers}


class Generation:
    """Chooses the likeliest token each time, or else follows another generation's."""

    def __init__(self, step: Step, prompt: list[int], count: int, follows: Sequence[int] = ()):
        self.tokens, self.times = [], []
        for index in range(count):
            new, seen = (self.tokens[-1:], len(prompt) + index - 1) if index else (prompt, 0)
            start = time.perf_counter()
            logits = step(new, seen)
            self.times.append((time.perf_counter() - start) * 1e3)
            # Copied into one block, so that each runtime gets its last output's memory back.
            if not index:
                self.logits = np.empty((count, logits.size), np.float32)
            self.logits[index] = logits
            del logits
            self.tokens.append(follows[index] if follows else int(self.logits[index].argmax()))


def our_step(session: onnx2cudnn.Session, state: onnx2cudnn.State, **others: Any) -> Step:
    names = [x.name for x in session.inputs if not x.name.startswith("past")]
    return lambda tokens, seen: state.run(feeds(names, tokens, seen) | others)["logits"][0, -1]


class Peer:
    """ONNX Runtime, whose tensors stay on the device unless they are logits."""

    def __init__(self, model: Path) -> None:
        on_gpu = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        if on_gpu:
            onnxruntime.preload_dlls()
        onnxruntime.set_default_logger_severity(3)
        provider, self.device = ("CUDA", "cuda") if on_gpu else ("CPU", "cpu")
        self.session = onnxruntime.InferenceSession(
            model, providers=[f"{provider}ExecutionProvider"]
        )
        self.inputs = {x.name: x for x in self.session.get_inputs()}
        self.outputs = [y.name for y in self.session.get_outputs()]
        self.dtype = np.float16 if "16" in self.session.get_outputs()[0].type else np.float32

    def run(self, inputs: dict[str, Any]) -> dict[str, OrtValue]:
        binding = self.session.io_binding()
        for name in self.inputs:
            bind = (
                binding.bind_ortvalue_input
                if isinstance(inputs[name], OrtValue)
                else binding.bind_cpu_input
            )
            bind(name, inputs[name])
        for name in self.outputs:
            binding.bind_output(name, "cpu" if name == "logits" else self.device)
        self.session.run_with_iobinding(binding)
        names = (name.replace("present", "past_key_values") for name in self.outputs)
        return dict(zip(names, binding.get_outputs(), strict=True))

    def caches(self, length: int, head_width: int) -> dict[str, np.ndarray]:
        pasts = (x for x in self.inputs.values() if x.name.startswith("past"))
        return {x.name: np.zeros((1, x.shape[1], length, head_width), self.dtype) for x in pasts}


def growing_step(first: Peer, later: Peer, held: dict[str, Any]) -> Step:
    def step(tokens: Sequence[int], seen: int) -> np.ndarray:
        peer = later if seen else first
        held.update(peer.run(held | feeds(peer.inputs, tokens, seen)))
        return held["logits"].numpy()[0, -1]

    return step


def shared_buffer_step(peer: Peer, buffers: dict[str, np.ndarray]) -> Step:
    """GroupQueryAttention's quickest way: one buffer for past and present, bound once."""
    binding, held = peer.session.io_binding(), []
    binding.bind_output("logits", "cpu")
    for name, zeros in buffers.items():
        held.append(OrtValue.ortvalue_from_numpy(zeros, peer.device))
        binding.bind_ortvalue_input(name, held[-1])
        binding.bind_ortvalue_output(name.replace("past_key_values", "present"), held[-1])

    def step(tokens: Sequence[int], seen: int, _keep_alive: object = held) -> np.ndarray:
        for name, x in feeds(peer.inputs, tokens, seen).items():
            binding.bind_cpu_input(name, x)
        binding.bind_output("logits", "cpu")
        peer.session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()[0, -1]

    return step


def pytorch_step(folder: Path) -> Step:
    """`torch.compile` with CUDA graphs and a static cache, on random weights."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.half).eval()
    cache = transformers.StaticCache(config=config, max_cache_len=PROMPT + NEW_TOKENS)

    def forward(ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return model(ids, position_ids=positions, past_key_values=cache).logits[0, -1]

    compiled = torch.compile(forward, mode="reduce-overhead")

    @torch.no_grad()
    def step(tokens: Sequence[int], seen: int) -> np.ndarray:
        if not seen:
            cache.reset()
        inputs = feeds(["input_ids", "position_ids"], tokens, seen).values()
        logits = (compiled if seen else forward)(*(torch.from_numpy(x).cuda() for x in inputs))
        return logits.cpu().numpy()

    Generation(step, [0] * PROMPT, 4)  # which compiles
    return step


def compare(title: str, ours: Generation, theirs: Generation) -> bool:
    errors = [*map(relative_error, ours.logits, theirs.logits)]
    wrong = sum(not error <= LARGEST_ERROR for error in errors)
    click.echo(f"{title}: largest error {np.max(errors):.1e}, {wrong} of {len(errors)} wrong")
    return not wrong


def prepared(title: str, session: onnx2cudnn.Session, shapes: dict[str, Any]) -> None:
    start = time.perf_counter()
    session.prepare(shapes)
    click.echo(f"{title}: prepared in {time.perf_counter() - start:.1f} s")


def language_model(
    folder: Path, options: Sequence[dict[str, str]], generations: int, checked: int
) -> Iterator[bool]:
    path, prompt = (
        folder / "model.onnx",
        np.random.default_rng(0).integers(100, 9000, PROMPT).tolist(),
    )
    if is_builders := (folder / "genai_config.json").exists():
        width = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"][
            "head_size"
        ]
    peer = Peer(path) if checked else None
    for each in options:
        title = f"{folder.name}, prefer {each['prefer']}"
        with onnx2cudnn.Session(path, **each) as session:
            prepared(
                title,
                session,
                {"input_ids": (1, (1, PROMPT)), "attention_mask": (1, (1, PROMPT + NEW_TOKENS))},
            )
            in_use = []
            for number in range(generations):
                with session.state(capacity=2048) as state:
                    generation = Generation(our_step(session, state), prompt, NEW_TOKENS + 1)
                if not number:
                    ours = generation
                in_use.append(f"{megabytes_in_use():.0f}")
        click.echo(f"{title}: prompt {ours.times[0]:.2f} ms; {spread(ours.times[1:])}")
        click.echo(f"{title}: MB in use after each generation: {', '.join(in_use)}")
        if peer:
            if is_builders:
                step = shared_buffer_step(peer, peer.caches(PROMPT + NEW_TOKENS, width))
            else:
                width = next(x.shape[3] for x in session.inputs if x.name.startswith("past"))
                step = growing_step(peer, peer, peer.caches(0, width))
            theirs = Generation(step, prompt, checked + 1, ours.tokens)
            click.echo(f"{folder.name}, ONNX Runtime on {peer.device}: {spread(theirs.times[1:])}")
            yield compare(title, ours, theirs)


def in_fp16(path: Path, folder: str) -> Path:
    from onnxruntime.transformers import float16

    onnx.save(float16.convert_float_to_float16(onnx.load(path)), Path(folder, path.name))
    return Path(folder, path.name)


def transcriptions(
    title: str, encode: Callable[[], Step], follows: Sequence[int] = ()
) -> Generation:
    totals = []
    for _ in range(TRANSCRIPTIONS):
        start = time.perf_counter()
        step = encode()
        encoding = (time.perf_counter() - start) * 1e3
        generation = Generation(step, WHISPER_PROMPT, SPOKEN_TOKENS, follows)
        totals.append(encoding + sum(generation.times))
    click.echo(f"{title}: median {np.median(totals):.1f} ms, the first {totals[0]:.0f}")
    return generation


def whisper(folder: Path, options: Sequence[dict[str, str]], checked: int) -> Iterator[bool]:
    features = np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)

    def our_encoding(
        encoder: onnx2cudnn.Session, decoder: onnx2cudnn.Session, state: onnx2cudnn.State
    ) -> Step:
        state.reset()
        (heard,) = encoder.run({"input_features": features}).values()
        return our_step(decoder, state, encoder_hidden_states=heard)

    def peers_encoding(encoder: Peer, first: Peer, later: Peer) -> Step:
        (heard,) = encoder.run({"input_features": features.astype(encoder.dtype)}).values()
        return growing_step(first, later, {"encoder_hidden_states": heard})

    results = []
    for each in options:
        title = f"{folder.name}, prefer {each['prefer']}"
        encoder, decoder = (
            onnx2cudnn.Session(folder / f"{name}.onnx", **each)
            for name in ("encoder_model", "decoder_model_merged")
        )
        with encoder, decoder:
            (heard,) = encoder.run({"input_features": features}).values()
            prepared(
                title,
                decoder,
                {"input_ids": (1, (1, len(WHISPER_PROMPT))), "encoder_hidden_states": heard.shape},
            )
            encode = functools.partial(our_encoding, encoder, decoder, decoder.state())
            results.append((title, transcriptions(title, encode)))
    paths = [folder / f"{name}_model.onnx" for name in ("encoder", "decoder", "decoder_with_past")]
    for (title, ours), is_halved in itertools.product(results if checked else (), (False, True)):
        with tempfile.TemporaryDirectory() as scratch:
            peers = [Peer(in_fp16(path, scratch) if is_halved else path) for path in paths]
        peer_title = (
            f"{folder.name}, ONNX Runtime on {peers[0].device} in {peers[0].dtype.__name__}"
        )
        theirs = transcriptions(peer_title, functools.partial(peers_encoding, *peers), ours.tokens)
        if not is_halved:
            yield compare(title, ours, theirs)


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--prefer", multiple=True, default=["fastest"], help="Give it twice for both.")
@click.option("--generations", default=1, help="Show the device's memory over so many.")
@click.option("--checked", default=NEW_TOKENS, help="The tokens that ONNX Runtime follows, or 0.")
@click.option("--pytorch", is_flag=True, help="Time torch.compile too, from config.json.")
def main(
    folders: Sequence[Path], prefer: Sequence[str], generations: int, checked: int, pytorch: bool
) -> None:
    options, right = [{"device": "cuda", "precision": "fp16", "prefer": x} for x in prefer], []
    for folder in folders:
        if (folder / "encoder_model.onnx").exists():
            right += whisper(folder, options, checked)
        else:
            right += language_model(folder, options, generations, checked)
            if pytorch:
                times = Generation(pytorch_step(folder), [0] * PROMPT, NEW_TOKENS + 1).times
                click.echo(f"{folder.name}, torch.compile: {spread(times[1:])}")
    if not all(right):
        raise click.ClickException("some results were wrong")


if __name__ == "__main__":
    main()
