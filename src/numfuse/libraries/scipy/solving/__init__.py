"""SciPy's solvers: see `libraries.scipy.solvers`, which imports these modules on demand."""

IS_LAZY = True
