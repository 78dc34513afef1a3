#!/usr/bin/env bash
# Installs onnx2cudnn and its test tools into .venv-test, and runs pytest with any arguments given.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=$PWD/.venv-test
[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet --editable '.[test]'

# With no driver, cuDNN answers for its compiled engines only if some libcuda loads. NVIDIA's link
# stub is enough. Without it, only the precompiled engines are asked.
if ! "$venv/bin/python" -c 'import ctypes; ctypes.CDLL("libcuda.so.1")' 2>/dev/null; then
    stubs=$venv/driver/targets/$(uname -m | sed s/aarch64/sbsa/)-linux/lib/stubs
    if [ ! -d "$stubs" ] && command -v micromamba >/dev/null; then
        package=cuda-driver-dev_linux-$(uname -m | sed 's/x86_64/64/')
        micromamba create --quiet --yes --prefix "$venv/driver" --channel conda-forge "$package"
    fi
    if [ -d "$stubs" ]; then
        ln -sf libcuda.so "$stubs/libcuda.so.1"
        export LD_LIBRARY_PATH=$stubs${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    fi
fi

OPENBLAS_NUM_THREADS=1 exec "$venv/bin/python" -m pytest --quiet --numprocesses auto "$@"
