"""Emits `Draw` operations: see `ops.effects.draws` for what each sampler means.

A draw works on the stream's own memory, so nothing is copied in or written back. Most call the C
function that NumPy calls. The common ones are emitted in line for the stream's usual bit generator,
and fall back on that function for any other. For `rng.standard_normal()` that is

    if the bit generator is a PCG64:
        step a copy of its state, and look the word up in the ziggurat
        if the point is inside its layer: store the state, and that is the number
    otherwise: random_standard_normal(stream)
"""
