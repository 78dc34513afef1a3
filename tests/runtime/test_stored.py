"""Stored programs on the recording device: they launch what the engine did, and compile nothing."""

import numpy as np
import pytest

from onnx2cudnn._api import preparing
from onnx2cudnn._program.kernel import Kernel
from onnx2cudnn._runtime.stored.codec import NotStorable
from tests import decoders
from tests.runtime.recording import Recorder
from tests.support import parse

CNN = parse(
    "float[n,16,h,w] x",
    "c = Conv<pads=[1,1,1,1]>(x, k) r = Relu(c) d = Conv<strides=[2,2]>(r, j) y = Softmax<axis=1>(d)",
    weights="float[32,16,3,3] k, float[64,32,2,2] j",
)


def launched(recorder):
    """All about the last run's launches but where its blocks of memory are."""
    return [
        (
            [x for x in launch.plan.routines if isinstance(x, Kernel) and not x.sized_maps],
            repr([x.sized_maps for x in launch.plan.kernels]),
            [(span.address % (1 << 64), span.nbytes) for span in (*launch.reads, *launch.writes)],
            (launch.backwards, launch.barrier, launch.tensor_maps % (1 << 64)),
        )
        for launch in recorder.events("launch")
    ]


@pytest.mark.parametrize("tune", ["quick", "off"])
def test_each_shape_launches_what_it_did_before_it_was_stored(tune):
    built = Recorder(CNN, precision="fp16", tune=tune)
    built.prepare({"x": ((1, 3), (16, 16), (20, 40), (20, 30))})
    built.prepare({"x": ((2, 2), (16, 16), (32, 32), (24, 24))})
    opened = built.reopened()
    for shape in [(2, 16, 32, 24), (1, 16, 20, 20), (3, 16, 40, 30), (2, 16, 27, 23)]:
        built.run(x=shape)
        counts = opened.run(x=shape)
        assert launched(opened) == launched(built) != []
        assert not counts["load"] and not counts["upload"]
    assert not opened.context.started


def test_another_shape_is_compiled_and_shares_the_stored_weights():
    built = Recorder(CNN, precision="fp16")
    built.prepare({"x": ((2, 2), (16, 16), (32, 32), (32, 32))})
    opened = built.reopened()
    counts = opened.run(x=(9, 16, 32, 32))
    assert counts["load"] and counts["launch"] and not counts["upload"]
    assert not opened.run(x=(2, 16, 32, 32))["load"]
    assert not opened.variant(x=(2, 16, 32, 32)).program


def test_a_buckets_graph_is_built_when_it_is_needed():
    built = Recorder(CNN, precision="fp16")
    built.prepare({"x": ((1, 8), (16, 16), (32, 32), (32, 32))})
    opened = built.reopened()
    runs = [opened.run(x=(n, 16, 32, 32)) for n in (5, 6, 7, 1)]
    assert [counts["graph"] for counts in runs] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("i = NonZero(x) y = Cast<to=1>(i)", "needs the host between them"),
        ("r = RandomUniformLike(x) y = Add(x, r)", "the host computes some of their inputs"),
    ],
)
def test_what_cannot_be_stored_says_why(body, reason):
    built = Recorder(parse("float[4,8] x", body))
    built.run(x=np.ones((4, 8), "f"))
    with pytest.raises(NotStorable, match=reason):
        built.reopened()


@pytest.mark.parametrize("style", decoders.LLAMAS)
def test_a_state_runs_on_stored_programs(style):
    model = decoders.LLAMAS[style]
    built = Recorder(model, precision="fp16")
    shapes = {"input_ids": ((1, 1), (1, 8)), "attention_mask": ((1, 1), (1, 300))}
    built.prepare(preparing.ranges_to_prepare(built.engine, shapes, {}))
    opened = built.reopened()
    runners = built.runner(), opened.runner()
    for seen, count in [(0, 5), (5, 1), (6, 1), (7, 3), (10, 1)]:
        for recorder, runner in zip((built, opened), runners, strict=True):
            counts = recorder.advance(runner, decoders.feeds(model, decoders.text(1, count), seen))
        assert not counts["load"] and counts["launch"] + counts["replay"]
        assert runners[1].checkpoint.journal.lengths == runners[0].checkpoint.journal.lengths
        assert bool(runners[1].checkpoint.step) == bool(runners[0].checkpoint.step)
    assert not opened.engine.templates.compiled
