"""The objects that the user's code handles in place of run-time values.

They do nothing themselves: every operator, attribute and NumPy call goes to `Trace.call`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.trace import active, current, escaped, refuse, tick
from numfuse.frontend.values import layout
from numfuse.frontend.values.specialisation import concrete, describe_value
from numfuse.frontend.values.storage import Cell, Step, Windowed
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import DType
from numfuse.ops import build
from numfuse.ops.views import Window

BINARY_OPERATORS = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
)
COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "f": float, "c": complex}


class Marker:
    """A state of a variable that is not a value."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


UNBOUND = Marker("unbound")
NOTHING = Marker("nothing")  # No run of the program reads it, so it joins with anything.


class Tracer:
    def __init__(self) -> None:
        self.trace = current()
        self.birth = tick()

    def check_live(self) -> None:
        if self.trace is not active():
            raise escaped()

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.check_live()
        return self.trace.call(function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._call(
            ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._call(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._call(getattr, self, name)

    def __copy__(self) -> Any:
        return self.copy(order="K") if isinstance(self, TracedArray) else self

    def __deepcopy__(self, memo: object) -> Any:
        if not isinstance(self, Traced):
            raise self._needed("a copy of")
        return self.__copy__()

    def _unavailable(self, what: str) -> CaptureError:
        self.check_live()
        return refuse(
            f"Python needs {what} {describe_value(self)}, which exists only at run time",
            "compute with NumPy functions and operators, or use `nf.host_call`",
        )

    def concrete(self, use: str) -> Any:
        """The value itself, which Python needs for `use`."""
        raise self._needed(f"{use}, and so the value of")

    def _needed(self, what: str) -> BaseException:
        need, objection = self._unavailable(what), current().objection
        return objection(need) if objection else need

    def __bool__(self) -> bool:
        return bool(self._concrete_result(bool, "a condition"))

    def __index__(self) -> int:
        return operator.index(self.concrete("an integer"))

    def __int__(self) -> int:
        return int(self.concrete("an integer"))

    def __float__(self) -> float:
        return float(self.concrete("a float"))

    def __complex__(self) -> complex:
        return complex(self.concrete("a complex number"))

    def __hash__(self) -> int:
        return hash(self.concrete("a key"))

    def __format__(self, spec: str) -> str:
        return format(self.concrete("text"), spec)

    def __str__(self) -> str:
        return str(self.concrete("text")) if self.trace is active() else repr(self)

    def __repr__(self) -> str:
        return repr(self.concrete("text")) if self.trace is active() else "<escaped traced value>"

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.concrete("an array"), dtype)

    def __reduce__(self) -> Any:
        raise self._unavailable("the bytes of")

    def _concrete_result(self, function: Callable[[Any], Any], use: str) -> Any:
        result = self._call(function, self)
        return result.concrete(use) if isinstance(result, Tracer) else result

    if TYPE_CHECKING:  # The operators are installed below.

        def _operator(self, *others: Any) -> Any: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _operator
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _operator
        __pow__ = __rpow__ = __lshift__ = __rlshift__ = __rshift__ = __rmatmul__ = _operator
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _operator
        __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __abs__ = _operator
        __getitem__ = __setitem__ = _operator

        def __eq__(self, other: object) -> Any: ...

        def __ne__(self, other: object) -> Any: ...


def _install(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def method(self: Tracer, *others: Any) -> Any:
        return self._call(function, *((*others, self) if reflected else (self, *others)))

    setattr(Tracer, f"__{name}__", method)


for _name in (*COMPARISONS, "neg", "pos", "invert", "getitem", "setitem", "contains"):
    _install(_name, getattr(operator, _name))
for _name in BINARY_OPERATORS:
    _install(_name, getattr(operator, f"__{_name}__"))
    _install(f"i{_name}", getattr(operator, f"__i{_name}__"))
    _install(f"r{_name}", getattr(operator, f"__{_name}__"), reflected=True)
for _function in (abs, round, divmod, math.floor, math.ceil, math.trunc):
    _install(_function.__name__, _function)
_install("rdivmod", divmod, reflected=True)


class Traced(Tracer):
    """An array, a NumPy scalar or a Python number."""

    dims: Shape  # As `shape`, which gives the user's code traced ints for run-time sizes.
    dtype: DType
    is_python = False

    @property
    def value(self) -> Value:
        raise NotImplementedError

    @property
    def python_type(self) -> type:
        raise NotImplementedError

    @property
    def visible_dtype(self) -> DType:
        """As `dtype`, in the byte order that the user's code sees."""
        return self.dtype

    @property
    def ndim(self) -> int:
        return len(self.dims)

    def concrete(self, use: str) -> Any:
        array = concrete(self.value, use, self)
        if isinstance(self, TracedArray):
            return array.astype(self.visible_dtype, order="C")
        return array.item() if self.is_python else array[()]

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = self._call(iter, self)
        return items


class TracedScalar(Traced):
    """A NumPy scalar, or else a Python bool, int, float or complex."""

    dims = ()

    def __init__(self, value: Value, is_python: bool = False) -> None:
        super().__init__()
        self._value = value
        self.dtype = value.dtype
        self.is_python = is_python

    @property
    def value(self) -> Value:
        self.check_live()
        return self._value

    @property
    def python_type(self) -> type:
        return PYTHON_TYPES[self.dtype.kind] if self.is_python else self.dtype.type


class TracedArray(Traced):
    """A view on a cell. `offset` and `strides` are NumPy's, in bytes."""

    serial: Dim | None = None  # If a branch or loop has made it of other views: see `chosen_views`.
    is_view = True  # Whether it may be another object than the one that its cell was made for.

    def __init__(
        self,
        cell: Cell,
        steps: Sequence[Step],
        dims: Shape,
        strides: Shape,
        *,
        offset: Dim = 0,
        dtype: DType | None = None,
        writeable: bool = True,
    ) -> None:
        super().__init__()
        self.cell = cell
        self.identity = object()  # Shared with those that are this very object on every path.
        self._holder = cell.hold()
        self.steps = tuple(steps)
        self.dims = dims
        self.byte_strides = strides
        self.offset = offset
        self.dtype = cell.value.dtype if dtype is None else dtype
        self.writeable = writeable

    @staticmethod
    def over(cell: Cell, order: Sequence[int]) -> TracedArray:
        """The whole of a cell, whose axes are the array's axes `order`."""
        stored = cell.value.type
        window = Window.transposing(stored.shape, [order.index(at) for at in range(len(order))])
        strides = layout.dense_strides(window.shape, stored.dtype.itemsize, order)
        array = TracedArray(cell, [Windowed(window)], window.shape, strides)
        array.is_view = False
        return array

    @property
    def value(self) -> Value:
        self.check_live()
        return self.cell.read(self.steps)

    @property
    def python_type(self) -> type:
        return np.ndarray

    @property
    def order(self) -> tuple[int, ...]:
        """The axes as they lie in memory, outermost first."""
        return layout.memory_order(self.ndim, [(self.dims, self.byte_strides)])

    @property
    def is_swapped(self) -> bool:
        """As its cell, unless a view as another dtype says otherwise."""
        orders = (getattr(step, "is_swapped", None) for step in reversed(self.steps))
        return next((order for order in orders if order is not None), self.cell.is_swapped)

    @property
    def visible_dtype(self) -> DType:
        return self.dtype.newbyteorder() if self.is_swapped else self.dtype

    @property
    def is_chosen(self) -> bool:
        return self.serial is not None

    def is_dense(self, order: Sequence[int]) -> bool:
        return layout.is_dense(self.dims, self.byte_strides, self.dtype.itemsize, order)

    def is_whole(self, order: Sequence[int]) -> bool:
        """Whether this array, transposed to `order`, is its cell."""
        match self.steps:
            case [Windowed(window)]:
                stored = window.then(Window.transposing(self.dims, order))
                return stored.is_whole(self.cell.value.shape)
        return False

    def write(self, new: Value) -> None:
        """Replace every element. `new` has this array's shape and dtype."""
        self.check_live()
        if not self.writeable:
            raise ValueError("assignment destination is read-only")
        self.cell.write(self.steps, new)

    def through(
        self,
        step: Step,
        shape: Shape,
        strides: Shape,
        *,
        offset: Dim = 0,
        dtype: DType | None = None,
        writeable: bool = True,
    ) -> TracedArray:
        """A view of this array, by one more step."""
        self.check_live()
        *steps, last = self.steps
        if isinstance(last, Windowed) and isinstance(step, Windowed):
            steps.append(Windowed(last.window.then(step.window)))
        else:
            steps += [last, step]
        return TracedArray(
            self.cell,
            steps,
            shape,
            strides,
            offset=self.offset + offset,
            dtype=self.dtype if dtype is None else dtype,
            writeable=self.writeable and writeable,
        )

    def windowed(self, window: Window, writeable: bool = True) -> TracedArray:
        def distance(index: Shape) -> Dim:
            return sum(a * b for a, b in zip(index, self.byte_strides, strict=True))

        strides = tuple(distance(window.steps(axis)) for axis in range(len(window.shape)))
        offset = distance(window.start)
        return self.through(
            Windowed(window), window.shape, strides, offset=offset, writeable=writeable
        )

    def __len__(self) -> int:
        return int(self._concrete_result(len, "a length"))

    def __hash__(self) -> int:
        raise TypeError("unhashable type: 'numpy.ndarray'")


class Opaque(Tracer):
    """A Python object that exists only at run time. What is done to it is a call into Python.

    `example` is an object of the same kind, or NOTHING, from which result types can be learned.
    """

    is_certain = False  # Whether the object is sure to be of the example's class.
    stays_apart = False  # Whether a join keeps it as an option, and makes no object of it.
    state: TracedScalar | None = None  # Of a random generator: see `ops.effects.draws`.
    holds_copies = False  # Whether it may hold a copy of one of the graph's arrays or containers.

    def __init__(self, value: Value, example: Any = NOTHING) -> None:
        super().__init__()
        self._value = value
        self.example = example

    @property
    def value(self) -> Value:
        self.check_live()
        return self._value

    def deconstruct(self, deconstructor: Any) -> Any:
        return deconstructor.boxed(self.value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self, *args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        raise self._needed("the items of")


class Choice(Tracer):
    """One of several unlike things, such as None or an array: `options[tag]`.

    Whatever is done to it is done to each option, in a branch on the tag.
    """

    def __init__(self, tag: Value, options: Sequence[Any]) -> None:
        super().__init__()
        self.tag = tag
        self.options = tuple(options)

    def concrete(self, use: str) -> Any:
        self.check_live()
        chosen = self.options[int(concrete(self.tag, use, self))]
        return chosen.concrete(use) if isinstance(chosen, Tracer) else chosen

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self, *args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        items = self._call(tuple, self)
        if isinstance(items, Choice):
            items = items.options[int(concrete(items.tag, "the number of items", self))]
        return iter(tuple(items))


def fresh(
    value: Value, order: Sequence[int] | None = None, *, layout_known: bool = True
) -> TracedArray:
    """A new array that holds `value`, with its axes in memory in `order` (by default C order)."""
    order = range(value.ndim) if order is None else order
    cell = Cell(build.transpose(value, order), layout_known=layout_known or value.ndim < 2)
    return TracedArray.over(cell, order)


def python_int(dim: Dim) -> Any:
    """A dimension as the user's code sees it."""
    return dim if isinstance(dim, int) else TracedScalar(build.dim_value(dim), is_python=True)
