import pytest

from onnx2cudnn._compile.partition.dataflow import Dataflow
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.partitioner import grow_partitions
from onnx2cudnn._compile.partition.verifier import verify
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.graph import Graph, Value
from onnx2cudnn._ir.types import FLOAT32, TensorType
from tests.support import check, parse, partitions

WEIGHTS = "float[8,8,1,1] w, float[8,8,1,1] v, float[8] b"


def convolutions(body, outputs="y", **constants):
    return parse("float[1,8,4,4] x", body, outputs, weights=WEIGHTS, **constants)


@pytest.mark.parametrize(
    ("body", "ops", "reason"),
    [
        (
            "r = Relu(c) d = Conv(r, v) y = Add(d, c)",
            ["conv", "add"],
            "its result is read by 2 partitions",
        ),
        (
            "r = Relu(c) d = Conv(r, v) e = Conv(d, w) y = Add(e, r)",
            ["conv", "add", "relu"],
            "its result is read by 2 partitions",
        ),
        (
            "r = Relu(c) d = Conv(x, v) e = Add(r, d) y = Conv(e, v)",
            ["conv", "add", "relu", "add"],
            "the conv that follows starts a partition of its own",
        ),
        (
            "s = Tanh(c) m = Mul(c, s) y = Conv(m, v)",
            ["conv", "add", "tanh", "mul"],
            "the conv that follows starts",
        ),
    ],
)
def test_where_a_partition_ends_and_why(device, body, ops, reason):
    model = convolutions(f"[first] c = Conv(x, w, b) {body}")
    first = next(
        step for step in partitions(model) if step["kind"] == "conv" and "first" in step["nodes"]
    )
    assert first["ops"] == ops
    assert reason in first["reason"]
    check(model, device)


def test_every_inner_value_may_be_an_output(device):
    check(
        convolutions("c = Conv(x, w, b) s = Sigmoid(c) m = Mul(c, s) y = Relu(m)", "c s m y"),
        device,
    )


def test_a_split_partition_says_why():
    steps = partitions(convolutions("c = Conv(x, w, b) s = Asinh(c) y = Conv(s, v)"))
    assert [(step["backend"], step["ops"]) for step in steps[1:3]] == [
        ("cudnn", ["conv", "add"]),
        ("kernel", ["asinh"]),
    ]
    assert steps[1]["reason"] == "ends here: the asinh that follows runs in a kernel of its own"
    assert steps[2]["reason"].startswith("cuDNN has no pointwise asinh; ")


def test_a_long_chain_needs_no_recursion():
    body = " ".join(f"t{i + 1} = {('Tanh', 'Neg')[i % 2]}(t{i})" for i in range(5000))
    assert sum(len(step["ops"]) for step in partitions(parse("float[4] t0", body, "t5000"))) == 5000


@pytest.fixture
def graph():
    b, x = Builder(ConstantPool()), Value(TensorType(FLOAT32, (4, 4)))
    return Graph([x], [b.emit(ops.MatMul(), b.transpose(b.apply("exp", x), (1, 0)), x)])


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda a, b: [b], "do not cover"),
        (lambda a, b: [a, a, b], "in two partitions"),
        (lambda a, b: [Partition(a.nodes, (), a.reason), b], "never stored"),
    ],
)
def test_the_verifier_catches_damage(graph, damage, problem):
    verify(graph, grow_partitions(Dataflow(graph)))
    with pytest.raises(AssertionError, match=problem):
        verify(graph, damage(*grow_partitions(Dataflow(graph))))


def normalised_sum(after):
    body = f"""sum = Add(a, b) turned = Transpose<perm=[1,0]>(sum)
        n = LayerNormalization(sum, gain) {after}"""
    return parse("float[16,16] a, float[16,16] b", body, weights="float[16] gain")


def test_a_norm_stores_a_sum_that_a_later_step_reads_through_a_view(device):
    steps = check(normalised_sum("y = MatMul(n, turned)"), device)
    assert steps == ["add layernorm mul", "matmul"]


def test_a_norm_does_not_store_a_sum_that_it_reads_through_a_view_itself(device):
    steps = check(normalised_sum("y = Sub(n, turned)"), device)
    assert steps == ["add", "layernorm mul sub copy"]
