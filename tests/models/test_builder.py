"""Tiny decoders from ONNX Runtime's model builder, of each kind of layer that it writes."""

import numpy as np
import pytest

from onnx2cudnn import Session
from tests import offline
from tests.decoders import BUILT, builders_folder, built
from tests.support import TOLERANCES, assert_close

PROMPT, PAGE = 11, 8  # the prompt is longer than any window


def tolerance(form):
    return TOLERANCES["fp32" if form.endswith("cpu") else "fp16"]


def pieces(tokens):
    starts = [0, PROMPT, *range(PROMPT + 3, tokens.shape[1])]
    return zip(starts, np.split(tokens, starts[1:], 1), strict=True)


FORMS = [
    (name, form) for name in BUILT for form in ("fp32-cpu", "int4-cpu", "fp16-cuda", "int4-cuda")
]
PACKINGS = [("qwen3", "int4-ampere"), ("qwen3", "int4-hopper"), ("lfm2-moe", "int4-raw")]


@pytest.mark.parametrize(("name", "form"), FORMS + PACKINGS)
def test_a_prompt_and_steps_past_the_window(placement, name, form):
    path, tokens, expected = built(name, form)
    with Session(path, precision="fp32", **placement) as session, session.state() as state:
        names, found = {x.name for x in session.inputs}, []
        for seen, ids in pieces(tokens):
            total = seen + ids.shape[1]
            given = {
                "input_ids": ids,
                "attention_mask": np.ones((len(ids), total), np.int64),
                "position_ids": np.tile(np.arange(seen, total), (3, len(ids), 1)),
            }
            found.append(state.run({x: given[x] for x in names & given.keys()})["logits"])
        if placement["device"] == "cpu" and form == "int4-cuda":
            offline.compile_kernels(session)
    assert_close(np.float32(np.hstack(found)), expected, tolerance(form))


@pytest.mark.parametrize("form", ["fp16-paged", "int4-paged"])
def test_pages(placement, form):
    path, tokens, expected = built("qwen3", form)
    with Session(path, **placement) as session, session.state() as state:
        caches = (x for x in session.inputs if x.name.startswith("past_key_values"))
        pools, found = {x.name: np.zeros((6, PAGE, *x.shape[2:]), x.dtype) for x in caches}, []
        for seen, ids in pieces(tokens):
            given = {
                "input_ids": ids.ravel(),
                "block_table": np.int32([[4, 0, 3], [1, 5, 2]]),
                "cumulative_sequence_lengths": np.int32([0, 1, 2]) * ids.shape[1],
                "past_sequence_lengths": np.int32([seen, seen]),
                "attention_metadata": np.int32([ids.shape[1], 0, 0]),
            }
            found.append(state.run(given | pools)["logits"].reshape(*ids.shape, -1))
            pools = {}
    assert_close(np.float32(np.hstack(found)), expected, tolerance(form))


def test_prepacked_weights_of_8_bits():
    def logits(form):
        with Session(builders_folder() / "qwen3" / form / "model.onnx", device="cpu") as session:
            return session.state().run({"input_ids": [[5, 9, 70]], "attention_mask": [[1, 1, 1]]})

    assert_close(logits("int8-ampere")["logits"], logits("int8-raw")["logits"], 0)
