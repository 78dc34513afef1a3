"""Each size of each op set to 1 in turn, where an axis can be squeezed or broadcast by mistake."""

import re

import numpy as np
import pytest

from onnx2cudnn import Session
from tests.support import onnxruntime_session, parse, random_inputs

# A capital letter on its own is a size.
SIZES = {"N": 2, "C": 3, "D": 2, "H": 4, "W": 5, "K": 2, "M": 3}
IMAGE, ROWS = "float[N,C,H,W] x", "float[N,H,W] x"


def ints(name, values):
    return f"{name} = Constant<value_ints=[{values}]>()"


def recurrent(op, gates):
    body = f'y, z = {op}<hidden_size=M, direction="bidirectional">(x, w, r)'
    return ROWS, f"float[2,{gates}*M,W] w, float[2,{gates}*M,M] r", body


# The inputs, the weights and the nodes.
MODELS = {
    "AffineGrid": ("float[N,2,3] t", "", f"{ints('s', 'N,C,H,W')} y = AffineGrid(t, s)"),
    "AffineGrid in 3-D": (
        "float[N,3,4] t",
        "",
        f"{ints('s', 'N,C,D,H,W')} y = AffineGrid<align_corners=1>(t, s)",
    ),
    "GridSample": (
        f"{IMAGE}, float[N,K,M,2] g",
        "",
        'y = GridSample(x, g) z = GridSample<padding_mode="reflection", align_corners=1>(x, g)',
    ),
    "Conv": (IMAGE, "float[M,C,K,K] w, float[M] b", "y = Conv<pads=[1,1,1,1]>(x, w, b)"),
    "depthwise Conv": (
        IMAGE,
        "float[C,1,M,K] w",
        'y = Conv<group=C, strides=[D,2], auto_pad="SAME_UPPER">(x, w)',
    ),
    "ConvTranspose": (IMAGE, "float[C,M,K,3] w", "y = ConvTranspose<strides=[D,2]>(x, w)"),
    "DeformConv": (f"{IMAGE}, float[N,2,H,W] o", "float[M,C,1,1] w", "y = DeformConv(x, w, o)"),
    "MaxPool": (IMAGE, "", "y, z = MaxPool<kernel_shape=[K,2], strides=[2,2]>(x)"),
    "AveragePool": (
        IMAGE,
        "",
        """y = AveragePool<kernel_shape=[K,2], strides=[2,2]>(x)
           z = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)""",
    ),
    "LpPool": (IMAGE, "", "y = LpPool<kernel_shape=[K,2], strides=[2,2]>(x)"),
    "global pools": (IMAGE, "", "y = GlobalAveragePool(x) z = GlobalMaxPool(x)"),
    "Resize": (
        IMAGE,
        "",
        f"""{ints("s", "N,C,K,M")}
            y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", "", s)
            z = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(x, "", "", s)""",
    ),
    "Resize, nearest and cubic": (
        IMAGE,
        "",
        f"""{ints("s", "N,C,K,M")} y = Resize(x, "", "", s) z = Resize<mode="cubic">(x, "", "", s)""",
    ),
    "Pad": (IMAGE, "", f'{ints("p", "0,0,K,0,0,0,1,M")} y = Pad<mode="edge">(x, p)'),
    "CenterCropPad": (ROWS, "", f"{ints('s', 'K,M')} y = CenterCropPad<axes=[1,2]>(x, s)"),
    "DepthToSpace": (
        "float[N,K*K,H,W] x",
        "",
        "y = DepthToSpace<blocksize=K>(x) z = SpaceToDepth<blocksize=K>(y)",
    ),
    "InstanceNormalization": (IMAGE, "float[C] g", "y = InstanceNormalization(x, g, g)"),
    "LayerNormalization": (ROWS, "float[W] g", "y, z = LayerNormalization(x, g, g)"),
    "GroupNormalization": (
        "float[N,K*C,H,W] x",
        "float[K*C] g",
        "y = GroupNormalization<num_groups=K>(x, g, g)",
    ),
    "LRN": (IMAGE, "", "y = LRN<size=M>(x) z = LpNormalization<axis=1>(x)"),
    "Softmax": (ROWS, "", "y = Softmax<axis=1>(x) z = LogSoftmax(x)"),
    "reductions": (ROWS, "", "y = ArgMax<axis=1, keepdims=0>(x) z = ReduceL2<keepdims=0>(x)"),
    "MatMul": (ROWS, "float[W,M] w, float[W] v", "y = MatMul(x, w) z = MatMul(x, v)"),
    "Gemm": ("float[W,N] x", "float[M,W] w, float[M] b", "y = Gemm<transA=1, transB=1>(x, w, b)"),
    "Einsum": (f"{ROWS}, float[N,K,W] v", "", 'y = Einsum<equation="...ik,...jk->...ij">(x, v)'),
    "Det": ("float[N,K,K] x", "", "y = Det(x) z = Trilu(x)"),
    "TopK": (ROWS, "", f"{ints('k', '1')} y, z = TopK<axis=1>(x, k)"),
    "CumSum": (ROWS, "", f"{ints('a', '1')} y = CumSum<exclusive=1, reverse=1>(x, a)"),
    "sequences": (
        ROWS,
        "",
        "s = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=0, new_axis=1>(s)",
    ),
    "losses": (
        ROWS,
        "float[H] w",
        """t = ArgMax<axis=1, keepdims=0>(x) y = NegativeLogLikelihoodLoss<reduction="none">(x, t, w)
           z = SoftmaxCrossEntropyLoss<reduction="none">(x, t)""",
    ),
    "LSTM": recurrent("LSTM", 4),
    "GRU": recurrent("GRU", 3),
    "RNN": recurrent("RNN", 1),
    "Attention": (
        "float[N,H,K*M] q, float[N,W,K*M] k, float[N,1,H,W] m",
        "",
        """y = Attention<q_num_heads=K, kv_num_heads=K>(q, k, k, m)
           z = com.microsoft.MultiHeadAttention<num_heads=K>(q, k, k, "", "", m)""",
    ),
    "com.microsoft.Attention": (
        ROWS,
        "float[W,3*K*M] w, float[3*K*M] b",
        "y = com.microsoft.Attention<num_heads=K, unidirectional=1>(x, w, b)",
    ),
}


def filled_in(text, sizes):
    def product(match):
        return str(np.prod([int(sizes.get(factor, factor)) for factor in match[0].split("*")]))

    return re.sub(r"\b(\w\*)*[A-Z]\b", product, text)


@pytest.mark.parametrize("name", MODELS)
def test_sizes_of_one(device, name):
    letters = sorted(set(re.findall(r"\b[A-Z]\b", " ".join(MODELS[name]))))
    for ones in (*letters, letters):
        sizes = SIZES | dict.fromkeys(ones, 1)
        inputs, weights, body = (filled_in(text, sizes) for text in MODELS[name])
        outputs = "y z" if re.search(r"\bz\b", body) else "y"
        model = parse(inputs, body, outputs, weights=weights, opset=23)
        fed = random_inputs(model)
        expected = onnxruntime_session(model).run(None, fed)
        with Session(model, device=device, precision="fp32", tune="off") as session:
            for got, wanted in zip(session.run(fed).values(), expected, strict=True):
                np.testing.assert_allclose(got, wanted, 1e-4, 1e-4, err_msg=str(sizes), strict=True)
