"""Print how numfuse, XLA and Inductor fuse one function, as docs/fusions.md shows them.

python benchmarks/fusions.py
"""

import re

import jax
import numpy as np
import torch
from torch._inductor.utils import run_and_get_code

import numfuse as nf


def attend(scores, scale):
    xp = torch if isinstance(scores, torch.Tensor) else scores.__array_namespace__()
    scaled = scores * scale
    weights = xp.exp(scaled - xp.amax(scaled, axis=1, keepdims=True))
    return weights / xp.sum(weights, axis=1, keepdims=True)


def main():
    arguments = np.ones((512, 1024), np.float32), np.ones(1024, np.float32)
    lowered = nf.jit(attend).lower(*arguments)
    print(lowered.as_text("loops"))
    print(f"numfuse's temporaries: {lowered.cost_analysis().temp_bytes} bytes\n")

    compiled = jax.jit(attend).lower(*arguments).compile()
    entry = compiled.as_text().partition("ENTRY")[2]
    print(*re.findall(r"%\S+ = \S+ fusion\([^)]*\)", entry), sep="\n")
    print(f"XLA's temporaries: {compiled.memory_analysis().temp_size_in_bytes} bytes\n")

    _, (code,) = run_and_get_code(torch.compile(attend), *map(torch.from_numpy, arguments))
    shown = ("for(", "empty_strided_cpu(", ".store(", "cpp_fused")
    print(*(line for line in code.splitlines() if any(part in line for part in shown)), sep="\n")


if __name__ == "__main__":
    main()
