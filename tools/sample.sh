#!/usr/bin/env bash
# Installs onnx2cudnn into .venv, and runs the sample model.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/pip install --quiet --editable '.[cu13]'
.venv/bin/onnx2cudnn run models/digits.onnx -i models/digit.npy "$@"
