"""Sizes by the names of dimensions, sizes that the command chooses, and sizes that are wrong."""

import json

import numpy as np
import pytest

from onnx2cudnn import InputError, ModelError, Session
from tests import decoders
from tests.support import invoke, parse, real_model

# Ten positions, counted as exporters do: by a slice of a table, by a range, or from the ids.
POSITIONS = {
    "slice": "n = Shape<start=1>(ids) places = Slice(every, first, n, second)",
    "range": "s = Shape(ids) n = Gather(s, one) places = Range(nought, n, one)",
    "count": "kept = Greater(ids, nought) c = Cast<to=7>(kept) total = CumSum(c, one) places = Add(total, one)",
}


def encoder(positions):
    body = f"""{POSITIONS[positions]} w = Gather(words, ids) p = Gather(table, places) h = Add(w, p)
        f = Cast<to=1>(mask) u = Unsqueeze(f, last) y = Mul(h, u)"""
    weights = f"float[50,8] words, float[{12 if positions == 'count' else 10},8] table"
    return parse(
        "int64[batch,length] ids, int64[batch,length] mask", body, weights=weights,
        every=np.arange(10)[None], first=[0], second=[1], last=[-1], one=1, nought=0,
    )  # fmt: skip


def tokens(length, mask=None, word=10):
    return {"ids": np.full((2, length), word), "mask": np.ones((2, mask or length), np.int64)}


def saved(model, folder):
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("positions", POSITIONS)
def test_an_input_at_fault_is_named_with_its_limit(placement, positions):
    with Session(encoder(positions), tune="off", **placement) as session:
        for length in (37, 11):
            with pytest.raises(
                InputError,
                match=f"axis 1 of input 'ids' is {length}, and the model takes at most 10",
            ):
                session.run(tokens(length))
        with pytest.raises(
            InputError, match="input 'mask' is 7, and must match axis 1 of input 'ids', which is 9"
        ):
            session.run(tokens(9, mask=7))
        with pytest.raises(
            InputError, match="input 'ids' holds 50, and its numbers must be below 50"
        ):
            session.run(tokens(10, word=50))
        assert session.run(tokens(10))["y"].shape == (2, 10, 8)


def test_a_size_that_only_fails_to_divide_is_not_called_too_long():
    model = parse("float[n] x", "y = Reshape(x, rows)", rows=[-1, 25])
    with pytest.raises(ModelError, match="Reshape"):
        Session(model, device="cpu").run({"x": np.ones(101, np.float32)})


def test_a_constant_index_out_of_range_names_its_node():
    session = Session(parse("float[n,2] x", "y = Gather<axis=1>(x, at)", at=[2]), device="cpu")
    with pytest.raises(InputError, match=r"Gather.*index 2 is out of range for an axis of size 2"):
        session.run({"x": np.ones((1, 2), np.float32)})


def test_minilm_names_its_longest_input():
    ids = np.full((1, 600), 512)
    with pytest.raises(InputError, match="'input_ids' is 600, and the model takes at most 512"):
        Session(real_model("minilm.onnx"), device="cpu").run(
            {"input_ids": ids, "attention_mask": ids**0, "token_type_ids": ids * 0}
        )


def test_dims_hold_for_every_input(tmp_path):
    path, on_cpu = saved(encoder("range"), tmp_path), ("--device", "cpu")
    assert (
        "float32[3, 7, 8]"
        in invoke("run", path, "--dim", "batch=3", "--dim", "length=7", *on_cpu).stdout
    )
    compiled = invoke(
        "compile", path, "--dim", "length=4..8", "-o", tmp_path / "m.o2c", "--json", *on_cpu
    )
    assert json.loads(compiled.stdout)["ranges"] == [
        {name: [[1, 1], [4, 8]] for name in ("ids", "mask")}
    ]
    for flags, problem in [
        (("--dim", "lenght=7"), "did you mean 'length'?"),
        (("--dim", "length=7", "--dim", "length=8"), "'length' is given more than once"),
        (("--dim", "length=7", "--shape", "ids=1x8"), "given as 7, and as 8 in the shape of 'ids'"),
        (("--dim", "length=4..8"), "--dim takes a range only in"),
        (("--dim", "length"), "is not of the form NAME=8"),
    ]:
        assert problem in invoke("run", path, *flags, *on_cpu).output


def test_all_that_is_missing_is_listed_at_once(tmp_path):
    model = parse("float[batch,height,width] a, float[batch,width] b, float[2,?] c", "y = Relu(a)")
    said = invoke("report", saved(model, tmp_path), "--device", "cpu").output
    assert "add --dim height=N --dim width=N --shape c=2xN" in said


@pytest.mark.parametrize("name", decoders.LLAMAS)
def test_a_decoder_runs_with_no_flags_or_with_two_of_its_lengths(tmp_path, device, name):
    path = saved(decoders.LLAMAS[name], tmp_path)
    result = invoke("run", path, "--device", device, "--tune", "off")
    assert (
        "logits: float32[1, 1, 48]" in result.stdout
        and "1x32 for 'attention_mask'" in result.stderr
    )
    new, past = (
        x.type.tensor_type.shape.dim
        for x in decoders.LLAMAS[name].graph.input
        if x.name in ("input_ids", "past_key_values.0.key")
    )
    dims = "--dim", f"{new[1].dim_param}=3", "--dim", f"{past[2].dim_param}=4"
    assert (
        "present.0.key: float32[1, 2, 7, 16]"
        in invoke("run", path, *dims, "--device", "cpu").stdout
    )


@pytest.mark.parametrize("name", ["minilm", "silero", "ppocr-detector"])
def test_real_models_run_with_no_flags(name):
    result = invoke("run", real_model(f"{name}.onnx"), "--device", "cpu")
    assert result.exit_code == 0 and "open sizes were chosen" in result.stderr
    assert "not finite" not in result.stdout
