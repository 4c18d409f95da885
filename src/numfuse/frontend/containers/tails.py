"""A list among the inputs that the function only appends to, such as a history.

Its contents are no part of the signature, so the function is not compiled again as it grows.
A list of numbers may also be read as an array, as in `table[tokens]`. That is what it held before
the call, which is passed as an array of run-time length, followed by what has been added.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import copies
from numfuse.frontend.values.abstract_values import Unstorable, storing
from numfuse.frontend.values.convert import python_scalar, require, traced
from numfuse.frontend.values.mixed import Number
from numfuse.frontend.values.representations import Representation
from numfuse.frontend.values.structures import Standin
from numfuse.frontend.values.tracers import TracedArray, fresh
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.views import Window


class Tail(Standin):
    """`added` holds what comes after the first `before` items."""

    python_type = list
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, representation: Representation, position: int, before: Any, added: Any
    ) -> None:
        self.representation, self.position = representation, position
        self.before, self.added = before, added

    def __len__(self) -> int:
        length: int = self.before + current().call(len, self.added)
        return length

    def append(self, item: Any) -> None:
        trace: Any = current()  # A session, whose module imports this one.
        inputs = trace.inputs.arrays
        for array in () if type(self.added) is list else copies.arrays_in(item):
            if array.cell in inputs and array.cell.value is not inputs[array.cell].parameter:
                raise refuse(
                    "this list would keep a copy of an array that each call changes in place",
                    "append a `.copy()`: in Python, later changes alter the stored item too",
                )
        current().call(current().call(getattr, self.added, "append"), item)

    def extend(self, items: Iterable[Any]) -> None:
        current().call(current().call(getattr, self.added, "extend"), items)

    def __iadd__(self, items: Iterable[Any]) -> Tail:  # type: ignore[misc]
        self.extend(items)
        return self

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and type(self.added) is list and -len(self.added) <= key < 0:
            return self.added[key]
        trace: Any = current()
        # Only a list that is converted anyway: a history may be long.
        if type(key) is not int or self.position not in trace.inputs.earlier:
            self._open()
        numbers = self.numbers(only_python=True).value
        count = numbers.shape[0]
        is_inside = build.at_most(-key if key < 0 else key + 1, count)
        require(is_inside, IndexError, "list index out of range")
        at = count + key if key < 0 else key
        return python_scalar(build.view(numbers, Window.of((), [at])))

    def numbers(self, only_python: bool = False) -> TracedArray:
        """For NumPy. Python must be able to take over, if something needs a fixed length."""
        trace: Any = current()
        earlier = trace.may_break_here() and trace.inputs.earlier_numbers(self.position)
        if not isinstance(earlier, Value):
            self._open()
        added, is_dynamic = self.added, isinstance(self.added, ListStorage)
        try:
            item = added.representation.item if is_dynamic else storing(None, added)
        except Unstorable:
            self._open()
        if item is None:
            return fresh(earlier)
        if not isinstance(item, Number) or item.dtype != earlier.dtype:
            self._open()
        if only_python and not item.is_python:
            self._open()
        later = added.as_array(earlier.dtype) if is_dynamic else traced(added)
        return fresh(build.concatenate([earlier, later.value], 0))

    def _open(self, *args: Any, **kwargs: Any) -> NoReturn:
        need = refuse("this reads a list that is passed in and grows", "keep it in an array")
        raise self.representation.give_up(need)

    as_array = deconstruct = __iter__ = __reversed__ = __contains__ = _open
    __setitem__ = __delitem__ = _open
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __copy__ = __deepcopy__ = _open
    __add__ = __radd__ = __mul__ = __rmul__ = __imul__ = _open
    clear = copy = count = index = insert = pop = remove = reverse = sort = _open
