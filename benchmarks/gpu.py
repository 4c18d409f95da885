"""Race numfuse's GPU kernels against JAX, torch.compile and CuPy, with backend="xla" beside them.

    python benchmarks/gpu.py --only softmax,layer_norm --engines jax,numfuse

First, memory-bound kernels are set against a copy on the device, as in bandwidth.py. Then the
fusion workloads of race.py run with larger arrays, which stay on the GPU. Each engine has a process
of its own, and its answers are checked against numfuse's on the CPU. A ratio is the best peer's
time over numfuse's. The exit status is 1 unless every share reaches 80% and every ratio 1.
"""

import argparse
import dataclasses
import functools
import json
import math
import warnings

import bandwidth
import engines
import numpy as np
import optree
from race import BUILDS, agrees, some_of
from timing import in_new_process, measured_apart, print_summary, seconds_per_call
from workloads import seeded

import numfuse as nf
from numfuse.backends.cuda.driver import driver_for

PLATFORM = "cuda"
LEAST_SHARE = 0.8
QUEUED = 20  # So many calls between waits hide the time of a launch.
# For each workload, how many times longer the first axis of each argument becomes.
GROWTH = {
    "softmax": (32,),
    "layer_norm": (32, 32),
    "bias_gelu": (64,),
    "haversine": (32,) * 4,
    "nbody": (8, 8),
    "nearest_centre": (64,),
    "black_scholes": (32,) * 3,
    "column_statistics": (16,),
    "pairwise_distances": (4, 8),
    "convolution": (32,),
    "drawdown": (32,),
}


def transpose(out, x):
    out[...] = x.T


def row_sums(x):
    return x.sum(axis=1)


def enlarged(name, scale):
    work = seeded(BUILDS[name], 0)
    grown = [
        np.resize(array, (max(8, int(len(array) * factor * scale)), *array.shape[1:]))
        for array, factor in zip(work.args, GROWTH[name], strict=False)
    ]
    return dataclasses.replace(work, args=(*grown, *work.args[len(grown) :]))


def wait_for(result):
    """Every engine uses the primary context, but JAX may not yet have queued its work there."""
    for leaf in optree.tree_leaves(result):
        getattr(leaf, "block_until_ready", lambda: None)()
    with (driver := driver_for(0)):
        driver.synchronize_all_streams()


def with_numfuse(work, backend=PLATFORM):
    fast = nf.jit(work.fn, backend=backend, strict=True)
    return fast, functools.partial(nf.device_put, device=backend), np.asarray


def with_xla(work):
    return with_numfuse(work, nf.backends.XLA(PLATFORM))


def with_jax(work):
    import jax

    jax.config.update("jax_enable_x64", True)
    fast = jax.jit(engines.with_namespace(work.fn, jax.numpy))
    return fast, functools.partial(jax.device_put, device=jax.devices(PLATFORM)[0]), np.asarray


def with_torch(work):
    import torch

    torch.compiler.reset()  # All workloads share the wrapper's code, and so its limit of compiles.
    fast = torch.compile(torch.compiler.wrap_numpy(work.fn), fullgraph=True)
    put = functools.partial(torch.as_tensor, device=PLATFORM)
    return fast, put, lambda tensor: tensor.cpu().numpy()


def with_cupy(work):
    import cupy

    return engines.with_namespace(work.fn, cupy), cupy.asarray, cupy.asnumpy


ENGINES = {
    "jax": with_jax,
    "torch": with_torch,
    "cupy": with_cupy,
    "xla": with_xla,
    "numfuse": with_numfuse,
}
PEERS = ("jax", "torch", "cupy")


def seconds_on_the_gpu(call, seconds):
    def batch():
        for _ in range(QUEUED - 1):
            call()
        wait_for(call())

    return seconds_per_call(batch, seconds) / QUEUED


def measure(engine, name, scale, seconds):
    work = enlarged(name, scale)
    function, put, fetch = ENGINES[engine](work)
    call = functools.partial(function, *engines.converted(put, work.args))
    got = [fetch(leaf) for leaf in optree.tree_leaves(call())]
    time = seconds_on_the_gpu(call, seconds)
    is_right = agrees(got, optree.tree_leaves(nf.jit(work.fn)(*work.args)))
    return {"time": time} if is_right else {"error": "wrong answer"}


def measure_engine(engine, names, scale, seconds):
    warnings.simplefilter("ignore")
    results = {}
    for name in names:
        try:
            results[name] = measure(engine, name, scale, seconds)
        except Exception as error:
            results[name] = {"error": f"{type(error).__name__}: {error}"[:160]}
    return results


def measure_bandwidths(scale, seconds):
    """In bytes a second, by kernel. Rows are a whole number of warps long."""
    side = 32 * max(1, int(512 * math.sqrt(scale)))
    arrays = nf.device_put(
        [*np.random.default_rng(0).random((3, side, side), np.float32)], PLATFORM
    )
    (target, source, _), driver = (array.memory for array in arrays), arrays[0].memory.driver

    def copy():
        with driver:
            driver.copy(target.address, source.address, source.size)

    results = {"copy": 2 * source.size / seconds_on_the_gpu(copy, seconds)}
    for kernel in [*bandwidth.KERNELS, transpose, row_sums]:
        used = arrays[: kernel.__code__.co_argcount]
        call = functools.partial(nf.jit(kernel, backend=PLATFORM, strict=True), *used)
        results[kernel.__name__] = len(used) * source.size / seconds_on_the_gpu(call, seconds)
    return results


def report_bandwidths(settings):
    speeds = measured_apart(__file__, "--child", "bandwidth", *settings)
    shares = {name: speed / speeds["copy"] for name, speed in speeds.items()}
    for name, speed in speeds.items():
        print(f"{name:24}{speed / 1e9:9.1f} GB/s{shares[name]:7.0%}", flush=True)
    del shares["copy"]
    print_summary("share of the copy's bandwidth", list(shares.values()))
    return min(shares.values()) >= LEAST_SHARE


def report_race(chosen, names, settings):
    table = {}
    for engine in chosen:
        results = in_new_process(__file__, "--child", engine, "--only", ",".join(names), *settings)
        table[engine] = dict.fromkeys(names, results) if "error" in results else results
    print(f"\n{'ms per call':24}", *(f"{engine:>10}" for engine in chosen), "  ratio")
    ratios = []
    for name in names:
        times = {engine: table[engine][name].get("time") for engine in chosen}
        best = min(filter(None, map(times.get, PEERS)), default=0)
        ratios.append(best / times["numfuse"] if times.get("numfuse") else 0)
        cells = (f"{time * 1e3:10.4g}" if time else f"{'-':>10}" for time in times.values())
        print(f"{name:24}", *cells, f"{ratios[-1]:7.2f}")
        for engine in chosen:
            if error := table[engine][name].get("error"):
                print(f"    {engine}:", *error.split())
    if all(ratios):
        print_summary("the best peer's time over numfuse's", ratios)
    return min(ratios) >= 1


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", **some_of(GROWTH))
    parser.add_argument("--engines", **some_of(ENGINES))
    parser.add_argument("--scale", type=float, default=1, help="of the arrays (default: 1)")
    parser.add_argument("--seconds", type=float, default=1, help="for each timing (default: 1)")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child == "bandwidth":
        print(json.dumps(measure_bandwidths(options.scale, options.seconds)))
    elif options.child:
        arguments = options.child, options.only, options.scale, options.seconds
        print(json.dumps(measure_engine(*arguments)))
    else:
        try:
            nf.device_put(np.zeros(1), PLATFORM)
        except (ImportError, RuntimeError) as error:
            parser.exit(2, f"{error}\n")
        settings = "--scale", options.scale, "--seconds", options.seconds
        verdicts = report_bandwidths(settings), report_race(options.engines, options.only, settings)
        return int(not all(verdicts))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
