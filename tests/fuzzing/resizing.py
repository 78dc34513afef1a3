"""Runs a model at many sizes on one session, and holds each run to a session built for it alone."""

import random

import numpy as np
import onnx

from onnx2cudnn import Error, InputError, Session
from tests import inspection, offline
from tests.fuzzing import generated, variants
from tests.fuzzing.differential import distance
from tests.support import with_open_shapes

_TRIALS = 8
# Tiling repeats their indices, and ONNX does not say which update then wins.
_SCATTERING = "MaxUnpool", "Scatter"
_RANDOM = "Random", "Bernoulli", "Dropout", "Multinomial"


def case(seed):
    """A generated graph, or one op's node test, and inputs that suit it."""
    if seed % 2:
        graph = generated.from_seed(seed, most_steps=6)
        return repr(graph), graph.model, graph.inputs
    _, content, inputs = variants.variant(seed)
    model = onnx.load_from_string(content)
    return onnx.printer.to_text(model)[:3000], model, inputs


def _tiled(x, shape):
    """Each repeat of a float is scaled, since equal rows leave a norm nothing but rounding error."""
    tiled = np.resize(x, shape)
    if x.dtype.kind != "f" or not x.size:
        return tiled
    repeat = np.arange(tiled.size).reshape(shape) // x.size
    return np.asarray(tiled / (1 + repeat % 7 / 4), x.dtype)


def _resized(inputs, draw):
    """Sizes that were equal stay so. A short list of integers may be sizes too."""
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    sizes = sorted({size for x in arrays.values() for size in x.shape})
    chosen = draw.sample(sizes, min(len(sizes), draw.choice([1, 1, 2])))
    new = {
        n: draw.choice([0, 1, 1, 2, max(n - 1, 0), n + 1, n + 2, 2 * n, 2 * n + 3]) for n in chosen
    }
    changed = {}
    for name, x in arrays.items():
        if x.dtype == np.int64 and x.ndim < 2 and x.size <= 8 and draw.random() < 0.7:
            moved = [
                new.get(n, n + draw.choice([0, 0, 0, 1])) if 0 < n < 999 else n for n in x.flat
            ]
            changed[name] = np.reshape(np.int64(moved), x.shape)
        else:
            changed[name] = _tiled(x, [new.get(size, size) for size in x.shape])
    return inputs | changed


def _outcome(session, inputs):
    try:
        return session.run({x.name: inputs.get(x.name) for x in session.inputs})
    except Error as error:
        return error


def _assert_alike(got, expected, inputs):
    shapes = {name: np.shape(x) for name, x in inputs.items() if isinstance(x, np.ndarray)}
    if isinstance(got, InputError) and isinstance(expected, dict) and "index" in str(got):
        # A bad index goes unseen where only an empty result depends on it.
        assert not all(map(np.size, expected.values())), f"on {shapes}: {got!r}"
        return
    if isinstance(expected, Error) or isinstance(got, Error):
        assert type(got) is type(expected), f"on {shapes}: {got!r}, and not {expected!r}"
        return
    for name, wanted in expected.items():
        pairs = (
            zip(got[name], wanted, strict=True)
            if isinstance(wanted, list)
            else [(got[name], wanted)]
        )
        for y, exact in (pair for pair in pairs if pair[1] is not None):
            assert (y.dtype, y.shape) == (exact.dtype, exact.shape), f"{name} on {shapes}"
            tolerance = 1e-3 if y.itemsize > 2 else 1e-2
            assert distance(y, exact) <= tolerance, f"{name} on {shapes}: {y!r}, not {exact!r}"


def judge(model, inputs, seed, device="cpu", prefer="fastest"):
    """Gives "shared" if one template served several shapes."""
    if any(node.op_type.startswith(_RANDOM) for node in model.graph.node):
        return "random"
    if device != "cpu" and any(node.op_type.startswith(_SCATTERING) for node in model.graph.node):
        return "left open"
    opened, draw = with_open_shapes(model), random.Random(seed)
    # Only with tuning does a session learn from its shapes, and a GPU would take long over that.
    tune = "quick" if device == "cpu" and seed % 4 < 2 else "off"
    try:
        session = Session(opened, device=device, precision="fp32", tune=tune, prefer=prefer)
    except Error:
        return "refused"
    with session:
        for fed in (inputs, *(_resized(inputs, draw) for _ in range(_TRIALS))):
            with Session(opened, device="cpu", precision="fp32") as alone:
                _assert_alike(_outcome(session, fed), _outcome(alone, fed), fed)
        if device == "cpu":
            offline.kernel_sources(session)
        templates = [
            variant.template for variant in inspection.variants(session) if variant.template
        ]
    return "shared" if len(set(templates)) < len(templates) else "apart" if templates else "exact"
