"""Everything compiles for every target, and needs no symbol from a library."""

import re

import numpy as np
import pytest
from backends.codegen.maths.harness import define_loop, ufunc
from llvmlite import ir

from numfuse.backends.codegen.llvm import engine, maths
from numfuse.backends.codegen.llvm.target import LEVELS, Target, host

TARGETS = {**LEVELS, "nvptx": Target("nvptx64-nvidia-cuda", "sm_80", "", 0)}

NAMES = {
    "i8": "floor_divide power gcd reciprocal right_shift bitwise_count",
    "f2": "add maximum rint nextafter",
    "f4": "remainder minimum rint exp log tanh sin power erf erfcx",
    "f8": "floor_divide maximum ceil multiply_add expm1 log1p tan arcsin power erfc gammaln",
    "c16": "divide sqrt",
}
CASTS = [("f8", "f2"), ("f2", "f8"), ("i8", "f2"), ("f2", "u8"), ("f4", "i1"), ("i8", "f8")]


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_compiles_without_library_calls(target):
    module = ir.Module()
    for code, names in NAMES.items():
        dtype = np.dtype(code)
        for name in names.split():
            arity = 3 if name == "multiply_add" else getattr(np, name, np.exp).nin
            result = np.dtype("u1") if name == "bitwise_count" else dtype
            emit, lanes = ufunc(target, name, dtype), target.lanes(dtype.itemsize)
            define_loop(module, f"{name}_{code}", emit, [dtype] * arity, result, lanes)
    for number, pair in enumerate(CASTS):
        source, result = map(np.dtype, pair)

        def convert(builder, operands, source=source, result=result):
            return maths.cast(builder, target, operands[0], source, result)

        define_loop(module, f"cast{number}", convert, [source], result, target.lanes(4))
    text = engine.assembly(engine.optimise(str(module), target), target)
    callees = re.findall(r"^\s+(?:callq?|bl|call\.uni(?: \(\w+\),)?)\s+([\w.$*%]+)", text, re.M)
    defined = re.findall(r"^(?:\.func .*\) )?([\w.$]+)[:(]", text, re.M)
    assert callees
    assert set(callees) <= set(defined)


def test_a_repeated_function_is_computed_once():
    module, dtype = ir.Module(), np.dtype("f4")

    def twice(builder, operands):
        first, second = (ufunc(host(), "tanh", dtype)(builder, operands) for _ in range(2))
        return builder.fadd(first, second)

    define_loop(module, "twice", twice, [dtype], dtype, 8)
    assert str(module).count("define internal") == 1
    assert str(engine.optimise(str(module), host())).count("fdiv") == 1


def test_a_missing_loop_is_refused():
    with pytest.raises(NotImplementedError, match="exp is not defined for int32"):
        maths.apply(ir.IRBuilder(), host(), "exp", np.dtype("i4"), [])


def test_an_invalid_module_does_not_outlive_its_context():
    with pytest.raises(RuntimeError, match="intrinsics cannot be defined") as caught:
        engine.object_code("define void @llvm.own() { ret void }", host())
    assert caught.traceback[-1].locals["self"].closed
