"""What a carried input starts as, and what an empty output means."""

import numpy as np
import pytest

from onnx2cudnn import InputError, Session
from tests.decoders import LLAMAS, feeds, logits_at_once, no_past, text
from tests.support import assert_close, onnxruntime_session, parse, random_inputs

_TIME_MAJOR = "next = Concat<axis=0>(h, x) y = ReduceMean(next, zero)"
_BATCH_MAJOR = "next = Concat<axis=1>(h, x) y = ReduceMean(next, one)"
# The inputs, the nodes, and the shape that `h` must start with when `x` is 3 x 2 x 4.
STARTS = {
    "time-major": ("float[new,batch,4] x, float[past,batch,4] h", _TIME_MAJOR, (0, 2, 4)),
    "time-major, unnamed": ("float[?,?,?] x, float[?,?,?] h", _TIME_MAJOR, (0, 2, 4)),
    "one name for both lengths": ("float[b,t,4] x, float[b,t,4] h", _BATCH_MAJOR, (3, 0, 4)),
    "transposed on the way": (
        "float[?,?,4] x, float[?,?,4] h",
        """t = Transpose<perm=[1,0,2]>(h) all = Concat<axis=1>(t, x) y = ReduceMean(all, one)
        next = Transpose<perm=[1,0,2]>(all)""",
        (0, 3, 4),
    ),
    "keys and values stacked": (
        "float[?,?,4] x, float[2,?,?,4] h",
        """u = Unsqueeze(x, zero) both = Concat<axis=0>(u, u) next = Concat<axis=1>(h, both)
        y = ReduceMean(next, one)""",
        (2, 0, 2, 4),
    ),
    "a time-major window": (
        "float[?,?,4] x, float[?,?,4] h",
        "all = Concat<axis=0>(h, x) next = Slice(all, back, far, zero) y = ReduceMean(all, zero)",
        (0, 2, 4),
    ),
    "in a function": (
        "float[?,?,4] x, float[?,?,4] h",
        "next = local.Grow(h, x) y = ReduceMean(next, zero)",
        (0, 2, 4),
    ),
    "a time-major recurrence": (
        "float[?,?,4] x, float[1,?,4] h",
        'y, next = RNN<hidden_size=4>(x, w, w, "", "", h)',
        (1, 2, 4),
    ),
    "a sum over time": (
        "float[?,?,4] x, float[?,4] h",
        "sum = ReduceSum<keepdims=0>(x, zero) next = Add(h, sum) y = Neg(next)",
        (2, 4),
    ),
}
GROW = '<domain: "local", opset_import: ["": 21]> Grow (a, b) => (c) { c = Concat<axis=0>(a, b) }'
NUMBERS = {"zero": [0], "one": [1], "back": [-4], "far": [99]}


@pytest.mark.parametrize("case", STARTS)
def test_the_graph_tells_which_axis_grows(device, case):
    inputs, body, start = STARTS[case]
    model = parse(inputs, body, "y next", weights="float[1,4,4] w", functions=GROW, **NUMBERS)
    oracle, h = onnxruntime_session(model), np.zeros(start, "f")
    with Session(model, device=device, precision="fp32") as session:
        state = session.state(carry={"next": "h"})
        for seed in range(3):
            x = np.random.default_rng(seed).standard_normal((3, 2, 4), "f")
            expected, h = oracle.run(None, {"x": x, "h": h})
            assert_close(state.run({"x": x})["y"], expected, 1e-5)


@pytest.mark.parametrize(
    ("inputs", "body", "start"),
    [
        (
            "float[?,4] x, float[?,4] h",
            """a = Reshape(h, flat) b = Reshape(x, flat) c = Concat<axis=0>(a, b)
            next = Reshape(c, rows) y = ReduceMean(next)""",
            (0, 4),
        ),
        ("float[1,4] x, float[?,4] h", "next = Add(h, x) y = ReduceSum(next)", (5, 4)),
        ("float[1,4] x, float[1,?] h", "next = Add(h, x) y = ReduceSum(next)", (1, 4)),
    ],
    ids=["growth behind a reshape", "a size that nothing gives", "a width that nothing gives"],
)
def test_a_start_that_cannot_be_told_must_be_fed(device, inputs, body, start):
    model = parse(inputs, body, "y next", flat=[-1], rows=[-1, 4])
    given = {"x": np.ones((1, 4), "f"), "h": np.ones(start, "f")}
    with Session(model, device=device) as session, session.state(carry={"next": "h"}) as state:
        with pytest.raises(InputError, match="does not tell the first shape of 'h'; feed it once"):
            state.run({"x": given["x"]})
        first = session.run(given)
        assert state.run(given)["y"] == first["y"]
        assert state.run({"x": given["x"]})["y"] == session.run(given | {"h": first["next"]})["y"]


@pytest.mark.parametrize(
    ("declared", "body"),
    [("1,2", "next = Add(h, x)"), ("?,2", "next = Concat<axis=0>(h, x)")],
    ids=["recurrent", "a prefix of a cache"],
)
def test_an_initializer_is_the_start(device, declared, body):
    inputs = f"float[1,2] x, float[{declared}] h"
    model = parse(
        inputs, f"{body} y = ReduceSum(next) was = Identity(h)", "y was next", h=[[5.0, 7]]
    )
    with Session(model, device=device) as session, session.state(carry={"next": "h"}) as state:
        for _ in range(2):
            for total in (14, 16, 18):
                outputs = state.run({"x": np.ones((1, 2), "f")})
                assert outputs["y"].item() == total
                outputs["was"][...] = 0  # it is the caller's
            state.reset()


_LEFTOVERS = {
    "sliced": "present = Slice(all, end, n, zero)",
    "by a branch": """even = Equal(end, n) present = If(even) <
        then_branch = t () => (float[?] a) { a = Identity(nothing) },
        else_branch = e () => (float[?] b) { b = Slice(all, end, n, zero) }>""",
}


@pytest.mark.parametrize("leftover", _LEFTOVERS)
def test_an_output_that_is_rightly_empty_is_carried(device, leftover):
    body = f"""all = Concat<axis=0>(past, x) n = Shape(all) frames = Div(n, four)
    end = Mul(frames, four) y = Slice(all, zero, end, zero) {_LEFTOVERS[leftover]}"""
    constants = {"four": [4], "zero": [0], "nothing": np.zeros(0, "f")}
    model = parse("float[new] x, float[left] past", body, "y present", **constants)
    chunks = np.split(np.arange(24, dtype="f"), [4, 10, 12, 13, 16, 23])
    with Session(model, device=device) as session, session.state() as state:
        assert np.hstack([state.run({"x": x})["y"] for x in chunks]).tolist() == [*range(24)]


def test_a_branch_may_empty_a_buffer(device):
    body = """y = ReduceSum(held) next = If(flush) <
        then_branch = t () => (float[?] a) { a = Identity(nothing) },
        else_branch = e () => (float[?] b) { b = Neg(x) }>"""
    inputs = "float[2] x, bool flush, float[?] held"
    model = parse(inputs, body, "y next", nothing=np.zeros(0, "f"))
    with Session(model, device=device) as session, session.state(carry={"next": "held"}) as state:
        got = [state.run({"x": [1, 2], "flush": x})["y"].item() for x in (False, True, False)]
    assert got == [0, -3, 0]


@pytest.mark.parametrize("heard", ["frames", "frames_out"], ids=["T5", "Whisper"])
@pytest.mark.parametrize("names", [("past_", "present_"), ("old_", "new_")], ids=["usual", "own"])
def test_a_merged_decoder_keeps_its_cross_attention_cache(placement, heard, names):
    """As Optimum writes it: the placeholder has no batch, and the cache is no part of capacity."""
    (past, present), heads = names, "float[?,?,?,?]"
    body = f"""y, {present}own, {present}cross = If(use_cache_branch) <
        then_branch = t () => ({heads} a, {heads} b, {heads} c) {{
            b = Concat<axis=2>({past}own, x) q = Attention(x, b, b)
            a = Attention(q, {past}cross, {past}cross) c = Identity(nothing) }},
        else_branch = e () => ({heads} d, {heads} f, {heads} g) {{
            f = Identity(x) g = Neg(audio) d = Attention(x, g, g) }}>"""
    model = parse(
        f"""float[batch,2,1,16] x, float[batch,2,frames,16] audio, bool[1] use_cache_branch,
        float[batch,2,seen,16] {past}own, float[batch,2,{heard},16] {past}cross""",
        body,
        f"y {present}own {present}cross",
        opset=23,
        nothing=np.zeros((0, 2, 1, 16), "f"),
    )
    oracle, random = onnxruntime_session(model), np.random.default_rng(0)
    audio, own = random.standard_normal((3, 2, 20, 16), "f"), np.zeros((3, 2, 0, 16), "f")
    carry = {f"{present}{x}": f"{past}{x}" for x in ("own", "cross")}
    with Session(model, precision="fp32", **placement) as session, session.state(4, carry) as state:
        for step in range(4):
            x = random.standard_normal((3, 2, 1, 16), "f")
            inputs = {"x": x, "audio": audio, "use_cache_branch": np.array([step > 0])}
            expected, own, _ = oracle.run(
                None, inputs | {f"{past}own": own, f"{past}cross": -audio}
            )
            assert_close(state.run(inputs)["y"], expected, 1e-5)


@pytest.mark.parametrize("llama", LLAMAS)
def test_inputs_that_disagree_with_the_cache(device, llama):
    model, ids = LLAMAS[llama], text(1, 4)
    too_long = feeds(model, ids[:, 3:], 3) | {"attention_mask": np.ones((1, 20), np.int64)}
    message = "'attention_mask' covers 20 tokens, and 3 are cached and 1 new"
    with Session(model, device=device, precision="fp32", tune="off") as session:
        state, prompt = session.state(), feeds(model, ids[:, :3], 0)
        state.run(prompt)
        with pytest.raises(InputError, match=message):
            state.run(too_long)
        with pytest.raises(InputError, match=r"axis 0 of 'input_ids' is 2, and '.*' is for 1"):
            state.run(feeds(model, text(2, 1), 3))
        got = state.run(feeds(model, ids[:, 3:], 3))["logits"]
        _, *caches = session.run(prompt | no_past(model, 1)).values()
        with pytest.raises(InputError, match=message):
            session.run(too_long | dict(zip(no_past(model, 1), caches, strict=True)))
    assert_close(got, logits_at_once(model, ids)[:, 3:], 1e-5)


def test_a_cache_that_a_later_segment_reads_is_not_written_over(device):
    model = parse(
        "float[1,1,16] x, int32[1] last, float[1,1,room,16] past_k, float[1,1,room,16] past_v",
        """a, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(
            x, x, x, past_k, past_v, last, total)
        found = NonZero(a) n = Shape<start=1>(found) y = Slice(past_k, zero, n, two)""",
        "y present_k present_v",
        **{"total": np.int32(4), "zero": [0], "two": [2]},
    )
    x, past = (
        random_inputs(model)["x"],
        dict.fromkeys(("past_k", "past_v"), np.ones((1, 1, 4, 16), "f")),
    )
    with Session(model, device=device, precision="fp32") as session, session.state() as state:
        first = {"x": x, "last": np.int32([3])}
        state.run(first | past)
        got = state.run({"x": -x, "last": np.int32([1])})["y"]
        assert_close(got, session.run(first | past)["present_k"], 1e-6)


def test_a_part_of_a_stacked_cache_can_be_read(placement):
    body = """u = Unsqueeze(x, zero) n = Neg(u) both = Concat<axis=0>(u, n) next = Concat<axis=1>(h, both)
        values = Gather(next, second) y = ReduceSum<keepdims=0>(values, zero)"""
    model = parse("float[?,8] x, float[2,?,8] h", body, "y next", zero=[0], second=1)
    x = np.arange(40, dtype=np.float32).reshape(5, 8)
    with Session(model, **placement) as session, session.state(carry={"next": "h"}) as state:
        for start, end in (0, 3), (3, 4), (4, 5):
            assert_close(state.run({"x": x[start:end]})["y"], -x[:end].sum(0), 0)
