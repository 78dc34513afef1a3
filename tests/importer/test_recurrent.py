import numpy as np
import pytest

from onnx2cudnn import InputError, Session
from tests.cudnn import references
from tests.support import check, onnxruntime_session, parse, partitions, random_inputs

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(
    op,
    attributes="",
    *,
    direction="forward",
    lengths=False,
    fed=False,
    layout=0,
    dtype="float",
    outputs=None,
    peepholes=False,
):
    """Five steps of a batch of three, from 6 features to 8."""
    count, rows = 1 + (direction == "bidirectional"), GATES[op] * 8
    states = ["h", "c"][: 1 + (op == "LSTM")]
    weights = (
        f"{dtype}[{count},{rows},6] w, {dtype}[{count},{rows},8] r, {dtype}[{count},{2 * rows}] b"
    )
    weights += f", {dtype}[{count},24] p" * peepholes
    inputs = [
        f"{dtype}[{'3,5' if layout else '5,3'},6] x",
        *[weights] * fed,
        *["int32[3] n"] * lengths,
    ]
    inputs += [f"{dtype}[{f'3,{count}' if layout else f'{count},3'},8] {state}" for state in states]
    results = ["y", *(f"last_{state}" for state in states)]
    operands = ["x", "w", "r", "b", "n" * lengths, *states, *["p"] * peepholes]
    settings = (
        f'hidden_size=8, direction="{direction}", layout={layout}{attributes and ", "}{attributes}'
    )
    body = f"{', '.join(results)} = {op}<{settings}>({', '.join(operands)})"
    return parse(
        ", ".join(inputs), body, outputs or " ".join(results), weights="" if fed else weights
    )


ON_CUDNN = [
    ("LSTM", ""),
    ("GRU", "linear_before_reset=1"),
    ("RNN", ""),
    ("RNN", 'activations=["Relu", "Relu"]'),
]


@pytest.mark.parametrize("lengths", [None, [2, 5, 3], [4, 0, 1]], ids=str)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "attributes"), ON_CUDNN)
def test_layers_on_cudnn(device, op, attributes, direction, lengths):
    model = layer(op, attributes, direction=direction, lengths=bool(lengths))
    steps = check(model, device, **({"n": np.int32(lengths)} if lengths else {}))
    assert steps.count(op.lower()) == 1


@pytest.mark.parametrize("lengths", [None, [4, 0, 5]], ids=str)
@pytest.mark.parametrize(
    ("op", "attributes", "peepholes"),
    [
        ("LSTM", "", True),
        ("LSTM", "clip=0.4", False),
        ("LSTM", "input_forget=1", False),
        (
            "LSTM",
            'activations=["HardSigmoid", "Softsign", "Tanh", "Sigmoid", "Tanh", "Elu"], activation_alpha=[0.3, 0.8], activation_beta=[0.4]',
            False,
        ),
        ("GRU", "linear_before_reset=0", False),
        ("GRU", "linear_before_reset=1, clip=0.7", False),
        ("RNN", 'activations=["Sigmoid", "Tanh"]', False),
    ],
    ids=range(7),
)
def test_what_cudnn_cannot_express_runs_step_by_step(device, op, attributes, peepholes, lengths):
    model = layer(
        op, attributes, direction="bidirectional", lengths=bool(lengths), peepholes=peepholes
    )
    assert op.lower() not in check(model, device, **({"n": np.int32(lengths)} if lengths else {}))


@pytest.mark.parametrize(("op", "attributes"), ON_CUDNN[:2])
@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_precisions_and_weights_as_inputs(device, op, attributes, fed, precision):
    check(layer(op, attributes, direction="bidirectional", fed=fed), device, precision)


def test_a_half_precision_model(device):
    check(layer("LSTM", dtype="float16"), device, "fp16")


@pytest.mark.parametrize("outputs", ["y", "last_h", "last_c", "y last_c"])
def test_any_subset_of_outputs(device, outputs):
    check(layer("LSTM", outputs=outputs), device)


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_batch_major_is_the_same_layer_transposed(device, op):
    model = layer(op, direction="bidirectional")
    inputs = random_inputs(model)
    y, *states = onnxruntime_session(model).run(None, inputs)
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    swapped = {name: x.swapaxes(0, 1) for name, x in inputs.items()}
    check(layer(op, direction="bidirectional", layout=1), device, expected=expected, **swapped)


def test_only_the_last_step_of_a_batch_major_lstm(device):
    model = parse(
        "float[3,5,2] x, float[1,16,2] w, float[1,16,4] r",
        "unused, y = LSTM<hidden_size=4, layout=1>(x, w, r)",
    )
    model.graph.node[0].output[0] = ""
    x, w, r = random_inputs(model).values()
    check(
        model,
        device,
        expected=[references.lstm_last_step(x, w[0], r[0]).astype(np.float32)[:, None]],
    )
    assert ("rnn", "cudnn") in [
        (s["kind"], s["backend"]) for s in partitions(model, device=device, prefer="cudnn")
    ]


@pytest.mark.parametrize("attributes", ["linear_before_reset=1", "linear_before_reset=0"])
@pytest.mark.parametrize("length", [6, -1])
def test_a_length_out_of_range(device, attributes, length):
    model = layer("GRU", attributes, lengths=True)
    with pytest.raises(InputError, match=r"between 0 and 5|out of range"):
        Session(model, device=device).run(random_inputs(model, n=np.int32([1, length, 1])))
