"""All the state that can be reached from some objects, as lines that two runs must share."""

import collections
import io
import random
import types

import numpy as np

_ATOMS = (bool, int, float, complex, str, bytes, range, type(None), np.generic)
_SEQUENCES = (list, tuple, collections.deque)


def snapshot(roots):
    """A mutable object is described where it is first met. Later paths to it say so."""
    lines, paths, arrays = [], {}, []

    def visit(item, path):
        if isinstance(item, _ATOMS):
            lines.append(f"{path} is {type(item).__name__} {_text(item)}")
        elif id(item) in paths:
            lines.append(f"{path} is {paths[id(item)][0]}")
        else:
            if not isinstance(item, tuple):
                paths[id(item)] = path, item
            lines.append(f"{path} is a {type(item).__name__}")
            if isinstance(item, np.ndarray):
                shared = [name for name, other in arrays if np.shares_memory(item, other)]
                lines.append(f"{path} holds {item.dtype} {_text(item)} and overlaps {shared}")
                arrays.append((path, item))
            for step, part in _parts(item):
                visit(part, path + step)

    for name, root in roots.items():
        visit(root, name)
    return lines


def _text(item):
    if isinstance(item, np.ndarray | np.generic):
        item = (item + 0 if item.dtype.kind == "f" else item).tolist()  # Sums may lose a -0.0.
    return repr(item + 0 if isinstance(item, float) else item)


def _parts(item):
    if isinstance(item, np.ndarray):
        return [(".shape", item.shape), (".flags.writeable", item.flags.writeable)]
    if isinstance(item, (*_SEQUENCES, set)):
        return [(f"[{at}]", part) for at, part in enumerate(item)]
    if isinstance(item, dict):
        return [(f"[{key!r}]", part) for key, part in item.items()]
    if isinstance(item, BaseException):
        # Compiled code words its own messages, but keeps the program's.
        told = item.args if type(item).__module__ != "builtins" else ()
        return [(".args", told), (".__cause__", item.__cause__), (".__context__", item.__context__)]
    if isinstance(item, types.FunctionType):
        return [(".__qualname__", item.__qualname__), (".__defaults__", item.__defaults__)]
    if isinstance(item, types.GeneratorType):
        return [(".is_finished", item.gi_frame is None)]
    if isinstance(item, io.StringIO):
        return [(".getvalue()", item.getvalue())]
    if isinstance(item, random.Random):
        return [(".getstate()", hash(item.getstate()[1]))]
    if isinstance(item, np.random.Generator):
        return [(".state", repr(item.bit_generator.state))]
    return [(f".{name}", part) for name, part in getattr(item, "__dict__", {}).items()]
