"""A state's run takes effect whole or not at all, and leaves nothing behind that a later one sees."""

import copy
import inspect
import itertools
import os
import pickle
import sys
import warnings
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from onnx2cudnn import Error, InputError, Session, _runtime
from tests.support import TOLERANCES, assert_close, parse

pytestmark = pytest.mark.filterwarnings("ignore:output 'y' holds:RuntimeWarning")

BATCH, HEADS, HEAD, CAPACITY = 2, 2, 16, 12
WIDTH, POISON, NO_WORD = HEADS * HEAD, 7, 99
_RUNTIME = os.path.dirname(_runtime.__file__)
_DEVICES = os.path.join(_RUNTIME, "devices")
_random = np.random.default_rng(0)
WEIGHTS = {f"w{x}": _random.standard_normal((WIDTH, WIDTH), "f") / 6 for x in "qkv"}
WORDS = np.vstack([_random.standard_normal((POISON, WIDTH), "f"), np.full((1, WIDTH), np.nan, "f")])

_CACHES = ", ".join(f"float[{BATCH},{HEADS},past,{HEAD}] past_{x}" for x in "kv")
_PROJECTIONS = " ".join(f"{x} = MatMul(x, w{x})" for x in "qkv")
_IN_HEADS = " ".join(
    f"{x}s = Reshape({x}, split) {x}h = Transpose<perm=[0,2,1,3]>({x}s)" for x in "qkv"
)
# The carried inputs, the nodes that make `all` of `x`, and the carried outputs.
_LAYERS = {
    "concat": (
        _CACHES,
        f"""{_PROJECTIONS} {_IN_HEADS}
        present_k = Concat<axis=2>(past_k, kh) present_v = Concat<axis=2>(past_v, vh)
        heads = Attention(qh, present_k, present_v) rows = Transpose<perm=[0,2,1,3]>(heads)
        all = Reshape(rows, joined)""",
        "present_k present_v",
    ),
    "gqa": (
        _CACHES,
        f"""{_PROJECTIONS} n = ReduceSum<keepdims=0>(attention_mask, second) m = Sub(n, one)
        last = Cast<to=6>(m) size = Shape<start=1>(attention_mask) end = Squeeze(size)
        total = Cast<to=6>(end) all, present_k, present_v = com.microsoft.GroupQueryAttention<
            num_heads={HEADS}, kv_num_heads={HEADS}>(q, k, v, past_k, past_v, last, total)""",
        "present_k present_v",
    ),
    "recurrent": (
        f"float[{BATCH},1,{WIDTH}] past_h",
        "sum = ReduceSum(x, second) present_h = Add(past_h, sum) all = Identity(present_h)",
        "present_h",
    ),
}
# With a fixed batch, cuDNN reads a cache where it lies, and past its end.
# A bad `pick` fails a run after its caches have been written, on the CPU as on a GPU.
MODELS = {
    kind: parse(
        f"int64[{BATCH},new] ids, int64[{BATCH},total] attention_mask, int64[1] pick, {carried}",
        f"x = Gather(words, ids) {body} y = Gather<axis=1>(all, pick)",
        f"y {outputs}",
        opset=23,
        **WEIGHTS | {"words": WORDS, "split": [0, 0, HEADS, HEAD], "joined": [0, 0, -1]},
        **{"second": [1], "one": 1},
    )
    for kind, (carried, body, outputs) in _LAYERS.items()
}


def in_heads(text, weight):
    return (WORDS[text] @ WEIGHTS[weight]).reshape(-1, HEADS, HEAD).swapaxes(0, 1)


def recomputed(kind, text):
    """What the last token of `text` gives."""
    if kind == "recurrent":
        return WORDS[text].sum(0)
    q, k, v = (in_heads(text, weight) for weight in WEIGHTS)
    weights = np.exp(q[:, -1:] @ k.swapaxes(1, 2) / HEAD**0.5)
    return np.float32(weights @ v / weights.sum(-1, keepdims=True)).ravel()


def carried(kind, texts):
    """The carried inputs that stand for `texts`, with NaN in the rows that a shorter one leaves."""
    if kind == "recurrent":
        return {"past_h": np.stack([WORDS[text].sum(0, keepdims=True) for text in texts])}
    padded = [text + [POISON] * (max(map(len, texts)) - len(text)) for text in texts]
    return {f"past_{x}": np.stack([in_heads(text, f"w{x}") for text in padded]) for x in "kv"}


def feeds(texts, new):
    lengths = np.array([len(text) for text in texts]) + len(new[0])
    mask = np.int64(np.arange(lengths.max()) < lengths[:, None])
    return {"ids": np.int64(new), "attention_mask": mask, "pick": np.int64([-1])}


def check_step(kind, state, texts, new, **more):
    """Runs `new` after `texts`, and gives the texts that the state then holds."""
    y = state.run(feeds(texts, new) | more)["y"]
    texts = [[*text, *tokens] for text, tokens in zip(texts, new, strict=True)]
    for got, text in zip(y, texts, strict=True):
        if POISON not in text:
            assert_close(got[0], recomputed(kind, text), TOLERANCES["fp16"])
    return texts


class Interrupt(KeyboardInterrupt):
    """A Ctrl-C that a test makes, as against a real one."""


@contextmanager
def interrupted(calls):
    """Raises as the runtime enters a function, after so many others."""
    counter = itertools.count()

    def profile(frame, event, _):
        code = frame.f_code
        file = code.co_filename
        if event == "call" and file.startswith(_RUNTIME) and not file.startswith(_DEVICES):
            if not code.co_flags & inspect.CO_GENERATOR and next(counter) == calls:
                raise Interrupt

    sys.setprofile(None if calls is None else profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.fixture(params=["fastest", "cudnn"])
def options(request, device):
    return {"device": device, "prefer": request.param, "precision": "fp16", "tune": "off"}


def each_sample(strategy):
    return st.lists(strategy, min_size=BATCH, max_size=BATCH)


_TOKEN = st.integers(0, POISON)
_RUN = {
    "new": st.one_of(*(each_sample(st.lists(_TOKEN, min_size=n, max_size=n)) for n in (1, 3))),
    "dropped": st.one_of(st.just([0] * BATCH), each_sample(st.integers(0, 4))),
    "is_fed": st.sampled_from([False, False, False, True]),
}


class States(RuleBasedStateMachine):
    """Two states of one session, each with the texts that it should hold. The first is in use."""

    def __init__(self, kind, session):
        super().__init__()
        self.kind, self.session = kind, session
        self.state, self.other = session.state(CAPACITY), session.state(CAPACITY)
        self.texts = self.others_texts = [[]] * BATCH

    def shortened(self, dropped, is_fed):
        """The texts less their last tokens, and what has to be fed for that."""
        if self.kind != "gqa":  # the others can step back only together, and by being fed
            dropped, is_fed = dropped[:1] * BATCH, is_fed or dropped[0]
        texts = [t[: max(len(t) - n, 0)] for t, n in zip(self.texts, dropped, strict=True)]
        return texts, carried(self.kind, texts) if is_fed else {}

    @rule(**_RUN, calls=st.none() | st.integers(0, 60))
    def step(self, new, dropped, is_fed, calls):
        texts, fed = self.shortened(dropped, is_fed)
        if self.kind != "recurrent" and max(map(len, texts)) + len(new[0]) > CAPACITY:
            with pytest.raises(InputError, match="capacity"):
                self.state.run(feeds(texts, new) | fed)
            return
        with suppress(Interrupt), interrupted(calls):
            self.texts = check_step(self.kind, self.state, texts, new, **fed)

    @rule(accepted=each_sample(st.integers(0, 2)))
    def speculate(self, accepted):
        """Each sample drops a draft from its first bad token on."""
        if max(map(len, self.texts)) + 3 <= CAPACITY:
            draft = [[1] * n + [POISON] * (3 - n) for n in accepted]
            self.texts = check_step(self.kind, self.state, self.texts, draft)
            self.step([[2]] * BATCH, [3 - n for n in accepted], False, None)

    @rule(tokens=each_sample(st.integers(0, POISON - 1)))
    def decode(self, tokens):
        for _ in range(min(3, CAPACITY - max(map(len, self.texts)))):
            self.texts = check_step(self.kind, self.state, self.texts, [[x] for x in tokens])

    @rule(**_RUN, spoilt=st.sampled_from(["ids", "pick"]))
    def fail(self, new, dropped, is_fed, spoilt):
        texts, fed = self.shortened(dropped, is_fed)
        inputs = feeds(texts, new) | fed
        inputs[spoilt].flat[-1] = NO_WORD
        with pytest.raises(InputError, match=f"index {NO_WORD} is out of range|capacity"):
            self.state.run(inputs)

    @rule(action=st.sampled_from(["swap", "copy", "reset", "reopen"]))
    def change(self, action):
        if action == "swap":
            self.state, self.other = self.other, self.state
            self.texts, self.others_texts = self.others_texts, self.texts
        elif action == "copy":
            self.other.close()
            self.other, self.others_texts = copy.copy(self.state), self.texts
        elif action == "reset":
            self.state.reset()
            self.texts = [[]] * BATCH
        else:
            self.state.close()
            self.state, self.texts = self.session.state(CAPACITY), [[]] * BATCH

    def teardown(self):
        for _ in range(2):
            self.decode([1] * BATCH)
            self.change("swap")
        self.state.close()
        self.other.close()


@pytest.mark.parametrize("kind", MODELS)
def test_any_history_gives_what_recomputing_gives(options, kind):
    effort = settings(
        max_examples=15, stateful_step_count=20, deadline=None, derandomize=True, database=None
    )
    with Session(MODELS[kind], **options) as session:
        run_state_machine_as_test(lambda: States(kind, session), settings=effort)


def started(kind, state):
    """Gives it five tokens, the last ones as a generation does."""
    texts = check_step(kind, state, [[], []], [[0, 1, 2], [3, 4, 5]])
    for token in (6, 2):
        texts = check_step(kind, state, texts, [[token], [token - 1]])
    return texts


@pytest.mark.parametrize("kept", [(5, 5), (2, 2), (4, 1)], ids=["on", "back", "ragged"])
def test_ctrl_c_anywhere_in_a_run_changes_nothing(options, kept):
    with Session(MODELS["gqa"], **options) as session, session.state() as first:
        texts = started("gqa", first)
        inputs = feeds([text[:n] for text, n in zip(texts, kept, strict=True)], [[POISON]] * 2)
        for calls in itertools.chain([None], itertools.count()):
            with copy.copy(first) as state:
                longer = check_step("gqa", state, texts, [[3], [3]])
                try:
                    with interrupted(calls):
                        state.run(inputs)
                except Interrupt:
                    check_step("gqa", state, longer, [[4], [0]])
                else:
                    if calls is not None:
                        break
    assert calls > 10


@pytest.mark.parametrize("kind", MODELS)
def test_a_warning_that_is_an_error_changes_nothing(options, kind):
    with Session(MODELS[kind], **options) as session, session.state() as state:
        texts = started(kind, state)
        with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="NaN"):
            state.run(feeds(texts, [[POISON] * 3] * 2))
        check_step(kind, state, texts, [[1], [2]])


@pytest.mark.parametrize("kind", ["concat", "gqa"])
def test_running_out_of_memory_changes_nothing(device, kind):
    options = {"device": device, "precision": "fp16", "tune": "off", "memory_limit": 64 << 20}
    with Session(MODELS[kind], **options) as session, session.state() as state:
        texts = started(kind, state)
        with pytest.raises(Error, match="memory"):
            state.run(feeds(texts, [[POISON] * 400_000] * 2))
        check_step(kind, state, texts, [[1], [2]])


@pytest.mark.parametrize("kept", [(5, 5), (5, 2)], ids=["together", "ragged"])
def test_nan_that_a_step_back_drops_is_gone(options, kept):
    with Session(MODELS["gqa"], **options) as session, session.state() as state:
        texts = check_step("gqa", state, started("gqa", state), [[POISON] * 3] * 2)
        texts = [text[:n] for text, n in zip(texts, kept, strict=True)]
        for token in range(5):
            texts = check_step("gqa", state, texts, [[token]] * 2)


def test_dropped_tokens_cannot_be_counted_again(options):
    with Session(MODELS["gqa"], **options) as session, session.state() as state:
        texts = started("gqa", state)
        shorter = check_step("gqa", state, [text[:1] for text in texts], [[6], [6]])
        with pytest.raises(InputError, match="5 earlier tokens for sample 0, and 'past_k' holds 2"):
            state.run(feeds(texts, [[1], [1]]))
        check_step("gqa", state, shorter, [[1], [1]])


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_goes_its_own_way(device, kind, duplicate):
    with Session(MODELS[kind], device=device, precision="fp16", tune="off") as session:
        state = session.state()
        texts = started(kind, state)
        twin = duplicate(state)
        ours = check_step(kind, state, texts, [[1], [2]])
        theirs = check_step(kind, twin, texts, [[5], [6]])
        check_step(kind, state, ours, [[0], [0]])
        state.close()
        check_step(kind, twin, theirs, [[0], [0]])
        with pytest.raises(Error, match="the state is closed"):
            duplicate(state)
        with pytest.raises(Error, match="cannot be pickled"):
            pickle.dumps(twin)
