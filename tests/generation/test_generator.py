"""Many callers of one decoder, each of whom must get what it would get alone."""

import asyncio
import copy
import gc
import itertools
import json
import os
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import numpy as np
import onnx
import pytest

from onnx2cudnn import Error, Generator, InputError, Session, UnsupportedError
from onnx2cudnn._generation.runner import Runner
from onnx2cudnn._runtime.devices.recording import RecordingDevice
from tests import inspection, offline
from tests.decoders import BUILT, HEAD, KEY_HEADS, LAYERS, LLAMAS, WORDS, built, logits_at_once
from tests.support import DIGITS, TOLERANCES, real_model

pytestmark = [pytest.mark.filterwarnings("error::RuntimeWarning"), pytest.mark.timeout(600)]

MODEL = LLAMAS["builder"]
PAGE_BYTES = 16 * LAYERS * 2 * KEY_HEADS * HEAD * 4
random = np.random.default_rng(0)
PROMPTS = [random.integers(1, WORDS, n).tolist() for n in (1, 5, 5, 17, 70, 3, 16, 33)]


def assert_greedy(model, prompt, tokens, precision="fp32"):
    """Each token is the likeliest, or as near to that as the precision can tell."""
    logits = logits_at_once(model, np.array([prompt + tokens]))[0, len(prompt) - 1 : -1]
    shortfall = logits.max(1) - logits[range(len(tokens)), tokens]
    assert shortfall.max() <= TOLERANCES[precision] * np.linalg.norm(logits, axis=1).max()


def assert_idle(generator):
    stats = generator.stats()
    assert (stats["queued"], stats["running"], stats["free_pages"]) == (0, 0, stats["pages"])


@pytest.fixture(scope="module")
def session():
    with Session(MODEL, device="cpu", precision="fp32") as session:
        yield session


@pytest.fixture
def generator(session):
    with Generator(session, max_batch=4) as generator:
        yield generator


def assert_all_greedy(model, session, precision="fp32", **options):
    with Generator(session, **{"max_batch": 5, "chunk_tokens": 40} | options) as generator:
        futures = [generator.submit(prompt, 4 + 3 * n) for n, prompt in enumerate(PROMPTS)]
        for n, (prompt, future) in enumerate(zip(PROMPTS, futures, strict=True)):
            assert len(future.result()) == 4 + 3 * n
            assert_greedy(model, prompt, future.result(), precision)
        assert_idle(generator)
        return generator.stats()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("spelling", LLAMAS)
def test_greedy_tokens_among_others(placement, spelling, precision):
    with Session(LLAMAS[spelling], precision=precision, **placement) as session:
        stats = assert_all_greedy(LLAMAS[spelling], session, precision)
        kinds = {step.partition.kind for step in inspection.steps(session)}
        if placement["device"] == "cpu":
            offline.compile_kernels(session)
    assert ("paged_attention" in kinds) == (placement["prefer"] == "fastest")
    assert stats["requests"] == len(PROMPTS) and stats["batches"] < stats["tokens"] / 2


@pytest.mark.parametrize(
    "options",
    [{"prefer": "cudnn"}, {"device": "cpu:a100"}, {"tune": "off", "padding": "skip"}],
    ids=str,
)
@pytest.mark.parametrize("spelling", LLAMAS)
def test_other_plans_compile_and_agree(spelling, options):
    with Session(LLAMAS[spelling], **{"device": "cpu", "precision": "fp16"} | options) as session:
        assert_all_greedy(LLAMAS[spelling], session, "fp16")
        if "device" not in options:
            offline.compile_kernels(session)
            offline.ask_cudnn(session)


@pytest.mark.parametrize("name", BUILT)
def test_the_builders_layers(placement, name):
    path, tokens, expected = built(name, "int4-cpu")
    prompts = [(row, length) for row in (0, 1) for length in (1, 2, 7, 11, 19)]
    with Session(path, precision="fp32", **placement) as session:
        with Generator(session, max_batch=1) as generator:
            alone = [generator.generate(tokens[row, :length], 12) for row, length in prompts]
        with Generator(session, max_batch=4, chunk_tokens=8) as generator:
            futures = [generator.submit(tokens[row, :length], 12) for row, length in prompts]
            assert [future.result() for future in futures] == alone
        firsts = [expected[row, length - 1].argmax() for row, length in prompts]
        assert [new[0] for new in alone] == firsts
        # As one prompt, with nothing carried, a text must lead to its own last token.
        with Generator(session, max_batch=1) as generator:
            for (row, length), new in zip(prompts, alone, strict=True):
                assert generator.generate([*tokens[row, :length], *new[:-1]], 1) == new[-1:]


def windowed(*windows):
    """Each layer's, or 0."""
    model = copy.deepcopy(MODEL)
    layers = (node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    for node, window in zip(layers, windows, strict=True):
        node.attribute.append(onnx.helper.make_attribute("local_window_size", window or -1))
    return model


@pytest.mark.parametrize(("windows", "precision"), [((20, 0), "fp32"), ((5, 17), "fp16")])
def test_a_windowed_layer_keeps_only_its_window(placement, windows, precision):
    """Whole caches would have room for 288 tokens."""
    model, start = windowed(*windows), np.random.default_rng(1).integers(1, WORDS, 300).tolist()
    options = {"max_batch": 2, "chunk_tokens": 16, "cache_bytes": 19 * PAGE_BYTES}
    with Session(model, precision=precision, **placement) as session:
        if precision == "fp16":
            options["cache_bytes"] //= 2
        with Generator(session, **options) as generator:
            prompts = [start, [*start, 7], *PROMPTS[2:5]]
            futures = [generator.submit(prompt, 40) for prompt in prompts]
            for prompt, future in zip(prompts, futures, strict=True):
                assert_greedy(model, prompt, future.result(), precision)
            assert_idle(generator)
            assert generator.stats()["reused_tokens"] == 288
            assert inspection.cache_bytes(session) <= options["cache_bytes"]


def test_requests_wait_for_a_small_cache_and_one_that_cannot_fit_is_refused(session):
    stats = assert_all_greedy(MODEL, session, cache_bytes=7 * PAGE_BYTES)
    assert stats["pages"] == 6
    with Generator(session, cache_bytes=3 * PAGE_BYTES) as generator:
        assert len(generator.generate([1] * 30, 3)) == 3
        with pytest.raises(InputError, match="34 tokens, and the cache has room for 33"):
            generator.generate([1] * 30, 4)
    with pytest.raises(InputError, match="raise cache_bytes"):
        Generator(session, cache_bytes=PAGE_BYTES)


def test_the_memory_limit_bounds_the_cache_and_closing_frees_it(device):
    with Session(MODEL, device=device, memory_limit=(limit := 100 << 20)) as session:
        held = []
        for _ in range(3):
            stats = assert_all_greedy(MODEL, session, "tf32", max_batch=512, cache_bytes=1 << 40)
            assert 1 < stats["pages"] < limit / 2 / PAGE_BYTES
            held.append(inspection.held_bytes(session))
    assert held[-1] < limit / 2


def test_a_second_generator_keeps_to_its_own_bytes(device):
    with Session(MODEL, device=device) as session:
        assert_all_greedy(MODEL, session, "tf32", cache_bytes=1 << 20)
        with Generator(session, max_batch=512, cache_bytes=(nbytes := 5 << 20)) as generator:
            generator.generate(PROMPTS[3], 4)
            assert nbytes * 0.9 < inspection.cache_bytes(session) <= nbytes


def test_a_common_start_is_computed_once(generator):
    start = PROMPTS[4][:50]
    futures = {n: generator.submit([*start, n], 5) for n in range(3)}
    for n, future in futures.items():
        assert_greedy(MODEL, [*start, n], future.result())
    assert generator.stats()["reused_tokens"] == 2 * 48
    other = [start[0] % 7 + 1, *start[1:]]  # its later pages have the same tokens, and other keys
    assert_greedy(MODEL, other, generator.generate(other, 5))
    assert generator.stats()["reused_tokens"] == 2 * 48


@pytest.mark.parametrize("spelling", LLAMAS)
def test_after_prepare_no_request_builds_anything(monkeypatch, spelling):
    device = RecordingDevice()
    monkeypatch.setattr("onnx2cudnn._api.session.open_device", lambda *_: (device, None))
    with (
        Session(LLAMAS[spelling], precision="fp16") as session,
        Generator(session, max_batch=5, chunk_tokens=40) as generator,
    ):
        generator.prepare(70, 200, temperature=1)
        device.events.clear()
        prompts = [*PROMPTS, *[[n] * 3 for n in range(5)]]
        wait([generator.submit(x, 200 - 9 * n, temperature=2) for n, x in enumerate(prompts)])
        kinds = [event.kind for event in device.events]
        assert kinds.count("replay") == generator.stats()["batches"] and "load" not in kinds


@pytest.mark.parametrize("name", ["windowed", "lfm2"])
def test_preparing_disturbs_no_running_request(placement, name):
    model = windowed(5, 0) if name == "windowed" else built(name, "fp32-cpu")[0]
    with (
        Session(model, precision="fp32", **placement) as session,
        Generator(session, max_batch=2, chunk_tokens=4) as generator,
    ):
        alone = [generator.generate(prompt, 60) for prompt in PROMPTS[:4]]
        futures = [generator.submit(prompt, 60) for prompt in PROMPTS[:4]]
        generator.prepare(9, 30)
        assert [future.result() for future in futures] == alone
        assert [generator.generate(prompt, 60) for prompt in PROMPTS[:4]] == alone
        with pytest.raises(InputError, match="the model takes at most"):
            generator.prepare(1200, 1)
        generator.close()
        with pytest.raises(Error, match="the generator is closed"):
            generator.prepare(1, 1)


def test_prepare_refuses_a_vast_length_before_it_makes_a_prompt_of_it(generator):
    with pytest.raises(InputError, match="the model takes at most 1200"):
        generator.prepare(1 << 50, 1)


def test_the_next_round_is_queued_before_this_one_is_read(generator, monkeypatch):
    events, launch = [], Runner.launch

    def noted(runner, batch):
        events.append("launch")
        result = launch(runner, batch)
        return lambda: events.append("read") or result()

    monkeypatch.setattr(Runner, "launch", noted)
    assert_greedy(MODEL, PROMPTS[3], generator.generate(PROMPTS[3], 4))
    assert events == ["launch", *["launch", "read"] * 3, "read"]


def test_a_hybrids_states_survive_a_fault_that_shows_a_round_late(placement, monkeypatch):
    path, tokens, _ = built("lfm2", "fp32-cpu")
    reads, launch = itertools.count(1), Runner.launch

    def faulty(runner, batch):
        def read():
            if next(reads) % 5 == 0:
                raise Error("another request's fault")
            return result()

        result = launch(runner, batch)
        return read

    with Session(path, precision="fp32", **placement) as session, Generator(session) as generator:
        alone = generator.generate(tokens[0], 30)
        monkeypatch.setattr(Runner, "launch", faulty)
        assert generator.generate(tokens[0], 30) == alone and next(reads) > 35


def test_streams_that_are_woken_seldom_miss_no_token(generator, monkeypatch):
    monkeypatch.setattr("onnx2cudnn._generation.worker._WAKING_SECONDS", 0.002)
    with ThreadPoolExecutor(8) as threads:
        streamed = [*threads.map(lambda prompt: [*generator.stream(prompt, 30)], PROMPTS)]
    assert streamed == [generator.generate(prompt, 30) for prompt in PROMPTS]


def test_another_thread_gets_the_session_while_a_request_runs(session, generator):
    stream = generator.stream([1], 1100)
    next(stream)
    with session.state() as state:
        state.run({"input_ids": [[3]], "attention_mask": [[1]]})
    assert generator.stats()["running"] == 1
    stream.close()


@pytest.mark.parametrize("name", ["smollm2", "distilgpt2"])
def test_trained_models_give_the_tokens_of_transformers(placement, name):
    folder = real_model(f"trained/{name}", "python tools/trained_decoders.py")
    cases = json.loads((folder / "greedy.json").read_text())
    cases = cases[:4] if placement["device"] == "cpu" else cases
    with (
        Session(folder / "model.onnx", precision="fp32", **placement) as session,
        Generator(session, max_batch=16, chunk_tokens=256) as generator,
    ):
        futures = [generator.submit(prompt, len(new)) for prompt, new in cases]
        assert [future.result() for future in futures] == [new for _, new in cases]
        assert generator.stats()["reused_tokens"] > 0


def test_a_token_of_stop_is_the_last(generator):
    whole = generator.generate(PROMPTS[3], 12)
    expected = whole[: whole.index(whole[4]) + 1]
    assert generator.generate(PROMPTS[3], 12, stop=[whole[4]]) == expected
    assert [*generator.stream(np.array(PROMPTS[3]), max_new_tokens=12, stop=whole[4])] == expected
    assert_idle(generator)


def probabilities(logits, temperature, top_k=WORDS, top_p=1.0):
    order = np.argsort(-logits)[:top_k]
    weights = np.exp((logits[order] - logits.max()) / temperature, dtype="d")
    kept = (weights.cumsum() - weights) < top_p * weights.sum()
    return np.bincount(order[kept], weights[kept] / weights[kept].sum(), len(logits))


@pytest.mark.parametrize(
    "choices",
    [
        {"temperature": 1.5},
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.5},
    ],
    ids=str,
)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_frequencies_follow_the_distribution(placement, precision, choices):
    count = 3000
    expected = probabilities(logits_at_once(MODEL, np.array([[7]]))[0, 0], **choices)
    with (
        Session(MODEL, precision=precision, **placement) as session,
        Generator(session) as generator,
    ):
        futures = [generator.submit([7], 1, seed=seed, **choices) for seed in range(count)]
        found = np.bincount([future.result()[0] for future in futures], minlength=WORDS)
        if placement["device"] == "cpu":
            offline.compile_kernels(session)
    assert (abs(found - count * expected) <= 4.5 * np.sqrt(count * expected)).all()


def test_a_seed_gives_the_same_tokens_whatever_runs_beside_it(placement):
    path, tokens, _ = built("qwen3", "fp32-cpu")  # whose vocabulary is large enough to need a sort
    settings = [
        {},
        {"temperature": 1},
        {"temperature": 1, "top_k": 9},
        {"temperature": 1, "top_p": 0.9},
    ]
    settings = [{"seed": 5} | each for each in [*settings, {"temperature": 1, "top_k": 300}]]
    with Session(path, precision="fp32", **placement) as session, Generator(session) as generator:
        alone = [generator.generate(tokens[0], 20, **each) for each in settings]
        for count in 3, 5:
            futures = [generator.submit(tokens[0], 20, **each) for each in settings[:count]]
            assert [future.result() for future in futures] == alone[:count]
        assert generator.generate(tokens[0], 20, temperature=3, top_k=1) == alone[0]
        assert generator.generate(tokens[0], 20, temperature=1e-40, top_p=1e-50) == alone[0]
        others = [generator.generate(tokens[0], 20, temperature=1, seed=x) for x in (6, None, None)]
    assert len({tuple(x) for x in (alone[1], *others)}) == 4 and len(set(alone[1])) > 10


@pytest.mark.parametrize(
    ("prompt", "choices", "message"),
    [
        ([], {}, "the prompt is empty"),
        ("hello", {}, "flat sequence of token ids"),
        ([[1, 2]], {}, "flat sequence of token ids"),
        ([1, [2]], {}, "flat sequence of token ids"),
        ([1.0], {}, "flat sequence of token ids"),
        ([1, WORDS], {}, "holds 48, and the model's tokens are 0 to 47"),
        ([-1], {}, "holds -1"),
        ([1] * 1199, {}, "1201 tokens, and the model takes at most 1200"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"temperature": np.nan}, "temperature is nan"),
        ([1], {"top_k": 0}, "top_k is 0"),
        ([1], {"top_p": 1.5}, "top_p is 1.5"),
        ([1], {"seed": "a"}, "seed is 'a'"),
        ([1], {"stop": ["</s>"]}, "stop must be"),
    ],
)
def test_a_bad_request_fails_alone(generator, prompt, choices, message):
    good, choices = generator.submit(PROMPTS[1], 5), {"max_new_tokens": 2} | choices
    with pytest.raises(InputError, match=message):
        raise generator.submit(prompt, **choices).exception()
    with pytest.raises(InputError, match=message):
        next(generator.stream(prompt, **choices))
    assert_greedy(MODEL, PROMPTS[1], good.result())


@pytest.mark.parametrize("spelling", LLAMAS)
def test_the_last_position_is_served(spelling):
    model, prompt = LLAMAS[spelling], [*range(WORDS)] * 24 + [1] * 45
    with Session(model, device="cpu", precision="fp32") as session, Generator(session) as generator:
        assert_greedy(model, prompt, generator.generate(prompt, 3))
        with pytest.raises(InputError, match="at most 1200"):
            generator.generate(prompt, 4)


def with_words(model, change):
    model = copy.deepcopy(model)
    (table,) = (x for x in model.graph.initializer if x.name == "words")
    table.CopyFrom(
        onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(table).copy()), "words")
    )
    return model


def spoilt(table):
    table[1] = np.nan
    return table


@pytest.mark.parametrize(
    ("change", "bad", "message"),
    [(spoilt, 1, "not finite"), (lambda table: table[:-1], WORDS - 1, "out of range")],
    ids=["NaN in its pages", "a run that fails"],
)
@pytest.mark.parametrize("spelling", LLAMAS)
def test_a_request_that_fails_as_it_runs_harms_no_other(placement, spelling, change, bad, message):
    model = with_words(LLAMAS[spelling], change)
    with (
        Session(model, precision="fp32", **placement) as session,
        Generator(session, cache_bytes=9 * PAGE_BYTES) as generator,
    ):
        for length in 14, 3, 20, 2:  # so that each takes over the pages of those before it
            prompts = [[word] * length for word in (5, bad, 6, 7)]
            futures = [generator.submit(prompt, 3, stop=[1, WORDS - 1]) for prompt in prompts]
            with pytest.raises(Error, match=message):
                futures.pop(1).result()
            for word, future in zip((5, 6, 7), futures, strict=True):
                assert_greedy(LLAMAS[spelling], [word] * length, future.result())
        assert_idle(generator)


def test_a_stream_has_all_its_tokens_before_its_error(placement):
    good = two_greedy_tokens([1])
    model, streamed = with_words(MODEL, lambda table: table[: max(good)]), []
    with (
        Session(model, precision="fp32", **placement) as session,
        Generator(session) as generator,
        pytest.raises(InputError, match="out of range"),
    ):
        streamed.extend(generator.stream([1], 9))
    assert streamed == good[: good.index(max(good)) + 1]


def test_a_stream_has_all_its_tokens_before_an_error_in_starting_a_run(generator, monkeypatch):
    runs, run, streamed = iter(range(2)), Runner.launch, []

    def twice(*arguments):
        if next(runs, None) is None:
            raise Error("no room")
        return run(*arguments)

    monkeypatch.setattr(Runner, "launch", twice)
    with pytest.raises(Error, match="no room"):
        streamed.extend(generator.stream([1], 9))
    assert streamed == two_greedy_tokens([1])


def test_cancelling_frees_a_place_that_runs_or_waits(session):
    with Generator(session, max_batch=1) as generator:
        stream = generator.stream([1], 1100)
        assert [next(stream), next(stream)] == two_greedy_tokens([1])
        waiting, last = generator.submit([2], 1100), generator.submit([3], 2)
        assert waiting.cancel()
        stream.close()
        assert last.result() == two_greedy_tokens([3])
        assert not wait([waiting], timeout=60).not_done and generator.stats()["tokens"] < 1100
        assert_idle(generator)


def two_greedy_tokens(prompt):
    first = logits_at_once(MODEL, np.array([prompt]))[0, -1].argmax()
    return [first, logits_at_once(MODEL, np.array([[*prompt, first]]))[0, -1].argmax()]


def test_threads_coroutines_and_plain_runs_together(session, generator):
    async def streamed(prompt, count):
        tokens = []
        async for token in generator.stream_async(prompt, max_new_tokens=900):
            tokens.append(token)
            if len(tokens) == count:
                return tokens

    async def all_streamed():
        return await asyncio.gather(*(streamed(prompt, 6) for prompt in PROMPTS))

    with ThreadPoolExecutor(8) as threads:
        found = threads.map(generator.generate, PROMPTS, [6] * 8)
        with session.state() as state:
            logits = state.run({"input_ids": [[3]], "attention_mask": [[1]]})["logits"]
        streams, found = asyncio.run(all_streamed()), [*found]
    assert streams == found
    for prompt, tokens in zip(PROMPTS, found, strict=True):
        assert_greedy(MODEL, prompt, tokens)
    assert logits.argmax() == two_greedy_tokens([3])[0]
    generator.close()
    assert generator.stats()["tokens"] < 900 * 8


def test_a_callback_may_ask_for_more(generator):
    found, done = [], threading.Event()

    def again(future):
        found.extend(generator.generate([3, *future.result()], 1))
        done.set()

    generator.submit([3], 1).add_done_callback(again)
    assert done.wait(60) and found == two_greedy_tokens([3])[1:]


def test_closing_finishes_requests_and_ctrl_c_cancels_them(session):
    with Generator(session) as generator:
        future = generator.submit([3], 2)
    assert future.result(0) == two_greedy_tokens([3])
    with pytest.raises(Error, match="closed"):
        generator.generate([3], 1)
    generator = Generator(session)
    future = generator.submit([3], 1100)
    with pytest.raises(KeyboardInterrupt), generator:
        raise KeyboardInterrupt
    with pytest.raises(CancelledError):
        future.result(0)


def test_a_dropped_generator_finishes_and_leaves_no_thread(session):
    before = set(threading.enumerate())
    future = Generator(session).submit([3], 2)
    gc.collect()
    assert future.result() == two_greedy_tokens([3])
    while set(threading.enumerate()) - before:
        time.sleep(0.01)


def test_a_closed_session_and_a_fork_are_errors():
    with Generator(session := Session(MODEL, device="cpu")) as generator:
        if not (child := os.fork()):
            try:
                generator.generate([1], 1)
            except Error as error:
                os._exit("fork" not in str(error))
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        session.close()
        with pytest.raises(Error, match="the session is closed"):
            generator.generate([1], 5)
        assert_idle(generator)


def edited(model, node, *nodes):
    """With `nodes` in place of the one that gives the tensor `node`."""
    model = copy.deepcopy(model)
    place = next(i for i, x in enumerate(model.graph.node) if node in x.output)
    del model.graph.node[place]
    for text in reversed(nodes):
        model.graph.node.insert(place, onnx.parser.parse_node(text))
    return model


def test_rows_that_affect_each_other_take_turns():
    scaled = "e = Gather(words, input_ids)", "top = ReduceMax(e)", "x0 = Mul(e, top)"
    model = edited(MODEL, "x0", *scaled)
    with Session(model, device="cpu", precision="fp32") as session:
        with Generator(session, max_batch=1) as generator:
            alone = [generator.generate(prompt, 5) for prompt in PROMPTS]
        with pytest.warns(RuntimeWarning, match="take turns.*ReduceMax"):
            generator = Generator(session)
        with generator:
            assert [x.result() for x in [generator.submit(x, 5) for x in PROMPTS]] == alone


def test_a_model_with_no_positions_is_not_padded():
    model = edited(
        LLAMAS["plain"],
        "column",
        "column = Unsqueeze(places, second)",
        "position_ids = Unsqueeze(places, first)",
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([0]), "first"))
    del model.graph.input[2]
    warning = pytest.warns(RuntimeWarning, match="one length.*position_ids")
    with Session(model, device="cpu", precision="fp32") as session, warning:
        assert_all_greedy(model, session)


def test_a_merged_decoder_and_a_head_with_a_cap(placement):
    head = "raw = MatMul(final, head)", "small = Mul(raw, root)", "logits = Tanh(small)"
    merged = copy.deepcopy(model := edited(LLAMAS["plain"], "logits", *head))
    graph, names = merged.graph, [y.name for y in model.graph.output]

    def branch(mark):
        nodes, own = copy.deepcopy([*graph.node]), {y for x in graph.node for y in x.output}
        for node in nodes:
            node.input[:] = [x + mark * (x in own) for x in node.input]
            node.output[:] = [y + mark for y in node.output]
        return onnx.helper.make_graph(
            nodes, mark, [], [onnx.ValueInfoProto(name=y + mark) for y in names]
        )

    branches = {"then_branch": branch("+"), "else_branch": branch("-")}
    del graph.node[:]
    graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], names, **branches))
    graph.input.append(
        onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    )
    with Session(merged, precision="fp32", **placement) as session:
        assert_all_greedy(model, session)


def test_models_that_it_cannot_feed():
    with pytest.raises(UnsupportedError, match="export it with its KV cache"):
        Generator(Session(DIGITS, device="cpu"))
    with pytest.raises(UnsupportedError, match="cannot feed the input 'block_table'"):
        Generator(Session(built("qwen3", "fp16-paged")[0], device="cpu"))
    with pytest.raises(InputError, match="takes a Session"):
        Generator(DIGITS)


@pytest.mark.parametrize("spelling", LLAMAS)
def test_steps_are_replayed_and_the_head_sees_only_the_last_token(monkeypatch, spelling):
    device = RecordingDevice()
    monkeypatch.setattr("onnx2cudnn._api.session.open_device", lambda *_: (device, None))
    with Session(LLAMAS[spelling], precision="fp16") as session, Generator(session) as generator:
        generator.generate([1] * 20, 9)
        device.events.clear()
        generator.generate([2] * 20, 100)
        kinds = [event.kind for event in device.events]
        assert kinds.count("replay") == 99 and "load" not in kinds
        _trial, *programs = inspection.programs(session)
        stored = [y for x in programs for step in x.steps for y in step.partition.outputs]
        assert {y.size for y in stored if y.shape[-1:] == (WORDS,)} == {WORDS}
