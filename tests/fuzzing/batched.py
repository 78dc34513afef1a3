"""Graphs that treat their batch axis in every way, to check the independence analysis.

The generator knows only sizes, and not which graphs mix their rows. ONNX Runtime is the judge.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from onnx2cudnn._compile.analysis.independence import Finding, analyse
from onnx2cudnn._importer.loading.loader import load_model
from onnx2cudnn._ir.types import FLOAT32, INT64, TensorType
from tests.support import onnxruntime_session, parse

MOST_ROWS, MOST_AXES, MOST_ELEMENTS = 6, 5, 4000
LARGEST = {"n": MOST_ROWS, "t": 4}
END = 2**63 - 1


class Tensor(NamedTuple):
    """Each axis is a tuple of factors: integers, "n" for the batch and "t" for an open length."""

    name: str
    axes: tuple

    def replacing(self, axis, *new):
        return (*self.axes[:axis], *new, *self.axes[axis + 1 :])


def is_fixed(factors):
    return not set(factors) & set(LARGEST)


class Maker:
    def __init__(self, seed):
        self.random, self.lines, self.constants = np.random.default_rng(seed), [], {}
        self.sizes = {
            name: self.op("Gather", self.op("Shape", "x"), self.constant(axis))
            for axis, name in enumerate("nt")
        }
        self.tensors = [Tensor("x", (("n",), ("t",), (2, 2)))]

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def op(self, op_type, *inputs, outputs=1):
        names = [f"v{len(self.lines)}_{n}" for n in range(outputs)]
        self.lines.append(f"{', '.join(names)} = {op_type}({', '.join(inputs)})")
        return names[0] if outputs == 1 else names

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def weight(self, *shape):
        return self.constant(self.random.standard_normal(shape, np.float32))

    def size(self, factors):
        total = self.constant(math.prod(f for f in factors if f not in LARGEST))
        for symbol in filter(LARGEST.__contains__, factors):
            total = self.op("Mul", total, self.sizes[symbol])
        return total

    def shape(self, axes):
        sizes = [self.op("Unsqueeze", self.size(each), self.constant([0])) for each in axes]
        return self.op("Concat<axis=0>", *sizes)

    def reshaped(self, name, axes):
        return Tensor(self.op("Reshape", name, self.shape(axes)), tuple(axes))

    def transposed(self, x, order):
        name = self.op(f"Transpose<perm={[*map(int, order)]}>", x.name)
        return Tensor(name, tuple(x.axes[axis] for axis in order))

    def positions(self, axes, axis):
        steps = self.op("Range", self.constant(0), self.size(axes[axis]), self.constant(1))
        return self.reshaped(steps, [f if a == axis else () for a, f in enumerate(axes)]).name

    def sliced(self, name, axis, start, end, step=1):
        return self.op("Slice", name, *(self.constant([n]) for n in (start, end, axis, step)))

    # Each step takes a tensor and one of its axes, and gives a tensor or None.

    def merge(self, x, axis):
        if axis:
            joined = x.axes[axis - 1] + x.axes[axis]
            return self.reshaped(x.name, (*x.axes[: axis - 1], joined, *x.axes[axis + 1 :]))

    def split(self, x, axis):
        factors = [*x.axes[axis]]
        if self.random.random() < 0.25:
            self.random.shuffle(factors)
        cut = self.random.integers(len(factors) + 1)
        return self.reshaped(x.name, x.replacing(axis, (*factors[:cut],), (*factors[cut:],)))

    def transpose(self, x, axis):
        return self.transposed(x, self.random.permutation(len(x.axes)))

    def along(self, x, axis):
        at = self.constant(axis)
        match self.pick("softmax", "sum", "norm", "sort"):
            case "softmax":
                return x._replace(name=self.op(f"Softmax<axis={axis}>", x.name))
            case "sum":
                op_type = f"CumSum<reverse={self.pick(0, 1)}, exclusive={self.pick(0, 1)}>"
                return x._replace(name=self.op(op_type, x.name, at))
            case "norm":
                return x._replace(name=self.op(f"LpNormalization<axis={axis}>", x.name))
        count = self.shape([x.axes[axis]])
        return x._replace(name=self.op(f"TopK<axis={axis}>", x.name, count, outputs=2)[0])

    def statistic(self, x, axis):
        op_type = self.pick("ReduceMax", "ReduceMean", "ReduceSum", "ReduceL1")
        found = self.op(op_type, x.name, self.constant([axis]))
        if "n" not in x.axes[axis] and self.pick(0, 1):
            return Tensor(found, x.replacing(axis, ()))
        return x._replace(name=self.op("Sub", x.name, found))

    def combine(self, x, axis):
        def sizes(y):
            return [sorted(map(str, factors)) for factors in y.axes]

        other = self.pick(*(y for y in self.tensors if sizes(y) == sizes(x)))
        if self.pick(0, 1):
            return x._replace(name=self.op(self.pick("Add", "Mul", "Max"), x.name, other.name))
        name = self.op(f"Concat<axis={axis}>", x.name, self.op("Neg", other.name))
        return Tensor(name, x.replacing(axis, (2, *x.axes[axis])))

    def tile(self, x, axis):
        repeats = self.constant([2 if a == axis else 1 for a in range(len(x.axes))])
        return Tensor(self.op("Tile", x.name, repeats), x.replacing(axis, (2, *x.axes[axis])))

    def halve(self, x, axis):
        if 2 in (factors := [*x.axes[axis]]):
            factors.remove(2)
            if self.pick(0, 1):
                name = self.sliced(x.name, axis, self.pick(0, 1), END, 2)
            else:
                name = self.pick(*self.op(f"Split<axis={axis}, num_outputs=2>", x.name, outputs=2))
            return Tensor(name, x.replacing(axis, tuple(factors)))

    def move(self, x, axis):
        match self.pick("reverse", "roll", "shift", "first"):
            case "reverse":
                name = self.sliced(x.name, axis, -1, -END, -1)
            case "roll":
                ends = self.sliced(x.name, axis, -1, END), self.sliced(x.name, axis, 0, -1)
                name = self.op(f"Concat<axis={axis}>", *ends)
            case "shift":
                padded = self.op("Pad", x.name, self.constant([1, 0]), "", self.constant([axis]))
                name = self.sliced(padded, axis, *self.pick((0, -1), (1, END)))
            case _:
                name = self.op("Add", x.name, self.sliced(x.name, axis, 0, 1))
        return x._replace(name=name)

    def broadcast(self, x, axis):
        """Adds a weight that is expanded to the shape, and perhaps then worked on."""
        own = [math.prod(f) if is_fixed(f) and self.pick(0, 1) else 1 for f in x.axes]
        spread = Tensor(self.op("Expand", self.weight(*own), self.shape(x.axes)), x.axes)
        if step := self.pick(None, self.statistic, self.move, self.along):
            spread = step(spread, axis)
        return x._replace(name=self.op("Add", x.name, spread.name))

    def number(self, x, axis):
        """Adds the size of an axis, or the positions along it."""
        found = self.size(x.axes[axis]) if self.pick(0, 1) else self.positions(x.axes, axis)
        return x._replace(name=self.op("Add", x.name, self.op("Cast<to=1>", found)))

    def product(self, x, axis):
        if is_fixed(x.axes[-1]) and self.pick(0, 1):
            name = self.op("MatMul", x.name, self.weight(math.prod(x.axes[-1]), 2))
            return Tensor(name, (*x.axes[:-1], (2,)))
        if (rank := len(x.axes)) > 1:
            keys = self.transposed(x, [*range(rank - 2), rank - 1, rank - 2])
            scores = self.op("Tanh", self.op("MatMul", x.name, keys.name))
            return x._replace(name=self.op("MatMul", scores, x.name))

    def layer(self, x, axis):
        if len(x.axes) == 3 and is_fixed(x.axes[2]):
            weights = self.weight(1, 8, math.prod(x.axes[2])), self.weight(1, 8, 2)
            name = self.op("LSTM<hidden_size=2>", x.name, *weights)
            return Tensor(name, (x.axes[0], (), x.axes[1], (2,)))
        if len(x.axes) in (3, 4):
            window = [self.pick(1, 3) for _ in x.axes[2:]]
            pads = [size // 2 for size in window] * 2
            if not is_fixed(x.axes[1]):
                return x._replace(
                    name=self.op(f"MaxPool<kernel_shape={window}, pads={pads}>", x.name)
                )
            weight = self.weight(2, math.prod(x.axes[1]), *window)
            return Tensor(self.op(f"Conv<pads={pads}>", x.name, weight), x.replacing(1, (2,)))

    def quantise(self, x, axis):
        codes = self.op("DynamicQuantizeLinear", x.name, outputs=3)
        return x._replace(name=self.op("DequantizeLinear", *codes))

    def index(self, x, axis):
        """Reads or writes one place for each position of one of the first two axes."""
        if len(x.axes) < 2:
            return None
        own, other = self.pick((0, 1), (1, 0))
        keys = x.name
        if rest := [*range(2, len(x.axes))]:
            keys = self.op("ReduceSum<keepdims=0>", keys, self.constant(rest))
        places = {
            own: self.positions([x.axes[own]], 0),
            other: self.op(f"ArgMax<axis={other}, keepdims=0>", keys),
        }
        if x.axes[own] == ("n",) and self.pick(0, 1):
            places[other] = "place"
        # Near misses, which stay inside the tensor since indices may count from the end.
        if (missed := self.pick(None, None, None, 0, 1)) is not None and places[other] != "place":
            stray = self.pick(("Sub", 1), ("Mul", 0), ("Div", 2), ("Mod", 2), ("Mul", -1))
            places[missed] = self.op(stray[0], places[missed], self.constant(stray[1]))
        taken = (x.axes[own], *x.axes[2:])
        if self.pick(0, 1):
            flat = self.op("Add", self.op("Mul", places[0], self.size(x.axes[1])), places[1])
            return Tensor(self.op("Gather", self.merge(x, 1).name, flat), taken)
        columns = (self.op("Unsqueeze", places[n], self.constant([1])) for n in (0, 1))
        pairs = self.op("Concat<axis=1>", *columns)
        found = self.op("GatherND", x.name, pairs)
        if self.pick(0, 1):
            return Tensor(found, taken)
        return x._replace(name=self.op('ScatterND<reduction="add">', x.name, pairs, found))

    def elements(self, x, axis):
        """Reads or writes along an axis, at places that are fixed or that the data gives."""
        at = self.op(f"ArgMax<axis={axis}>", x.name)
        if self.pick(0, 1):
            at = self.constant(np.full([1] * len(x.axes), self.pick(0, -1)))
            if self.pick(0, 1):
                at = self.op("Expand", at, self.shape(x.replacing(axis, ())))
        if self.pick(0, 1):
            found = self.op(f"GatherElements<axis={axis}>", x.name, at)
            return x._replace(name=self.op("Add", x.name, found))
        updates = self.op("Expand", self.constant(9.0), self.op("Shape", at))
        return x._replace(name=self.op(f"ScatterElements<axis={axis}>", x.name, at, updates))

    def control(self, x, axis):
        inner = self.pick("Tanh", f"Softmax<axis={axis}>")
        tag = len(self.lines)
        once = f"a{tag} = {inner}(s{tag}) z{tag} = Add(a{tag}, {x.name})"
        match self.pick("loop", "scan", "branch"):
            case "loop":
                body = f"b (int64 i{tag}, bool g{tag}, s{tag}) => (bool h{tag}, z{tag})"
                body += f"{{ h{tag} = Identity(g{tag}) {once} }}"
                trips = self.size(self.pick((2,), ("t",), ("n",)))
                return x._replace(name=self.op(f"Loop<body={body}>", trips, "", x.name))
            case "scan":
                first = self.op(f"Gather<axis={axis}>", x.name, self.constant(0))
                row = f"float[{','.join('?' * (len(x.axes) - 1))}]".removesuffix("[]")
                body = f"b (s{tag}, e{tag}) => ({row} z{tag}, {row} o{tag})"
                body += f"{{ z{tag} = Add(s{tag}, e{tag}) o{tag} = Tanh(z{tag}) }}"
                axes = f"scan_input_axes=[{axis}], scan_output_axes=[{axis}]"
                op_type = f"Scan<body={body}, num_scan_inputs=1, {axes}>"
                return x._replace(name=self.op(op_type, first, x.name, outputs=2)[1])
        measure = self.op("Cast<to=1>", self.size(x.axes[axis]))
        measure = self.pick(measure, measure, self.op("ReduceMax<keepdims=0>", x.name))
        then = f"then_branch=p () => (p{tag}) {{ p{tag} = {inner}({x.name}) }}"
        otherwise = f"else_branch=q () => (q{tag}) {{ q{tag} = Neg({x.name}) }}"
        is_large = self.op("Greater", measure, self.constant(2.5))
        return x._replace(name=self.op(f"If<{then}, {otherwise}>", is_large))

    def step(self):
        common = self.merge, self.split, self.transpose, self.combine, self.index
        others = self.along, self.statistic, self.tile, self.halve, self.move, self.broadcast
        others += self.number, self.product, self.layer, self.elements, self.control
        step = self.quantise if self.random.random() < 0.01 else self.pick(*common * 2, *others)
        x, lines = self.tensors[-1], len(self.lines)
        y = step(x, int(self.random.integers(len(x.axes))))
        factors = [f for each in y.axes for f in each] if y else []
        size = math.prod(LARGEST.get(f, f) for f in factors)
        if factors.count("n") == 1 and len(y.axes) <= MOST_AXES and size <= MOST_ELEMENTS:
            self.tensors.append(y)
        else:
            del self.lines[lines:]

    def finished(self):
        """The last tensor, with the batch split off and moved to the front."""
        x = self.tensors[-1]
        axis = next(axis for axis, factors in enumerate(x.axes) if "n" in factors)
        at = (factors := x.axes[axis]).index("n")
        x = self.reshaped(x.name, x.replacing(axis, factors[:at], ("n",), factors[at + 1 :]))
        order = sorted(range(len(x.axes)), key=lambda each: each != axis + 1)
        self.lines.append(f"y = Identity({self.transposed(x, order).name})")
        return parse("float[n,t,4] x, int64[n] place", "\n".join(self.lines), **self.constants)


@dataclass
class Case:
    seed: int
    model: onnx.ModelProto

    def __repr__(self):
        return onnx.printer.to_text(self.model)


def from_seed(seed):
    maker = Maker(seed)
    for _ in range(maker.random.integers(2, 12)):
        maker.step()
    return Case(seed, maker.finished())


def rows_differ(oracle, random, length, admits=lambda _: True):
    """Whether some row gives other results alone than among rows of very different scale."""
    for count in (2, 3, MOST_ROWS):
        scales = random.permutation([1, 300, 0.01, 20, 0.3, 4])[:count].reshape(-1, 1, 1)
        x = (random.standard_normal((count, length, 4)) * scales).astype(np.float32)
        rows = [{"x": row[None], "place": random.integers(-1, 1, 1)} for row in x]
        if not (rows := [*filter(admits, rows)]):
            continue
        (together,) = oracle.run(
            None, {k: np.concatenate([row[k] for row in rows]) for k in rows[0]}
        )
        for row, inputs in enumerate(rows):
            (alone,) = oracle.run(None, inputs)
            noise = 1e-3 * np.nan_to_num(np.abs(alone), posinf=0).max()
            if not np.allclose(together[row : row + 1], alone, 1e-3, noise, equal_nan=True):
                return True
    return False


def judge(case):
    """Gives the finding, and whether the oracle saw rows mix. Raises if a proof is wrong."""
    random, oracle = np.random.default_rng(case.seed), onnxruntime_session(case.model)
    lengths = [*map(int, random.permutation([1, 2, 3, 4]))]
    types = {
        n: {"x": TensorType(FLOAT32, (1, n, 4)), "place": TensorType(INT64, (1,))} for n in lengths
    }
    model = load_model(case.model)
    verdict = analyse(model, types[lengths[0]], {"x": 0, "place": 0}, MOST_ROWS)
    if verdict.finding is not Finding.INDEPENDENT:
        assert "node '" in verdict.reason, verdict.reason
        seen = "seen to mix" if rows_differ(oracle, random, lengths[0]) else "not seen to mix"
        return f"{verdict.finding.value}, {seen}"
    assert verdict.output_axes == {"y": 0} and verdict.holds_for(types[lengths[0]])
    for length in (n for n in lengths if verdict.holds_for(types[n])):
        assert not rows_differ(oracle, random, length, verdict.admits), (
            f"rows of length {length} mix"
        )
    return "independent, with preconditions" if verdict.preconditions else "independent"
