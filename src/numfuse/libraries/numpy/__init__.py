"""NumPy's functions in terms of primitives, a file per topic. Importing it fills the table."""

import importlib
import pkgutil

from numfuse.frontend.values import lowerings

# NumPy does not count bfloat16 as a float, and many of its functions treat it in some odd way of
# their own. These topics follow that. The others leave bfloat16 to NumPy.
_TAKE_BFLOAT16 = """
    array_api bits choices complex_parts conversions creation cross_products diagonals editing
    indexing joining memory moments norms operators padding products python_math python_ufuncs
    reductions repetition selection shapes sorting taking type_queries ufunc_methods ufuncs
    vector_products
"""

for _module in pkgutil.iter_modules(__path__):
    _name = importlib.import_module(f"{__name__}.{_module.name}").__name__
    if _module.name not in _TAKE_BFLOAT16.split():
        lowerings.WITHOUT_BFLOAT16.add(_name)
