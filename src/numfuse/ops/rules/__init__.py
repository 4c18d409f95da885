"""How each primitive is differentiated, transposed and batched. `tables` has the contracts.

The rules are written with `ops.build`, which imports the primitives, so they are not methods.
"""

from numfuse.ops.rules import (
    collectives,
    elementwise,
    factorisations,
    fourier,
    indexing,
    partition,
    reductions,
    routines,
    views,
)

__all__ = [
    "collectives",
    "elementwise",
    "factorisations",
    "fourier",
    "indexing",
    "partition",
    "reductions",
    "routines",
    "views",
]
