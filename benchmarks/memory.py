"""The peak temporary memory of a transformer's training step, against XLA's.

    python benchmarks/memory.py

A step is the loss, its gradient and a descent step. XLA's figure is from its `memory_analysis`.
numfuse's is its arena. Neither counts what a matrix product packs. Exits with 1 if ours is larger.
"""

import jax
from engines import with_namespace
from workloads import deep_transformer

import numfuse as nf
from numfuse.backends.cpu.backend import CPU

SIZES = [(1, 256, 256), (4, 256, 256), (6, 512, 384), (12, 128, 768), (4, 1024, 512)]


class Measuring(CPU):
    def compile(self, graph):
        self.executable = super().compile(graph)
        return self.executable


def training_step(value_and_grad, tree_map):
    def step(blocks, x):
        loss, gradient = value_and_grad(blocks, x)
        return loss, tree_map(lambda weight, slope: weight - 0.01 * slope, blocks, gradient)

    return step


def main():
    print(f"{'blocks, tokens, width':24}{'XLA, MB':>9}{'numfuse, MB':>13}  ratio")
    ratios = []
    for size in SIZES:
        work, backend = deep_transformer(*size), Measuring()
        step = training_step(jax.value_and_grad(with_namespace(work.fn, jax.numpy)), jax.tree.map)
        peer = jax.jit(step).lower(*work.args).compile().memory_analysis().temp_size_in_bytes
        step = training_step(nf.value_and_grad(work.fn), nf.tree.map)
        nf.jit(step, strict=True, backend=backend).lower(*work.args).compile()
        ours = backend.executable.temp_bytes
        ratios.append(ours / peer)
        print(f"{size!s:24}{peer / 1e6:9.1f}{ours / 1e6:13.1f}{ratios[-1]:7.2f}", flush=True)
    return int(max(ratios) > 1)


if __name__ == "__main__":
    raise SystemExit(main())
