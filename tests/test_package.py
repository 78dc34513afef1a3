"""The package as users install it, and the README as they read it."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

DIGITS, DIGIT = (ROOT / "models" / name for name in ("digits.onnx", "digit.npy"))


def call(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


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
    for pattern in ("py.typed", "*.cuh"):
        shipped, written = (
            {path.name for path in (base / "onnx2cudnn").rglob(pattern)} for base in (site, ROOT)
        )
        assert shipped == written


def test_the_python_in_the_readme_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert call(sys.executable, "-c", code, cwd=ROOT).startswith("8\n")
