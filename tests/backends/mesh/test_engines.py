"""Real MPI ranks, in processes of their own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# Unlike `mpiexec`, this launcher starts ranks on this machine alone, and listens on no network.
LAUNCHER = Path(sys.executable).with_name("mpiexec.gforker")
SECONDS_FOR_A_HANG = 300


def run(*command):
    environment = os.environ | {"PYTHONPATH": str(HERE.parents[1])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(
        command, env=environment, text=True, start_new_session=True, **pipes
    ) as job:
        try:
            output = job.communicate(timeout=SECONDS_FOR_A_HANG)[0]
        except BaseException:
            os.killpg(job.pid, signal.SIGKILL)
            raise
    return job.returncode, output


def on_ranks(count, script, *arguments):
    return run(LAUNCHER, "-n", str(count), sys.executable, script, *arguments)


@pytest.mark.parametrize(
    ("count", "scenario"),
    [
        (2, "results"),
        pytest.param(4, "results", marks=pytest.mark.thorough),
        pytest.param(4, "random", marks=pytest.mark.thorough),
    ],
)
def test_mpi_ranks_agree_with_numpy(count, scenario):
    status, output = on_ranks(count, HERE / "on_ranks.py", scenario)
    assert (status, output.count("finished")) == (0, count), output


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("raises", "KeyError: 'a missing key'"),
        ("exits", "another rank of this mesh has exited"),
        ("quits", "Return code = 3"),
        ("dies", "Killed"),
    ],
)
def test_the_job_ends_with_one_of_its_ranks(scenario, message):
    status, output = on_ranks(2, HERE / "on_ranks.py", scenario)
    assert status != 0 or scenario == "dies", output  # This launcher only prints signals.
    assert message in output
    assert "finished" not in output
