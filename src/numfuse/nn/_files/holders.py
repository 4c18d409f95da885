"""How the holders of numbers that are not trees are taken apart, and made again.

Each function returns None for what is not of its kind. A CSR matrix at `graph`, for one, has the
parts `graph.csr.data`, `graph.csr.indices`, `graph.csr.indptr` and `graph.shape`.
"""

from __future__ import annotations

import array
import collections
import copy
import random
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numfuse.frontend.origins import is_users
from numfuse.frontend.values import structures
from numfuse.nn._files.arrays import Unstorable, as_json, is_instance, resizable


class Parts(NamedTuple):
    """`join` takes the loaded parts in order. A part under None has the holder's own name."""

    named: dict[Any, Any]
    join: Callable[..., Any]
    extends_array: bool = False  # Whether it is an array, of which version 1 stored only the data.


def _tuples(value: Any) -> Any:
    """Undo what JSON does to tuples."""
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _masked(item: Any) -> Parts | None:
    if type(item) is not np.ma.MaskedArray:
        return None

    def join(data: Any, mask: Any, fill: Any) -> Any:
        made = np.ma.MaskedArray(data, np.array(mask), hard_mask=item.hardmask)
        made._fill_value = np.asarray(fill)  # type: ignore[attr-defined]  # The default may not fit the dtype.
        return made

    # A view, since asking for the fill value sets it. Its dtype depends on whether it was given.
    fill = np.asarray(item.view().fill_value)
    if fill.dtype.kind in "iuf":
        fill = fill.astype({"i": np.int64, "u": np.uint64, "f": np.float64}[fill.dtype.kind])
    elif fill.dtype.kind == "c":
        fill = fill.astype(item.dtype)
    mask = np.ma.getmaskarray(item) if item.dtype.names else np.broadcast_to(item.mask, item.shape)
    return Parts({None: item.data, "mask": mask, "fill_value": fill}, join, True)


def _numpy(item: Any) -> Parts | None:
    """Records, dates and subclasses."""
    if not isinstance(item, np.ndarray | np.generic):
        return None
    plain: Any = np.asarray(item)

    def finish(made: Any) -> Any:
        return made[()] if isinstance(item, np.generic) else made.view(type(item))

    def join_records(*columns: Any) -> Any:
        made = np.zeros(plain.shape, plain.dtype)
        for name, column in zip(plain.dtype.names or (), columns, strict=True):
            made[name] = column
            if made[name].dtype.kind in "SU" and np.any(made[name].astype(object) != column):
                raise ValueError(f"its text is too long for {made[name].dtype}")
        return finish(made)

    def join_subclass(data: Any, attributes: dict[str, Any]) -> Any:
        made = finish(data)
        for name, value in attributes.items():
            structures.set_attribute(made, name, value)
        return made

    if isinstance(item, np.ndarray) and type(item) not in (np.ndarray, np.memmap, np.recarray):
        if any(vars(base).get("__slots__") for base in type(item).__mro__):
            raise Unstorable(f"a {type(item).__name__}")
        return Parts({None: plain, "__dict__": getattr(item, "__dict__", {})}, join_subclass, True)
    if plain.dtype.names is not None:
        return Parts({name: _column(plain[name]) for name in plain.dtype.names}, join_records)
    if plain.dtype.kind in "mM":
        native = plain.astype(plain.dtype.newbyteorder("="), copy=False)
        ticks = {native.dtype.name: native.view(np.int64)}
        return Parts(ticks, lambda ticks: finish(ticks.view(native.dtype)))
    return None


def _column(values: Any) -> Any:
    """Text is stored too where it belongs to rows of numbers."""
    if values.dtype.kind not in "OUST":
        return values
    is_bytes = values.dtype.kind == "S"
    stored = as_json((np.char.decode(values, "latin-1") if is_bytes else values).ravel().tolist())

    def restore(text: Any) -> Any:
        items = [x.encode("latin-1") if is_bytes else x for x in stored.restore(text)]
        return np.fromiter(items, object, len(items)).reshape(values.shape)

    if any(isinstance(x, tuple | dict) for x in values.flat):  # JSON would change them.
        raise Unstorable("a column of containers")
    return stored._replace(restore=restore)


def _sparse(item: Any) -> Parts | None:
    if not is_instance(item, "scipy.sparse", "sparray", "spmatrix"):
        return None
    own = item.tocoo() if item.format in ("lil", "dok") else item
    if own.format == "coo":
        indexes = {f"coords.{axis}": index for axis, index in enumerate(own.coords)}
    else:
        names = ["offsets"] if own.format == "dia" else ["indices", "indptr"]
        indexes = {name: getattr(own, name) for name in names}

    def join(shape: Any, data: Any, *found: Any) -> Any:
        if (sizes := tuple(shape.tolist())) != item.shape or data.dtype != item.dtype:
            raise ValueError(f"it is {data.dtype}{sizes}, not {item.dtype}{item.shape}")
        made = type(own)((data, found) if own.format == "coo" else (data, *found), shape=sizes)
        if hasattr(made, "check_format"):  # SciPy's kernels trust the indexes.
            made.check_format()
        return made.asformat(item.format)

    arrays = {"data": own.data, **indexes}
    named = {f"{own.format}.{name}": resizable(part) for name, part in arrays.items()}
    return Parts({"shape": np.array(item.shape, np.int64), **named}, join)


def _pandas(item: Any) -> Parts | None:
    if not is_instance(item, "pandas", "Series", "DataFrame", "Index"):
        return None
    pandas, cls = sys.modules["pandas"], type(item)

    def values(column: Any) -> Any:
        if not isinstance(column.dtype, np.dtype | pandas.StringDtype):
            raise Unstorable(f"a {cls.__name__} of {column.dtype}")
        return _column(column.to_numpy()[...])  # A view, since columns are not tied.

    def with_attributes(made: Any, attributes: dict[Any, Any]) -> Any:
        made.attrs = attributes
        return made

    def join_index(labels: Any) -> Any:
        made = pandas.Index(labels, dtype=item.dtype, name=item.name)
        return item if made.equals(item) else made  # That keeps a range or a frequency.

    def join_series(data: Any, index: Any, attributes: dict[Any, Any]) -> Any:
        return with_attributes(cls(data, index, item.dtype, item.name, False), attributes)

    def join_frame(index: Any, attributes: dict[Any, Any], *columns: Any) -> Any:
        pairs = enumerate(zip(columns, item.dtypes, strict=True))
        made = cls({at: pandas.Series(x, dtype=dtype, copy=False) for at, (x, dtype) in pairs})
        made = made if columns else cls(index=range(len(index)))
        made.index, made.columns = index, item.columns
        return with_attributes(made, attributes)

    if cls is pandas.MultiIndex:
        levels = {at: item.get_level_values(at) for at in range(item.nlevels)}
        return Parts(levels, lambda *found: cls.from_arrays(found, names=item.names))
    if isinstance(item, pandas.Index):
        return Parts({None: values(item)}, join_index)
    shared = {"index": item.index, "attrs": item.attrs}
    if cls is pandas.Series:
        return Parts({None: values(item), **shared}, join_series)
    named = {f"columns.{label}": values(column) for label, column in item.items()}
    if cls is not pandas.DataFrame or len(named) != len(item.columns):
        raise Unstorable(f"a {cls.__name__} that is of a subclass, or repeats a column's name")
    return Parts({**shared, **named}, join_frame)


def _random(item: Any) -> Parts | None:
    """The state has the name of its algorithm, so it cannot be loaded into another."""

    def join_bits(state: Any, seeds: Any) -> Any:
        made = (
            type(item)(seeds) if isinstance(seeds, np.random.SeedSequence) else copy.deepcopy(item)
        )
        made.state = state
        return made

    def join_legacy(state: Any) -> Any:
        made = copy.deepcopy(item)
        made.set_state(state)
        return made

    def join_python(state: Any) -> Any:
        made = random.Random()
        made.setstate(_tuples(state))
        return made

    if type(item) is np.random.Generator:
        return Parts({None: item.bit_generator}, np.random.Generator)
    if isinstance(item, np.random.BitGenerator):
        # `spawn` draws on the seeds, and not on the state.
        named = {type(item).__name__: as_json(item.state), "seeds": item.seed_seq}
        return Parts(named, join_bits)
    if type(item) is np.random.SeedSequence:
        return Parts({None: as_json(item.state)}, lambda state: np.random.SeedSequence(**state))
    if type(item) is np.random.RandomState:
        state = item.get_state(legacy=False)
        return Parts({state["bit_generator"]: as_json(state)}, join_legacy)
    if type(item) is random.Random:
        return Parts({"MT19937": as_json(item.getstate())}, join_python)
    return None


def _is_key(item: Any) -> bool:
    if type(item) is tuple:
        return all(map(_is_key, item))
    return item is None or type(item) in (str, bool, int, float) or isinstance(item, np.number)


def _standard(item: Any) -> Parts | None:
    cls = type(item)
    if cls in (set, frozenset) and all(map(_is_key, item)):
        members = as_json(sorted(item, key=repr))
        return Parts({None: members}, lambda found: cls(map(_tuples, found)))
    if cls in (range, slice):
        return Parts({"start": item.start, "stop": item.stop, "step": item.step}, cls)
    if cls in (bytes, bytearray):
        return Parts({None: resizable(np.frombuffer(item, np.uint8))}, lambda x: cls(x.data))
    if cls is array.array and item.typecode not in "uw":
        named = {item.typecode: resizable(np.asarray(item))}
        return Parts(named, lambda found: cls(item.typecode, found.tobytes()))
    if cls is types.MappingProxyType:
        return Parts({None: dict(item)}, cls)
    return None


_COLLECTIONS = (collections.UserDict, collections.UserList, collections.ChainMap)


def _attributes(item: Any) -> Parts | None:
    """An object that is no tree, though its attributes are all that it has."""
    cls = type(item)
    bases = [
        base
        for base in cls.__mro__[:-1]
        if base.__module__ not in ("collections.abc", "abc", "typing")
    ]
    if not bases or not all(is_users(base) or base in _COLLECTIONS for base in bases):
        return None
    if structures.is_container(item):
        raise Unstorable(f"a {cls.__name__}, which holds more than its attributes")
    members = (
        name
        for base in bases
        for name, x in vars(base).items()
        if isinstance(x, types.MemberDescriptorType)
    )
    own = getattr(item, "__dict__", {}) | {n: getattr(item, n) for n in members if hasattr(item, n)}
    if hasattr(cls, "__del__"):  # A second object would release what the first still uses.
        raise Unstorable(f"a {cls.__name__}, which has `__del__` and so cannot be copied")

    def join(*values: Any) -> Any:
        made = object.__new__(cls)
        for name, value in zip(own, values, strict=True):
            object.__setattr__(made, name, value)
        return made

    return Parts(own, join)


def taken_apart(item: Any) -> Parts | None:
    kinds = (_masked, _numpy, _sparse, _pandas, _random, _standard, _attributes)
    return next((parts for kind in kinds if (parts := kind(item)) is not None), None)
