"""Decoders that generate tokens, through a state and through plain runs."""

import copy
import itertools
import json
import sys

import numpy as np
import onnx
import pytest

from onnx2cudnn import InputError, Session
from onnx2cudnn._api.preparing import ranges_to_prepare
from onnx2cudnn._runtime.devices.recording import RecordingDevice
from tests import inspection, offline
from tests.decoders import (
    HEAD,
    KEY_HEADS,
    LAYERS,
    LLAMAS,
    WORDS,
    feeds,
    logits_at_once,
    no_past,
    text,
)
from tests.runtime.recording import Recorder
from tests.support import TOLERANCES, assert_close, call, onnxruntime_session, parse, random_inputs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=LLAMAS)
def llama(request):
    return LLAMAS[request.param]


def in_pieces(state, model, ids, counts):
    ends = list(itertools.accumulate(counts, initial=0))
    pieces = (feeds(model, ids[:, start:end], start) for start, end in itertools.pairwise(ends))
    return np.concatenate([state.run(inputs)["logits"] for inputs in pieces], 1)


@pytest.mark.parametrize(
    ("precision", "batch"),
    [("fp32", 1), ("tf32", 2), ("fp16", 1), ("fp16", 5), ("fp16", 9), ("bf16", 3)],
)
def test_tokens_in_pieces_give_what_they_give_at_once(placement, llama, precision, batch):
    """The cache outgrows its first bucket, and takes a second turn of a chat on the way."""
    counts = [250, *[1] * 10, 70, 1, 1]
    ids = text(batch, sum(counts))
    with (
        Session(llama, precision=precision, tune="off", **placement) as session,
        session.state() as state,
    ):
        got, expected = in_pieces(state, llama, ids, counts), logits_at_once(llama, ids)
        if placement["device"] == "cpu":
            offline.compile_kernels(session)
    for piece in (slice(250), slice(250, 260), slice(260, 330), slice(330, None)):
        assert_close(got[:, piece], expected[:, piece], TOLERANCES[precision])


@pytest.mark.parametrize("prompt", [1, 200])
def test_a_step_takes_six_launches_for_each_layer_and_copies_no_cache(llama, prompt):
    recorder = Recorder(llama, precision="fp16")
    runner = recorder.runner()
    recorder.advance(runner, feeds(llama, text(1, prompt), 0))
    for seen in range(prompt, 600):
        copied = recorder.device.copied_bytes
        events = recorder.advance(runner, feeds(llama, text(1, 1), seen))
        if seen not in (prompt, 257, 513):  # where a bucket starts
            assert (
                recorder.device.copied_bytes - copied < 17 * seen + 1024
            )  # the mask, and positions
            assert not events["load"]
    assert events["replay"] == 1
    families = [launch.plan.engine.split(",")[0] for launch in recorder.events("launch")]
    assert families[-7:] == ["matvec", "append", "attention", *["matvec"] * 4]
    assert len(families) <= 6 * LAYERS + 9


def test_cudnn_reads_the_cache_where_it_lies(llama):
    with Session(llama, device="cpu", precision="fp16", prefer="cudnn") as session:
        in_pieces(session.state(), llama, text(1, 7), [5, 1, 1])
        steps = inspection.programs(session)[-1].steps
        offline.ask_cudnn(session)
    attention = [step for step in steps if step.partition.kind == "attention"]
    assert [step.backend for step in attention] == ["cudnn"] * LAYERS
    assert all(x.root.op.name == "append" for step in attention for x in step.partition.inputs[1:3])


def test_a_padded_batch_gives_what_each_gives_alone(placement, llama):
    """The plain export is padded on the left, and GroupQueryAttention on the right."""
    lengths, longest, on_left = np.array([9, 1, 4, 7, 2, 9, 5, 3]), 9, llama is LLAMAS["plain"]
    texts = [text(1, length + 4, seed)[0] for seed, length in enumerate(lengths)]
    mask = np.int64(np.arange(longest) < lengths[:, None])
    mask = mask[:, ::-1] if on_left else mask
    prompts = np.zeros(mask.shape, np.int64)
    prompts[mask == 1] = np.concatenate([ids[:-4] for ids in texts])
    with (
        Session(llama, precision="fp16", tune="off", **placement) as session,
        session.state() as state,
    ):
        first = state.run(feeds(llama, prompts, 0, mask))["logits"]
        got = [first[np.arange(8), np.full(8, -1) if on_left else lengths - 1]]
        for step in range(4):
            ids, mask = (
                np.array([[x[step - 4]] for x in texts]),
                np.pad(mask, ((0, 0), (0, 1)), constant_values=1),
            )
            got.append(state.run(feeds(llama, ids, longest + step, mask))["logits"][:, 0])
    for sample, ids in enumerate(texts):
        assert_close(
            np.stack(got, 1)[sample], logits_at_once(llama, ids[None])[0, -5:], TOLERANCES["fp16"]
        )


def test_states_keep_apart_and_reuse_a_closed_ones_memory(placement, llama):
    texts = [text(1, 12, seed) for seed in range(3)]
    with Session(llama, precision="fp16", tune="off", **placement) as session:
        with session.state() as earlier:
            in_pieces(earlier, llama, texts[2], [4, *[1] * 8])
        states, got = [session.state(), session.state()], [[], []]
        for start, end in itertools.pairwise([0, *range(3, 13)]):
            for state, ids, logits in zip(states, texts, got, strict=False):
                logits.append(state.run(feeds(llama, ids[:, start:end], start))["logits"])
    for ids, logits in zip(texts, got, strict=False):
        assert_close(np.concatenate(logits, 1), logits_at_once(llama, ids), TOLERANCES["fp16"])


def test_no_error_spoils_a_cache_that_is_written_in_place(placement, llama):
    ids = text(1, 9)
    with (
        Session(llama, precision="fp32", tune="off", **placement) as session,
        session.state(9) as state,
    ):
        in_pieces(state, llama, ids, [5, 1, 1, 1])
        bad = [feeds(llama, np.int64([[WORDS]]), 8), feeds(llama, text(1, 2), 8)]
        if llama is LLAMAS["builder"]:
            bad.append(feeds(llama, text(1, 1), 8, np.zeros((1, 9), np.int64)))
        for inputs in bad:
            with pytest.raises(InputError, match=r"out of range|capacity"):
                state.run(inputs)
        got = state.run(feeds(llama, ids[:, 8:], 8))["logits"]
    assert_close(got, logits_at_once(llama, ids)[:, 8:], 1e-5)


def test_memory_is_flat_over_generations(llama):
    recorder, used = Recorder(llama, RecordingDevice(), precision="fp16"), []
    for _ in range(5):
        runner = recorder.runner()
        for seen, count in [(0, 250), *((seen, 1) for seen in range(250, 270))]:
            events = recorder.advance(runner, feeds(llama, text(1, count), seen))
        runner.close()
        used.append(recorder.device.used_bytes)
    assert len(set(used[1:])) == 1
    assert set(events) == {"replay", "launch"}


@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
def test_prepared_prefills_and_steps_only_replay_graphs(llama, prefer):
    recorder = Recorder(llama, precision="fp16", prefer=prefer, tune="off")
    ranges = {"input_ids": (1, (1, 4)), "attention_mask": (1, (1, 300))}
    recorder.prepare(ranges_to_prepare(recorder.engine, ranges, {}))
    runner, seen = recorder.runner(), 0
    for count in [3, *[4] * 62, *[1] * 10]:
        events = recorder.advance(runner, feeds(llama, text(1, count), seen))
        assert set(events) == {"replay", "launch"}
        seen += count


@pytest.mark.parametrize("names_caches", [False, True])
def test_nothing_is_compiled_after_prepare(placement, llama, names_caches, tmp_path):
    ranges = {"input_ids": (1, (1, 4)), "attention_mask": (1, (1, 300))}
    if names_caches:
        ranges |= dict.fromkeys(no_past(llama, 1), (1, KEY_HEADS, (0, 299), HEAD))
    counts, ids = [3, *[4] * 62, *[1] * 10], text(1, 261)
    with Session(llama, precision="fp16", **placement) as session:
        session.prepare(ranges)
        engine = inspection.engine_of(session)
        built, programs = engine.templates.compiled, inspection.built_programs(session)
        with session.state() as state:
            assert_close(
                in_pieces(state, llama, ids, counts), logits_at_once(llama, ids), TOLERANCES["fp16"]
            )
        if names_caches:
            session.run(feeds(llama, ids[:, :3], 0) | no_past(llama, 1))
            assert session.report(ranges).to_dict()["buckets"]
        assert (engine.templates.compiled, inspection.built_programs(session)) == (built, programs)
        session.save(tmp_path / "llama.o2c")
    with (
        Session(tmp_path / "llama.o2c", device=placement["device"]) as session,
        session.state() as state,
    ):
        assert_close(
            in_pieces(state, llama, ids, [3, 1]),
            logits_at_once(llama, ids[:, :4]),
            TOLERANCES["fp16"],
        )


def test_plain_runs_on_their_own_outputs_compile_nothing_for_each_token(placement, llama):
    ids, past, got = text(1, 40), no_past(llama, 1), []
    with Session(llama, precision="fp16", **placement) as session:
        for start, end in itertools.pairwise([0, *range(4, 41)]):
            outputs = session.run(feeds(llama, ids[:, start:end], start) | past)
            got.append(outputs.pop("logits"))
            past = {name.replace("present", "past_key_values"): y for name, y in outputs.items()}
        assert len({variant.linked for variant in inspection.variants(session)}) == 2
        with session.state() as state:  # a cache that is fed goes on in place
            state.run(feeds(llama, ids[:, :1], 40) | past)
            last = state.run(feeds(llama, ids[:, 1:2], 41))["logits"]
    expected = logits_at_once(llama, np.hstack([ids, ids[:, :2]]))
    assert_close(np.concatenate(got, 1), expected[:, :40], TOLERANCES["fp16"])
    assert_close(last, expected[:, 41:], TOLERANCES["fp16"])


CROSS = parse(
    'float[1,2,1,16] q, float[1,2,1,16] new, float[1,2,past,16] "past_key_values.0.decoder.key", '
    'float[1,2,heard,16] "past_key_values.0.encoder.key", float[1,2,heard,16] "past_key_values.0.encoder.value"',
    """"present.0.decoder.key" = Concat<axis=2>("past_key_values.0.decoder.key", new)
    own = Attention(q, "present.0.decoder.key", "present.0.decoder.key")
    y = Attention(own, "past_key_values.0.encoder.key", "past_key_values.0.encoder.value")""",
    "y present.0.decoder.key",
    opset=23,
)


def test_a_cross_attention_cache_is_fed_and_converted_once(placement):
    random, oracle = np.random.default_rng(0), onnxruntime_session(CROSS)
    heard = {
        f"past_key_values.0.encoder.{x}": random.standard_normal((1, 2, 50, 16), "f")
        for x in ("key", "value")
    }
    past = np.zeros((1, 2, 0, 16), "f")
    with Session(CROSS, precision="fp16", **placement) as session, session.state() as state:
        for step in range(4):
            inputs = {x: random.standard_normal((1, 2, 1, 16), "f") for x in ("q", "new")}
            expected, past = oracle.run(
                None, inputs | heard | {"past_key_values.0.decoder.key": past}
            )
            if not step:
                with pytest.raises(InputError, match=r"encoder\.key' is missing"):
                    state.run(inputs)
            assert_close(
                state.run(inputs if step else inputs | heard)["y"], expected, TOLERANCES["fp16"]
            )
        read = [
            x.root for step in inspection.programs(session)[-1].steps for x in step.partition.inputs
        ]
    assert not [x for x in read if x.rank == 4 and x.shape[2] != 1 and x.layout.dtype == np.float32]


# Caches that cannot simply grow in place, or that something else sees.
ODD_CACHES = {
    "a sliding window": "all = Concat<axis=1>(past, x) present = Slice(all, first, last, one) y = Neg(all)",
    "prepended": "present = Concat<axis=1>(x, past) y = Neg(present)",
    "three pieces": "present = Concat<axis=1>(past, x, x) y = Neg(present)",
    "returned too": "present = Concat<axis=1>(past, x) y = Identity(present)",
    "the past returned": "present = Concat<axis=1>(past, x) y = Identity(past)",
    "beyond float16": "big = Mul(x, huge) present = Concat<axis=1>(past, big) y = Neg(present)",
    "across segments": """present = Concat<axis=1>(past, x) found = NonZero(x) n = Shape<start=1>(found)
        all = Concat<axis=1>(present, past) rows = Slice(all, zero, n, one) y = Neg(rows)""",
    "in a loop": """present = Concat<axis=1>(past, x) y = Loop(twice, "", x) <body = b (int64 i, bool go, float[?,?,?] a)
        => (bool on, float[?,?,?] z) { on = Identity(go) z = Concat<axis=1>(a, past) }>""",
}


@pytest.mark.parametrize("body", ODD_CACHES)
def test_caches_of_other_kinds(placement, body):
    constants = {"first": [-4], "last": [99], "one": [1], "zero": [0], "huge": 1e9, "twice": 2}
    model = parse(
        "float[2,2,8] x, float[2,length,8] past", ODD_CACHES[body], "y present", **constants
    )
    oracle, past = onnxruntime_session(model), np.zeros((2, 0, 8), "f")
    with Session(model, precision="fp16", **placement) as session, session.state() as state:
        for step in range(5):
            x = random_inputs(model)["x"] + step
            expected, past = oracle.run(None, {"x": x, "past": past})
            assert_close(state.run({"x": x})["y"], expected, 1e-6)


@pytest.mark.parametrize("spelling", LLAMAS)
def test_a_state_gives_only_some_outputs_and_fills_buffers(placement, spelling):
    model, ids = copy.deepcopy(LLAMAS[spelling]), text(2, 9)
    model.graph.output.append(onnx.ValueInfoProto(name="final"))
    expected, logits = logits_at_once(model, ids), np.empty((2, 1, WORDS), "f")
    with Session(model, precision="fp32", **placement) as session, session.state() as state:
        assert [*state.run(feeds(model, ids[:, :3], 0), only=["final"])] == ["final"]
        for seen in range(3, 9):
            given = feeds(model, ids[:, seen : seen + 1], seen)
            only = ["logits"] if seen > 5 else None
            with pytest.raises(InputError, match="its buffer is"):
                state.run(given, outputs={"logits": logits[:1]}, only=only)
            found = state.run(given, outputs={"logits": logits}, only=only)
            assert found["logits"] is logits and ("final" in found) == (only is None)
            assert_close(logits[:, 0], expected[:, seen], TOLERANCES["fp32"])
        with pytest.raises(InputError, match="carried by the state"):
            state.run(given, only=["present.0.key"])


@pytest.mark.gpu
def test_a_state_on_a_stream_leaves_its_outputs_on_the_device():
    model, ids = LLAMAS["builder"], text(2, 4)
    with Session(model, device="cuda", precision="fp32") as session, session.state() as state:
        logits = state.run(feeds(model, ids, 0), stream=0)["logits"]
        assert_close(logits.numpy(), logits_at_once(model, ids), TOLERANCES["fp32"])


def test_the_chat_example_prints_the_likeliest_words(tmp_path):
    pytest.importorskip("tokenizers")
    model, words = LLAMAS["plain"], [f"w{i}" for i in range(WORDS)]
    vocabulary = {word: i for i, word in enumerate(words)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    onnx.save(model, tmp_path / "model.onnx")
    ids = [0, 5, 9, 0, 0]  # ChatML's markers are unknown words
    for _ in range(4):
        ids.append(logits_at_once(model, np.array([ids]))[0, -1].argmax())
    options = "--tokens", "4", "--device", "cpu", "--precision", "fp32"
    printed = call(sys.executable, "examples/chat.py", str(tmp_path), "w5 w9 ", *options)
    assert printed.replace(" ", "").strip() == "".join(words[i] for i in ids[5:])
