import pytest

from onnx2cudnn import Session
from onnx2cudnn._report.arena import bytes_in_use
from tests.report.support import attention, blocks, report_on
from tests.support import DIGITS, parse, partitions


def test_the_report_has_the_documented_form(device):
    report = Session(DIGITS, device=device, precision="fp16").report({"image": (64, 1, 8, 8)})
    document = report.to_dict()
    assert (document["format"], document["precision"], document["predicted"]) == (
        1,
        "fp16",
        device == "cpu",
    )
    assert document["memory"].keys() == {
        "weights_bytes",
        "arena_bytes",
        "unshared_bytes",
        "workspace_bytes",
    }
    for number, step in enumerate(document["partitions"]):
        assert step["id"] == number
        assert step.keys() >= {"kind", "backend", "ops", "nodes", "reason"}
        assert step["node"] in step["nodes"] or step["helper"]
        assert len(step["op_types"]) == len(step["nodes"])
        assert len(step["input_shapes"]) == len(step["input_dtypes"])
        assert ("engine" in step) == (device == "cuda")
    peak = document["peak"]
    held = sum(tensor["bytes"] for tensor in peak["tensors"] if not tensor["in_place"])
    assert held == peak["bytes"] <= document["memory"]["arena_bytes"]
    assert "conv + add + add + relu" in str(report)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (attention(), {"precision": "fp32"}, "exists only in TF32 and 16 bits; use precision"),
        (attention(), {"precision": "tf32", "prefer": "cudnn"}, "on cuDNN only in 16 bits"),
        (attention(), {"keep_fp32": ["Softmax_3"]}, "keep_fp32 names a part of it"),
        (attention(width=136), {"precision": "tf32"}, "heads are 136 wide, and a kernel takes"),
        (attention(width=264), {}, "heads are 264 wide"),
        (attention(outputs="y p"), {}, "something else reads the attention weights"),
        (attention(axis=2), {}, "it does not normalise over the keys alone"),
        (attention("Sigmoid(s)"), {}, "its scores come from a sigmoid"),
        (attention("Mul(s, m)"), {}, "a mul of the scores is no positive scale, cap or mask"),
        (attention("Where(seen, s, small)"), {}, "values that would still carry weight"),
        (attention(weights="Mul(p, m)"), {}, "a mul comes between it and the values"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_attention_that_does_not_fuse_says_why(model, options, reason):
    steps = partitions(model, **{"precision": "fp16"} | options)
    (explained,) = (step for step in steps if step["reason"].startswith("not fused as attention: "))
    assert explained["kind"] == "softmax" and reason in explained["reason"]


def test_only_a_softmax_that_weighs_values_is_explained():
    classifier = parse("float[2,8] x", "m = MatMul(x, w) y = Softmax(m)", weights="float[8,8] w")
    for model in (classifier, attention("Add(s, m)")):
        assert all(
            "not fused" not in step["reason"] for step in partitions(model, precision="fp16")
        )


def test_the_header_gives_the_model_its_shapes_and_the_options():
    shapes = {"image": ((2, 8), 1, 8, 8)}
    report = report_on(DIGITS, shapes=shapes, precision="fp16", keep_fp32=["/MaxPool"])
    model, _, outputs, options, gpu, *_ = lines = str(report).splitlines()
    assert model.startswith("model    digits.onnx, from pytorch")
    assert lines[1] == "inputs   image: f32[2..8,1,8,8]" and outputs.endswith(": f32[8,10]")
    assert options.startswith(
        "options  precision fp16, tune off, prefer fastest, keep_fp32 /MaxPool"
    )
    assert gpu.endswith("no GPU was asked")
    assert "prefer fastest, memory_limit 2.00 GB" in str(report_on(DIGITS, memory_limit=2 * 10**9))
    (image,) = report.to_dict()["model"]["inputs"]
    assert (image["name"], image["shape"]) == ("image", [[2, 8], 1, 8, 8])


def test_a_row_has_its_first_id_its_types_and_its_shapes():
    rows = [line.split() for line in str(report_on(blocks(3), precision="fp32")).splitlines()]
    assert "#2 3x kernel concat f32>f32 4x8 > 4x24 Concat_2".split() in [row[:-1] for row in rows]


def test_the_text_fits_a_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    model = attention()
    for node in model.graph.node:
        node.name = f"/{'encoder/' * 20}{node.op_type}"
    text = str(report_on(model))
    assert max(map(len, text.splitlines())) <= 100 and "/Softmax " in text


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("n = InstanceNormalization(r, s8, s8)", "instancenorm"),
        ("n = GroupNormalization<num_groups=2>(r, s8, s8)", "groupnorm"),
        (
            "g = Reshape(r, groups) i = InstanceNormalization(g, s2, s2) n = Reshape(i, whole)",
            "groupnorm",
        ),
        ("n = LayerNormalization(r, s4)", "layernorm"),
    ],
)
def test_a_norm_has_the_name_that_the_model_gives_it(body, name):
    model = parse(
        "float[2,8,4,4] x",
        f"r = Softmax(x) {body} y = Identity(n)",
        weights="float[8] s8, float[4] s4, float[2] s2",
        groups=[2, 2, -1],
        whole=[2, 8, 4, 4],
    )
    first, norm = partitions(model)
    assert norm["kind"] == norm["ops"][0] == name and f"the {name} that follows" in first["reason"]
    assert ("layernorm" in str(report_on(model))) == (name == "layernorm")


def test_a_partition_is_known_by_its_main_node():
    body = "p = Pad(x, pads) c = Conv(p, w) y = Relu(c)"
    model = parse("float[1,8,6,6] x", body, weights="float[8,8,3,3] w", pads=[0, 0, 1, 1] * 2)
    (conv,) = (step for step in partitions(model) if step["kind"] == "conv")
    assert conv["node"] == "Conv_1" and conv["op_types"][:2] == ["Pad", "Conv"]


def test_the_peak_names_its_tensors():
    report = report_on(blocks(1))
    peak = report.to_dict()["peak"]
    assert (peak["partition"], peak["bytes"]) == (2, 768)
    assert {x["name"]: x["bytes"] for x in peak["tensors"]} == {
        "c0": 384,
        "h0": 128,
        "a0": 128,
        "b0": 128,
    }
    assert "768 B at #2, in 4 tensors" in str(report)


def test_a_result_that_is_written_over_its_operand_counts_once():
    lives = [(0, 1, False), (1, 2, True), (1, 1, False)]
    buffers = [{"first": a, "last": b, "in_place": over, "bytes": 10} for a, b, over in lives]
    assert bytes_in_use(buffers, 3) == [10, 20, 10]


def test_what_prepares_a_mask_is_a_helper_of_its_attention():
    steps = partitions(attention("Add(s, m)"), precision="fp16", prefer="cudnn")
    mask, fused = (next(x for x in steps if op in x["ops"]) for op in ("where", "attention"))
    assert (mask["helper"], fused["helper"], fused["kind"]) == (True, False, "attention")
    assert mask["node"] == fused["node"] == "Softmax_3"
