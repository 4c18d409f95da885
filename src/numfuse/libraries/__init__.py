"""Libraries' functions in terms of primitives. Importing this fills the tables of lowerings."""

import importlib
import pkgutil

from numfuse.frontend.values import lowerings

# NumPy does not count bfloat16 as a float, and many of its functions treat it in some odd way of
# their own. These topics follow that. The others leave bfloat16 to NumPy.
_TAKE_BFLOAT16 = """
    array_api bits choices complex_parts conversions creation cross_products diagonals editing flat
    indexing iterables joining math memory moments norms operators padding products python_ufuncs
    reductions repetition selection shapes sorting taking type_queries ufunc_methods ufuncs
    vector_products
"""

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
    if _module.name.rpartition(".")[2] not in _TAKE_BFLOAT16.split():
        lowerings.WITHOUT_BFLOAT16.add(_module.name)
