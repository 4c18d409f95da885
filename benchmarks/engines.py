"""Each competitor's way to run a workload.

An engine takes a `Workload`, and returns the function to time and a conversion of one argument
to the engine's own array type, which is not timed. It imports its library only when it is used.
"""

import functools
import hashlib
import importlib.util
import inspect
import textwrap
import types
from pathlib import Path

import numpy as np
import optree


def _unchanged(array):
    return array


def converted(convert, arguments):
    return optree.tree_map(lambda x: convert(x) if isinstance(x, np.ndarray) else x, arguments)


def with_namespace(function, namespace):
    """A copy of a function, and of its module's functions, that sees `namespace` as `np`."""
    scope = {**function.__globals__, "np": namespace}

    def rebind(f):
        return types.FunctionType(f.__code__, scope, f.__name__, f.__defaults__, f.__closure__)

    scope |= {name: rebind(f) for name, f in scope.items() if isinstance(f, types.FunctionType)}
    return rebind(function)


def _torch_gradient(work):
    import torch
    import torch._numpy

    function = with_namespace(work.fn, torch._numpy)

    def loss(*tensors):
        return function(*optree.tree_map(torch._numpy.ndarray, tensors)).tensor

    def step(*tensors):
        return torch.func.grad_and_value(loss)(*tensors)[::-1]

    return step, torch.from_numpy


def plain(work):
    """NumPy has no gradients, so eager PyTorch stands in for it there."""
    return _torch_gradient(work) if work.grad else (work.fn, _unchanged)


def with_numfuse(work):
    import numfuse as nf

    return nf.jit(nf.value_and_grad(work.fn) if work.grad else work.fn, strict=True), _unchanged


def _jitted_by_jax(work, **options):
    import jax

    jax.config.update("jax_enable_x64", True)
    if work.has_loops and not work.for_jax:
        raise NotImplementedError("its loops have no port to JAX")
    function = work.for_jax() if work.for_jax else with_namespace(work.fn, jax.numpy)
    return jax.jit(jax.value_and_grad(function) if work.grad else function, **options)


def with_jax(work):
    import jax

    fast = _jitted_by_jax(work)
    array = type(jax.numpy.zeros(1))

    def call(*arguments):
        result = fast(*arguments)
        # The method is much quicker than the function, which matters for a tiny call.
        if type(result) is array:
            return result.block_until_ready()
        return jax.block_until_ready(result)

    return call, jax.numpy.asarray


def compiled_by_iree(text):
    """A StableHLO module's `main`, which runs on all cores."""
    from iree import compiler, runtime

    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu=host",
        "--iree-input-demote-f64-to-f32=false",
        "--iree-llvmcpu-link-embedded=false",  # For the float64 functions of libm.
    ]
    compile = functools.partial(compiler.compile_str, text, input_type="stablehlo")
    try:
        code = compile(extra_args=[*flags, "--iree-opt-level=O3", "--iree-opt-data-tiling"])
    except compiler.CompilerToolError:  # Its fastest settings fail on some programs.
        code = compile(extra_args=flags)
    config = runtime.Config("local-task")
    module = runtime.load_vm_module(runtime.VmModule.copy_buffer(config.vm_instance, code), config)
    return module.main


def on_iree(array):
    from iree import runtime

    return runtime.asdevicearray(
        runtime.get_device("local-task"), array, implicit_host_transfer=True
    )


def with_iree(work):
    """The program that JAX lowers, as IREE is normally used. numfuse has no part in it."""
    import jax

    fast = _jitted_by_jax(work, keep_unused=True)
    load = functools.cache(lambda: compiled_by_iree(fast.lower(*work.args).as_text()))

    def call(*arguments):
        leaves = jax.tree.leaves(arguments)
        return load()(*(on_iree(x) if np.isscalar(x) else x for x in leaves))

    return call, on_iree


def with_torch(work):
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    if work.has_loops:
        raise NotImplementedError("torch.compile would unroll every step")
    if not work.grad:
        return torch.compile(work.fn, fullgraph=True), _unchanged
    step, convert = _torch_gradient(work)
    return torch.compile(make_fx(step)(*converted(convert, work.args)), fullgraph=True), convert


def with_numba(work):
    import numba

    if work.grad:
        raise NotImplementedError("Numba has no gradients")
    for helper in work.fn.__globals__.values():
        if isinstance(helper, types.FunctionType):
            numba.extending.register_jitable(helper)
    return numba.njit(work.fn, parallel=work.kind == "fusion"), _unchanged


def _pythran_type(value):
    return (
        f"{value.dtype}[{','.join(':' * value.ndim)}]" if np.ndim(value) else type(value).__name__
    )


def with_pythran(work):
    """With its SIMD and OpenMP options. Modules take a while to build, so build/ keeps them."""
    import pythran

    if not work.has_loops:
        raise NotImplementedError("it is a peer for loops only")
    scope = inspect.getclosurevars(work.fn).globals.values()
    functions = [*(f for f in scope if isinstance(f, types.FunctionType)), work.fn]
    export = f"#pythran export {work.fn.__name__}({', '.join(map(_pythran_type, work.args))})"
    sources = (textwrap.dedent(inspect.getsource(f)) for f in functions)
    code = "\n".join([export, "import numpy as np", *sources])
    name = "m" + hashlib.sha256((pythran.__version__ + code).encode()).hexdigest()[:16]
    file = Path(__file__).parents[1] / "build" / "pythran" / f"{name}.so"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-O3", "-march=native", "-fopenmp", "-DUSE_XSIMD"]
        options = {"extra_compile_args": flags, "extra_link_args": ["-fopenmp"]}
        config = ["compiler.blas=scipy-openblas"]
        pythran.compile_pythrancode(name, code, output_file=str(file), config=config, **options)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, file))
    return getattr(module, work.fn.__name__), _unchanged


# By the name of the module that each needs.
ENGINES = {
    "numpy": plain,
    "jax": with_jax,
    "iree": with_iree,
    "torch": with_torch,
    "numba": with_numba,
    "pythran": with_pythran,
    "numfuse": with_numfuse,
}
