"""The native code of each kind of step: `int64 step(word *frame, word *operands)`.

A step returns nonzero to give up, with or without an exception. The frame starts as zeros. Its
*registers*, from index 0 up, own references to objects; the *words* below them are plain data.
An operand is the index of one of those, a number, or the address of an object.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import (
    I1,
    I32,
    I64,
    POINTER,
    VOID,
    Builder,
    Value,
    define,
)
from numfuse.backends.codegen.runtime.cpython import IS_FREE_THREADED
from numfuse.backends.cpu.shim import RUN, exception_set_aside

# Words with a fixed meaning. The first three are what vectorcall passes.
ARGUMENTS, COUNT, KEYWORDS, COMMITTED = range(-1, -5, -1)
ANY_SIZE = -1
# The fields that NumPy's header exposes in an array, in words after the header of every object.
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(7)
_EQUAL = I32(2)  # Py_EQ
_SCATTER = -0x61C8864680B583EB  # Fibonacci hashing.
_SECTION_WORDS = 8  # For a PyCriticalSection, whose two words may grow in number.


class Step:
    """The function being emitted. Objects are held as integers, which every target passes alike."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.frame, self.operands = builder.arguments
        self._section: Value | None = None

    def operand(self, position: Value | int) -> Value:
        return self.builder.read(I64, self.operands, position)

    def address(self, index: Value | int) -> Value:
        return self.builder.offset(self.frame, index, I64)

    def __getitem__(self, index: Value | int) -> Value:
        return self.builder.read(I64, self.frame, index)

    def __setitem__(self, index: Value | int, word: Value | int) -> None:
        self.builder.write(word, self.frame, index)

    def require(self, condition: Value) -> None:
        with self.builder.if_then(self.builder.not_(condition), likely=False):
            self._unlock()
            self.builder.ret(I64(1))

    @contextlib.contextmanager
    def locked(self, container: Value) -> Iterator[None]:
        """No other thread can change a list or dict here, and so free what is borrowed from it."""
        if IS_FREE_THREADED:
            self._section = self.builder.stack(I64, _SECTION_WORDS)
            self.builder.call_named("PyCriticalSection_Begin", VOID, self._section, container)
        yield
        self._unlock()
        self._section = None

    def _unlock(self) -> None:
        if self._section is not None:
            self.builder.call_named("PyCriticalSection_End", VOID, self._section)

    def python(self, name: str, *arguments: Value | int) -> Value:
        return self.builder.call_named(name, I64, *arguments)

    def status(self, name: str, *arguments: Value | int) -> Value:
        """Call a function that returns a C int."""
        return self.builder.wrap(
            self.builder.sext(self.builder.call_named(name, I32, *arguments), I64)
        )

    def shared(self, item: Value) -> Value:
        self.builder.call_named("Py_IncRef", VOID, item)
        return item

    def release(self, item: Value) -> None:
        self.builder.call_named("Py_DecRef", VOID, item)

    def own(self, register: Value, item: Value) -> None:
        self[register] = item
        self.require(item.differs(0))

    def word(self, address: Value, position: Value | int) -> Value:
        return self.builder.read(I64, self.builder.inttoptr(address, POINTER), position)

    def type_of(self, item: Value) -> Value:
        return self.word(item, object.__basicsize__ // 8 - 1)

    def field(self, array: Value, position: int) -> Value:
        place = object.__basicsize__ // 8 + position
        if position not in (_RANK, _FLAGS):
            return self.word(array, place)
        narrow = self.builder.read(I32, self.builder.inttoptr(array, POINTER), 2 * place)
        return self.builder.wrap(self.builder.zext(narrow, I64))

    def require_equal(self, item: Value, wanted: Value) -> None:
        with self.builder.if_then(item.differs(wanted), likely=False):
            self.require(self.type_of(item).equals(self.type_of(wanted)))
            self.require(self.status("PyObject_RichCompareBool", item, wanted, _EQUAL).equals(1))

    def require_or_forget(self, condition: Value, error: Value) -> None:
        """Give up unless the condition holds, and quietly if the exception is of this class."""
        with self.builder.if_then(self.builder.not_(condition), likely=False):
            with self.builder.if_then(self.status("PyErr_ExceptionMatches", error).differs(0)):
                self.builder.call_named("PyErr_Clear", VOID)
            self.builder.ret(I64(1))


# What the steps import.
INTERFACE = """
    Py_IncRef Py_DecRef PyErr_Clear PyErr_ExceptionMatches PyObject_RichCompareBool PyCell_Get
    PyObject_Vectorcall PyObject_GenericGetAttr PyObject_GenericGetDict PyTuple_New PyTuple_Size
    PyTuple_GetItem PyTuple_SetItem PyList_Size PyList_GetItem PyDict_New PyDict_Size PyDict_Next
    PyDict_SetItem PyFunction_GetCode PyFunction_GetGlobals PyFunction_GetClosure
    PyFunction_GetDefaults PyFunction_GetKwDefaults PyArray_Pack PyArray_NewFromDescr
    PyDataMem_SetHandler PyContextVar_Get PyCapsule_GetName PyCapsule_GetPointer PyBool_FromLong
    PyErr_CheckSignals
""".split()  # noqa: SIM905
if IS_FREE_THREADED:
    INTERFACE += ["PyCriticalSection_Begin", "PyCriticalSection_End"]

Emitter = Callable[..., None]
STEPS: list[Emitter] = []


def _step(emit: Emitter) -> Emitter:
    """The parameters after the first are the leading operands. A docstring gives any others."""
    STEPS.append(emit)
    return emit


def symbol(emit: Emitter) -> str:
    return f"numfuse_step_{emit.__name__}"


def emit_steps(module: ir.Module) -> None:
    for emit in STEPS:
        step = Step(define(module, symbol(emit), I64, [POINTER, POINTER]))
        emit(step, *map(step.operand, range(emit.__code__.co_argcount - 1)))
        step.builder.ret(I64(0))


@_step
def returns(step: Step, function: Value, wanted: Value) -> None:
    found = step.python("PyObject_Vectorcall", function, 0, 0, 0)
    step.release(found)
    step.require(found.equals(wanted))


@_step
def lacks_bits(step: Step, variable: Value, mask: Value) -> None:
    """The context variable holds a capsule, whose memory starts with an int without these bits."""
    builder, found = step.builder, step.builder.stack(I64)
    step.require(step.status("PyContextVar_Get", variable, 0, found).equals(0))
    capsule = builder.read(I64, found)
    data = step.python("PyCapsule_GetPointer", capsule, step.python("PyCapsule_GetName", capsule))
    step.release(capsule)  # The context still holds it.
    step.require(data.differs(0))
    bits = builder.wrap(builder.zext(builder.read(I32, builder.inttoptr(data, POINTER)), I64))
    step.require((bits & mask).equals(0))


@_step
def arguments(step: Step, positional: Value, keywords: Value, count: Value, out: Value) -> None:
    """`keywords` is a tuple of names, or zero."""
    step.require(step[COUNT].equals(positional))
    with step.builder.if_then(step[KEYWORDS].differs(keywords)):
        step.require(step.builder.and_(step[KEYWORDS].differs(0), keywords.differs(0)))
        step.require_equal(step[KEYWORDS], keywords)
    with step.builder.loop(0, count) as loop:
        step[out + loop.index] = step.shared(step.word(step[ARGUMENTS], loop.index))


@_step
def constant(step: Step, item: Value, out: Value) -> None:
    step[out] = step.shared(item)


@_step
def same(step: Step, first: Value, second: Value) -> None:
    step.require(step[first].equals(step[second]))


@_step
def holds(step: Step, index: Value, word: Value) -> None:
    step.require(step[index].equals(word))


@_step
def equal(step: Step, item: Value, wanted: Value) -> None:
    step.require_equal(step[item], wanted)


@_step
def typed(step: Step, item: Value, cls: Value) -> None:
    step.require(step.type_of(step[item]).equals(cls))


def _unpack(step: Step, kind: str, sequence: Value, count: Value, out: Value) -> None:
    step.require(step.python(f"Py{kind}_Size", sequence).equals(count))
    with step.builder.loop(0, count) as loop:
        step[out + loop.index] = step.shared(step.python(f"Py{kind}_GetItem", sequence, loop.index))


@_step
def of_tuple(step: Step, item: Value, count: Value, out: Value) -> None:
    _unpack(step, "Tuple", step[item], count, out)


@_step
def of_list(step: Step, item: Value, count: Value, out: Value) -> None:
    with step.locked(step[item]):
        _unpack(step, "List", step[item], count, out)


@_step
def of_dict(step: Step, item: Value, cls: Value, count: Value, out: Value) -> None:
    """Then the keys, in order. They are of types whose comparison runs no Python."""
    builder, mapping = step.builder, step[item]
    step.require(step.type_of(mapping).equals(cls))
    cursor, key, value = (builder.stack(I64) for _ in range(3))
    builder.write(0, cursor)
    with step.locked(mapping):
        step.require(step.python("PyDict_Size", mapping).equals(count))
        with builder.loop(0, count) as loop:
            step.require(step.status("PyDict_Next", mapping, cursor, key, value).differs(0))
            step[out + loop.index] = step.shared(builder.read(I64, value))
            step.require_equal(builder.read(I64, key), step.operand(loop.index + 4))


@_step
def of_cell(step: Step, item: Value, out: Value) -> None:
    step.own(out, step.python("PyCell_Get", step[item]))


@_step
def of_function(
    step: Step, item: Value, code: Value, scope: Value, none: Value, cells: Value, out: Value
) -> None:
    """Gives the cells, the defaults, the keyword defaults and the attributes."""
    builder, function = step.builder, step[item]
    step.require(step.python("PyFunction_GetCode", function).equals(code))
    step.require(step.python("PyFunction_GetGlobals", function).equals(scope))
    with builder.if_then(cells > 0):
        _unpack(step, "Tuple", step.python("PyFunction_GetClosure", function), cells, out)
    for at, name in enumerate(["PyFunction_GetDefaults", "PyFunction_GetKwDefaults"]):
        found = step.python(name, function)
        step[out + cells + at] = step.shared(builder.choose(found.equals(0), none, found))
    step.own(out + cells + 2, step.python("PyObject_GenericGetDict", function, 0))


@_step
def attribute(step: Step, item: Value, name: Value, missing: Value, out: Value) -> None:
    step[out] = step.python("PyObject_GenericGetAttr", step[item], name)
    step.require_or_forget(step[out].differs(0), missing)


@_step
def scalar(step: Step, item: Value, dtype: Value, too_large: Value, out: Value) -> None:
    packed = step.status("PyArray_Pack", dtype, step.address(out), step[item])
    step.require_or_forget(packed.equals(0), too_large)


@_step
def array(
    step: Step, item: Value, cls: Value, dtype: Value, mask: Value, flags: Value, rank: Value
) -> None:
    """Then the shape, the number of strides to compare, and those."""
    builder, found = step.builder, step[item]
    step.require(step.type_of(found).equals(cls))
    step.require(step.field(found, _RANK).equals(rank))
    step.require((step.field(found, _FLAGS) & mask).equals(flags))
    with builder.loop(0, rank) as axes:
        wanted, size = (
            step.operand(axes.index + 6),
            step.word(step.field(found, _SHAPE), axes.index),
        )
        step.require(builder.or_(size.equals(wanted), wanted.equals(ANY_SIZE)))
    with builder.loop(0, step.operand(rank + 6)) as axes:
        stride = step.word(step.field(found, _STRIDES), axes.index)
        step.require(stride.equals(step.operand(rank + axes.index + 7)))
    step.require_equal(step.field(found, _DTYPE), dtype)


@_step
def size(step: Step, item: Value, axis: Value, out: Value) -> None:
    step[out] = step.word(step.field(step[item], _SHAPE), axis)


@_step
def distinct(step: Step, seen: Value, mask: Value, count: Value) -> None:
    """Then the registers. `seen` is a hash table of `mask + 1` words, more than `count`."""
    builder = step.builder
    with builder.loop(0, count) as loop:
        item = step[step.operand(loop.index + 3)]
        with builder.while_loop([(item * _SCATTER) >> 32 & mask]) as probes:
            occupant = step[seen + probes.values[0]]
            probes.require(occupant.differs(0))
            step.require(occupant.differs(item))
            probes.carry((probes.values[0] + 1) & mask)
        step[seen + probes.values[0]] = item


@_step
def apart(step: Step, bounds: Value, written: Value, count: Value) -> None:
    """Then each array and its item size, the written first. None of those meets another's bounds.

    Two arrays that both lack a base cannot overlap.
    """
    builder = step.builder
    with builder.loop(0, count) as loop:
        found, itemsize = step[step.operand(2 * loop.index + 3)], step.operand(2 * loop.index + 4)
        start = step.field(found, _DATA)
        with builder.loop(0, step.field(found, _RANK), carried=[start, start + itemsize]) as axes:
            length, stride = (
                step.word(step.field(found, at), axes.index) for at in (_SHAPE, _STRIDES)
            )
            reach, (low, high) = (length - 1) * stride, axes.values
            axes.carry(low + builder.minimum(reach, 0), high + builder.maximum(reach, 0))
        step[bounds + loop.index], step[bounds + count + loop.index] = axes.values
    with builder.loop(0, count) as loop:
        view = loop.index
        has_base = step.field(step[step.operand(2 * view + 3)], _BASE).differs(0)
        rivals = builder.choose(has_base, builder.choose(view < written, count, written), 0)
        with builder.loop(0, rivals) as others:
            other = others.index
            below = step[bounds + count + view] <= step[bounds + other]
            above = step[bounds + view] >= step[bounds + count + other]
            step.require(builder.or_(builder.or_(below, above), other.equals(view)))


@_step
def commit(step: Step, hits: Value) -> None:
    """The call is this table's: no other may now be tried, whatever happens."""
    step[COMMITTED] = 1
    counter = step.builder.inttoptr(hits, POINTER)
    if IS_FREE_THREADED:
        step.builder.atomic_rmw("add", counter, I64(1), "monotonic")
    else:
        step.builder.write(step.word(hits, 0) + 1, counter)


@_step
def empty(step: Step, out: Value, cls: Value, dtype: Value, handler: Value, rank: Value) -> None:
    """Then the shape. `handler` is a NumPy memory handler, or zero."""
    builder = step.builder
    previous = builder.variable(0)
    with builder.if_then(handler.differs(0)):
        previous.set(step.python("PyDataMem_SetHandler", handler))
        step.require(previous.get().differs(0))
    shape = builder.offset(step.operands, 5, I64)
    layout = (step.shared(dtype), builder.trunc(rank, I32), shape)
    step[out] = step.python("PyArray_NewFromDescr", cls, *layout, 0, 0, I32(0), 0)
    with builder.if_then(handler.differs(0)):
        ours = step.python("PyDataMem_SetHandler", previous.get())
        step.release(previous.get())
        step.release(ours)
        step.require(ours.differs(0))
    step.require(step[out].differs(0))


@_step
def run(
    step: Step, status: Value, main: Value, handler: Value, brief: Value, data: Value, count: Value
) -> None:
    """Then the program's arrays. A word stands for the memory that starts there."""
    builder = step.builder
    with builder.loop(0, count) as loop:
        index = step.operand(loop.index + 6)
        step[data + loop.index] = builder.ptrtoint(step.address(index), I64)
        with builder.if_then(index >= 0):
            step[data + loop.index] = step.field(step[index], _DATA)
    step[status] = step.python(RUN, main, step.address(data), handler, brief)


@_step
def settle(
    step: Step, status: Value, listens: Value, observer: Value, passed: Value, count: Value
) -> None:
    """Then some registers. Gives up if the run has failed or, if it `listens`, been interrupted.

    First it calls `observer(exception, (has_finished, *registers))`.
    """
    builder = step.builder
    has_finished = step[status].equals(0)
    with builder.if_then(has_finished, likely=True):
        with builder.if_then(listens.equals(0)):
            builder.ret(I64(0))
        with builder.if_then(step.status("PyErr_CheckSignals").equals(0), likely=True):
            builder.ret(I64(0))
    step.require(step.python("PyErr_Occurred").differs(0))
    with exception_set_aside(builder) as error:
        shown = step.python("PyTuple_New", count + 1)
        with builder.if_then(shown.differs(0)):
            flag = step.python("PyBool_FromLong", builder.zext(has_finished, I64))
            step.status("PyTuple_SetItem", shown, 0, flag)
            with builder.loop(0, count) as loop:
                item = step.shared(step[step.operand(loop.index + 5)])
                step.status("PyTuple_SetItem", shown, loop.index + 1, item)
            step[passed], step[passed + 1] = error, shown
            start = builder.ptrtoint(step.address(passed), I64)
            step.release(step.python("PyObject_Vectorcall", observer, start, 2, 0))
            step.release(shown)
    step.require(I1(0))


@_step
def call(step: Step, out: Value, function: Value, passed: Value, count: Value) -> None:
    """Then the arguments, which are gathered in the words at `passed`."""
    builder = step.builder
    with builder.loop(0, count) as loop:
        step[passed + loop.index] = step[step.operand(loop.index + 4)]
    start = builder.ptrtoint(step.address(passed), I64)
    step.own(out, step.python("PyObject_Vectorcall", function, start, count, 0))


@_step
def make_tuple(step: Step, out: Value, count: Value) -> None:
    """Then the items."""
    step.own(out, step.python("PyTuple_New", count))
    with step.builder.loop(0, count) as loop:
        item = step.shared(step[step.operand(loop.index + 2)])
        step.require(step.status("PyTuple_SetItem", step[out], loop.index, item).equals(0))


@_step
def make_dict(step: Step, out: Value, count: Value) -> None:
    """Then each key, and the register of its value."""
    step.own(out, step.python("PyDict_New"))
    with step.builder.loop(0, count) as loop:
        key, value = step.operand(2 * loop.index + 2), step[step.operand(2 * loop.index + 3)]
        step.require(step.status("PyDict_SetItem", step[out], key, value).equals(0))
