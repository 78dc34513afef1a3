"""Inputs as users have them."""

import io
import pickle
import random
import zipfile

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from onnx2cudnn import InputError, Session
from onnx2cudnn._cli import main
from onnx2cudnn._cli.tensors import read_file
from tests.fuzzing.mutation import damage_bytes
from tests.support import parse

CLEAN = np.arange(6).reshape(2, 3)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "strided": lambda x: x.repeat(2, 1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "read-only and unaligned": unaligned,
    "list": np.ndarray.tolist,
    "tuple of rows": tuple,
    "memoryview": memoryview,
    "nothing masked": np.ma.array,
    "other width": lambda x: x.astype({"f": np.float64, "i": np.int32}[x.dtype.kind]),
}


@pytest.mark.parametrize(("declared", "dtype"), [("float", np.float32), ("int64", np.int64)])
def test_every_form_gives_the_clean_result(device, declared, dtype):
    model = parse(f"{declared}[2,3] x, {declared} k", "y = Mul(x, k) same = Identity(x)", "y same")
    with Session(model, device=device, tune="off") as session:
        for name, form in FORMS.items():
            for scalar in (2, dtype(2), np.array(2, dtype)):
                got = session.run({"x": form(CLEAN.astype(dtype)), "k": scalar})
                for y, expected in ((got["y"], CLEAN * 2), (got["same"], CLEAN)):
                    assert (type(y), y.dtype, y.tolist()) == (
                        np.ndarray,
                        dtype,
                        expected.tolist(),
                    ), name


@pytest.mark.parametrize(
    ("declared", "given", "cause"),
    [
        ("float", np.uint8([1, 2]), "scale it as the model expects"),
        ("float", np.array([1, 1e300]), "do not fit in float32"),
        ("float", np.complex64([1, 2]), "has type complex64"),
        ("float", ["1", "2"], "has type <U1"),
        ("float", np.array(["1", "2"], np.dtypes.StringDType()), "has type StringDType"),
        ("float", None, "has type object"),
        ("float", [[1], [2, 3]], "is not an array"),
        ("float", np.ma.array([1.0, 2.0], mask=[0, 1]), "masked elements"),
        ("float", 1.0, r"has shape \(\)"),
        ("int64", [1.5, 2], "has type float64"),
        ("int64", [1, 1 << 70], "has type object"),
        ("int32", np.array([1, 1 << 31]), "do not fit in int32"),
        ("uint64", [1, -1], "do not fit in uint64"),
        ("bool", [0, 2], "do not fit in bool"),
    ],
)
def test_what_would_change_meaning_is_refused(declared, given, cause):
    with pytest.raises(InputError, match=f"input 'x' .*(\n.*)?{cause}"):
        Session(parse(f"{declared}[2] x", "y = Identity(x)"), device="cpu").run({"x": given})


@pytest.mark.parametrize(
    "shapes", [{"x": "2x3"}, {"x": (2.5, 3)}, {"x": (-1, 3)}, {"x": 2}, [(2, 3)]]
)
def test_shapes_that_are_not_shapes(shapes):
    with pytest.raises(InputError, match="as in"):
        Session(parse("float[n,3] x", "y = Relu(x)"), device="cpu").report(shapes)


@pytest.mark.parametrize(
    ("operands", "body"),
    [
        ("int64[2] i", "y = Gather(x, i)"),
        ("int64[1,2] i", "y = GatherElements(x, i)"),
        ("int64[1,2] i", "y = GatherND(x, i)"),
        ("int64[1,2] i, float[1,2] u", "y = ScatterElements(x, i, u)"),
        ("int64[1,2] i, float[1,2] u", 'y = ScatterElements<reduction="add">(x, i, u)'),
        ("int64[1,2] i, float[1] u", "y = ScatterND(x, i, u)"),
    ],
)
def test_an_index_out_of_range_is_an_error_and_the_session_goes_on(device, operands, body):
    with Session(parse(f"float[3,3] x, {operands}", body), device=device, tune="off") as session:
        inputs = {x.name: np.ones(x.shape, x.dtype) for x in session.inputs}
        expected = session.run(inputs)["y"]
        for index in (3, -4, 1 << 32, -(1 << 63), (1 << 63) - 1):  # 2^32 is 0 in 32 bits
            with pytest.raises(InputError, match=f"index {index} is out of range"):
                session.run(inputs | {"i": np.reshape([1, index], inputs["i"].shape)})
        np.testing.assert_array_equal(session.run(inputs)["y"], expected)


def run_command(tmp_path, *arguments, name="x"):
    model = parse("float[n,c] x", "y = Relu(x)")
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    onnx.save(model, path := tmp_path / "mod\u00e8le 1.onnx")
    return CliRunner().invoke(main, ["run", str(path), "--device", "cpu", *arguments])


@pytest.mark.parametrize("name", ["x", "serving_default/input:0", "a=b"])
@pytest.mark.parametrize("sizes", ["2x5", "2,5", "(2, 5)"])
def test_the_shape_flag_takes_any_name_and_spelling(tmp_path, name, sizes):
    result = run_command(
        tmp_path, "--shape", f"{name}={sizes}", "-o", tmp_path / "y.npz", name=name
    )
    assert result.exit_code == 0, result.output
    assert np.load(tmp_path / "y.npz")["y"].shape == (2, 5)


def test_a_shape_too_large_for_memory(tmp_path):
    result = run_command(tmp_path, "--shape", f"x={1 << 40}x{1 << 40}")
    assert result.exit_code == 1 and "too large for memory" in result.stderr


class Touches:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.pb", "x.pt"])
def test_nothing_is_unpickled(tmp_path, name):
    trap, path = Touches(tmp_path / "unpickled"), tmp_path / name
    if save := {"x.npy": np.save, "x.npz": np.savez}.get(name):
        save(path, np.array([trap]))
    else:
        path.write_bytes(pickle.dumps(trap))
    for result in (run_command(tmp_path, "-i", path), CliRunner().invoke(main, ["run", str(path)])):
        assert result.exit_code == 1 and result.stderr.startswith("error: ")
    assert not trap.path.exists()


def test_input_files_that_hold_no_arrays(tmp_path):
    (path := tmp_path / "x.npy").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="Git LFS pointer"):
        read_file(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x", "text")
    with pytest.raises(InputError, match=r"write it with np\.save"):
        read_file(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["npy", "npz", "pb"])
def test_a_damaged_input_file_is_read_or_refused(tmp_path, suffix):
    file, path, refused = io.BytesIO(), tmp_path / f"x.{suffix}", 0
    if suffix == "pb":
        file.write(onnx.numpy_helper.from_array(CLEAN).SerializeToString())
    else:
        {"npy": np.save, "npz": np.savez_compressed}[suffix](file, CLEAN)
    for seed in range(500):
        path.write_bytes(damage_bytes(random.Random(seed), file.getvalue()))
        try:
            read_file(path)
        except InputError:
            refused += 1
    assert refused > 100
