import pytest

from tests.generated import generated_model
from tests.support import check


@pytest.mark.parametrize("seed", range(60))
def test_generated_graphs_match_onnxruntime(device, seed):
    check(generated_model(seed), device, ("fp32", "fp16")[seed % 2])
