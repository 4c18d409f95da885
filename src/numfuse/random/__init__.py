"""Random numbers that are a pure function of a key, with the signatures of `jax.random`.

Each element comes from its own position alone, so drawing fuses into the kernel that uses it.
"""

from numfuse.random._continuous import (
    cauchy,
    exponential,
    gumbel,
    laplace,
    logistic,
    multivariate_normal,
    normal,
    truncated_normal,
    uniform,
)
from numfuse.random._discrete import (
    bernoulli,
    categorical,
    choice,
    permutation,
    rademacher,
    randint,
)
from numfuse.random._keys import bits, fold_in, key, split
from numfuse.random._rejection import beta, dirichlet, gamma, poisson

__all__ = [
    "bernoulli",
    "beta",
    "bits",
    "categorical",
    "cauchy",
    "choice",
    "dirichlet",
    "exponential",
    "fold_in",
    "gamma",
    "gumbel",
    "key",
    "laplace",
    "logistic",
    "multivariate_normal",
    "normal",
    "permutation",
    "poisson",
    "rademacher",
    "randint",
    "split",
    "truncated_normal",
    "uniform",
]
