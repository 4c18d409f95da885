"""A large module is compiled as two halves."""

import ctypes

from llvmlite import ir

from numfuse.backends.codegen.llvm import engine
from numfuse.backends.codegen.llvm.builder import I64, define
from numfuse.backends.codegen.llvm.splitting import halves
from numfuse.backends.codegen.llvm.target import host
from numfuse.backends.codegen.runtime.parallel_jobs import linkable_code


def calling(steps, readers=()):
    """Each function calls those before it, and then adds 1 so many times."""
    module, earlier = ir.Module(), []
    variable = ir.GlobalVariable(module, I64, "variable")
    variable.linkage, variable.initializer = "internal", I64(0)
    for name, count in steps.items():
        attributes = ["noinline"] if name.startswith("apart") else []
        builder = define(module, name, I64, [I64], internal=name != "run", attributes=attributes)
        (total,) = builder.arguments
        if name in readers:
            total += builder.read(I64, variable)
        for function in earlier:
            total = builder.index(builder.call(function, [total]))
        for _ in range(count):
            total += 1
        builder.ret(total)
        earlier.append(builder.function)
    return module


def test_halves_share_what_is_inlined_and_call_each_other():
    text = str(calling({"inlined": 10, "apart1": 200, "apart2": 1000, "run": 300}))
    first, second = halves(text)
    assert all('define internal i64 @"inlined"' in half for half in (first, second))
    assert 'define i64 @"apart2"' in first and 'declare i64 @"apart1"' in first
    assert 'define i64 @"apart1"' in second and 'declare i64 @"apart2"' in second
    library = engine.Library(linkable_code(text, host()), ["run"], {})
    run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address("run"))
    assert run(5) == 5 + 10 + 210 + 1220 + 300


def test_a_module_stays_whole_if_a_half_would_be_small():
    assert len(halves(str(calling({"apart": 20, "run": 1000})))) == 1
    assert len(halves(str(calling({"inlined": 1000, "run": 1000})))) == 1


def test_a_module_stays_whole_if_both_halves_would_use_a_variable():
    assert len(halves(str(calling({"apart": 500, "run": 500}, readers=["run"])))) == 2
    assert len(halves(str(calling({"apart": 500, "run": 500}, readers=["apart", "run"])))) == 1
