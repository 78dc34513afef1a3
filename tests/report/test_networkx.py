"""The report's networkx graph, against the model's file and the report's own partitions."""

import gc
import pickle
import weakref

import networkx as nx
import onnx
import pytest

from onnx2cudnn import Session
from tests import inspection
from tests.report.support import attention, blocks, report_on
from tests.support import parse

X = "float[4,8] x"
W = "float[8,8] w"
BRANCHES = """a = Relu(x) y = If<then_branch=t () => (p) { p = Softmax(a) },
    else_branch=e () => (q) { q = Softmax<axis=0>(a) }>(c)"""
LOOP = """a = Relu(x) y = Loop<body=b (int64 i, bool c, s) => (bool d, z) {
    d = Identity(c) z = Add(s, a) }>(three, "", x)"""
SCAN = """a = Relu(x) m = ReduceMax<keepdims=0>(x, first) y = Scan<num_scan_inputs=1,
    body=b (s, e) => (z) { t = Add(s, e) z = Mul(t, m) }>(m, a)"""
TWICE = """<domain: "local", opset_import: ["": 21]> Twice (i) => (o) {
    k = Constant<value_float=2.0>() o = Mul(i, k) }"""
MODELS = {
    "blocks": blocks(3),
    "attention": attention(),
    "branches": parse(f"{X}, bool c", BRANCHES),
    "loop": parse(X, LOOP, three=3),
    "scan": parse(X, SCAN, first=[0]),
    "calls": parse(X, "a = Relu(x) b = local.Twice(a) y = local.Twice(b)", functions=TWICE),
    "segments": parse(X, "a = Relu(x) n = NonZero(a) f = Cast<to=1>(n) y = Softmax(f)"),
    "two tensors": parse(X, "a, b = Split<num_outputs=2>(x) y = Sub(a, b)"),
}


def graph_of(model, **options):
    return report_on(model, **options).to_networkx()


def tensors(graph):
    return {(a, b): names for a, b, names in graph.edges(data="tensors")}


def reads(node):
    """With all that its subgraphs read."""
    return {*node.input, *(x for a in node.attribute for n in a.g.node for x in reads(n))}


def named(model, *names):
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    return model


@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_files_graph_with_the_reports_partitions(device, name, prefer):
    report = report_on(MODELS[name], device, precision="fp16", prefer=prefer)
    graph, partitions = report.to_networkx(), report.to_dict()["partitions"]
    nodes = {f"{node.op_type}_{i}": node for i, node in enumerate(MODELS[name].graph.node)}
    main = graph.subgraph(x for x, parent in graph.nodes(data="parent") if parent is None)
    assert type(graph) is nx.DiGraph
    assert nx.is_directed_acyclic_graph(graph)
    assert set(main) == set(nodes)
    assert tensors(main) == {
        (a, b): shared
        for a in nodes
        for b in nodes
        if (shared := [y for y in nodes[a].output if y in reads(nodes[b])])
    }
    assert {x for p in partitions for x in p["nodes"]} <= set(graph)
    for node, ids in graph.nodes(data="partitions"):
        assert ids == [p["id"] for p in partitions if node in p["nodes"]]


@pytest.mark.parametrize("shapes", [{"x": (4, 8)}, {"x": ((1, 16), 8)}])
def test_views_constants_and_dead_nodes_are_in_no_partition(shapes):
    body = """k = Constant<value_ints=[-1, 2, 4]>() m = MatMul(x, w) r = Relu(m) s = Shape(r)
        unread = Tanh(r) v = Reshape(r, k) p = Softmax(v) y = Reshape(p, s)"""
    graph = graph_of(parse("float[n,8] x", body, weights=W), shapes=shapes)
    assert {data["op_type"]: data["partitions"] for data in graph.nodes.values()} == {
        **{"MatMul": [0], "Relu": [0], "Softmax": [1]},
        **{"Constant": [], "Shape": [], "Tanh": [], "Reshape": []},
    }
    assert len(graph) == 8
    assert tensors(graph)["Constant_0", "Reshape_5"] == ["k"]
    assert tensors(graph)["Relu_2", "Tanh_4"] == ["r"]


def test_constant_nodes_that_repeat_or_hold_text_are_nodes():
    model = parse(
        X, 'k = Constant<value_float=2.0>() t = Constant<value_string="a">() y = Mul(x, k)'
    )
    model.graph.node.append(model.graph.node[0])
    assert set(graph_of(model)) == {"Constant_0", "Constant_1", "Mul_2", "Constant_3"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["a", "a", "a"], ["a", "a#2", "a#3"]),
        (["a", "a", "a#2"], ["a", "a#3", "a#2"]),
        (["", "Softmax_0", ""], ["Softmax_0#2", "Softmax_0", "Softmax_2"]),
    ],
)
def test_nodes_that_share_a_name_stay_apart(given, expected):
    graph = graph_of(
        named(parse(X, "a = Softmax(x) b = MatMul(a, w) y = Softmax(b)", weights=W), *given)
    )
    assert list(nx.topological_sort(graph)) == expected
    assert [graph.nodes[name]["partitions"] for name in expected] == [[0], [1], [2]]


@pytest.mark.parametrize(("name", "kept"), [("a", [True, True]), ("a#2", [False, True])])
def test_keep_fp32_takes_a_shared_name_for_all_its_nodes(name, kept):
    model = named(parse(X, "m = MatMul(x, w) y = MatMul(m, w)", weights=W), "a", "a")
    partitions = report_on(model, precision="fp16", keep_fp32=[name]).to_dict()["partitions"]
    assert ["why_wider" in p for p in partitions if p["kind"] == "matmul"] == kept


def test_both_branches_are_there_and_one_has_partitions():
    graph = graph_of(MODELS["branches"])
    taken, other = "If_1/Softmax_0", "If_1/Softmax_0#2"
    assert tensors(graph) == {
        **{("Relu_0", reader): ["a"] for reader in ("If_1", taken, other)},
        **{(taken, "If_1"): ["p"], (other, "If_1"): ["q"]},
    }
    assert graph.nodes[taken] == {"op_type": "Softmax", "partitions": [2], "parent": "If_1"}
    assert graph.nodes[other] == {"op_type": "Softmax", "partitions": [], "parent": "If_1"}


def test_a_loops_body_reads_what_it_captures():
    report = report_on(MODELS["loop"])
    graph, partitions = report.to_networkx(), report.to_dict()["partitions"]
    assert tensors(graph)["Relu_0", "Loop_1/Add_1"] == ["a"]
    assert [partitions[i]["backend"] for i in graph.nodes["Loop_1"]["partitions"]] == ["host"]
    assert [partitions[i]["ops"] for i in graph.nodes["Loop_1/Add_1"]["partitions"]] == [["add"]]


def test_each_call_of_a_function_has_its_own_nodes():
    graph = graph_of(MODELS["calls"])
    assert graph.nodes["Twice_2"]["op_type"] == "local.Twice"
    assert {x: graph.edges[x, "Twice_2/Mul_1"]["tensors"] for x in graph.pred["Twice_2/Mul_1"]} == {
        "Twice_1": ["b"],
        "Twice_2/Constant_0": ["k"],
    }
    assert len(graph) == 7


def test_an_op_that_onnx_defines_by_a_function_is_one_node():
    body = "y = NegativeLogLikelihoodLoss(x, t)"
    report = report_on(parse(f"{X}, int64[4] t", body))
    ((name, ids),) = report.to_networkx().nodes(data="partitions")
    assert name == "NegativeLogLikelihoodLoss_0"
    assert ids == [p["id"] for p in report.to_dict()["partitions"] if p["nodes"]] != []


def test_nodes_that_the_file_has_out_of_order_keep_their_edges():
    model = parse(X, "y = Softmax(a) a = Relu(x)")
    assert tensors(graph_of(model)) == {("Relu_1", "Softmax_0"): ["a"]}


def test_a_model_with_no_nodes_has_an_empty_graph():
    model = parse(X, "y = Identity(x)")
    del model.graph.node[:]
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name="x"))
    assert len(graph_of(model)) == 0


def test_changing_the_graph_changes_no_report():
    report = report_on(MODELS["branches"])
    graph, page = report.to_networkx(), report.to_html()
    before = pickle.loads(pickle.dumps(graph))
    graph.nodes["Relu_0"]["partitions"].append(9)
    graph.edges["Relu_0", "If_1"]["tensors"].clear()
    graph.remove_node("If_1")
    assert nx.utils.graphs_equal(report.to_networkx(), before)
    assert report.to_html() == page


def test_the_graph_keeps_nothing_of_the_model_alive():
    with Session(MODELS["branches"], device="cpu") as session:
        graph = session.report().to_networkx()
        node = weakref.ref(inspection.engine_of(session).model.main.nodes[0])
    del session
    gc.collect()
    assert node() is None
    assert len(graph) == 4
