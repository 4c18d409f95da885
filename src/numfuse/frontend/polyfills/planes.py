"""For arrays of records and of dates: see `values.planes`."""

from typing import Any

import numpy as np


def to_array(items: Any, dtype: Any) -> Any:
    """`np.array` of a list that changes at run time, with one element for each item."""
    made = np.empty(len(items), dtype)
    for index in range(len(items)):
        made[index] = items[index]
    return made
