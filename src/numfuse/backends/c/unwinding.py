"""Gives the written arguments their contents when a check has failed: see `ir.exits`.

Most arrays are in place already. The others are *moves*, which are made all at once, because loops
trade buffers: what belongs in `u` may lie in `v`, and the reverse. An array that lies in another
argument starts where that does. So it is enough to read one piece of every source before writing
that piece of any destination, and no spare array is needed.
"""

from __future__ import annotations

from llvmlite import ir

from numfuse.backends.codegen.flow import CallbackSite
from numfuse.backends.codegen.llvm.builder import I8, I64, POINTER, VOID, Value, define
from numfuse.backends.codegen.llvm.evaluator import Environment
from numfuse.backends.codegen.storage import Storage, copy_bytes
from numfuse.ir.exits import Stores
from numfuse.ir.graph import Graph
from numfuse.loops.ir.expressions import Slot
from numfuse.loops.ir.program import Unwind

_MOVE = "move_arrays"
_PIECE_BYTES = 104
# The words of a move. The rest hold the piece that is on its way.
_HOME, _SOURCE, _BYTES, _PIECE = range(4)
_WORDS = _PIECE + _PIECE_BYTES // 8


class Unwinder:
    def __init__(self, frame: Environment, storage: Storage, graph: Graph) -> None:
        self._frame, self._storage, self._parameters = frame, storage, graph.parameters
        self._moves = frame.builder.stack(I64, max(len(graph.writes), 1) * _WORDS)

    def store(self, site: CallbackSite, words: Value) -> None:
        """Follow the frame state of an exit, whose values are in `words`, as for a callback."""
        builder, storage, exit = self._frame.builder, self._storage, site.step
        assert isinstance(exit, Unwind) and exit.node.op.state
        stores = exit.node.op.state.restore
        assert isinstance(stores, Stores)

        def address(position: int) -> Value:
            word = builder.offset(words, site.places[position], I64)
            is_array = isinstance(exit.operands[position], Slot)
            return builder.read(POINTER, word) if is_array else word

        count = builder.index(0)
        for position, contents in stores.arrays:
            home, source = storage.home(position), address(contents.own)
            for flag, twin in reversed(contents.twins):
                is_set = builder.icmp_unsigned("!=", builder.read(I8, address(flag)), I8(0))
                source = builder.select(is_set, address(twin), source)
            array = self._parameters[position]
            size = storage.byte_count(self._frame, array.shape, array.dtype.itemsize)
            is_away = builder.icmp_unsigned("!=", source, home)
            with builder.if_then(is_away):
                move = builder.offset(self._moves, count * _WORDS, I64)
                for word, value in ((_HOME, home), (_SOURCE, source), (_BYTES, size)):
                    builder.write(value, move, word)
            count = builder.choose(is_away, count + 1, count)
        with builder.if_then(count > 0):
            builder.call(_move_function(builder.module), [self._moves, count])


def _move_function(module: ir.Module) -> Value:
    """`move_arrays(moves, count)`"""
    if _MOVE in module.globals:
        return module.globals[_MOVE]
    attributes = ["noinline", "cold", "optsize"]
    builder = define(module, _MOVE, VOID, [POINTER, I64], internal=True, attributes=attributes)
    moves, count = builder.arguments
    longest = builder.variable(0)
    with builder.while_loop([0]) as pieces:
        (start,) = pieces.values
        for word in (_SOURCE, _HOME):
            with builder.loop(0, count) as arrays:
                move = builder.offset(moves, arrays.index * _WORDS, I64)
                size = builder.read(I64, move, _BYTES)
                longest.set(builder.maximum(longest.get(), size))
                with builder.if_then(start < size):
                    place = builder.offset(builder.read(POINTER, move, word), start)
                    piece = builder.offset(move, _PIECE, I64)
                    to, source = (piece, place) if word == _SOURCE else (place, piece)
                    copy_bytes(builder, to, source, builder.minimum(size - start, _PIECE_BYTES))
        pieces.require(start + _PIECE_BYTES < longest.get())
        pieces.carry(start + _PIECE_BYTES)
    return builder.finish()
