"""Code loads wherever the address space has room for it."""

import subprocess
import sys

SCRIPT = """
import mmap
import numpy as np, numfuse as nf

kept = []
for turn in range(4):
    # One free page on one side of a huge array, and all other room on the other side.
    hole = mmap.mmap(-1, 4096)
    kept += [mmap.mmap(-1, 4096), mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE, mmap.PROT_READ)]
    kept += [mmap.mmap(-1, 4096) for _ in range(1100)]
    hole.close()
    kept.append(nf.jit(lambda x, k: x * (k + 0.3), static_argnames="k"))
    assert kept[-1](np.ones(9), turn)[0] == turn + 0.3
"""


def test_code_and_its_constants_are_not_parted_by_a_huge_array():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
