"""`numfuse show`, `profile`, `cache` and `info`."""

import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import numfuse as nf
from numfuse import cli

MODEL = """
import numpy as np

W = np.ones((784, 10), np.float32)

def f(x, scale=1.0):
    return np.tanh(x @ W) * scale

def refused(x):
    while x.sum() > 1:
        x = np.stack([x, x])
    return x

def logged(x):
    import io
    log = io.StringIO()
    y = np.tanh(x * 2)
    return log.write(str(y[0, 0]))
"""
ARG = ["--arg", "float32[128,784]"]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "script.py").write_text("raise SystemExit")
    (tmp_path / "broken.py").write_text("def f(:")
    np.save(tmp_path / "words.npy", ["a"])
    with open(tmp_path / "several.npy", "wb") as file:
        np.savez(file, [1.0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name in ("model", "script", "broken"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "options, wanted",
    [
        ([], "model.py:7  return np.tanh(x @ W) * scale"),
        (["--costs"], "2.01 Mflop"),
        (["--stage", "loops"], "matmul[128, 10]"),
        (["--arg", "0.5", "--stage", "graph"], "graph f("),
        (["--stage", "hlo"], "HloModule"),
    ],
)
def test_show(options, wanted, capsys):
    assert cli.main(["show", "model.py:f", *ARG, *options]) == 0
    assert wanted in capsys.readouterr().out


def test_show_takes_a_built_in_function_and_a_reader_that_has_gone():
    Path("script.py").write_text("f = max")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert cli.main(["show", "script.py:f", "--arg", "1.0", "--arg", "2.0"]) == 0


@pytest.mark.system
def test_profile(capsys):
    files = ["--html", "f.html", "--trace", "f.json"]
    assert cli.main(["profile", "model.py:f", *ARG, "--arg", "float32[]", *files]) == 0
    assert "model.py:7" in capsys.readouterr().out
    assert Path("f.html").read_text().startswith("<!doctype html>")
    assert json.loads(Path("f.json").read_text())["traceEvents"]


@pytest.mark.parametrize("command", ["show", "profile"])
@pytest.mark.parametrize(
    "options, wanted",
    [
        (["modle.py:f", *ARG], "no Python file 'modle.py'"),
        (["model.py:g", *ARG], "defines no 'g'"),
        (["model.py", *ARG], "FILE.py:NAME"),
        (["model.py:f"], "missing a required argument: 'x'"),
        (["model.py:f", "--arg", "float33[2]"], "'float33[2]' is not a type"),
        (["model.py:f", "--arg", "float32[128,783]"], "fails on these arguments: ValueError"),
        (["model.py:f", "--arg", "float32[128,783,]"], " (model.py:7)\n"),
        (["model.py:f", "--arg", "absent.npy"], "No such file"),
        (["model.py:f", "--arg", "several.npy"], "is not an array of numbers"),
        (["model.py:f", "--arg", "words.npy"], "has dtype <U1"),
        (["script.py:f"], "exits when it is imported"),
        (["broken.py:f"], "SyntaxError: invalid syntax (broken.py, line 1)\n"),
    ],
)
def test_a_mistake_gets_one_line(command, options, wanted, capsys):
    assert cli.main([command, *options]) == 2
    printed = capsys.readouterr()
    assert wanted in printed.err and printed.err.count("\n") == 1 and not printed.out


@pytest.mark.parametrize(
    "arguments, wanted",
    [
        (["show", "model.py:f", *ARG, "--stage", "hol"], "no stage 'hol': use one of graph"),
        (["profile", "model.py:f", *ARG, "--trace", "absent/f.json"], "cannot write absent/f.json"),
    ],
)
def test_a_wrong_option_gets_one_line(arguments, wanted, capsys):
    assert cli.main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert wanted in line


def test_a_refusal_has_a_status_of_its_own(capsys):
    assert cli.main(["show", "model.py:refused", *ARG, "--costs"]) == 1
    assert "in refused" in capsys.readouterr().err


def test_graph_breaks_are_shown_and_profiled(capsys):
    assert cli.main(["show", "model.py:logged", *ARG]) == 0
    assert "model.py:16  log = io.StringIO()" in capsys.readouterr().out
    assert cli.main(["profile", "model.py:logged", *ARG]) == 0
    text = capsys.readouterr().out
    assert "native   model.py:17" in text and "only Python can run `io.StringIO`" in text


def test_the_cache_is_described_and_cleared(cache_folder, monkeypatch, capsys):
    nf.jit(lambda x: x + 17)(np.ones(3))
    entries = list(Path(cache_folder).glob("*/*"))
    others = [Path(cache_folder, "notes.txt"), entries[0].with_name("notes.txt")]
    for other in others:
        other.write_text("mine")
    assert cli.main(["cache", "info"]) == 0
    assert capsys.readouterr().out.startswith(f"{cache_folder}: {len(entries)} entr")
    monkeypatch.setenv("NUMFUSE_CACHE", "0")
    assert cli.main(["cache", "clear"]) == cli.main(["cache", "info"]) == 0
    assert capsys.readouterr().out.endswith("0 entries, 0 B (turned off)\n")
    assert not any(map(Path.exists, entries)) and all(map(Path.exists, others))


def test_info(capsys):
    assert cli.main(["info", "--measure"]) == 0
    text = capsys.readouterr().out
    for part in (nf.__version__, f"numpy {np.__version__}", "GFLOP/s", "threads", "pygraphviz"):
        assert part in text


@pytest.mark.parametrize("command", ["show", "profile", "cache", "info"])
def test_help_gives_the_exit_statuses(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert "Exit status" in " ".join(capsys.readouterr().out.split())
