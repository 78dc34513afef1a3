"""The predictor alone, and on a real Ray cluster of this machine."""

import os
import signal

import numpy as np
import pytest

from onnx2cudnn import InputError, Session
from onnx2cudnn.ray import Predictor
from tests.support import DIGITS, assert_close, onnxruntime_session, parse


def nested(array):
    """As Ray gives a column of lists."""
    column = np.empty(len(array), object)
    column[:] = [nested(row) if np.ndim(row) > 1 else np.asarray(row) for row in array]
    return column


@pytest.mark.parametrize("batch", ["N", 1, 3, 7, 8])
@pytest.mark.parametrize("column", [np.asarray, nested])
def test_inputs_become_outputs_and_other_columns_stay(device, batch, column):
    x, ids = np.arange(42, dtype="f").reshape(7, 2, 3), np.array([*"abcdefg"], object)
    predictor = Predictor(parse(f"float[{batch},2,3] x", "y = Neg(x)"), device=device)
    got = predictor({"id": ids, "x": column(x)})
    assert list(got) == ["id", "y"] and got["id"] is ids
    np.testing.assert_array_equal(got["y"], -x, strict=True)


@pytest.mark.parametrize(
    ("body", "batch", "message"),
    [
        ("y = Neg(x)", {"data": np.ones((2, 3))}, "input 'x' is missing"),
        ("y = Neg(x)", {"x": np.ones((2, 3)), "y": np.ones(2)}, "would replace the column 'y'"),
        ("y = Neg(x)", {"x": nested([[1.0], [1.0, 2.0]])}, "differ in shape"),
        ("y = Transpose(x)", {"x": np.ones((2, 3))}, "one row for each of the 2"),
    ],
)
def test_a_batch_that_does_not_suit(body, batch, message):
    with pytest.raises(InputError, match=message):
        Predictor(parse("float[N,M] x", body), device="cpu")(batch)


def test_an_empty_batch_cannot_fill_a_fixed_one():
    with pytest.raises(InputError, match="the batch is empty"):
        Predictor(parse("float[4,3] x", "y = Neg(x)"), device="cpu")({"x": np.ones((0, 3))})


def test_options_beside_a_session_are_refused():
    with pytest.raises(InputError, match="precision"):
        Predictor(Session(DIGITS, device="cpu"), precision="fp16")


@pytest.fixture
def ray(tmp_path_factory, monkeypatch):
    """Ray, with a cluster that talks only to itself. It counts two GPUs, real or not."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on Linux too: use loopback
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Even so, Ray asks the clouds' metadata services where it runs, unless it finds this file.
    home = tmp_path_factory.getbasetemp()  # one for the process, as Ray keeps its token there
    monkeypatch.setenv("HOME", str(home))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    pytest.importorskip("ray.data")
    import ray

    # Each actor holds a CPU, and reading needs one more.
    ray.init("local", num_cpus=3, num_gpus=2, include_dashboard=False, object_store_memory=1 << 27)
    yield ray
    ray.shutdown()


@pytest.mark.timeout(300)  # Ray waits for ever for what it cannot schedule
def test_no_row_is_lost_or_doubled_when_an_actor_is_killed(ray, tmp_path):
    images = np.random.default_rng(0).random((500, 1, 8, 8), np.float32)
    victim, births = tmp_path / "victim", tmp_path / "births"

    class Mortal(Predictor):
        def __init__(self, session):
            super().__init__(session)
            with births.open("a") as file:
                print(os.environ["CUDA_VISIBLE_DEVICES"], file=file)

        def __call__(self, batch):
            outputs = super().__call__(batch)
            # Well into a block, so that some of the block's batches are already done.
            if 190 in batch["id"] and not victim.exists():
                victim.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return outputs

    dataset = ray.data.range(len(images), override_num_blocks=10)
    dataset = dataset.map_batches(lambda batch: batch | {"image": images[batch["id"]]})
    rows = dataset.map_batches(
        Mortal,
        fn_constructor_args=[Session(DIGITS, device="cpu", precision="fp32")],
        batch_size=16,
        num_gpus=1,
        compute=ray.data.ActorPoolStrategy(size=2),
    ).take_all()

    assert victim.exists()
    assert set(births.read_text().split()) == {"0", "1"}
    rows.sort(key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(len(images)))
    (expected,) = onnxruntime_session(DIGITS).run(None, {"image": images})
    assert_close(np.stack([row["logits"] for row in rows]), expected, 1e-5)
