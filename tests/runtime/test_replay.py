"""The fast path: which runs bypass the executor, and that they give what it would."""

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._runtime.executor import Executor
from tests import inspection
from tests.support import assert_close, parse

# The positions are a table, which the host computes from the length.
POSITIONS = parse(
    "float[n] x",
    "s = Shape(x) n = Squeeze(s) r = Range(zero, n, one) f = Cast<to=1>(r) y = Add(x, f)",
    zero=0,
    one=1,
)


@pytest.fixture
def executed(monkeypatch):
    """The blocks that have gone through the executor."""
    blocks, run = [], Executor.run

    def counted(self, block, *arguments, **keywords):
        blocks.append(block)
        return run(self, block, *arguments, **keywords)

    monkeypatch.setattr(Executor, "run", counted)
    return blocks


def add_positions(session, length):
    x = np.random.default_rng().standard_normal(length, "f")
    assert_close(session.run({"x": x})["y"], x + np.arange(length, dtype="f"), 1e-6)


def test_a_bucket_is_replayed_with_the_tables_of_each_size(placement, executed):
    with Session(POSITIONS, **placement) as session:
        session.prepare({"x": ((9, 12),)})
        executed.clear()
        for length in (9, 12, 10) * 3:
            add_positions(session, length)
    assert len(executed) == 3


def test_preparing_a_shape_replaces_the_program_that_it_replayed(placement):
    with Session(parse("float[n] x", "y = Neg(x)"), **placement) as session:
        inputs = {"x": np.ones(10, "f")}
        session.prepare({"x": ((9, 12),)})
        session.run(inputs)
        session.prepare({"x": (10,)})
        assert_close(session.run(inputs)["y"], -inputs["x"], 0)
        (exact,) = (x for x in inspection.variants(session) if not x.template)
        assert len(exact.recent_runs) == 1


@pytest.mark.parametrize("dtype", ["float", "int64"])
def test_a_state_reads_again_what_its_first_node_asks_of_the_data(placement, dtype):
    number = np.dtype(dtype.replace("float", "float32")).type
    model = parse(
        f"{dtype} limit, float[1,new,4] x, float[1,past,4] past_k",
        """r = Range(zero, limit, one) f = Cast<to=1>(r) total = ReduceSum(f)
        present_k = Concat<axis=1>(past_k, x) all = ReduceSum<keepdims=0>(present_k)
        y = Add(all, total)""",
        "y present_k",
        zero=np.array(0, number),
        one=np.array(1, number),
    )
    with Session(model, **placement) as session, session.state() as state:
        for count, limit in enumerate([3, 3, 3, 4, 4, 6, 3], 1):
            y = state.run({"limit": np.array(limit, number), "x": np.ones((1, 1, 4), "f")})["y"]
            assert y.item() == 4 * count + sum(range(limit))
