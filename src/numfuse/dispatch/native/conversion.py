"""Converts a real dict or set to arrays in native code, as `containers.schemas.converted` does.

Each schema gets one function, `int64 convert(table, classes, entries, rest, room)`. It runs no
Python code and holds the GIL, so nothing can change meanwhile. It returns how many words of `rest`
it has used, or `_UNFIT`, or `_CRAMPED` if it needs more `room` there.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import F32, F64, I32, I64, POINTER, VOID, Value, define
from numfuse.backends.codegen.llvm.target import host
from numfuse.backends.codegen.runtime import cpython
from numfuse.backends.codegen.runtime.prebuilt import load_once
from numfuse.frontend.boundary.sources import Converted
from numfuse.frontend.containers import schemas
from numfuse.frontend.containers.schemas import Fields, Many, Scalars, Schema
from numfuse.ir.types import INDEX, Array

_NAME, _UNFIT, _CRAMPED = "numfuse_convert", -1, -2
_INTERFACE = """
    Py_DecRef PyDict_Next PyDict_Size PyList_Size PyList_GetItem PyTuple_Size PyTuple_GetItem
    PySet_Size PyObject_GetIter PyIter_Next PyUnicode_GetLength PyUnicode_ReadChar
    PyLong_AsLongLongAndOverflow
""".split()  # noqa: SIM905
_KNOWN = (*schemas.CLASSES.values(), *schemas.COLLECTIONS.values(), True)
_ADDRESSES = np.array(list(map(id, _KNOWN)), np.uintp)  # They differ from process to process.
_HEADER = object.__basicsize__ // 8  # In words. The last is the class, and a number comes next.
_LENGTHS = {"list": "PyList_Size", "tuple": "PyTuple_Size", "dict": "PyDict_Size"}
_LENGTHS |= {"set": "PySet_Size", "frozenset": "PySet_Size", "str": "PyUnicode_GetLength"}
_NO_REST: Array = np.empty(0, INDEX)
_DATA, _SHAPE = object.__basicsize__, object.__basicsize__ + 16  # In an array object, in bytes.


class _Emitter:
    def __init__(self, module: ir.Module, schema: Many) -> None:
        self.builder = builder = define(module, _NAME, I64, [I64, POINTER, POINTER, POINTER, I64])
        table, self._known, entries, rest, self._room = builder.arguments
        self._rest, self._used = (
            builder.read(POINTER, builder.offset(rest, _DATA)),
            builder.variable(0),
        )
        self._iterators: list[Value] = []
        # Another thread may have resized the table since its entries were allocated.
        count = builder.read(I64, builder.read(POINTER, builder.offset(entries, _SHAPE)))
        self._require(self._call(_LENGTHS[schema.name], table).equals(count))
        self._members(schema, table, count, builder.read(POINTER, builder.offset(entries, _DATA)))
        builder.ret(self._used.get())

    def _call(self, name: str, *arguments: Value) -> Value:
        return self.builder.call_named(name, I64, *arguments)

    def _require(self, condition: Value, status: int = _UNFIT) -> None:
        with self.builder.if_then(self.builder.not_(condition), likely=False):
            for iterator in self._iterators:
                self.builder.call_named("Py_DecRef", VOID, iterator)
            self.builder.ret(I64(status))

    def _address(self, known: Any) -> Value:
        return self.builder.read(I64, self._known, _KNOWN.index(known))

    def _is(self, item: Value, cls: type) -> Value:
        own = self.builder.read(I64, self.builder.inttoptr(item, POINTER), _HEADER - 1)
        return own.equals(self._address(cls))

    def _members(self, schema: Many, collection: Value, count: Value, out: Value) -> None:
        builder, item = self.builder, schema.item
        if item is None:
            self._require(count.equals(0))
            return
        parts = item.parts if schema.name == "dict" and isinstance(item, Fields) else (item,)
        is_hashed = schema.name not in ("list", "tuple")
        with self._stepper(schema.name, collection) as step, builder.loop(0, count) as loop:
            place = builder.offset(out, loop.index * item.width, I64)
            for at, (part, found) in enumerate(zip(parts, step(loop.index), strict=True)):
                if schema.name == "str":
                    builder.write(found, place)
                else:
                    self._item(part, found, place, is_hashed and not at)
                place = builder.offset(place, part.width, I64)

    @contextlib.contextmanager
    def _stepper(self, name: str, collection: Value) -> Iterator[Callable[[Value], list[Value]]]:
        """What gives each item in turn, as references that are borrowed from the collection."""
        builder = self.builder

        def pair(index: Value) -> list[Value]:
            found = builder.call_named("PyDict_Next", I32, collection, cursor, key, value)
            self._require(builder.icmp_signed("!=", found, I32(0)))
            return [builder.read(I64, key), builder.read(I64, value)]

        def letter(index: Value) -> list[Value]:
            code = builder.call_named("PyUnicode_ReadChar", I32, collection, index)
            return [builder.zext(code, I64)]

        def member(index: Value) -> list[Value]:
            found = self._call("PyIter_Next", self._iterators[-1])
            self._require(found.differs(0))
            builder.call_named("Py_DecRef", VOID, found)
            return [found]

        def element(index: Value) -> list[Value]:
            found = self._call(f"Py{name.title()}_GetItem", collection, index)
            self._require(found.differs(0))
            return [found]

        if name == "dict":
            cursor, key, value = (builder.stack(I64) for _ in range(3))
            builder.write(0, cursor)
            yield pair
        elif name == "str":
            yield letter
        elif name in ("list", "tuple"):
            yield element
        else:
            self._require((iterator := self._call("PyObject_GetIter", collection)).differs(0))
            self._iterators.append(iterator)
            yield member
            builder.call_named("Py_DecRef", VOID, self._iterators.pop())

    def _item(self, schema: Schema, item: Value, out: Value, is_key: bool) -> None:
        builder = self.builder
        if isinstance(schema, Scalars):
            self._scalar(schema, item, out, is_key)
        elif isinstance(schema, Fields):
            self._require(self._is(item, tuple))
            self._require(self._call("PyTuple_Size", item).equals(len(schema.parts)))
            for at, part in enumerate(schema.parts):
                self._item(part, self._call("PyTuple_GetItem", item, I64(at)), out, is_key)
                out = builder.offset(out, part.width, I64)
        elif isinstance(schema, Many):
            self._require(self._is(item, schemas.COLLECTIONS[schema.name]))
            start, count = self._used.get(), self._call(_LENGTHS[schema.name], item)
            if schema.is_short:
                self._require(count <= schemas.MOST_SEARCHED)
            self._used.set(start + count * (schema.item.width if schema.item else 0))
            self._require(self._used.get() <= self._room, _CRAMPED)
            builder.write(start, out)
            builder.write(count, out, 1)
            self._members(schema, item, count, builder.offset(self._rest, start, I64))

    def _scalar(self, schema: Scalars, item: Value, out: Value, is_key: bool) -> None:
        builder = self.builder
        tests = [self._is(item, schemas.CLASSES[name]) for name in schema.names]
        self._require(functools.reduce(builder.or_, tests))
        for tag, (name, test) in enumerate(zip(schema.names, tests, strict=True)):
            with builder.if_then(test):
                if schema.width > 1:
                    builder.write(tag, out)
                word = self._word(schemas.CLASSES[name], item, is_key)
                builder.write(word, out, schema.width - 1)

    def _word(self, cls: Any, item: Value, is_key: bool) -> Value:
        builder = self.builder
        if cls is type(None):
            return I64(0)
        if cls is bool:
            return builder.zext(item.equals(self._address(True)), I64)
        if cls is int:
            overflow = builder.stack(I32)
            number = self._call("PyLong_AsLongLongAndOverflow", item, overflow)
            self._require(builder.icmp_signed("==", builder.read(I32, overflow), I32(0)))
            return number
        dtype, place = np.dtype(cls), builder.offset(builder.inttoptr(item, POINTER), _HEADER, I64)
        if dtype.kind != "f":
            number = builder.read(ir.IntType(8 * dtype.itemsize), place)
            widen = builder.sext if dtype.kind == "i" else builder.zext
            return number if dtype.itemsize == 8 else widen(number, I64)
        number = builder.read(F64 if dtype.itemsize == 8 else F32, place)
        if is_key:
            self._require(builder.fcmp_ordered("==", number, number))
        return number if dtype.itemsize == 8 else builder.fpext(number, F64)


def reader_for(source: Converted) -> Callable[[Any], Any]:
    """What gives the same as this source does, from the table itself."""
    if cpython.IS_FREE_THREADED or schemas.has_arrays(source.schema):
        return lambda table: source.read({source.parent: table})  # type: ignore[arg-type]
    return _Converter(source.schema, source.most).convert


class _Converter:
    def __init__(self, schema: Many, most: float) -> None:
        self._most = most
        imports = cpython.addresses(_INTERFACE)
        emit = functools.partial(_Emitter, schema=schema)
        library = load_once((_NAME, schema), emit, host(), [_NAME], imports)
        item, word = ctypes.py_object, ctypes.c_int64
        signature = ctypes.PYFUNCTYPE(word, item, word, item, item, word)
        self._convert, self._known = signature(library.address(_NAME)), _ADDRESSES.ctypes.data
        self._width = schema.item.width if schema.item else 1
        self._density = 0.0  # How many words of `rest` the last table needed for each entry.

    def convert(self, table: Any) -> tuple[Array, Array] | None:
        if len(table) > self._most:
            return None
        entries = np.empty((len(table), self._width), INDEX)
        room = int(self._density * len(entries))
        while True:
            rest = np.empty(room, INDEX) if room else _NO_REST
            used = self._convert(table, self._known, entries, rest, room)
            if used != _CRAMPED:
                break
            room = 4 * room + len(entries)
        if used > 0:
            self._density = 1.25 * used / len(entries)
            return entries, rest[:used]
        return None if used else (entries, np.empty(0, INDEX))
