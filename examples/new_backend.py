"""A back end for any device that JAX can see, written as another package would write one.

python examples/new_backend.py
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import backend as clients

import numfuse as nf


class FirstDevice(nf.backends.StableHLO):
    def load(self, text: str) -> Callable[[Sequence[np.ndarray]], Sequence[Any]]:
        client = clients.get_backend()
        device = client.devices()[0]
        program = client.compile_and_load(text, [device], clients.get_compile_options(1, 1))

        def run(arguments: Sequence[np.ndarray]) -> Sequence[Any]:
            with jax.enable_x64(True):  # Otherwise JAX narrows float64.
                return program.execute(jax.device_put(list(arguments), device))

        return run


def halve_until_small(x: np.ndarray) -> np.ndarray:
    while x.max() > 1:
        x /= 2
    return x[x > 0.3]


if __name__ == "__main__":
    print(nf.jit(halve_until_small, backend=FirstDevice())(np.arange(6.0)))
