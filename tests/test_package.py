"""The package as users install it, and the README as they read it."""

import copy
import os
import re
import shlex
import shutil
import sys
import tomllib

import onnx
import pytest

from tests.decoders import LLAMAS
from tests.shape_models import TEXT
from tests.support import DIGIT, DIGITS, ROOT, call, readme_blocks

THIS_CHECKOUT = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, tmp_path):
    pip = sys.executable, "-m", "pip"
    offline = "--quiet", "--no-deps", "--no-build-isolation"
    pytest.importorskip("hatchling")
    if source == "wheel":
        call(*pip, "wheel", *offline, "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists() and shutil.which("git"):
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    call(*pip, "install", *offline, "--target", site := tmp_path / "site", package)

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert call(
        sys.executable, "-c", "import onnx2cudnn; print(onnx2cudnn.__file__)", **outside
    ).startswith(str(site))
    assert "top 5 at [8, " in call(
        site / "bin" / "onnx2cudnn", "run", DIGITS, "-i", DIGIT, **outside
    )
    assert "conv + add + relu" in call(site / "bin" / "onnx2cudnn", "report", DIGITS, **outside)
    for pattern in ("py.typed", "*.cuh", "*.html", "*.css", "*.js"):
        shipped, written = (
            {path.name for path in (base / "onnx2cudnn").rglob(pattern)} for base in (site, ROOT)
        )
        assert shipped == written


@pytest.fixture
def clone(tmp_path):
    """Stands for the top of a clone, so that what the README writes is thrown away."""
    for name in ("examples", "models"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


def test_the_commands_in_the_readme_run(clone):
    """In order, as one may read what another wrote."""
    lines = "".join(readme_blocks("sh")).replace("\\\n", "").splitlines()
    run_by_ci = (ROOT / ".ci" / "run").read_text().splitlines()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    prelude = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; onnx2cudnn() {{ python -m onnx2cudnn "$@"; }}'
    printed = ""
    for line in lines:
        match shlex.split(line, comments=True):
            case ["pip", "install", package]:  # tools/sample.sh makes a real install
                assert set(re.fullmatch(r"\.\[(.+)\]", package)[1].split(",")) <= extras.keys()
            case [script] if script in run_by_ci:
                assert os.access(ROOT / script, os.X_OK)
            case ["onnx2cudnn", "serve", *_]:
                pass  # tests/http runs it, with its client
            case _:
                printed += call("bash", "-euc", f"{prelude}; {line}", cwd=clone, env=THIS_CHECKOUT)
    assert "top 5 at [8, " in printed


def test_the_python_in_the_readme_runs(clone):
    names = {"ids": "input_ids", "mask": "attention_mask"}
    encoder = copy.deepcopy(TEXT)
    for info in encoder.graph.input:
        info.name = names[info.name]
    for node in encoder.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    onnx.save(encoder, clone / "encoder.onnx")
    onnx.save(LLAMAS["builder"], clone / "decoder.onnx")
    blocks = [block for block in readme_blocks("python") if "tritonclient" not in block]
    code = "".join(blocks) + "print(outputs['y'].shape, len(text))"
    assert call(sys.executable, "-c", code, cwd=clone, env=THIS_CHECKOUT) == "8\n(1, 5, 64) 20\n"
