"""Chunked linear attention, against the recurrence token by token."""

import numpy as np
import onnx
import pytest

from onnx2cudnn import InputError, Session
from tests.support import TOLERANCES, assert_close, check, onnxruntime_session, parse

KEY, VALUE = 16, 8
random = np.random.default_rng(0)


def layer(rule, queries=2, states=2, op="com.microsoft.LinearAttention", outputs="y present_s"):
    gates = {"g": "gated" in rule, "beta": "delta" in rule}
    names = ["q", "k", "v", *(name for name, is_used in gates.items() if is_used)]
    inputs = ", ".join(f"float[n,t,{name}_width] {name}" for name in names)
    operands = ", ".join(name if is_used else '""' for name, is_used in gates.items())
    body = f"""{outputs.replace(" ", ", ")} = {op}<q_num_heads={queries}, kv_num_heads={states},
        update_rule="{rule}">(q, k, v, past_s, {operands})"""
    inputs += f", float[n,{states},{KEY},{VALUE}] past_s"
    return parse(inputs, body, outputs, opset=21 if "." in op else 29)


def tokens(model, length, queries=2, keys=2, states=2, decays=None, rates=None, batch=2):
    def normal(*shape):
        return np.float32(random.standard_normal(shape))

    k = normal(batch, length, keys, KEY)
    given = {
        "q": normal(batch, length, queries * KEY),
        "k": (k / np.linalg.norm(k, axis=3, keepdims=True)).reshape(batch, length, keys * KEY),
        "v": normal(batch, length, states * VALUE),
        "g": -abs(normal(batch, length, decays or states)) / 20,
        "beta": np.float32(random.random((batch, length, rates or states))),
        "past_s": normal(batch, states, KEY, VALUE),
    }
    return {x.name: given[x.name] for x in model.graph.input}


@pytest.mark.parametrize("length", [1, 5, 200])
@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_rules(device, rule, length):
    check(model := layer(rule), device, **tokens(model, length))


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
@pytest.mark.parametrize("length", [1, 200])
def test_precisions(device, precision, length):
    check(model := layer("gated_delta"), device, precision, **tokens(model, length))


HEADS = {
    "queries share a state": {"queries": 4},
    "states share a query and a key": {"states": 4},
    "states share a key": {"queries": 4, "states": 4, "keys": 1},
    "a decay for each channel": {"decays": 2 * KEY, "queries": 4},
    "one rate for all heads": {"rates": 1},
}


@pytest.mark.parametrize("length", [1, 70])
@pytest.mark.parametrize("case", HEADS)
def test_heads(device, case, length):
    sizes = {"queries": 2, "states": 2} | HEADS[case]
    model = layer("gated_delta", sizes["queries"], sizes["states"])
    check(model, device, **tokens(model, length, **sizes))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_key_repeated_at_the_full_rate(device, precision):
    given = tokens(model := layer("delta"), 64)
    given["k"][:], given["beta"][:] = given["k"][:, :1], 1
    check(model, device, precision, **given)


@pytest.mark.parametrize("decay", [-1e5, -np.inf])
def test_a_weak_decay_after_one_that_forgets_all(device, decay):
    given = tokens(model := layer("gated_delta"), 100)
    given["g"][:, [3, 70]] = decay
    check(model, device, **given)


def test_a_series_of_lengths_in_one_session_and_no_loop(placement):
    model = layer("gated_delta")
    with Session(model, precision="fp32", **placement) as session:
        for batch, length in (2, 3), (1, 64), (3, 65), (2, 1), (1, 128), (2, 129), (1, 330):
            given = tokens(model, length, batch=batch)
            expected = onnxruntime_session(model).run(None, given)
            assert_close([*session.run(given).values()], expected, TOLERANCES["fp32"])
        steps = session.report(inputs=given).to_dict()["partitions"]
        assert "host" not in {step["backend"] for step in steps}
        given = tokens(model, 0)
        assert_close(session.run(given)["present_s"], given["past_s"], 0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_state_does_not_drift_over_many_steps(placement, precision):
    given = tokens(model := layer("gated_delta"), 300)
    given["past_s"][:], given["g"] = 0, given["g"] / 100
    expected = onnxruntime_session(model).run(None, given)[0]
    pieces = {name: np.split(x, range(10, 300), 1) for name, x in given.items() if x.ndim == 3}
    with Session(model, precision=precision, **placement) as session, session.state() as state:
        found = [
            state.run(dict(zip(pieces, step, strict=True)))["y"]
            for step in zip(*pieces.values(), strict=True)
        ]
    assert_close(np.hstack(found), expected, TOLERANCES[precision])


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs onnx 1.24")
def test_the_standard_op_gives_every_state(device):
    given = tokens(theirs := layer("gated_delta"), 6)
    prefixes = (
        {name: x[:, :n] if x.ndim == 3 else x for name, x in given.items()} for n in range(1, 7)
    )
    results = [onnxruntime_session(theirs).run(None, prefix) for prefix in prefixes]
    expected = [*results[-1], np.stack([state for _, state in results], 1)]
    model = layer("gated_delta", op="LinearAttention", outputs="y present_s every")
    check(model, device, expected=expected, **given)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"decays": 3}, "decay does not suit"), ({"rates": 3}, "beta does not suit"), ({"keys": 3}, "cannot share")],
)  # fmt: skip
def test_shapes_that_do_not_fit(change, message):
    model = layer("gated_delta")
    with Session(model, device="cpu") as session, pytest.raises(InputError, match=message):
        session.run(tokens(model, 2, **change))
