"""The `numfuse` command. test_install.py runs the whole demo."""

import importlib.metadata
import subprocess
import sys

import numpy as np
import pytest

import numfuse as nf
from numfuse import cli, demo


def test_the_version_is_the_distribution_s():
    printed = subprocess.check_output([sys.executable, "-m", "numfuse", "--version"], text=True)
    assert printed == f"numfuse {importlib.metadata.version('numfuse')}\n"


@pytest.mark.parametrize("arguments", [[], ["dmeo"], ["demo", "--fast"]])
def test_a_wrong_command_line_shows_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert capsys.readouterr().err.startswith("usage: numfuse")


def test_the_demo_fails_on_a_wrong_answer(monkeypatch, capsys):
    def two_faced(x):
        return x + 1e-9 if nf.is_compiling() else x

    monkeypatch.setattr(demo, "programs", lambda: [demo.Showcase("odd", two_faced, (np.ones(3),))])
    assert cli.main(["demo"]) == 1
    printed = capsys.readouterr()
    assert printed.out.rstrip().endswith("DIFFERS")
    assert "differs from NumPy's: odd" in printed.err
