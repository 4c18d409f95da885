"""Libraries' functions in terms of primitives. Importing this fills the tables of lowerings."""

import importlib
import pkgutil
from collections.abc import Iterable

from numfuse.frontend.values import lowerings

# NumPy does not count bfloat16 as a float, and many of its functions treat it in some odd way of
# their own. These topics follow that. The others leave bfloat16 to NumPy.
_TAKE_BFLOAT16 = """
    array_api bits choices complex_parts conversions creation cross_products diagonals editing flat
    indexing iterables joining math memory moments norms operators padding products python_ufuncs
    reductions repetition selection shapes sorting taking type_queries ufunc_methods ufuncs
    vector_products
"""


def _load(path: Iterable[str], package: str) -> None:
    """The modules of a package that sets `IS_LAZY` wait until a lowering imports them."""
    for found in pkgutil.iter_modules(path, f"{package}."):
        module = importlib.import_module(found.name)
        if found.name.rpartition(".")[2] not in _TAKE_BFLOAT16.split():
            lowerings.WITHOUT_BFLOAT16.add(found.name)
        if found.ispkg and not getattr(module, "IS_LAZY", False):
            _load(module.__path__, found.name)


_load(__path__, __name__)
