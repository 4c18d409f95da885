"""The native code of each kind of instruction: `int64 opcode(word *frame, word *operands)`.

It returns 1 to give up, with or without an exception, and -n to skip n words of the program. The
frame starts as zeros. Its *registers*, from index 0 up, own references to objects; the *words*
below them are plain data.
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
    NULL,
    POINTER,
    VOID,
    Builder,
    Value,
    define,
)
from numfuse.backends.codegen.runtime.cpython import IS_FREE_THREADED
from numfuse.backends.cpu.results import RESULT
from numfuse.backends.cpu.shim import RUN, exception_set_aside

# Words with a fixed meaning. The first three are what vectorcall passes.
ARGUMENTS, COUNT, KEYWORDS, COMMITTED = range(-1, -5, -1)
ANY_SIZE = BY_VALUE = -1
SPAN_WORDS = 4  # An array's bounds, its longest stride, and the bytes that one such row covers.
# The fields that NumPy's header exposes in an array, in words after the header of every object.
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(7)
_EQUAL = I32(2)  # Py_EQ
_SCATTER = -0x61C8864680B583EB  # Fibonacci hashing.
_SECTION_WORDS = 8  # For a PyCriticalSection, whose two words may grow in number.


class Frame:
    """The function being emitted. Objects are held as integers, which every target passes alike."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.words, self.operands, self.site = builder.arguments  # See `run` for the last.
        self._section: Value | None = None

    def operand(self, position: Value | int) -> Value:
        return self.builder.read(I64, self.operands, position)

    def address(self, index: Value | int) -> Value:
        return self.builder.offset(self.words, index, I64)

    def __getitem__(self, index: Value | int) -> Value:
        return self.builder.read(I64, self.words, index)

    def __setitem__(self, index: Value | int, word: Value | int) -> None:
        self.builder.write(word, self.words, index)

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

    def skip_if(self, condition: Value, length: Value) -> None:
        with self.builder.if_then(condition):
            self.builder.ret(0 - length)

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


# What the opcodes import.
INTERFACE = """
    Py_IncRef Py_DecRef PyErr_Clear PyErr_ExceptionMatches PyObject_RichCompareBool PyCell_Get
    PyObject_Vectorcall PyObject_GenericGetAttr PyObject_GenericGetDict PyTuple_New PyTuple_Size
    PyTuple_GetItem PyTuple_SetItem PyList_Size PyList_GetItem PyDict_New PyDict_Size PyDict_Next
    PyDict_SetItem PyFunction_GetCode PyFunction_GetGlobals PyFunction_GetClosure
    PyFunction_GetDefaults PyFunction_GetKwDefaults PyArray_Pack PyArray_NewFromDescr
    PyDataMem_SetHandler PyContextVar_Get PyCapsule_GetName PyCapsule_GetPointer PyBool_FromLong
    PyArray_SetBaseObject PyErr_NoMemory PyErr_CheckSignals PyDict_GetItemWithError
    PyLong_AsLongLong PyLong_FromLongLong PyObject_Size
""".split()  # noqa: SIM905
if IS_FREE_THREADED:
    INTERFACE += ["PyCriticalSection_Begin", "PyCriticalSection_End"]

Emitter = Callable[..., None]
OPCODES: list[Emitter] = []


def _opcode(emit: Emitter) -> Emitter:
    """The parameters after the first are the leading operands. A docstring gives any others."""
    OPCODES.append(emit)
    return emit


def symbol(emit: Emitter) -> str:
    return f"numfuse_opcode_{emit.__name__}"


def emit_opcodes(module: ir.Module) -> None:
    for emit in OPCODES:
        frame = Frame(define(module, symbol(emit), I64, [POINTER] * 3))
        emit(frame, *map(frame.operand, range(emit.__code__.co_argcount - 1)))
        frame.builder.ret(I64(0))


@_opcode
def returns(frame: Frame, function: Value, wanted: Value) -> None:
    found = frame.python("PyObject_Vectorcall", function, 0, 0, 0)
    frame.release(found)
    frame.require(found.equals(wanted))


@_opcode
def lacks_bits(frame: Frame, variable: Value, mask: Value) -> None:
    """The context variable holds a capsule, whose memory starts with an int without these bits."""
    builder, found = frame.builder, frame.builder.stack(I64)
    frame.require(frame.status("PyContextVar_Get", variable, 0, found).equals(0))
    capsule = builder.read(I64, found)
    data = frame.python("PyCapsule_GetPointer", capsule, frame.python("PyCapsule_GetName", capsule))
    frame.release(capsule)  # The context still holds it.
    frame.require(data.differs(0))
    bits = builder.wrap(builder.zext(builder.read(I32, builder.inttoptr(data, POINTER)), I64))
    frame.require((bits & mask).equals(0))


@_opcode
def arguments(frame: Frame, positional: Value, keywords: Value, count: Value, out: Value) -> None:
    """`keywords` is a tuple of names, or zero."""
    frame.require(frame[COUNT].equals(positional))
    with frame.builder.if_then(frame[KEYWORDS].differs(keywords)):
        frame.require(frame.builder.and_(frame[KEYWORDS].differs(0), keywords.differs(0)))
        frame.require_equal(frame[KEYWORDS], keywords)
    with frame.builder.loop(0, count) as loop:
        frame[out + loop.index] = frame.shared(frame.word(frame[ARGUMENTS], loop.index))


@_opcode
def constant(frame: Frame, item: Value, out: Value) -> None:
    frame[out] = frame.shared(item)


@_opcode
def same(frame: Frame, first: Value, second: Value) -> None:
    frame.require(frame[first].equals(frame[second]))


@_opcode
def holds(frame: Frame, index: Value, word: Value) -> None:
    frame.require(frame[index].equals(word))


@_opcode
def equal(frame: Frame, item: Value, wanted: Value) -> None:
    frame.require_equal(frame[item], wanted)


@_opcode
def typed(frame: Frame, item: Value, cls: Value) -> None:
    frame.require(frame.type_of(frame[item]).equals(cls))


def _unpack(frame: Frame, kind: str, sequence: Value, count: Value, out: Value) -> None:
    frame.require(frame.python(f"Py{kind}_Size", sequence).equals(count))
    with frame.builder.loop(0, count) as loop:
        frame[out + loop.index] = frame.shared(
            frame.python(f"Py{kind}_GetItem", sequence, loop.index)
        )


@_opcode
def of_tuple(frame: Frame, item: Value, count: Value, out: Value) -> None:
    _unpack(frame, "Tuple", frame[item], count, out)


@_opcode
def of_list(frame: Frame, item: Value, count: Value, out: Value) -> None:
    with frame.locked(frame[item]):
        _unpack(frame, "List", frame[item], count, out)


@_opcode
def of_dict(frame: Frame, item: Value, cls: Value, count: Value, out: Value) -> None:
    """Then the keys, in order. They are of types whose comparison runs no Python."""
    builder, mapping = frame.builder, frame[item]
    frame.require(frame.type_of(mapping).equals(cls))
    cursor, key, value = (builder.stack(I64) for _ in range(3))
    builder.write(0, cursor)
    with frame.locked(mapping):
        frame.require(frame.python("PyDict_Size", mapping).equals(count))
        with builder.loop(0, count) as loop:
            frame.require(frame.status("PyDict_Next", mapping, cursor, key, value).differs(0))
            frame[out + loop.index] = frame.shared(builder.read(I64, value))
            frame.require_equal(builder.read(I64, key), frame.operand(loop.index + 4))


@_opcode
def of_cell(frame: Frame, item: Value, out: Value) -> None:
    frame.own(out, frame.python("PyCell_Get", frame[item]))


@_opcode
def of_function(
    frame: Frame, item: Value, code: Value, scope: Value, none: Value, cells: Value, out: Value
) -> None:
    """Gives the cells, the defaults, the keyword defaults and the attributes."""
    builder, function = frame.builder, frame[item]
    frame.require(frame.python("PyFunction_GetCode", function).equals(code))
    frame.require(frame.python("PyFunction_GetGlobals", function).equals(scope))
    with builder.if_then(cells > 0):
        _unpack(frame, "Tuple", frame.python("PyFunction_GetClosure", function), cells, out)
    for at, name in enumerate(["PyFunction_GetDefaults", "PyFunction_GetKwDefaults"]):
        found = frame.python(name, function)
        frame[out + cells + at] = frame.shared(builder.choose(found.equals(0), none, found))
    frame.own(out + cells + 2, frame.python("PyObject_GenericGetDict", function, 0))


@_opcode
def attribute(frame: Frame, item: Value, name: Value, missing: Value, out: Value) -> None:
    frame[out] = frame.python("PyObject_GenericGetAttr", frame[item], name)
    frame.require_or_forget(frame[out].differs(0), missing)


def _entry(frame: Frame, mapping: Value, key: Value, absent: Value, out: Value) -> None:
    with frame.locked(mapping):
        found = frame.python("PyDict_GetItemWithError", mapping, key)
        with frame.builder.if_then(found.equals(0)):
            frame.require(frame.python("PyErr_Occurred").equals(0))
        frame[out] = frame.shared(frame.builder.choose(found.equals(0), absent, found))


@_opcode
def entry(frame: Frame, item: Value, key: Value, absent: Value, out: Value) -> None:
    _entry(frame, frame[item], key, absent, out)


@_opcode
def named(frame: Frame, names: Value, name: Value, absent: Value, out: Value) -> None:
    _entry(frame, names, name, absent, out)


@_opcode
def binds(frame: Frame, count: Value) -> None:
    """Then each dict, a name, and the object that it has under that name, or zero for none."""
    with frame.builder.loop(0, count) as loop:
        names, name, wanted = (frame.operand(3 * loop.index + at) for at in (1, 2, 3))
        frame.require(frame.python("PyDict_GetItemWithError", names, name).equals(wanted))


@_opcode
def member(frame: Frame, item: Value, name: Value, error: Value, absent: Value, out: Value) -> None:
    """As `attribute`, but a missing one gives `absent`."""
    frame[out] = frame.python("PyObject_GenericGetAttr", frame[item], name)
    with frame.builder.if_then(frame[out].equals(0)):
        frame.require(frame.status("PyErr_ExceptionMatches", error).differs(0))
        frame.builder.call_named("PyErr_Clear", VOID)
        frame[out] = frame.shared(absent)


@_opcode
def list_item(frame: Frame, item: Value, index: Value, absent: Value, out: Value) -> None:
    builder, items = frame.builder, frame[item]
    with frame.locked(items):
        length = frame.python("PyList_Size", items)
        at, found = builder.choose(index < 0, index + length, index), builder.variable(0)
        found.set(absent)
        with builder.if_then(builder.and_(at >= 0, at < length)):
            found.set(frame.python("PyList_GetItem", items, at))
        frame[out] = frame.shared(found.get())


@_opcode
def scalar(frame: Frame, item: Value, dtype: Value, too_large: Value, out: Value) -> None:
    packed = frame.status("PyArray_Pack", dtype, frame.address(out), frame[item])
    frame.require_or_forget(packed.equals(0), too_large)


@_opcode
def python_float(frame: Frame, item: Value, out: Value) -> None:
    frame[out] = frame.word(frame[item], object.__basicsize__ // 8)


@_opcode
def python_int(frame: Frame, item: Value, too_large: Value, out: Value) -> None:
    frame[out] = frame.python("PyLong_AsLongLong", frame[item])
    with frame.builder.if_then(frame[out].equals(-1), likely=False):
        frame.require_or_forget(frame.python("PyErr_Occurred").equals(0), too_large)


@_opcode
def array(
    frame: Frame, item: Value, cls: Value, dtype: Value, mask: Value, flags: Value, rank: Value
) -> None:
    """Then the shape, the number of strides to compare, and those."""
    builder, found = frame.builder, frame[item]
    frame.require(frame.type_of(found).equals(cls))
    frame.require(frame.field(found, _RANK).equals(rank))
    frame.require((frame.field(found, _FLAGS) & mask).equals(flags))
    with builder.loop(0, rank) as axes:
        wanted = frame.operand(axes.index + 6)
        size = frame.word(frame.field(found, _SHAPE), axes.index)
        frame.require(builder.or_(size.equals(wanted), wanted.equals(ANY_SIZE)))
    with builder.loop(0, frame.operand(rank + 6)) as axes:
        stride = frame.word(frame.field(found, _STRIDES), axes.index)
        frame.require(stride.equals(frame.operand(rank + axes.index + 7)))
    frame.require_equal(frame.field(found, _DTYPE), dtype)


@_opcode
def size(frame: Frame, item: Value, axis: Value, out: Value) -> None:
    frame[out] = frame.word(frame.field(frame[item], _SHAPE), axis)


@_opcode
def stride(frame: Frame, item: Value, axis: Value, out: Value) -> None:
    frame[out] = frame.word(frame.field(frame[item], _STRIDES), axis)


@_opcode
def bounded(
    frame: Frame,
    first: Value,
    a: Value,
    second: Value,
    b: Value,
    low: Value,
    high: Value,
    mask: Value,
) -> None:
    """As `extents.Bound`, of two words."""
    total = a * frame[first] + b * frame[second]
    frame.require(total >= low)
    frame.require(total <= high)
    frame.require((total & mask).equals(0))


@_opcode
def counts_down(frame: Frame, counter: Value) -> None:
    """At zero the call is left to Python. Threads may lose a count, which does no harm."""
    left = frame.word(counter, 0)
    frame.require(left > 0)
    frame.builder.write(left - 1, frame.builder.inttoptr(counter, POINTER))


@_opcode
def distinct(frame: Frame, seen: Value, mask: Value, count: Value) -> None:
    """Then the registers. `seen` is a hash table of `mask + 1` words, more than `count`."""
    builder = frame.builder
    with builder.loop(0, count) as loop:
        item = frame[frame.operand(loop.index + 3)]
        with builder.while_loop([(item * _SCATTER) >> 32 & mask]) as probes:
            occupant = frame[seen + probes.values[0]]
            probes.require(occupant.differs(0))
            frame.require(occupant.differs(item))
            probes.carry((probes.values[0] + 1) & mask)
        frame[seen + probes.values[0]] = item


@_opcode
def apart(frame: Frame, spans: Value, written: Value, count: Value) -> None:
    """Then each array and its item size, the written first. None of those shares another's memory.

    Two arrays that both lack a base cannot overlap. Nor can two whose bounds do not meet, or that
    take different parts of each row of one table. `spans` has `SPAN_WORDS` for each array.
    """
    builder = frame.builder

    def span(number: Value) -> list[Value]:
        return [spans + SPAN_WORDS * number + at for at in range(SPAN_WORDS)]

    with builder.loop(0, count) as loop:
        found, itemsize = (
            frame[frame.operand(2 * loop.index + 3)],
            frame.operand(2 * loop.index + 4),
        )
        start = frame.field(found, _DATA)
        initial = [start, start + itemsize, 1, 0]
        with builder.loop(0, frame.field(found, _RANK), carried=initial) as axes:
            length, stride = (
                frame.word(frame.field(found, at), axes.index) for at in (_SHAPE, _STRIDES)
            )
            reach, (low, high, pitch, rows) = (length - 1) * stride, axes.values
            step = builder.maximum(stride, 0 - stride)
            is_outer = builder.and_(length > 1, step > pitch)
            axes.carry(
                low + builder.minimum(reach, 0),
                high + builder.maximum(reach, 0),
                builder.choose(is_outer, step, pitch),
                builder.choose(is_outer, (length - 1) * step, rows),
            )
        low, high, pitch, rows = axes.values
        for index, word in zip(
            span(loop.index), (low, high, pitch, high - low - rows), strict=True
        ):
            frame[index] = word
    with builder.loop(0, count) as loop:
        view = loop.index
        has_base = frame.field(frame[frame.operand(2 * view + 3)], _BASE).differs(0)
        rivals = builder.choose(has_base, builder.choose(view < written, count, written), 0)
        with builder.loop(0, rivals) as others:
            low, high, pitch, width = (frame[index] for index in span(view))
            start, end, spacing, breadth = (frame[index] for index in span(others.index))
            meets = builder.and_(builder.and_(start < high, low < end), others.index.differs(view))
            with builder.if_then(meets, likely=False):
                frame.require(spacing.equals(pitch))
                shift = (start % pitch + pitch - low % pitch) % pitch
                frame.require(builder.and_(shift >= width, shift + breadth <= pitch))


@_opcode
def commit(frame: Frame, hits: Value) -> None:
    """The call is this program's: no other may now be tried, whatever happens."""
    frame[COMMITTED] = 1
    counter = frame.builder.inttoptr(hits, POINTER)
    if IS_FREE_THREADED:
        frame.builder.atomic_rmw("add", counter, I64(1), "monotonic")
    else:
        frame.builder.write(frame.word(hits, 0) + 1, counter)


def _new_array(
    frame: Frame, cls: Value, dtype: Value, handler: Value, rank: Value, shape: Value
) -> Value:
    """`handler` is a NumPy memory handler, or zero. The result is zero after a failure."""
    builder = frame.builder
    previous = builder.variable(0)
    with builder.if_then(handler.differs(0)):
        previous.set(frame.python("PyDataMem_SetHandler", handler))
        frame.require(previous.get().differs(0))
    layout = (frame.shared(dtype), builder.trunc(rank, I32), shape)
    made = frame.python("PyArray_NewFromDescr", cls, *layout, NULL, 0, I32(0), 0)
    with builder.if_then(handler.differs(0)):
        ours = frame.python("PyDataMem_SetHandler", previous.get())
        frame.release(previous.get())
        frame.release(ours)
        with builder.if_then(ours.equals(0), likely=False):
            frame.release(made)
            builder.ret(I64(1))
    return made


@_opcode
def empty(frame: Frame, out: Value, cls: Value, dtype: Value, handler: Value, rank: Value) -> None:
    """Then the shape."""
    shape = frame.builder.offset(frame.operands, 5, I64)
    frame.own(out, _new_array(frame, cls, dtype, handler, rank, shape))


@_opcode
def allocate(
    frame: Frame, out: Value, cls: Value, dtype: Value, itemsize: Value, handler: Value, rank: Value
) -> None:
    """Answers a callback for a result whose shape the run has just found."""
    made = frame.python(RESULT, cls, dtype, itemsize, handler, rank, frame.site)
    frame.require(made.differs(0))
    frame.release(frame[out])
    frame[out] = made


@_opcode
def supply(frame: Frame, word: Value) -> None:
    """Answers a host call whose one result is already in this word."""
    frame.builder.write(frame.address(word), frame.site)


@_opcode
def length(frame: Frame, item: Value, out: Value) -> None:
    frame[out] = frame.python("PyObject_Size", frame[item])


@_opcode
def pointer(frame: Frame, capsule: Value, out: Value) -> None:
    name = frame.python("PyCapsule_GetName", frame[capsule])
    frame[out] = frame.python("PyCapsule_GetPointer", frame[capsule], name)
    frame.require(frame[out].differs(0))


@_opcode
def run(
    frame: Frame,
    status: Value,
    main: Value,
    handler: Value,
    brief: Value,
    data: Value,
    answers: Value,
    count: Value,
) -> None:
    """Then the program's arrays. A word stands for the memory that starts there.

    `answers` has, by site, zero or an instruction that serves a callback in place of the `handler`.
    That finds the callback's words at `frame.site`.
    """
    builder = frame.builder
    with builder.loop(0, count) as loop:
        index = frame.operand(loop.index + 7)
        frame[data + loop.index] = builder.ptrtoint(frame.address(index), I64)
        with builder.if_then(index >= 0):
            frame[data + loop.index] = frame.field(frame[index], _DATA)
    frame[status] = frame.python(
        RUN, main, frame.address(data), frame[handler], brief, answers, frame.words
    )


@_opcode
def always(frame: Frame, function: Value, items: Value) -> None:
    """Calls the function on each item of a list, even if an exception is pending."""
    builder, argument = frame.builder, frame.builder.stack(I64)
    with (
        exception_set_aside(builder),
        builder.loop(0, frame.python("PyList_Size", frame[items])) as loop,
    ):
        builder.write(frame.python("PyList_GetItem", frame[items], loop.index), argument)
        start = builder.ptrtoint(argument, I64)
        frame.release(frame.python("PyObject_Vectorcall", function, start, 1, 0))


@_opcode
def copy_back(
    frame: Frame,
    status: Value,
    target: Value,
    before: Value,
    after: Value,
    unit: Value,
    parts: Value,
) -> None:
    """If the run has finished, does as `ir.changes.store_changes`, for `parts` units an element.

    `before` and `after` are dense. If they are one array, every element is stored.
    """
    builder, real = frame.builder, frame[target]
    with builder.if_then(frame[status].differs(0), likely=False):
        builder.ret(I64(0))
    shape, strides = frame.field(real, _SHAPE), frame.field(real, _STRIDES)
    last = frame.field(real, _RANK) - 1
    old, new = (builder.inttoptr(frame.field(frame[at], _DATA), POINTER) for at in (before, after))
    width, step = frame.word(shape, last), frame.word(strides, last)
    with builder.loop(0, last, carried=[1]) as count:
        count.carry(count.values[0] * frame.word(shape, count.index))
    with builder.loop(0, count.values[0]) as row:
        with builder.loop(0, last, carried=[row.index, frame.field(real, _DATA)]) as axes:
            (rest, start), axis = axes.values, last - 1 - axes.index
            size = frame.word(shape, axis)
            axes.carry(rest // size, start + rest % size * frame.word(strides, axis))
        for bits in (8, 16, 32, 64):
            with (
                builder.if_then(unit.equals(bits // 8)),
                builder.loop(0, parts) as part,
                builder.loop(0, width) as column,
            ):
                at = (row.index * width + column.index) * parts + part.index
                was, now = (builder.read(ir.IntType(bits), data, at) for data in (old, new))
                differs = builder.icmp_unsigned("!=", was, now)
                with builder.if_then(builder.or_(differs, before.equals(after))):
                    place = axes.values[1] + column.index * step + part.index * unit
                    builder.write(now, builder.inttoptr(place, POINTER), align=1)


@_opcode
def settle(
    frame: Frame, status: Value, listens: Value, observer: Value, passed: Value, count: Value
) -> None:
    """Then some registers. Gives up if the run has failed or, if it `listens`, been interrupted.

    First it calls `observer(exception, (has_finished, *registers))`.
    """
    builder = frame.builder
    has_finished = frame[status].equals(0)
    with builder.if_then(has_finished, likely=True):
        with builder.if_then(listens.equals(0)):
            builder.ret(I64(0))
        with builder.if_then(frame.status("PyErr_CheckSignals").equals(0), likely=True):
            builder.ret(I64(0))
    frame.require(frame.python("PyErr_Occurred").differs(0))
    with exception_set_aside(builder) as error:
        shown = frame.python("PyTuple_New", count + 1)
        with builder.if_then(shown.differs(0)):
            flag = frame.python("PyBool_FromLong", builder.zext(has_finished, I64))
            frame.status("PyTuple_SetItem", shown, 0, flag)
            with builder.loop(0, count) as loop:
                item = frame.shared(frame[frame.operand(loop.index + 5)])
                frame.status("PyTuple_SetItem", shown, loop.index + 1, item)
            frame[passed], frame[passed + 1] = error, shown
            start = builder.ptrtoint(frame.address(passed), I64)
            frame.release(frame.python("PyObject_Vectorcall", observer, start, 2, 0))
            frame.release(shown)
    frame.require(I1(0))


@_opcode
def call(frame: Frame, out: Value, function: Value, passed: Value, count: Value) -> None:
    """Then the arguments, which are gathered in the words at `passed`."""
    builder = frame.builder
    with builder.loop(0, count) as loop:
        frame[passed + loop.index] = frame[frame.operand(loop.index + 4)]
    start = builder.ptrtoint(frame.address(passed), I64)
    frame.own(out, frame.python("PyObject_Vectorcall", function, start, count, 0))


@_opcode
def make_tuple(frame: Frame, out: Value, count: Value) -> None:
    """Then the items."""
    frame.own(out, frame.python("PyTuple_New", count))
    with frame.builder.loop(0, count) as loop:
        item = frame.shared(frame[frame.operand(loop.index + 2)])
        frame.require(frame.status("PyTuple_SetItem", frame[out], loop.index, item).equals(0))


@_opcode
def make_dict(frame: Frame, out: Value, count: Value) -> None:
    """Then each key, and the register of its value."""
    frame.own(out, frame.python("PyDict_New"))
    with frame.builder.loop(0, count) as loop:
        key, value = frame.operand(2 * loop.index + 2), frame[frame.operand(2 * loop.index + 3)]
        frame.require(frame.status("PyDict_SetItem", frame[out], key, value).equals(0))


@_opcode
def view(
    frame: Frame,
    out: Value,
    base: Value,
    cls: Value,
    dtype: Value,
    flags: Value,
    layout: Value,
    rank: Value,
) -> None:
    """Then the offset in bytes, the shape and the strides, which are gathered at `layout`.

    Each is the register of an array that holds the number, or else -1 and then the number itself.
    """
    builder = frame.builder
    with builder.loop(0, 2 * rank + 1) as loop:
        source = frame.operand(2 * loop.index + 7)
        frame[layout + loop.index] = frame.operand(2 * loop.index + 8)
        with builder.if_then(source >= 0):
            frame[layout + loop.index] = frame.word(frame.field(frame[source], _DATA), 0)
    with builder.loop(0, rank) as axes, builder.if_then(frame[layout + axes.index + 1].equals(0)):
        frame[layout] = 0
    shape, strides = frame.address(layout + 1), frame.address(layout + rank + 1)
    data = frame.field(frame[base], _DATA) + frame[layout]
    given = (frame.shared(dtype), builder.trunc(rank, I32), shape, strides, data)
    frame.own(out, frame.python("PyArray_NewFromDescr", cls, *given, builder.trunc(flags, I32), 0))
    owner = frame.shared(frame[base])
    frame.require(frame.status("PyArray_SetBaseObject", frame[out], owner).equals(0))


@_opcode
def plane(
    frame: Frame, out: Value, base: Value, cls: Value, dtype: Value, offset: Value, kept: Value
) -> None:
    """As `ndarray.getfield`, but always of this class. `kept` are the flags that it inherits."""
    builder, whole = frame.builder, frame[base]
    rank = builder.trunc(frame.field(whole, _RANK), I32)
    flags = builder.trunc(frame.field(whole, _FLAGS) & kept, I32)
    layout = (
        rank,
        *(builder.inttoptr(frame.field(whole, at), POINTER) for at in (_SHAPE, _STRIDES)),
    )
    given = (*layout, frame.field(whole, _DATA) + offset, flags)
    frame.own(out, frame.python("PyArray_NewFromDescr", cls, frame.shared(dtype), *given, 0))
    frame.require(frame.status("PyArray_SetBaseObject", frame[out], frame.shared(whole)).equals(0))


@_opcode
def date_count(frame: Frame, out: Value, item: Value) -> None:
    """The int that a `datetime64` or a `timedelta64` holds."""
    count = frame.word(frame[item], object.__basicsize__ // 8)
    frame.own(out, frame.python("PyLong_FromLongLong", count))


@_opcode
def move(frame: Frame, out: Value, item: Value) -> None:
    frame[out] = frame.shared(frame[item])


@_opcode
def skip_if_filled(frame: Frame, register: Value, length: Value) -> None:
    frame.skip_if(frame[register].differs(0), length)


@_opcode
def skip_unless_equal(frame: Frame, item: Value, wanted: Value, length: Value) -> None:
    is_equal = frame.status("PyObject_RichCompareBool", frame[item], wanted, _EQUAL)
    frame.require(is_equal >= 0)
    frame.skip_if(is_equal.equals(0), length)


@_opcode
def skip_if_identical(frame: Frame, old: Value, new: Value, size: Value, length: Value) -> None:
    """Two of one type are compared by their first `size` bytes, or as `BY_VALUE`, if not zero."""
    builder, first, second = frame.builder, frame[old], frame[new]
    frame.skip_if(first.equals(second), length)
    with builder.if_then(frame.type_of(first).equals(frame.type_of(second))):
        with builder.if_then(size.equals(BY_VALUE)):
            is_equal = frame.status("PyObject_RichCompareBool", first, second, _EQUAL)
            frame.require(is_equal >= 0)
            frame.skip_if(is_equal.equals(1), length)
        with builder.if_then(size > 0):
            data = (
                builder.inttoptr(one + object.__basicsize__, POINTER) for one in (first, second)
            )
            frame.skip_if(frame.status("memcmp", *data, size).equals(0), length)
