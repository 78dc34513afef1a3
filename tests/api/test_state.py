import numpy as np
import onnx
import pytest

from onnx2cudnn import Error, InputError, Session
from tests import inspection
from tests.support import assert_close, onnxruntime_session, parse, real_model

# The softmax of each new token's scores against all tokens so far.
DECODER = parse(
    'int64[batch,length] ids, float[batch,past,8] "past_key_values.0.key"',
    """x = Gather(words, ids) "present.0.key" = Concat<axis=1>("past_key_values.0.key", x)
    t = Transpose<perm=[0,2,1]>("present.0.key") s = MatMul(x, t) y = Softmax(s)""",
    "y present.0.key",
    weights="float[20,8] words",
)
ORACLE = onnxruntime_session(DECODER)
COUNTER = parse("float[n,2] x, float[3,?,2] h", "next = Add(h, x) y = Neg(next)", "y next")


def last_row(ids):
    """What the last token gives when all come at once."""
    past = np.zeros((len(ids), 0, 8), np.float32)
    return ORACLE.run(["y"], {"ids": np.int64(ids), "past_key_values.0.key": past})[0][:, -1:]


@pytest.fixture
def decoder(placement):
    with Session(DECODER, precision="fp32", **placement) as session:
        yield session


def test_tokens_one_at_a_time_on_two_states(decoder):
    texts = [np.random.default_rng(n).integers(0, 20, (n, 40)) for n in (1, 3)]
    with decoder.state() as first, decoder.state() as second:
        for state, ids in zip((first, second), texts, strict=True):
            assert list(state.run({"ids": ids[:, :5]})) == ["y"]
        for end in range(6, 41):
            for state, ids in zip((first, second), texts, strict=True):
                y = state.run({"ids": ids[:, end - 1 : end]})["y"]
                assert type(y) is np.ndarray
                assert_close(y, last_row(ids[:, :end]), 1e-5)
    assert (
        inspection.engine_of(decoder).templates.compiled == 3
    )  # a prompt, and a step of each batch


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"ids": [[4, 5, 6]]}, "would grow to 5, past the state's capacity of 4"),
        ({"ids": [[99]]}, "out of range"),
        ({"idz": [[1]]}, "idz"),
        ({}, "ids"),
    ],
)
def test_an_error_leaves_the_state_as_it_was(decoder, bad, message):
    state = decoder.state(capacity=4)
    state.run({"ids": [[1, 2]]})
    with pytest.raises(InputError, match=message):
        state.run(bad)
    assert_close(state.run({"ids": [[3]]})["y"], last_row([[1, 2, 3]]), 1e-5)


def test_feeding_sets_it_and_reset_clears_it(decoder):
    past = decoder.run({"ids": [[7, 8]], "past_key_values.0.key": np.zeros((1, 0, 8), "f")})
    with decoder.state() as state:
        state.run({"ids": [[1, 2, 3]]})
        state.run({"ids": [[9]], "past_key_values.0.key": past["present.0.key"]})
        assert_close(state.run({"ids": [[4]]})["y"], last_row([[7, 8, 9, 4]]), 1e-5)
        state.reset()
        assert state.run({"ids": [[4], [5]]})["y"].shape == (2, 1, 1)
    with pytest.raises(Error, match="the state is closed"):
        state.run({"ids": [[4]]})


def test_what_does_not_grow_starts_as_zeros(device):
    with Session(COUNTER, device=device) as session:
        state = session.state(capacity=1, carry={"next": "h"})
        for count in (1, 2, 3):
            y = state.run({"x": np.ones((5, 2), np.float32)})["y"]
            assert np.array_equal(y, np.full((3, 5, 2), -count))


def test_an_open_head_width_is_not_taken_to_grow(device):
    """As ONNX Runtime's model builder declares it."""
    model = parse(
        "float[batch,new,width] x, float[batch,past,wide] past_x",
        "present_x = Concat<axis=1>(past_x, x) y = ReduceSum(present_x)",
        "y",
    )
    declared = onnx.helper.make_tensor_value_info("present_x", 1, ["batch", "total", "wide"])
    model.graph.output.append(declared)
    with Session(model, device=device) as session, session.state(capacity=3) as state:
        totals = [state.run({"x": np.ones((1, 1, 8), "f")})["y"].item() for _ in range(3)]
    assert totals == [8, 16, 24]


def test_an_empty_output_leaves_a_cache_as_it_was(device):
    """As a merged decoder's cross-attention cache is left, after the first run."""
    body = """present_audio, y = If(first) <
        then_branch = t () => (float[?] a, float[?] b) { a = Neg(audio) b = Identity(a) },
        else_branch = e () => (float[?] c, float[?] d) { c = Identity(nothing) d = Identity(past_audio) }>"""
    inputs = "float[frames] audio, bool first, float[frames] past_audio"
    model = parse(inputs, body, "y present_audio", nothing=np.zeros(0, np.float32))
    with Session(model, device=device) as session, session.state() as state:
        for step in range(3):
            assert state.run({"audio": [1.0 + step], "first": step == 0})["y"].tolist() == [-1]


def test_silero_remembers(placement):
    path, random = real_model("silero.onnx"), np.random.default_rng(0)
    oracle, memory = onnxruntime_session(path), np.zeros((2, 1, 128), np.float32)
    with Session(path, precision="fp32", **placement) as session:
        state = session.state(carry={"stateN": "state"})
        for _ in range(4):
            inputs = {"input": random.standard_normal((1, 576), np.float32), "sr": np.array(16000)}
            expected, memory = oracle.run(None, inputs | {"state": memory})
            assert_close(state.run(inputs)["output"], expected, 1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give carry.*\n  inputs: x, h\n  outputs: y, next"),
        ({"carry": {"h": "next"}}, "'h'"),
        ({"carry": {"next": "g"}}, "no input 'g'"),
        ({"carry": {"next": "h", "y": "h"}}, "two outputs"),
        ({"carry": ["next"]}, "must map"),
        ({"carry": {"next": "h"}, "capacity": 0}, "positive"),
    ],
)
def test_arguments_that_make_no_sense(arguments, message):
    with pytest.raises(InputError, match=message):
        Session(COUNTER, device="cpu").state(**arguments)
