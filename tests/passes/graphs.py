"""Builds graphs as naively as capture does, and compares them before and after optimising."""

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Graph, Region, building, emit
from numfuse.ir.interpreter import interpret
from numfuse.ir.printer import Printer, to_text
from numfuse.ir.types import INDEX, INDEX_SCALAR, ArrayType
from numfuse.ir.verifier import verify
from numfuse.ops import build
from numfuse.ops.control import If, Loop, index_parameter
from numfuse.ops.effects import Check, HostCall
from numfuse.ops.indexing import Gather, Nonzero
from numfuse.ops.sources import Constant
from numfuse.ops.views import Window
from numfuse.passes.pipeline import optimise


def trace(function, *arrays, dynamic=False):
    """A graph and its arguments. With `dynamic`, each distinct size is a run-time one."""
    arrays = [np.asarray(array) for array in arrays]
    lengths = sorted({n for array in arrays for n in array.shape}) if dynamic else []
    with building(Graph()) as graph:
        sizes = {n: graph.parameter(INDEX_SCALAR) for n in lengths}
        for size in sizes.values():
            size.low = 0
        shapes = [tuple(sizes[n].dim if dynamic else n for n in array.shape) for array in arrays]
        types = [ArrayType(shape, array.dtype) for shape, array in zip(shapes, arrays, strict=True)]
        results = function(*map(graph.parameter, types))
        graph.results = list(results) if isinstance(results, list | tuple) else [results]
    verify(graph)
    return graph, [*map(np.array, lengths), *arrays]


def outcome(graph, arguments):
    """The results bit for bit, any NaN counting as any other, or the type of the error."""
    try:
        results = interpret(graph, arguments)
    except (ArithmeticError, LookupError) as error:
        if error.args != ("checked",):
            raise
        return type(error)
    return [(array.dtype, array.shape, repr(array.tolist())) for array in results]


def optimised(function, *arrays, dynamic=False, fast_math=False):
    """The optimised graph, having checked that it gives the same outcome."""
    graph, arguments = trace(function, *arrays, dynamic=dynamic)
    before = to_text(graph)
    better = optimise(graph, fast_math)
    verify(better)
    assert to_text(graph) == before
    assert outcome(better, arguments) == outcome(graph, arguments)
    return better


def text(graph):
    """The graph's body on one line, without types, and with its scalar constants in place."""
    printer = Printer()
    constants = {
        node.result: repr(node.op.value.tolist())
        for node in graph.walk()
        if isinstance(node.op, Constant)
    }

    def names(values):
        return ", ".join(constants.get(value) or printer.name(value) for value in values)

    def show(region):
        head = [f"|{names(region.parameters)}|"] if region.parameters else []
        lines = []
        for node in region.nodes:
            if isinstance(node.op, Constant):
                continue
            line = f"{names(node.results)} = " if node.results else ""
            name = type(node.op).__name__.lower()
            if name == "elementwise":
                name = node.op.name
            elif name in ("view", "update", "reshape", "dimvalue", "reduce", "cast"):
                name += f"<{', '.join(map(printer.attribute, node.op.attributes().values()))}>"
            line += f"{name}({names(node.operands)})"
            lines.append(line + "".join(f" {{{show(inner)}}}" for inner in node.regions))
        return " ".join([*head, "; ".join([*lines, f"return {names(region.results)}".strip()])])

    return show(graph)


def kinds(region):
    """The operations of this region alone, in order, other than constants."""
    ops = [node.op for node in region.nodes if not isinstance(node.op, Constant)]
    return [getattr(op, "name", type(op).__name__) for op in ops]


def all_kinds(region):
    return kinds(Region(nodes=list(region.walk())))


def loop_bodies(graph):
    return [node.regions[0] for node in graph.walk() if isinstance(node.op, Loop)]


def integer(value):
    return build.dim_value(value) if isinstance(value, int | dims.Expr) else value


def check(holds, *details, kind=IndexError):
    emit(Check(kind, "checked"), [holds, *details])


def python_arithmetic(name, a, b, kind=OverflowError):
    a, b = integer(a), integer(b)
    check(build.apply("invert", build.apply(f"{name}_overflows", a, b)), kind=kind)
    return build.apply(name, a, b)


def checked_index(index, size):
    index, size = integer(index), integer(size)
    low = build.apply("less_equal", build.apply("negative", size), index)
    check(build.apply("bitwise_and", low, build.apply("less", index, size)), index, size)
    negative = build.cast(build.apply("less", index, 0), INDEX)
    return build.add(index, build.multiply(size, negative)).dim


def item_window(array, *indexes):
    start = [checked_index(index, size) for index, size in zip(indexes, array.shape, strict=False)]
    rest = array.shape[len(start) :]
    return Window.of(rest, [*start, *map(dims.axis, range(len(rest)))])


def item(array, *indexes):
    return build.view(array, item_window(array, *indexes))


def set_item(array, indexes, value):
    return build.update(array, item_window(array, *indexes), value)


def branch(condition, if_true, if_false, types=None):
    """An `If`, even on a constant."""
    sides = []
    for side in (if_true, if_false):
        with building(Region()) as region:
            region.results = list(side())
        sides.append(region)
    types = types or tuple(value.type for value in sides[0].results)
    return emit(If(types), [condition], sides).results


def loop(count, initial, step, proceed=None):
    """`step(index, *carried)` gives the next values, after the condition if there is `proceed`."""
    count = integer(count)
    with building(Region()) as body:
        index = index_parameter(body, count.dim)
        results = step(index, *(body.parameter(value.type) for value in initial))
        body.results = [*([] if proceed else [build.constant(True)]), *results]
    return emit(Loop(), [count, proceed or build.constant(True), *initial], [body]).results


def host_call(log, *operands):
    def record(*arrays):
        log.append([array.tolist() for array in arrays])
        return ()

    emit(HostCall("record", record, ()), operands)


def mask_positions(mask):
    flat = build.reshape(mask, (mask.type.size,))
    count = build.reduce("add", build.cast(flat, INDEX))
    count.low = 0
    return Nonzero(count.dim)(flat)


def flattened(array, mask):
    return build.reshape(array, (mask.type.size, *array.shape[mask.ndim :]))


def masked(array, mask):
    return Gather()(flattened(array, mask), mask_positions(mask))
