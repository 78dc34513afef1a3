"""Small transformers, as each of PyTorch's exporters writes them."""

from collections import Counter

import pytest

from onnx2cudnn import Batcher, Session
from tests import offline
from tests.support import ROOT, assert_close, onnxruntime_session

ENCODER = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "intermediate_size": 256,
}
SIZES = {
    "bert": ENCODER,
    "vit": ENCODER,
    "distilgpt2": {"n_layer": 2, "n_embd": 128, "n_head": 2, "vocab_size": 1001},
    "whisper": {
        "encoder_layers": 2,
        "decoder_layers": 1,
        "d_model": 120,
        "encoder_attention_heads": 3,
    },
}


# torch.export writes no opset before 18, and TorchScript none after 20.
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 14), (False, 17), (True, 18), (True, 23)])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", SIZES)
def test_every_attention_and_norm_fuses(
    device, name, attention, dynamo, opset, tmp_path, monkeypatch
):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "tools")
    specimen = pytest.importorskip("zoo").load(
        name, trained=False, attention=attention, **SIZES[name]
    )
    specimen.export(path := tmp_path / "model.onnx", dynamo=dynamo, opset=opset)
    inputs = {key: x.numpy() for key, x in specimen.inputs(3).items()}
    with Session(path, device=device, precision="fp16") as session:
        assert_close(
            list(session.run(inputs).values()), onnxruntime_session(path).run(None, inputs), 1e-2
        )
        steps = session.report({key: x.shape for key, x in inputs.items()}).to_dict()["partitions"]
    kinds = [step["kind"] for step in steps]
    counts = Counter(kinds)
    assert (counts["attention"], counts["layernorm"], counts["softmax"]) == (2, 5, 0)
    # Off Hopper, attention may run on cuDNN, whose mask is prepared once for all layers.
    reductions = [step["ops"] for step in steps if step["kind"] == "reduce"]
    assert len(reductions) <= (0 if offline.card.has_wgmma else 1)
    assert all("row_max" in ops for ops in reductions)
    first, second = (i for i, kind in enumerate(kinds) if kind == "attention")
    assert second - first <= 7 or name == "distilgpt2"


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", SIZES)
def test_requests_are_batched(name, dynamo, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "tools")
    specimen = pytest.importorskip("zoo").load(name, trained=False, **SIZES[name])
    specimen.export(path := tmp_path / "model.onnx", dynamo=dynamo, opset=18)
    requests = [{key: x.numpy() for key, x in specimen.inputs(n).items()} for n in (1, 2)]
    if name == "bert":
        requests[0] = {key: x[:, :50] for key, x in requests[0].items()}
    with Batcher(Session(path, device="cpu"), max_batch=3, max_wait_ms=60_000) as batcher:
        futures = [*map(batcher.submit, requests)]
    assert batcher.stats()["batches"] == 1
    for request, future in zip(requests, futures, strict=True):
        expected = onnxruntime_session(path).run(None, request)
        assert_close(list(future.result().values()), expected, 2e-3)
