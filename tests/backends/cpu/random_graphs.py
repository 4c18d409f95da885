"""Seeded random graphs. Their numbers stay small integers, so every order of summation agrees."""

import random

import numpy as np
from backends.cpu.graphs import loop, trace

from numfuse.ir import dims
from numfuse.ir.graph import emit
from numfuse.ir.types import BOOL, INDEX
from numfuse.ops import build
from numfuse.ops.effects import HostCall
from numfuse.ops.indexing import Gather, Nonzero, Scatter
from numfuse.ops.reductions import Accumulate, ArgReduce, ArgSort, MatMul, Sort
from numfuse.ops.sources import Iota
from numfuse.ops.views import Window

DTYPES = [np.dtype(name) for name in ("f4", "f8", "f8", "i8", "i4", "i1", "u2", "c8")]


class Generator:
    def __init__(self, seed, lengths):
        self.random = random.Random(seed)
        self.lengths = lengths
        self.dtype = self.random.choice(DTYPES)
        self.depth = 0
        self.indexes = []

    def steps(self, values, count):
        values = list(values)
        moves = [
            *[self.pointwise, self.window, self.update, self.reduce, self.centre] * 3,
            *[self.reshape, self.concatenate, self.gather, self.scatter, self.product],
            *[self.order, self.accumulate, self.compact, self.host_call],
            *([self.branch, self.repeat, self.stack] * 2 if self.depth < 2 else []),
        ]
        for _ in range(count):
            position = max(self.random.randrange(len(values)) for _ in range(2))
            made = self.random.choice(moves)(values[position], values)
            if made is not None and self.is_modest(made):
                if self.random.random() < 0.5 and len(values) > 2:
                    del values[position]
                values.append(made)
        return values

    def is_modest(self, value):
        largest = max(self.lengths)
        size = dims.substitute(value.type.size, lambda symbol: largest)
        return value.ndim <= 4 and size <= 40 * largest**2

    def small(self, value):
        """Wrap the numbers around, before they outgrow a float's exact integers."""
        whole = build.apply("bitwise_and", build.cast(value, INDEX), 7)
        return build.cast(whole, self.dtype)

    def like(self, shape, values):
        """Some array of this shape, made from the values."""
        fitting = [value for value in values if value.shape == shape]
        if fitting and self.random.random() < 0.7:
            return self.random.choice(fitting)
        for value in self.random.sample(values, len(values)):
            if value.ndim == len(shape) and self.random.random() < 0.7:
                spare = [have - want for have, want in zip(value.shape, shape, strict=True)]
                if all(map(dims.nonnegative, spare)):
                    starts = [self.random.choice([0, extra]) for extra in spare]
                    index = [start + dims.axis(at) for at, start in enumerate(starts)]
                    return build.view(value, Window.of(shape, index))
            if value.ndim <= len(shape) and value.shape == shape[len(shape) - value.ndim :]:
                return build.broadcast(value, shape)
        if not shape:
            return build.constant(2, self.dtype)
        return self.small(build.iota(shape, self.random.randrange(len(shape))))

    def pointwise(self, x, values):
        y = self.like(x.shape, values)
        name = self.random.choice(["add", "subtract", "maximum", "multiply", "less"])
        z = build.apply(name, x, y)
        if name == "less":
            return build.select(z, x, build.add(y, 1))
        return self.small(z) if name == "multiply" else z

    def some_window(self, shape):
        sizes, index = [], []
        for size in shape:
            kind, axis = self.random.randrange(6), dims.axis(len(sizes))
            if kind == 0 and dims.nonnegative(size - 1):
                index.append(self.random.choice([0, *self.indexes]) % size)
                continue
            shorter = dims.maximum(size - 1, 0)
            options = [(shorter, axis), (shorter, axis + 1), (size, size - 1 - axis)]
            options += [((size + 1) // 2, 2 * axis), (size, axis), (size, axis)]
            sizes.append(options[kind][0])
            index.append(options[kind][1])
        window = Window.of(sizes, index)
        if self.random.random() < 0.3:
            order = self.random.sample(range(len(sizes)), len(sizes))
            window = window.then(Window.transposing(window.shape, order))
        return window

    def window(self, x, values):
        if self.random.random() < 0.2:
            return build.broadcast(x, (self.random.choice([2, 3, 5]), *x.shape))
        return build.view(x, self.some_window(x.shape))

    def update(self, x, values):
        window = self.some_window(x.shape)
        new = self.like(window.shape, [*values, build.view(x, window)])
        if self.random.random() < 0.5:
            new = build.add(new, 1)
        return build.update(x, window, new, self.random.choice(["set", "set", "add"]))

    def reduce(self, x, values):
        axes = [axis for axis in range(x.ndim) if self.random.random() < 0.5]
        if axes and self.random.random() < 0.3:
            found = ArgReduce(self.random.choice(["maximum", "minimum"]), axes[0])(x)
            return self.small(found)
        is_filled = all(dims.nonnegative(x.shape[axis] - 1) for axis in axes)
        combine = self.random.choice(["add", "maximum", "minimum"]) if is_filled else "add"
        return self.small(build.reduce(combine, self.small(x), axes))

    def centre(self, x, values):
        if not x.ndim:
            return None
        axis = self.random.choice([x.ndim - 1, self.random.randrange(x.ndim)])
        x = self.small(x)
        total = self.small(build.reduce("add", x, [axis]))
        kept = [at for at in range(x.ndim) if at != axis]
        return build.subtract(x, build.broadcast(total, x.shape, kept))

    def reshape(self, x, values):
        return build.reshape(x, self.random.choice([(x.type.size,), x.shape[::-1]]))

    def concatenate(self, x, values):
        if not x.ndim:
            return None
        axis = self.random.randrange(x.ndim)
        return build.concatenate([x, self.like(x.shape, values)], axis)

    def positions(self, x, values):
        if not x.ndim or not dims.nonnegative(x.shape[0] - 1):
            return None
        source = build.cast(self.small(self.random.choice(values)), INDEX)
        return build.apply("remainder", source, x.shape[0]) if source.ndim <= 2 else None

    def gather(self, x, values):
        positions = self.positions(x, values)
        return positions and Gather()(x, positions)

    def scatter(self, x, values):
        if not (positions := self.positions(x, values)):
            return None
        update = self.like(positions.shape + x.shape[1:], values)
        if not self.is_modest(update):
            return None
        combine = self.random.choice(["set", "add", "maximum"])
        return self.small(Scatter(combine)(x, self.small(update), positions))

    def product(self, x, values):
        if x.ndim < 2:
            return None
        columns = self.random.choice([1, 3, 20, x.shape[-2]])
        y = self.small(self.like((*x.shape[:-2], x.shape[-1], columns), values))
        z = MatMul()(self.small(x), y)
        return self.small(build.add(z, self.like(z.shape, values)))

    def order(self, x, values):
        return self.small(self.random.choice([Sort(), ArgSort()])(x)) if x.ndim else None

    def accumulate(self, x, values):
        if not x.ndim:
            return None
        combine = self.random.choice(["add", "maximum", "subtract"])
        return self.small(Accumulate(combine, self.random.randrange(x.ndim))(self.small(x)))

    def compact(self, x, values):
        flat = build.reshape(x, (x.type.size,))
        mask = build.apply("less", flat, 3)
        count = build.reduce("add", build.cast(mask, INDEX))
        count.low = 0
        return Gather()(flat, Nonzero(count.dim)(mask))

    def host_call(self, x, values):
        return emit(HostCall("double", lambda a: [np.asarray(a + a)], (x.type,)), [x]).result

    def inner(self, values, models):
        self.depth += 1
        made = self.steps(values, self.random.randint(0, 3))
        self.depth -= 1
        return [self.like(model.shape, made) for model in models]

    def branch(self, x, values):
        total = build.cast(build.reduce("add", self.small(self.random.choice(values))), INDEX)
        condition = build.cast(build.apply("bitwise_and", total, 1), BOOL)
        models = [x, self.random.choice(values)]
        sides = [lambda: self.inner(values, models)] * 2
        first, second = build.branch(condition, *sides)
        values.append(second)
        return first

    def repeat(self, x, values):
        def body(index, *carried):
            self.indexes.append(index)
            outside = self.random.sample(values, self.random.randint(0, 1))
            results = self.inner([*outside, *carried], carried)
            self.indexes.pop()
            return [self.small(item) if self.random.random() < 0.5 else item for item in results]

        first, second = loop(self.random.randint(0, 3), body, x, self.random.choice(values))
        values.append(second)
        return first

    def stack(self, x, values):
        def body(index, pile):
            if self.random.random() < 0.5:
                pile = build.slice_axis(pile, 0, 0, dims.maximum(pile.shape[0] - index % 2, 0))
            if self.random.random() < 0.2:
                return [pile]
            top = self.like((self.random.choice([1, 2]), *x.shape[1:]), [*values, pile])
            step = build.cast(Iota(top.shape[0])(), self.dtype)
            top = build.add(top, build.broadcast(step, top.shape, [0]))
            return [build.concatenate([pile, top], 0)]

        return loop(4, body, x, growing=[0])[0] if x.ndim else None


def random_graph(seed, lengths=(0, 1, 2, 3, 5, 8, 17, 37), steps=8):
    """A graph, and arguments for it."""
    generator = Generator(seed, lengths)
    choose = generator.random
    own = choose.choices(lengths, k=2) + choose.choices([n for n in lengths if n], k=3)
    shapes = [choose.choices(own, k=choose.randint(1, 2)) for _ in range(2)]
    shapes += [shapes[0], [choose.choice([1, 2, 3]), *shapes[1]]]
    numbers = np.random.default_rng(seed)
    arguments = [numbers.integers(0, 8, shape).astype(generator.dtype) for shape in shapes]
    written = choose.sample(range(len(shapes)), choose.randint(0, 2))

    def function(*parameters):
        values = generator.steps(parameters, steps)
        return [*(generator.like(parameters[at].shape, values) for at in written), *values[-4:]]

    dynamic = list(dict.fromkeys(choose.sample(own, choose.choice([0, 0, 1, 2]))))
    return trace(function, arguments, dict(enumerate(written)), dynamic)
