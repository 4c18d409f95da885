"""With `NUMFUSE_DUMP` set to a directory, writes the graph there after every pass."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable
from typing import TypeAlias

from numfuse.ir.graph import Graph
from numfuse.ir.printer import to_text

# It is told a pass's name and its result, and gives that result back.
Observer: TypeAlias = Callable[[str, Graph], Graph]
_compiles = itertools.count(1)


def directory() -> str:
    """Empty if nothing is to be written."""
    return os.path.expanduser(os.environ.get("NUMFUSE_DUMP", ""))


def unobserved(name: str, graph: Graph) -> Graph:
    return graph


def observer(function: str) -> Observer:
    """For one compile. Its files sort together, in the order of the passes."""
    if not (root := directory()):
        return unobserved
    plain = re.sub(r"\W", "", function)[:100]
    stem, passes = f"{plain}-{os.getpid()}-{next(_compiles)}", itertools.count()
    os.makedirs(root, exist_ok=True)

    def write(name: str, graph: Graph) -> Graph:
        path = os.path.join(root, f"{stem}-{next(passes):02}-{name}.txt")
        with open(path, "w", encoding="utf-8") as file:
            file.write(to_text(graph))
        return graph

    return write
