"""Random graphs mean the same after optimising, with regions, faults and run-time shapes."""

import random

import numpy as np
import pytest
from passes import graphs

from numfuse.ir import dims
from numfuse.ir.graph import Region, building, emit
from numfuse.ir.printer import to_text
from numfuse.ir.types import BOOL, INDEX, INDEX_SCALAR, ArrayType
from numfuse.ir.verifier import verify
from numfuse.ops import build
from numfuse.ops.control import Loop, index_parameter
from numfuse.ops.indexing import Scatter
from numfuse.ops.reductions import MatMul
from numfuse.ops.views import Window
from numfuse.passes.pipeline import optimise

FLOAT = np.dtype(np.float64)
FLOATS = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 3.0, -2.5, np.inf, np.nan]
INTEGERS = [0, 0, 1, 1, 2, -1, 3, 4, 2**62, -(2**63), 2**63 - 1]
COMPARISONS = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]
BINARY = {
    "f": ["add", "subtract", "multiply", "divide"],
    "i": ["add", "subtract", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor"],
    "b": ["bitwise_and", "bitwise_or", "bitwise_xor", "add", "minimum"],
}


class Program:
    """Emits random steps. Sums are of integers, or of one term, so their order cannot show."""

    def __init__(self, seed, log):
        self.random = random.Random(seed)
        self.choose = self.random.choice
        self.log = log
        self.values = []
        self.small = []  # Integers that are fit to be indexes and counts.
        self.depth = 0

    def __call__(self, *parameters):
        self.values += parameters
        self.small += [value for value in parameters if value.type == INDEX_SCALAR][:2]
        self.steps(self.random.randint(4, 22))
        return [self.pick() for _ in range(4)]

    def steps(self, count):
        kinds = [self.binary] * 4 + [self.compare, self.view, self.element, self.update] * 2
        kinds += [self.unary, self.select, self.cast, self.reshape, self.reduce, self.product]
        kinds += [self.index, self.mask, self.gradient, self.effect, self.concatenate]
        if self.depth < 3:
            kinds += [self.branch, self.loop, self.loop, self.early_exit, self.resize]
        for _ in range(count):
            self.values += self.choose(kinds)()

    def pick(self, fits=lambda value: True):
        fitting = [value for value in self.values if fits(value)]
        return self.choose(fitting[-3:] if self.random.random() < 0.6 else fitting)

    def array(self):
        return self.pick(lambda value: value.ndim)

    def like(self, type):
        roll = self.random.random()
        if roll < 0.6 and any(value.type == type for value in self.values):
            return self.pick(lambda value: value.type == type)
        if roll < 0.8:
            part = self.pick(lambda value: value.shape == type.shape[type.ndim - value.ndim :])
            return build.broadcast(self.converted(part, type.dtype), type.shape)
        elements = {"f": FLOATS, "i": INTEGERS, "b": [True, False]}[type.dtype.kind]
        return build.full(type.shape, self.choose(elements), type.dtype)

    def converted(self, value, dtype):
        if value.dtype == FLOAT and dtype == INDEX:
            value = build.apply("greater", value, 0)
        return build.cast(value, dtype)

    def position(self):
        if self.random.random() < 0.3:
            return build.dim_value(self.choose([0, 0, 1, -1]))
        return self.choose(self.small[-3:])

    def condition(self):
        if self.random.random() < 0.5:
            return build.apply(self.choose(COMPARISONS), self.position(), self.position())
        return self.like(ArrayType((), BOOL))

    def binary(self):
        value = self.pick()
        operands = self.random.sample([value, self.like(value.type)], 2)
        return [build.apply(self.choose(BINARY[value.dtype.kind]), *operands)]

    def compare(self):
        value = self.pick()
        names = COMPARISONS + ["add_overflows", "multiply_overflows"] * (value.dtype == INDEX)
        return [build.apply(self.choose(names), value, self.like(value.type))]

    def unary(self):
        value = self.pick()
        return [build.apply("invert" if value.dtype == BOOL else "negative", value)]

    def select(self):
        value = self.pick()
        return [build.select(self.like(value.type.with_dtype(BOOL)), value, self.like(value.type))]

    def cast(self):
        value = self.pick()
        if value.dtype == INDEX:
            return [build.cast(build.cast(value, np.dtype(self.choose(["i1", "u1", "i4"]))), INDEX)]
        return [self.converted(value, self.choose([FLOAT, INDEX, BOOL]))]

    def index(self):
        name = self.choose(["add", "subtract", "multiply", "minimum", "maximum", "remainder"])
        operands = self.position(), self.position()
        if name in ("add", "subtract", "multiply"):
            self.small.append(graphs.python_arithmetic(name, *operands, kind=IndexError))
        else:
            self.small.append(build.apply(name, *operands))
        return self.small[-1:]

    def window(self, array):
        axis = self.random.randrange(array.ndim)
        size = array.shape[axis]
        match self.random.randrange(5):
            case 0:
                order = self.random.sample(range(array.ndim), array.ndim)
                return Window.transposing(array.shape, order)
            case 1:
                return build.slice_window(array.shape, axis, size - 1, size, -1)
            case 2 if self.random.random() < 0.5:
                return graphs.item_window(array, self.position())
        cut = dims.minimum(dims.maximum(self.position().dim, 0), size)
        return build.slice_window(array.shape, axis, *self.choose([(0, cut), (cut, size - cut)]))

    def view(self):
        array = self.array()
        if array.ndim < 3 and self.random.random() < 0.3:
            return [build.broadcast(array, (self.choose([1, 2]), *array.shape))]
        return [build.view(array, self.window(array))]

    def element(self):
        array = self.array()
        if self.random.random() < 0.5:
            return []
        return [graphs.item(array, *(self.position() for _ in array.shape))]

    def update(self):
        array = self.array()
        window = self.window(array)
        for _ in range(self.random.randint(1, 2)):
            self.values.append(build.view(array, window))
            array = build.update(array, window, self.like(array.type.with_shape(window.shape)))
        return [array, build.view(array, self.choose([window, self.window(array)]))]

    def gradient(self):
        array = self.array()
        for _ in range(2):
            window = self.window(array)
            part = self.like(array.type.with_shape(window.shape))
            array = build.add(array, build.update(build.zeros(array.type), window, part, "add"))
        return [array]

    def reshape(self):
        array = self.array()
        shape = array.shape
        shapes = [(array.type.size,), shape[::-1], (dims.product(shape[:-1]), shape[-1])]
        return [build.reshape(array, self.choose(shapes))]

    def concatenate(self):
        array = self.array()
        return [build.concatenate([array, self.like(array.type)], 0)]

    def reduce(self, array=None):
        array = array or self.array()
        axes = self.random.sample(range(array.ndim), self.random.randint(1, array.ndim))
        if array.dtype == FLOAT and any(array.shape[axis] != 1 for axis in axes):
            array = self.converted(array, INDEX)
        return [build.reduce(self.choose(["add", "multiply", "maximum"]), array, axes)]

    def product(self):
        left = self.converted(self.array(), INDEX)
        if left.ndim < 2:
            return []
        right = self.like(left.type.with_shape(left.shape[-2:]))
        swap = [*range(left.ndim - 2), left.ndim - 1, left.ndim - 2]
        result = MatMul()(left, build.transpose(build.broadcast(right, left.shape), swap))
        return [self.choose([result, build.transpose(result, swap)])]

    def mask(self):
        array = self.array()
        shape = array.shape[: self.random.randint(1, array.ndim)]
        mask = self.like(ArrayType(shape, BOOL))
        chosen = graphs.masked(array, mask)
        work = build.apply(self.choose(BINARY[array.dtype.kind]), chosen, self.like(chosen.type))
        if self.random.random() < 0.5:
            return self.reduce(work)
        positions = chosen.producer.operands[1]
        scatter = Scatter(self.choose(["set", "add"]))
        return [build.reshape(scatter(graphs.flattened(array, mask), work, positions), array.shape)]

    def effect(self):
        if self.random.random() < 0.7:
            graphs.host_call(self.log, self.position())
        else:
            graphs.check(build.apply("bitwise_or", self.condition(), self.condition()))
        return []

    def inside(self, types, parameters=(), small=()):
        """The results of a region. They are often its parameters, or values from outside."""
        outer = self.values, self.small
        self.values, self.small = [*self.values, *parameters], [*self.small, *small]
        self.depth += 1
        self.steps(self.choose([0, 1, 2, 5]))
        results = [self.like(type) for type in types]
        self.depth -= 1
        self.values, self.small = outer
        return results

    def branch(self):
        types = [self.pick().type for _ in range(self.random.randint(1, 3))]
        return graphs.branch(self.condition(), *[lambda: self.inside(types)] * 2)

    def early_exit(self):
        value = self.pick()
        status, value = graphs.branch(
            self.condition(),
            lambda: [build.dim_value(self.choose([0, 1])), *self.inside([value.type])],
            lambda: self.choose(
                [[build.dim_value(0), value], self.inside([INDEX_SCALAR, value.type])]
            ),
        )
        goes_on = build.apply("equal", status, 0)
        rest = graphs.branch(goes_on, lambda: self.inside([value.type], [value]), lambda: [value])
        return [status, *rest]

    def loop(self):
        initial = [self.pick() for _ in range(self.random.randint(1, 3))]
        proceed = self.condition() if self.random.random() < 0.3 else None
        types = [*([proceed.type] if proceed else []), *(value.type for value in initial)]
        size = self.array().shape[0]
        count = dims.minimum(self.choose([self.position().dim, size, 1, 2]), 3)
        return graphs.loop(
            count, initial, lambda index, *carried: self.inside(types, carried, [index]), proceed
        )

    def resize(self):
        """A branch or a loop that changes an array's length."""
        array = self.array()

        def grown(array):
            self.inside([], [array])
            array = build.concatenate([array, self.like(array.type)][: self.choose([1, 2])], 0)
            return [build.dim_value(array.shape[0]), array]

        if self.random.random() < 0.5:
            types = INDEX_SCALAR, array.type.with_shape((dims.result(0), *array.shape[1:]))
            results = graphs.branch(self.condition(), *[lambda: grown(array)] * 2, types)
        else:
            count = dims.minimum(self.position().dim, 2)
            with building(Region()) as body:
                index_parameter(body, count)
                size = body.parameter(INDEX_SCALAR)
                size.low = 0
                carried = body.parameter(array.type.with_shape((size.dim, *array.shape[1:])))
                body.results = [build.constant(True), *grown(carried)]
            operands = [*map(build.dim_value, [count, array.shape[0]]), array]
            operands.insert(1, build.constant(True))
            results = emit(Loop(), operands, [body]).results
        results[0].low = 0
        return results


def arguments_for(generator, rows, columns):
    return [
        generator.choice([0, 1, 1, 2, -1]),
        generator.choice([0, 1, 2, 3]),
        generator.choice(INTEGERS),
        generator.choice(FLOATS),
        generator.choice([True, False]),
        generator.choice(FLOATS, columns),
        generator.choice(INTEGERS, (rows, columns)),
        generator.choice(FLOATS, (rows, columns)),
    ]


def compare(seed):
    generator, log = np.random.default_rng(seed), []
    dynamic = seed % 2 == 1
    graph, _ = graphs.trace(Program(seed, log), *arguments_for(generator, 3, 4), dynamic=dynamic)
    better = optimise(graph)
    verify(better)
    for rows, columns in [(3, 4), (4, 5), (1, 1), (0, 2)] if dynamic else [(3, 4)] * 3:
        arguments = [rows, columns] * dynamic + arguments_for(generator, rows, columns)
        outcomes = []
        for version in (graph, better):
            log.clear()
            outcomes.append((graphs.outcome(version, list(map(np.asarray, arguments))), [*log]))
        assert outcomes[0] == outcomes[1], f"seed {seed}\n{to_text(graph)}\n{to_text(better)}"


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_optimising_keeps_results_errors_and_host_calls(first):
    for seed in range(first, first + 50):
        compare(seed)
