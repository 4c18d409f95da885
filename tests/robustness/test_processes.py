"""Runs each scenario in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
QUICK = [
    "threads_call_and_compile_at_once",
    "fork_while_another_thread_compiles",
    "interrupts_while_compiling",
    "exit_with_work_in_flight",
    "one_allowed_processor",
    "an_idle_pool_sleeps",
    "nothing_past_an_array_s_ends",
]
SLOW = [
    "processes_after_the_pool_has_run",
    "a_million_calls",
    "compiling_and_dropping",
    "more_than_two_billion_elements",
]


@pytest.mark.skipif(sys.platform != "linux", reason="these read /proc")
@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.thorough) for name in SLOW)]
)
def test_a_process_survives(name):
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", HERE / "scenarios.py", name],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr


FORK_WHILE_A_COMPILE_LOGS = """
import os, threading, time
from numfuse.backends.forking import no_fork
import logging

def compile_slowly():
    with no_fork():
        has_begun.set()
        time.sleep(0.2)
        logging.getLogger("a library that is imported now")

has_begun = threading.Event()
threading.Thread(target=compile_slowly).start()
has_begun.wait()
os.wait() if os.fork() else os._exit(0)
"""
PICKLE_OVER_ANOTHER_DECORATOR = """
import pickle, numpy as np, numfuse as nf

@nf.jit
@np.errstate(all="ignore")
def inverse(x):
    return 1 / x

assert pickle.loads(pickle.dumps(inverse)) is inverse
"""


@pytest.mark.skipif(sys.platform != "linux", reason="this forks")
@pytest.mark.parametrize(
    "script", [FORK_WHILE_A_COMPILE_LOGS, PICKLE_OVER_ANOTHER_DECORATOR], ids=["fork", "pickle"]
)
def test_a_script_ends(script):
    subprocess.run([sys.executable, "-c", script], timeout=120, check=True)
