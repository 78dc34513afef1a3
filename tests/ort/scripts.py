"""Runs a script in a process of its own, since `install` lasts for a process."""

import sys
import textwrap

from tests.support import call

# A script that is given `install` ends by checking that ONNX Runtime's library never loaded.
SWAP = "import sys, onnx2cudnn.ort; onnx2cudnn.ort.install({})\n"
NO_BINARY = "\nassert 'onnxruntime_pybind11_state' not in open('/proc/self/maps').read()"


def python(script, *arguments, install=None):
    script = textwrap.dedent(script)
    if install is not None:
        script = SWAP.format(install) + script + NO_BINARY
    return call(sys.executable, "-c", script, *arguments).splitlines()
