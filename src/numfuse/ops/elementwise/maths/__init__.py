"""Decompositions: elementwise functions as formulas over a few instructions, for every back end.

A formula takes and returns `Number`s, and running it emits code. Each back end supplies a subclass
of `Number`: an LLVM scalar or vector for the CPU, C and CUDA, and a tensor for StableHLO.

    def arctanh(x):
        a = abs(x)
        return copysign(0.5 * log1p(2 * a / (1 - a)), x)

`log1p` and `copysign` are formulas too, each marked `@native` with an instruction that replaces it
where the back end has one. StableHLO has `log_plus_one` but no `copysign`, so there `arctanh`
becomes that operation and a select on the sign bit. LLVM is the other way round, so there it
becomes a polynomial and `llvm.copysign`.

A compiler of StableHLO may regroup constants, and a program that is imported again cannot be
differentiated through its bits. So the formulas that round by adding a large constant, or that
build a float from its fields, give way wherever a back end has a function that can do the work.
"""
