"""How the CPU does each `Routine`: mostly by calling NumPy's or SciPy's native code.

An emitter takes the `Function`, the operation, and a `BufferView` for each operand and result.
"""

from __future__ import annotations

from collections.abc import Callable

from numfuse.backends.codegen.routines import (
    decompositions,
    drivers,
    extremes,
    fourier,
    masks,
    partition,
    sorting,
    sparse,
    systems,
)
from numfuse.ops.factorisations import (
    LU,
    QR,
    SVD,
    Cholesky,
    Eig,
    Eigh,
    LeastSquares,
    TriangularSolve,
)
from numfuse.ops.factorisations.drivers import BandedSolve, PartialEigh, Schur
from numfuse.ops.fourier import Fourier
from numfuse.ops.indexing import Nonzero
from numfuse.ops.reductions import ArgSort, Extremes, PackBits, Partition, Sort
from numfuse.ops.routines import Routine
from numfuse.ops.sparse import SparseProduct

EMITTERS: dict[type[Routine], Callable[..., None]] = {
    Sort: sorting.sort,
    ArgSort: sorting.argsort,
    Partition: partition.partition,
    Extremes: extremes.extremes,
    Nonzero: masks.nonzero,
    PackBits: masks.pack_bits,
    Fourier: fourier.fourier,
    LU: systems.lu,
    Cholesky: systems.cholesky,
    TriangularSolve: systems.triangular_solve,
    QR: decompositions.qr,
    Eigh: decompositions.eigh,
    Eig: decompositions.eig,
    SVD: decompositions.svd,
    LeastSquares: decompositions.least_squares,
    BandedSolve: drivers.banded_solve,
    PartialEigh: drivers.partial_eigh,
    Schur: drivers.schur,
    SparseProduct: sparse.product,
}
