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
