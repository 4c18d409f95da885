"""A GPU for tests: NUMFUSE_TEST_BACKEND=simulated_gpu:Simulated.

The back end and NVIDIA's Python bindings run unchanged. Under them, `driver.py` stands in for the
driver's and cuBLAS's shared libraries, and `grid.c` runs on this processor the LLVM IR that each
PTX module was generated from.
"""

import functools
import os
import subprocess

from cuda import pathfinder

from numfuse.backends import CUDA
from simulated_gpu.driver import device

ARCHITECTURES = ("sm_80", "sm_90")


@functools.lru_cache(maxsize=256)
def assemble(ptx, architecture):
    """What NVIDIA's assembler says of the resources that each kernel needs."""
    ptxas = pathfinder.find_nvidia_binary_utility("ptxas") or "ptxas"
    command = [ptxas, "--verbose", f"--gpu-name={architecture}", "-o", os.devnull, "-"]
    done = subprocess.run(command, input=ptx, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


class Simulated(CUDA):
    def __init__(self, device_number=0, fast_math=False):
        super().__init__(device_number, fast_math)
        device()

    def _ptx(self, module):
        ptx = super()._ptx(module)
        device().sources[ptx] = module.llvm()
        return ptx


class Assembled(Simulated):
    """Also has ptxas assemble every kernel."""

    def _ptx(self, module):
        ptx = super()._ptx(module)
        for architecture in ARCHITECTURES if module.names else ():
            assemble(ptx, architecture)
        return ptx
