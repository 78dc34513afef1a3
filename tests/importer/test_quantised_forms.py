"""Files as ONNX Runtime's quantisers write them."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

from onnx2cudnn import ModelError, Session
from tests.support import assert_close, check, onnxruntime_session, parse, random_inputs

RANDOM, ABSENT = np.random.default_rng(0), '""'
X = "float[2,4,6,6] x, float[2,4,6,6] z"
# By the op that the quantiser writes, a model that it writes it for.
FLOAT_MODELS = {
    "QLinearAdd": parse(X, "y = Add(x, z)"),
    "QLinearMul": parse(X, "y = Mul(x, z)"),
    "QLinearSigmoid": parse(X, "y = Sigmoid(x)"),
    "QLinearLeakyRelu": parse(X, "y = LeakyRelu<alpha=0.2>(x)"),
    "QLinearSoftmax": parse(X, "y = Softmax<axis=1>(x)"),
    "QLinearConcat": parse(X, "s = Sigmoid(x) t = Add(x, z) y = Concat<axis=1>(s, t)"),
    "QLinearGlobalAveragePool": parse(X, "s = Add(x, z) y = GlobalAveragePool(s)"),
    "QLinearAveragePool": parse(
        X, "s = Add(x, z) y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(s)"
    ),
    "QLinearWhere": parse(X, "y = Where(pick, x, z)", pick=np.arange(6) % 2 == 0),
    "QGemm": parse(
        "float[5,16] x", "y = Gemm<transB=1>(x, w, b)", weights="float[8,16] w, float[8] b"
    ),
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, *samples):
        self._left = iter(samples)

    def get_next(self):
        return next(self._left, None)


def run(model, device, inputs):
    with Session(model, device=device, precision="fp32", tune="off") as session:
        return [*session.run(inputs).values()]


@pytest.mark.parametrize("type", ["QUInt8", "QInt8"])
@pytest.mark.parametrize("op", FLOAT_MODELS)
def test_the_qoperator_form_is_within_a_step(device, op, type, tmp_path):
    inputs, type = random_inputs(FLOAT_MODELS[op]), quantization.QuantType[type]
    typed = onnx.shape_inference.infer_shapes(FLOAT_MODELS[op])
    onnx.save(typed, source := tmp_path / "float.onnx")
    quantization.quantize_static(
        source,
        path := tmp_path / "quantised.onnx",
        Samples(inputs),
        quantization.QuantFormat.QOperator,
        per_channel=True,
        activation_type=type,
        weight_type=type,
        extra_options={"ForceQuantizeNoInputCheck": True},
    )
    graph = onnx.load(path).graph
    assert op in [node.op_type for node in graph.node]
    (step,) = (x for x in graph.initializer if x.name == graph.node[-1].input[1])
    (got,), (expected,) = run(path, device, inputs), onnxruntime_session(path).run(None, inputs)
    steps = np.abs(got - expected) / onnx.numpy_helper.to_array(step)
    assert steps.max() < 1.01 and steps.mean() < 0.05


def codes(*shape, dtype=np.uint8, below=256):
    return RANDOM.integers(0, below, shape).astype(dtype)


def scales(*shape):
    return RANDOM.uniform(0.002, 0.01, shape).astype(np.float32)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention(device, unidirectional):
    body = f"y = com.microsoft.QAttention<num_heads=2, unidirectional={unidirectional}>(x, w, b, xs, ws, ends, xz, wz)"
    weights = {"w": codes(16, 48), "ws": scales(48), "wz": codes(48), "ends": np.int32([5, 3])}
    model = parse(
        "uint8[2,5,16] x", body, weights="float[48] b", xs=0.01, xz=np.uint8(9), **weights
    )
    check(model, device, x=codes(2, 5, 16))


def test_embedding(device):
    tables = {"w": codes(9, 8), "p": codes(6, 8), "s": codes(2, 8), "g": codes(8), "b": codes(8)}
    tables |= {f"{name}s": scales() for name in "wpsgb"} | {f"{name}z": codes() for name in "wpsgb"}
    body = "y, n = com.microsoft.QEmbedLayerNormalization(ids, kinds, w, p, s, g, b, mask, ws, ps, ss, gs, bs, wz, pz, sz, gz, bz)"
    model = parse("int32[1,4] ids, int32[1,4] kinds, int32[1,4] mask", body, "y n", **tables)
    given = {"ids": [[8, 0, 3, 3]], "kinds": [[0, 0, 1, 1]], "mask": [[1, 1, 1, 0]]}
    check(model, device, **{name: np.int32(x) for name, x in given.items()})


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamic_lstm_is_no_farther_from_the_float_one(device, per_channel, tmp_path):
    body = 'y = LSTM<hidden_size=8, direction="bidirectional">(x, w, r, b)'
    model = parse("float[7,2,8] x", body, weights="float[2,32,8] w, float[2,32,8] r, float[2,64] b")
    model.graph.node[0].name, inputs = "lstm", random_inputs(model)
    onnx.save(onnx.shape_inference.infer_shapes(model), source := tmp_path / "float.onnx")
    quantization.quantize_dynamic(source, path := tmp_path / "8.onnx", per_channel=per_channel)
    assert onnx.load(path).graph.node[0].op_type == "DynamicQuantizeLSTM"
    (exact,), (theirs,) = (onnxruntime_session(x).run(None, inputs) for x in (model, path))
    (ours,) = run(path, device, inputs)
    assert max(np.linalg.norm(ours - y) for y in (exact, theirs)) < np.linalg.norm(theirs - exact)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("bits", "zeros"),
    [(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed"), (2, None)],
)
def test_matmul_nbits(device, bits, zeros, precision):
    """The last block is not full."""
    weights = {"w": codes(8, 3, 16 * bits // 8), "s": scales(8, 3)}
    if zeros:
        weights["z"] = codes(8, -(-3 * bits // 8)) if zeros == "packed" else scales(8, 3) * 999
    operands = f"x, w, s, {'z' if zeros else ABSENT}, {ABSENT}, b"
    body = f"y = com.microsoft.MatMulNBits<K=40, N=8, bits={bits}, block_size=16>({operands})"
    check(parse("float[2,3,40] x", body, weights="float[8] b", **weights), device, precision)


def test_matmul_nbits_with_its_rows_in_any_group(device):
    body = 'y = com.microsoft.MatMulNBits<K=32, N=8, bits=4, block_size=16>(x, w, s, "", groups)'
    groups = codes(32, dtype=np.int32, below=2)
    check(parse("float[3,32] x", body, w=codes(8, 2, 8), s=scales(8, 2), groups=groups), device)


def four_bit(kind, *shape):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))
    return (codes(*shape, dtype=np.int8, below=16) - (8 if kind == "INT4" else 0)).astype(dtype)


@pytest.mark.parametrize("zeros", ["", ", z"])
@pytest.mark.parametrize("kind", ["INT4", "UINT4", 4, 8])
def test_gather_block_quantized(device, kind, zeros):
    if isinstance(kind, str):
        bits, table, z = 4, four_bit(kind, 6, 64), four_bit(kind, 6, 4)
    else:
        bits, table, z = kind, codes(6, 8 * kind), codes(6, kind // 2)
    body = f"y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>(table, i, s{zeros})"
    model = parse("int64[2,2] i", body, table=table, s=scales(6, 4), **{"z": z} if zeros else {})
    check(model, device, i=np.int64([[5, 0], [-1, 2]]))
    rows = onnxruntime_session(model).run(None, {"i": np.int64([[0, 0], [-6, 0]])})[0]
    rows[0], rows[1, 1] = 0, 0
    check(model, device, expected=[rows], i=np.int64([[6, -7], [-6, 2**32]]))


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn", "int4"])
@pytest.mark.parametrize(
    ("gather_axis", "axis", "block_size", "shape"),
    [
        (0, 2, 0, (5, 20, 1)),
        (0, -1, 0, (1, 1, 1)),
        (0, 2, 16, (1, 20, 3)),
        (0, 2, 16, (5, 20, 3)),
        (1, 1, 16, (5, 2, 40)),
        (-1, 1, 16, (5, 2, 40)),
    ],
)
def test_gather_block_quantized_along_any_axes(device, kind, gather_axis, axis, block_size, shape):
    table, s = RANDOM.uniform(-6, 6, (5, 20, 40)).astype(getattr(ml_dtypes, kind)), scales(*shape)
    attributes = f"gather_axis={gather_axis}, quantize_axis={axis}, block_size={block_size}"
    body = f"y = com.microsoft.GatherBlockQuantized<{attributes}>(table, i, s)"
    model, i = parse("int32[2,2] i", body, table=table, s=s), np.int32([[4, -1], [40, -41]])
    if kind == "int4" and not block_size:
        with pytest.raises(ModelError, match="block_size cannot be 0 for a table of int4"):
            run(model, device, {"i": i})
        return
    spread = s.repeat(block_size or 40, axis).take(range(table.shape[axis]), axis)
    y = (table.astype(np.float32) * spread).take(i, gather_axis, mode="wrap")
    np.moveaxis(y, gather_axis % 3, 0)[1] = 0
    check(model, device, expected=[y], i=i)


@pytest.mark.parametrize("kind", [0, 1], ids=["fp4", "nf4"])
def test_matmul_bnb4(device, kind):
    model = parse("float[3,41] x", "y = MatMul(x, w)", weights="float[41,23] w")
    (quantiser := MatMulBnb4Quantizer(model, kind, 64)).process()
    assert quantiser.model.model.graph.node[0].op_type == "MatMulBnb4"
    check(quantiser.model.model, device)


@pytest.mark.parametrize("kind", ["INT4", "UINT4"])
def test_blocked_4_bit_weights_in_a_file_of_their_own(device, kind, tmp_path):
    body = "w = DequantizeLinear<axis=0, block_size=16>(q, s, z) y = MatMul(x, w)"
    weights = {"q": four_bit(kind, 33, 5), "s": scales(3, 5), "z": four_bit(kind, 3, 5)}
    inputs = random_inputs(model := parse("float[2,33] x", body, **weights))
    expected = onnxruntime_session(model).run(None, inputs)
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    with Session(path, device=device, precision="fp32") as session:
        for each in (session, pickle.loads(pickle.dumps(session))):
            assert_close([each.run(inputs)["y"]], expected, 1e-5)


def test_a_zero_points_type_says_where_codes_saturate(device):
    model = parse("float[4] x", "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", s=0.1)
    model.graph.initializer.append(from_array(four_bit("INT4", 1).reshape(()), "z"))
    check(model, device, x=np.float32([-9, -0.26, 0.31, 9]))
