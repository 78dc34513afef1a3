"""The domain ai.onnx.ml, against ONNX Runtime."""

import copy

import numpy as np
import onnx
import pytest
from onnx import helper

from onnx2cudnn import Batcher, ModelError, Session, ort
from tests.support import check, invoke, onnxruntime_session

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.integers(-3, 4, (40, 5)).astype("f") / 2  # many lie on a threshold
MODES = [f"BRANCH_{x}" for x in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]


def model_of(op, outputs="y", inputs=None, **attributes):
    inputs = inputs or {"x": ROWS}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    node = helper.make_node(op, [*inputs], outputs.split(), domain="ai.onnx.ml", **attributes)
    graph = helper.make_graph(
        [node], op, declared, [onnx.ValueInfoProto(name=y) for y in node.output]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def with_a_carried_input(model):
    model = copy.deepcopy(model)
    model.graph.node.append(helper.make_node("Neg", ["before"], ["after"]))
    model.graph.input.append(helper.make_tensor_value_info("before", onnx.TensorProto.FLOAT, [1]))
    model.graph.output.append(helper.make_tensor_value_info("after", onnx.TensorProto.FLOAT, [1]))
    return model


def with_nan(x):
    return np.where(np.arange(x.size).reshape(x.shape) % 7, x, np.nan).astype(x.dtype)


FEATURES = [
    ("Scaler", ROWS, {"offset": [1.0, 2, 3, 4, 5], "scale": [5.0, 4, 3, 2, 1]}),
    ("Scaler", np.int64(ROWS[0] * 2), {"offset": [0.5], "scale": [3.0]}),
    *(("Normalizer", np.vstack([ROWS, ROWS[:1] * 0]), {"norm": x}) for x in ("MAX", "L1", "L2")),
    ("Binarizer", ROWS, {"threshold": 0.5}),
    ("Imputer", with_nan(ROWS), {"imputed_value_floats": [1.0, 2, 3, 4, 5], "replaced_value_float": np.nan}),
    ("Imputer", np.int64(ROWS), {"imputed_value_int64s": [7], "replaced_value_int64": -1}),
    ("LinearRegressor", ROWS, {"coefficients": RANDOM.random(10).tolist(), "intercepts": [1.0, 2], "targets": 2}),
]  # fmt: skip


@pytest.mark.parametrize(("op", "x", "attributes"), FEATURES, ids=[x[0] for x in FEATURES])
def test_features(device, op, x, attributes):
    check(model_of(op, inputs={"x": x}, **attributes), device, x=x)


@pytest.mark.parametrize("x", [ROWS, ROWS[0]], ids=["rows", "vector"])
def test_extracting_features(device, x):
    inputs = {"x": x, "at": np.int64([[4], [0], [4]])}
    check(model_of("ArrayFeatureExtractor", inputs=inputs), device, **inputs)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
def test_a_linear_classifier(device, transform):
    attributes = {"coefficients": np.sin(np.arange(15)).tolist(), "intercepts": [0.1, 0, -0.1]}
    attributes |= {"classlabels_ints": [7, 3, 5], "post_transform": transform}
    check(model_of("LinearClassifier", "label y", **attributes), device, x=ROWS)


def forest(prefix, targets, least=-1):
    """Uneven trees with every kind of test. The first is a lone leaf."""
    random, nodes, weights = np.random.default_rng(1), [], []

    def grow(tree, depth):
        nodes.append(node := {"treeids": tree, "nodeids": sum(x["treeids"] == tree for x in nodes)})
        node |= {"featureids": int(random.integers(5)), "values": random.integers(-2, 3) / 2}
        node["missing_value_tracks_true"] = int(random.integers(2))
        if depth and random.random() < 0.85:
            node["modes"] = MODES[len(nodes) % 6]
            node |= {side: grow(tree, depth - 1) for side in ("truenodeids", "falsenodeids")}
        else:
            node |= {"modes": "LEAF", "truenodeids": 0, "falsenodeids": 0}
            weights.extend(
                {"treeids": tree, "nodeids": node["nodeids"], "ids": target}
                | {"weights": (random.uniform(least, 1) if tree > 2 else (least + 1) / 2) / 6}
                for target in range(targets)
            )
        return node["nodeids"]

    for tree in range(6):
        grow(tree, tree)
    tables = {"nodes": nodes, prefix: weights}
    return {f"{k}_{key}": [x[key] for x in rows] for k, rows in tables.items() for key in rows[0]}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("aggregate", "targets"), [("SUM", 1), ("AVERAGE", 3)])
def test_regression_trees(device, precision, aggregate, targets):
    attributes = forest("target", targets) | {"base_values": [0.5] * targets, "n_targets": targets}
    model = model_of("TreeEnsembleRegressor", aggregate_function=aggregate, **attributes)
    near = ROWS + np.float32(1e-5) * np.sign(ROWS[::-1])  # which float16 would not tell apart
    check(model, device, precision, tolerance=1e-6, x=with_nan(near))


@pytest.mark.parametrize(
    ("labels", "least", "more"),
    [
        ([4, 2, 9], 0, {}),
        ([4, 2, 9], -1, {"post_transform": "SOFTMAX", "base_values": [0.1, 0.2, 0.0]}),
        ([4, 2], 0, {}),
        ([4, 2], -1, {}),
        ([4, 2], -1, {"post_transform": "LOGISTIC"}),
        ([4, 2], -1, {"post_transform": "LOGISTIC", "base_values": [-0.1]}),
    ],
)
def test_classification_trees(device, labels, least, more):
    attributes = forest("class", 3 if len(labels) == 3 else 1, least) | more
    model = model_of("TreeEnsembleClassifier", "label y", classlabels_int64s=labels, **attributes)
    assert len(set(onnxruntime_session(model).run(None, {"x": with_nan(ROWS)})[0])) > 1
    check(model, device, x=with_nan(ROWS))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("nodes_truenodeids", lambda x: [99] * len(x), "a node that its tree lacks"),
        ("nodes_truenodeids", lambda x: [min(n, 1) for n in x], "one root|a circle"),
        ("nodes_featureids", lambda x: [5] * len(x), "read 6 features"),
        ("nodes_values", lambda x: x[1:], "differ in length"),
        ("target_ids", lambda x: [1] * len(x), "none of its 1 outputs"),
    ],
)
def test_broken_trees(name, change, message):
    attributes = forest("target", 1)
    model = model_of(
        "TreeEnsembleRegressor", n_targets=1, **attributes | {name: change(attributes[name])}
    )
    with pytest.raises(ModelError, match=message):
        Session(model, device="cpu").run({"x": ROWS})


@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [7, 5, 3, 1, 0]}, {"classlabels_strings": [*"abcde"]}]
)
def test_maps_of_probabilities_come_as_onnx_runtime_gives_them(device, labels, tmp_path):
    model = model_of("ZipMap", **labels)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    theirs, given = onnxruntime_session(model), {"x": ROWS}
    (expected,), declared = theirs.run(None, given), theirs.get_outputs()[0]
    with Session(model, device=device) as session, Batcher(session, max_batch=2) as batcher:
        assert session.run(given) == batcher.run(given) == {"y": expected}
    with Session(with_a_carried_input(model), device=device) as session:
        assert session.state(carry={"after": "before"}).run(given) == {"y": expected}
    ours = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert (ours.run(None, given), ours.get_outputs()[0].type) == ([expected], declared.type)
    onnx.save(model, path := tmp_path / "model.onnx")
    for command in "run", "verify", "report":
        assert invoke(command, path, "--device", device).exit_code == 0
