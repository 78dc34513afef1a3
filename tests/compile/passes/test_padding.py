import re

import pytest

from tests import inspection
from tests.support import check, parse


def padded_weights(model):
    lines = "\n".join(inspection.ir(model, "pad", precision="fp16"))
    return re.findall(r"matmul\(%\d+, const\[(.*?)\]", lines)


@pytest.mark.parametrize(
    ("inner", "columns", "weights"),
    [
        (100, 24, ["32,104", "104,24"]),
        (170, 70, ["32,176", "176,72"]),
        (52, 24, ["32,52", "52,24"]),
    ],
)
def test_the_next_product_reads_the_padded_columns(device, inner, columns, weights):
    model = parse(
        "float[2,9,32] x",
        "a = MatMul(x, up) g = Gelu(a) y = MatMul(g, down)",
        weights=f"float[32,{inner}] up, float[{inner},{columns}] down",
    )
    assert padded_weights(model) == weights
    assert "pad" not in check(model, device, "fp16")


@pytest.mark.parametrize(("columns", "weights"), [(256, "104,256"), (128, "100,128")])
def test_only_a_wide_product_pays_for_a_pass_that_pads_its_input(device, columns, weights):
    model = parse("float[18,100] x", "y = MatMul(x, w)", weights=f"float[100,{columns}] w")
    assert padded_weights(model) == [weights]
    check(model, device, "fp16")
