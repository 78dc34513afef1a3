"""Seeded random graphs, with odd sizes, shared values, and inner values as outputs."""

import math

import numpy as np

from tests.support import dims, parse

_CHANNELS = [1, 3, 4, 5, 8, 12, 16]


class _Grower:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.lines, self.constants, self.inputs = [], {}, []
        self.shapes = {}
        for _ in range(self.pick([1, 2])):
            self.feed(
                (
                    self.pick([1, 2, 3]),
                    self.pick(_CHANNELS),
                    self.pick([1, 4, 7]),
                    self.pick([2, 5, 8]),
                )
            )

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def feed(self, shape):
        self.shapes[name := f"x{len(self.inputs)}"] = shape
        self.inputs.append(f"float[{dims(shape)}] {name}")
        return name

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def weight(self, shape, fan_in=1):
        return self.constant(
            np.asarray(self.random.standard_normal(shape) / math.sqrt(fan_in), np.float32)
        )

    def emit(self, shape, op, *operands):
        self.shapes[name := f"v{len(self.lines)}"] = tuple(shape)
        self.lines.append(f"{name} = {op}({', '.join(operands)})")

    def grow(self):
        names = list(self.shapes)
        x = self.pick(names[-1:] * 6 + names[-4:] + names)
        steps = [self.unary, self.binary, self.binary, self.conv, self.conv, self.matmul, self.pool]
        steps += [self.rows, self.transpose, self.reshape, self.slice, self.concat, self.pad]
        self.pick(steps)(x, self.shapes[x], self.random.integers(len(self.shapes[x])))

    def unary(self, x, shape, axis):
        self.emit(
            shape,
            self.pick(["Relu", "Tanh", "Sigmoid", "Neg", "HardSwish", "Gelu", "LeakyRelu"]),
            x,
        )

    def binary(self, x, shape, axis):
        smaller = tuple(self.pick([n, 1]) for n in shape[self.pick([0, axis]) :])
        along = (shape[axis],) + (1,) * (len(shape) - axis - 1)
        fitting = [
            n
            for n, s in self.shapes.items()
            if len(s) <= len(shape)
            and all(a in (1, b) for a, b in zip(s[::-1], shape[::-1], strict=False))
        ]
        other = self.pick(
            [
                self.weight(smaller),
                self.weight(along),
                self.weight(()),
                self.pick(fitting),
                self.pick(fitting),
            ]
        )
        self.emit(
            shape,
            self.pick(["Add", "Add", "Mul", "Mul", "Sub", "Max"]),
            *self.pick([(x, other), (other, x)]),
        )

    def conv(self, x, shape, axis):
        if len(shape) in (3, 4):
            size, stride, rank = self.pick([1, 3]), self.pick([1, 1, 2]), len(shape) - 2
            groups = self.pick([1, 1, shape[1]])
            channels = self.pick(_CHANNELS) if groups == 1 else groups
            w = self.weight(
                (channels, shape[1] // groups) + (size,) * rank, shape[1] // groups * size**rank
            )
            op = f"Conv<group={groups}, strides={[stride] * rank}, pads={[size // 2] * 2 * rank}>"
            self.emit(
                (shape[0], channels, *(-(-n // stride) for n in shape[2:])),
                op,
                x,
                w,
                *[self.weight(channels)] * self.pick([0, 1]),
            )

    def matmul(self, x, shape, axis):
        columns = self.pick([1, 3, 8, 16, 70])
        batch = self.pick([(), (), shape[:-2]])
        self.emit(
            (*shape[:-1], columns),
            "MatMul",
            x,
            self.weight((*batch, shape[-1], columns), shape[-1]),
        )

    def pool(self, x, shape, axis):
        if len(shape) == 4:
            op = self.pick(["MaxPool", "AveragePool"])
            self.emit(shape, f"{op}<kernel_shape=[3,3], pads=[1,1,1,1]>", x)

    def rows(self, x, shape, axis):
        kind = self.pick(["ReduceMean", "ReduceMax", "Softmax", "LayerNormalization"])
        if kind.startswith("Reduce"):
            self.emit((*shape[:axis], 1, *shape[axis + 1 :]), kind, x, self.constant([axis]))
        elif kind == "Softmax":
            self.emit(shape, f"Softmax<axis={axis}>", x)
        else:  # a large epsilon keeps a nearly constant row from magnifying rounding errors
            self.emit(
                shape,
                f"{kind}<axis={axis}, epsilon=0.5>",
                x,
                *(self.weight(shape[axis:]) for _ in "sb"),
            )

    def transpose(self, x, shape, axis):
        order = self.random.permutation(len(shape)).tolist()
        self.emit([shape[i] for i in order], f"Transpose<perm={order}>", x)

    def reshape(self, x, shape, axis):
        merged = (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
        factor = self.pick([d for d in (1, 2, 3, 4) if shape[axis] % d == 0])
        split = (*shape[:axis], factor, shape[axis] // factor, *shape[axis + 1 :])
        new = self.pick([merged, split]) if len(shape) < 5 else merged
        self.emit(new, "Reshape", x, self.constant(list(new)))

    def slice(self, x, shape, axis):
        start, step = int(self.random.integers(shape[axis])), self.pick([1, 1, 2, -1])
        size = len(range(shape[axis])[start::step])
        self.emit(
            (*shape[:axis], size, *shape[axis + 1 :]),
            "Slice",
            x,
            *(self.constant([n]) for n in (start, step * 9999, axis, step)),
        )

    def concat(self, x, shape, axis):
        rest = (shape[:axis], shape[axis + 1 :])
        other = self.pick(
            [
                n
                for n, s in self.shapes.items()
                if len(s) == len(shape) and (s[:axis], s[axis + 1 :]) == rest
            ]
        )
        self.emit(
            (*rest[0], shape[axis] + self.shapes[other][axis], *rest[1]),
            f"Concat<axis={axis}>",
            x,
            other,
        )

    def pad(self, x, shape, axis):
        widths = [self.pick([0, 1]), self.pick([0, 3])]
        self.emit(
            (*shape[:axis], shape[axis] + sum(widths), *shape[axis + 1 :]),
            "Pad",
            x,
            self.constant(widths),
            "",
            self.constant([axis]),
        )


def generated_model(seed):
    grower = _Grower(seed)
    length = grower.pick([4, 8, 14])
    while len(grower.lines) < length:
        grower.grow()
    outputs = dict.fromkeys(
        [f"v{length - 1}", f"v{grower.pick(range(length))}"][: grower.pick([1, 2])]
    )
    return parse(
        ", ".join(grower.inputs), "\n".join(grower.lines), " ".join(outputs), **grower.constants
    )
