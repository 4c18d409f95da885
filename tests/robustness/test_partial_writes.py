"""A call stores only to the elements that NumPy would write, since a thread may own the others."""

import runpy
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import numfuse as nf

SCRIPT = Path(__file__).with_name("partial_writes.py")
PROGRAMS = runpy.run_path(str(SCRIPT))["PROGRAMS"]


@pytest.mark.skipif(sys.platform != "linux", reason="this calls mprotect")
@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_no_store_reaches_a_read_only_page(quick):
    names = [name for name, (*_, is_quick, _) in PROGRAMS.items() if is_quick == quick]
    command = [sys.executable, "-X", "faulthandler", SCRIPT, *names]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, f"{done.stdout.split()[-1:]}\n{done.stderr}"


def test_threads_that_write_through_disjoint_masks_lose_nothing():
    @nf.jit(strict=True)
    def bump(a, labels, label):
        a[labels == label] += 1

    def work(label):
        for _ in range(100):
            bump(a, labels, label)

    a, labels = np.zeros((20_000, 3)), np.arange(20_000) % 2
    threads = [threading.Thread(target=work, args=(label,)) for label in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(a, 100)


def loops(function, *args):
    return nf.jit(function, strict=True).lower(*args).as_text("loops")


def test_a_masked_write_is_one_pass_in_place():
    def clip(a):
        a[1:][a[1:] < 0] = 0
        a[1:][a[1:] > 9] *= 2

    text = loops(clip, np.zeros(1000))
    assert text.count("for ") == 1 and "m1" not in text and "kept" in text


def test_an_edited_row_costs_only_that_row():
    def edit(a):
        row = a[5].copy()
        row[2] = row.sum()
        a[5] = row

    assert loops(edit, np.zeros((1000, 10))).count("[10000]") == 1


def test_an_array_of_the_function_s_own_is_stored_to_plainly():
    def positive(x):
        y = np.zeros_like(x)
        for i in range(len(x)):
            if x[i] > 0:
                y[i] = x[i]
        return y

    assert "kept" not in loops(positive, np.zeros(1000))
