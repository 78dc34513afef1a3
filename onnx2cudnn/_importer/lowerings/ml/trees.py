"""Ensembles of decision trees. Every row walks all the trees at once, a level at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from onnx2cudnn._importer.lowerings.ml.features import DOMAIN, as_rows
from onnx2cudnn._importer.lowerings.ml.linear import Transform, best_label, transformed
from onnx2cudnn._importer.lowerings.onnx.indexing import gather, gather_elements
from onnx2cudnn._importer.lowerings.registry import Floats, Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT32, FLOAT64, INT32, Array, require
from onnx2cudnn._util.errors import UnsupportedError

# Whether a test is true of a feature that is below its threshold, at it, above it, or NaN.
_TRUTH = {
    "BRANCH_LEQ": (1, 1, 0, 0),
    "BRANCH_LT": (1, 0, 0, 0),
    "BRANCH_GTE": (0, 1, 1, 0),
    "BRANCH_GT": (0, 0, 1, 0),
    "BRANCH_EQ": (0, 1, 0, 0),
    "BRANCH_NEQ": (1, 0, 1, 1),
    "LEAF": (0, 0, 0, 0),
}
_OUTCOMES, _NAN = 4, 3


class _Forest:
    """All trees' nodes in one table. A leaf leads to itself, so every walk may be equally long."""

    def __init__(
        self,
        names: tuple[Ints, Ints],
        modes: Sequence[str],
        features: Ints,
        thresholds: Floats,
        branches: tuple[Ints, Ints],
        nan_is_true: Ints,
    ) -> None:
        """`names` are each node's tree and id, and `branches` its true and false children."""
        count, nan_is_true = len(modes), nan_is_true or (0,) * len(modes)
        columns = *names, features, thresholds, *branches, nan_is_true
        require(count and {*map(len, columns)} == {count}, "its lists of nodes differ in length")
        for mode in set(modes) - _TRUTH.keys():
            raise UnsupportedError(f"a node's mode {mode!r} is not supported")
        self._positions = {name: at for at, name in enumerate(zip(*names, strict=True))}
        require(len(self._positions) == count, "two of its nodes have one id")

        self._is_leaf = np.array([mode == "LEAF" for mode in modes])
        inner, trees = np.flatnonzero(~self._is_leaf), np.array(names[0])
        children = np.arange(count).repeat(2).reshape(count, 2)
        for side, ids in enumerate(branches):
            children[inner, side] = self._find(trees[inner].tolist(), np.take(ids, inner).tolist())
        truth = np.array([_TRUTH[mode] for mode in modes], bool)
        truth[:, _NAN] |= np.array(nan_is_true, bool)
        self._next = np.where(truth, children[:, :1], children[:, 1:])
        self._features, self._thresholds = np.where(self._is_leaf, 0, features), thresholds
        self.roots = np.setdiff1d(np.arange(count), children[inner])
        require(len(self.roots) == len(set(names[0])), "each of its trees needs one root")
        level, self._depth = self.roots, 0
        while (level := np.unique(children[level[~self._is_leaf[level]]])).size:
            self._depth += 1
            require(self._depth <= len(inner), "its nodes form a circle")

    def _find(self, trees: Iterable[int], ids: Iterable[int]) -> Array:
        found = np.array([self._positions.get(x, -1) for x in zip(trees, ids, strict=True)], int)
        require((found >= 0).all(), "it names a node that its tree lacks")
        return found

    def weights(self, count: int, trees: Ints, ids: Ints, targets: Ints, weights: Floats) -> Array:
        """What each node adds to each of `count` targets."""
        agree = len(trees) == len(ids) == len(targets) == len(weights)
        require(agree, "its lists of weights differ in length")
        fits = count > 0 and all(0 <= target < count for target in targets)
        require(fits, f"a weight is for none of its {count} outputs")
        limits.check_constant(len(self._positions), count)
        table = np.zeros((len(self._positions), count))
        np.add.at(table, (self._find(trees, ids), np.array(targets, int)), weights)
        return table

    def total(self, b: Tracer, x: Value, weights: Array) -> Value:
        """For each row, the sum of the weights of the leaves that it reaches."""
        x = as_rows(b, x)
        x = x if x.dtype == FLOAT64 else b.cast(x, FLOAT32)
        used = int(self._features.max()) + 1
        fits = self._features.min() >= 0 and used <= x.shape[1]
        require(fits, f"its trees read {used} features, and it is given {x.type}")
        features, following = b.constant(self._features, INT32), b.constant(self._next, INT32)
        thresholds = b.constant(self._thresholds, x.dtype)
        at = b.expand(b.constant(self.roots, INT32), (x.shape[0], len(self.roots)))
        for _ in range(self._depth):
            value = gather_elements(b, x, gather(b, features, at), axis=1)
            threshold = gather(b, thresholds, at)
            reaches, passes = (b.apply(test, threshold, value) for test in ("less_equal", "less"))
            outcome = b.add(b.cast(reaches, INT32), b.cast(passes, INT32))
            outcome = b.where(b.apply("isnan", value), _NAN, outcome)
            flat = b.reshape(following, (following.size,))
            at = gather(b, flat, b.add(b.mul(at, _OUTCOMES), outcome))
        return b.squeeze(b.reduce("sum", gather(b, b.constant(weights, FLOAT32), at), [1]), 1)


def _with_base(b: Tracer, scores: Value, base: Floats) -> Value:
    require(len(base) in (0, scores.shape[1]), f"it needs {scores.shape[1]} base_values, or none")
    return b.add(scores, b.constant(base, FLOAT32)) if base else scores


@lowers("TreeEnsembleRegressor", domain=DOMAIN)
def tree_regressor(
    b: Tracer,
    x: Value,
    *,
    aggregate_function: Literal["SUM", "AVERAGE"] = "SUM",
    base_values: Floats = (),
    n_targets: int,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_hitrates: Floats = (),
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Sequence[str],
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    nodes_values: Floats,
    post_transform: Literal["NONE"] = "NONE",
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    target_weights: Floats,
) -> Value:
    """`nodes_hitrates` is a hint for runtimes that branch."""
    forest = _Forest(
        *((nodes_treeids, nodes_nodeids), nodes_modes, nodes_featureids, nodes_values),
        *((nodes_truenodeids, nodes_falsenodeids), nodes_missing_value_tracks_true),
    )
    weights = forest.weights(n_targets, target_treeids, target_nodeids, target_ids, target_weights)
    divisor = len(forest.roots) if aggregate_function == "AVERAGE" else 1
    return _with_base(b, forest.total(b, x, weights / divisor), base_values)


@lowers("TreeEnsembleClassifier", domain=DOMAIN)
def tree_classifier(
    b: Tracer,
    x: Value,
    *,
    base_values: Floats = (),
    class_ids: Ints,
    class_nodeids: Ints,
    class_treeids: Ints,
    class_weights: Floats,
    classlabels_int64s: Ints = (),
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_hitrates: Floats = (),
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Sequence[str],
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    nodes_values: Floats,
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    forest = _Forest(
        *((nodes_treeids, nodes_nodeids), nodes_modes, nodes_featureids, nodes_values),
        *((nodes_truenodeids, nodes_falsenodeids), nodes_missing_value_tracks_true),
    )
    labels, leaves = classlabels_int64s, (class_treeids, class_nodeids, class_ids)
    if len(labels) != 2:
        weights = forest.weights(len(labels), *leaves, class_weights)
        scores = _with_base(b, forest.total(b, x, weights), base_values)
        return best_label(b, scores, labels), transformed(b, scores, post_transform)

    # Of two classes, exporters score only the second, and store that as class 0.
    if set(class_ids) != {0} or len(base_values) > 1 or post_transform == "SOFTMAX":
        raise UnsupportedError("two classes must share one score, with no softmax")
    score = forest.total(b, x, forest.weights(1, *leaves, class_weights))
    score = _with_base(b, score, base_values)
    is_probability = post_transform == "NONE" and min(class_weights) >= 0
    scores = b.concat([b.sub(int(is_probability), score), score], 1)
    return best_label(b, scores, labels), transformed(b, scores, post_transform)
