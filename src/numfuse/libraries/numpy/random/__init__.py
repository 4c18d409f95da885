"""`np.random`: the methods of `Generator` and `RandomState`, on the streams' own state.

The module's functions are methods of one global `RandomState`. Each lowering makes NumPy's checks,
then NumPy's draws in NumPy's order, so the numbers are the same bit for bit. `rng.normal(m, s, 3)`
is a check that `s` is not negative, a loop of three `Draw`s, and `m + s * z` on what they give.
That last step is ordinary arithmetic, so it fuses with its readers and has a gradient.
"""
