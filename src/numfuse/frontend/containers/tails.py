"""A list among the inputs that the function only appends to, such as a history.

Its contents are no part of the signature, so the function is not compiled again as it grows.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import copies
from numfuse.frontend.values.representations import Representation
from numfuse.frontend.values.structures import Standin


class Tail(Standin):
    """`added` holds what comes after the first `before` items."""

    python_type = list
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, representation: Representation, before: Any, added: Any) -> None:
        self.representation, self.before, self.added = representation, before, added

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
        return self._open()

    def _open(self, *args: Any, **kwargs: Any) -> NoReturn:
        need = refuse("this reads a list that is passed in and grows", "keep it in an array")
        raise self.representation.give_up(need)

    as_array = deconstruct = __iter__ = __reversed__ = __contains__ = _open
    __setitem__ = __delitem__ = _open
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __copy__ = __deepcopy__ = _open
    __add__ = __radd__ = __mul__ = __rmul__ = __imul__ = _open
    clear = copy = count = index = insert = pop = remove = reverse = sort = _open
