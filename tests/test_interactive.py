"""Wherever people type Python, their control flow compiles and Ctrl-C stops it."""

import os
import signal
import subprocess
import sys
import tempfile
import time

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

PATIENCE = 120  # Seconds. Only a test that has already failed waits this long.
# The helper, the function and the call are in separate cells where there are cells.
CELLS = [
    """
import numpy as np
import numfuse as nf

def following(n):
    return n // 2 if n % 2 == 0 else 3 * n + 1
""",
    """
@nf.jit(strict=True)
def longest_chain(starts):
    longest = 0
    for n in starts:
        steps = 0
        while n != 1:
            n = following(n)
            steps += 1
        if steps > longest:
            longest = steps
    return longest
""",
    """
chains = [longest_chain(np.array(starts)) for starts in ([6, 27, 7], [9, 1, 3])]
print("chains", *chains, "compiles", longest_chain.cache_info().compiles, flush=True)
""",
]
PROGRAM = "".join(CELLS)
PRINTED = "chains 111 19 compiles 1\n"
# The chain from zero never reaches one.
ENDLESS = """
try:
    print("looping", flush=True)
    longest_chain(np.array([6, 0, 7]))
except KeyboardInterrupt:
    print("stopped", flush=True)
"""


@pytest.fixture
def environment(tmp_path):
    return os.environ | {"IPYTHONDIR": str(tmp_path), "JUPYTER_RUNTIME_DIR": str(tmp_path)}


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=PATIENCE, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_script(tmp_path):
    (tmp_path / "script.py").write_text(PROGRAM)
    assert python("script.py", cwd=tmp_path) == PRINTED


def test_a_program_on_the_command_line():
    assert python("-c", PROGRAM) == PRINTED


def test_ipython(environment):
    typed = "\n\n".join(CELLS)
    assert PRINTED in python("-m", "IPython", "--simple-prompt", input=typed, env=environment)


@pytest.fixture
def kernel(environment):
    # A socket's path must be short, which pytest's own folders need not be.
    with tempfile.TemporaryDirectory() as folder:
        manager = KernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # This Python, and no other.
            connection_file=f"{folder}/kernel.json",
            transport="ipc",
            ip=f"{folder}/socket",
        )
        manager.start_kernel(env=environment)
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(PATIENCE)
            yield manager, client
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def test_a_jupyter_kernel(kernel):
    manager, client = kernel

    def execute(*cells):
        printed = []

        def receive(message):
            printed.append(message["content"].get("text", ""))
            if "".join(printed) == "looping\n" and printed[-1]:
                time.sleep(0.3)
                manager.interrupt_kernel()

        for cell in cells:
            reply = client.execute_interactive(cell, output_hook=receive, timeout=PATIENCE)
            assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(printed)

    assert execute(*CELLS) == PRINTED
    assert execute(ENDLESS) == "looping\nstopped\n"
    assert execute(CELLS[2]) == PRINTED
    # Editing a helper's cell changes the compiled function that calls it.
    edited = CELLS[0].replace("3 * n + 1", "n + 1")
    assert execute(edited, CELLS[2]) == "chains 7 7 compiles 2\n"


def test_ctrl_c_stops_an_endless_loop_and_the_function_works_afterwards(tmp_path):
    (tmp_path / "script.py").write_text(PROGRAM + ENDLESS + CELLS[2])
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert [child.stdout.readline() for _ in range(2)] == [PRINTED, "looping\n"]
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=PATIENCE)[0] == "stopped\n" + PRINTED
            assert child.returncode == 0
        finally:
            child.kill()
