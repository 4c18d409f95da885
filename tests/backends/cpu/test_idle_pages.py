"""The thread that gives idle pages back is safe with forks, other threads and the exit."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

START = """
import os, threading, time
from pathlib import Path
import numpy as np
import numfuse as nf

def status(field):
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0])

def running_sums(x):
    return np.cumsum(np.cumsum(np.outer(x, x), 0)[::-1], 1).max()

x, fast = np.ones(2100), nf.jit(running_sums, strict=True)

def works():
    return all(fast(x) == 2100**2 for _ in range(2))

def forked(check):
    if not (child := os.fork()):
        os._exit(not check())
    return os.waitpid(child, 0)[1] == 0
"""

FORKS = """
counts = []  # Of threads, at the point where Python 3.12 looks.
os.register_at_fork(after_in_parent=lambda: counts.append(status("Threads")))
assert works() and status("Threads") == 2
assert forked(lambda: works() and status("Threads") == 2 and forked(works))
assert works() and status("Threads") == 2
assert forked(lambda: True) and counts == [1, 1]
assert works()  # The thread is there at the exit.
"""

BUSY = """
def goes_back():
    before = status("VmRSS")
    return works() and any(time.sleep(0.1) or status("VmRSS") - before < 40_000 for _ in range(99))

def call():
    while not done:
        outcomes.append(works())

done, outcomes = False, [works()]
threads = [threading.Thread(target=call, daemon=True) for _ in range(3)]
for thread in threads:
    thread.start()
assert all(forked(works) for _ in range(10)) and forked(goes_back)
done = True
for thread in threads:
    thread.join()
assert all(outcomes)
assert any(time.sleep(0.1) or status("Threads") == 1 for _ in range(99))
assert works() and status("Threads") == 2
"""


@pytest.mark.parametrize(
    "script", [FORKS, pytest.param(BUSY, marks=pytest.mark.thorough)], ids=["alone", "busy"]
)
def test_a_process_with_idle_pages_may_fork_and_exit(script, tmp_path):
    (path := tmp_path / "script.py").write_text(START + script)
    serial = dict.fromkeys(["NUMFUSE_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    command = [sys.executable, "-W", "error", path]
    run = subprocess.run(command, env=os.environ | serial, capture_output=True, timeout=300)
    assert (run.returncode, run.stderr.decode()) == (0, "")
