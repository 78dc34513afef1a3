import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support import check, parse

RANDOM = np.random.default_rng(5)


def codes(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def scales(*shape):
    return RANDOM.uniform(0.01, 0.02, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [("axis=1", ()), ("axis=-1", (7,)), ("axis=2, block_size=3", (2, 4, 3))],
)
def test_quantize_then_dequantize(device, attributes, shape):
    body = f"q = QuantizeLinear<{attributes}>(x, s, z) y = DequantizeLinear<{attributes}>(q, s, z)"
    check(parse("float[2,4,7] x", body, "q y", s=scales(*shape), z=codes(np.int8, *shape)), device)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_qdq_convolution(device, precision):
    body = """a = DequantizeLinear(x, s, z)  f = DequantizeLinear<axis=0>(w, ws)
        y = Conv<pads=[1,1,1,1]>(a, f)"""
    model = parse(
        "uint8[1,8,6,6] x",
        body,
        s=scales(),
        z=np.uint8(120),
        w=codes(np.int8, 8, 8, 3, 3),
        ws=scales(8),
    )
    check(model, device, precision, x=codes(np.uint8, 1, 8, 6, 6))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_integer_products_are_exact_beyond_float32(device, precision):
    x, w = codes(np.uint8, 2, 3, 2048) | 128, codes(np.uint8, 2048, 5) | 128
    zeros = np.uint8([0, 1, 2, 3, 4])
    model = parse(
        "uint8[2,3,2048] x", "y = MatMulInteger(x, w, xz, wz)", w=w, xz=np.uint8(3), wz=zeros
    )
    check(model, device, precision, expected=[(x.astype("i4") - 3) @ (w.astype("i4") - zeros)], x=x)


def test_a_zero_point_of_one_element_is_for_the_whole_tensor_though_its_size_is_open(device):
    x, w, zero = codes(np.int8, 40), codes(np.uint8, 40, 33), np.int8([3])
    model = parse("int8[40] x, int8[1] zero", "y = MatMulInteger(x, w, zero)", w=w)
    check(model, device, expected=[(x.astype("i4") - 3) @ w.astype("i4")], x=x, zero=zero)


@pytest.mark.parametrize(("group", "depth"), [(1, 6), (6, 1)])
def test_quantized_convolution_pads_with_the_zero_point(device, group, depth):
    body = f"""y = QLinearConv<group={group}, pads=[1,0,2,1]>(x, xs, xz, w, ws, wz, ys, xz, bias)
        z = ConvInteger<group={group}, strides=[2,1], auto_pad="SAME_UPPER">(x, w, xz, xz)"""
    model = parse(
        "uint8[2,6,5,5] x",
        body,
        "y z",
        xs=scales(),
        xz=np.uint8(100),
        w=codes(np.uint8, 6, depth, 3, 3),
        ws=scales(6),
        wz=np.full(6, 128, np.uint8),
        ys=0.1,
        bias=codes(np.int8, 6).astype(np.int32),
    )
    check(model, device, x=codes(np.uint8, 2, 6, 5, 5))


@pytest.mark.parametrize("factor", [0, 1])
def test_dynamic_quantization_even_of_zeros(device, factor):
    model = parse("float[3,50] x", "y, s, z = DynamicQuantizeLinear(x)", "y s z")
    check(model, device, x=RANDOM.standard_normal((3, 50), np.float32) * factor)


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="needs onnx 1.24")
@pytest.mark.parametrize(("name", "size"), [("q4_1", 20), ("q5_0", 22), ("q8_0", 34), ("q8_1", 36)])
def test_packed_formats(device, name, size):
    x = codes(np.uint8, 4, size)
    x[:, [1, 3]] &= 0xBF  # finite scales and offsets
    body = f'y = DequantizePacked<format="gguf:{name}", shape=[2,64]>(x)'
    model = parse(f"uint8[{x.size}] x", body, opset=29)
    expected = ReferenceEvaluator(model).run(None, {"x": x.ravel()})
    check(model, device, expected=expected, x=x.ravel())


def test_products_that_onnx_runtime_has_fused(device):
    body = """y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, bias)
        q, s, zero = DynamicQuantizeLinear(x)
        z = com.microsoft.MatMulIntegerToFloat(q, w, s, ws, zero, wz)"""
    constants = {"w": codes(np.uint8, 16, 5), "ws": scales(5), "wz": codes(np.uint8, 5)}
    check(parse("float[2,3,16] x", body, "y z", weights="float[5] bias", **constants), device)


@pytest.mark.parametrize("zero", [np.int16(7), np.uint8(100), ml_dtypes.float8_e4m3fn(0)], ids=repr)
@pytest.mark.parametrize(
    ("opset", "real", "scale", "attribute", "divided_in"),
    [
        (21, "float16", "f2", "", "f4"),
        (23, "float16", "f2", "", "f2"),
        (23, "float", "f2", "", "f2"),
        (23, "float16", "f2", ", precision=1", "f4"),
        (24, "float", "f4", ", precision=10", "f2"),
        (24, "bfloat16", "bfloat16", "", "bfloat16"),
    ],
)
def test_quantize_divides_in_its_precision(device, opset, real, scale, attribute, divided_in, zero):
    s = (RANDOM.uniform(1, 2, 3) / (800 if zero.itemsize > 1 else 5)).astype(scale)
    body = f"y = QuantizeLinear<axis=1{attribute}>(x, s, z)"
    model = parse(f"{real}[1000,3] x", body, opset=opset, s=s, z=np.full(3, zero))
    x = (RANDOM.standard_normal((1000, 3)) * 9).astype("f4" if real == "float" else real)
    steps = (x.astype(divided_in) / s.astype(divided_in)).astype(np.float32)
    if np.issubdtype(zero.dtype, np.integer):
        steps = (np.rint(steps) + zero).clip(np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)
    for precision in ("fp32", "fp16"):
        check(model, device, precision, expected=[steps.astype(zero.dtype)], tolerance=0, x=x)
