"""A new process loads what another has captured, unless something that capture read has changed.

Three processes run all the cases in `edits.txt`: as they are, moved down their files, and edited.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CASES = dict(case.split("\n", 1) for case in (HERE / "edits.txt").read_text().split("\n=== ")[1:])
HEAD = """\
import abc, collections, contextlib, dataclasses, enum, fractions, functools, json, os, re, types
import operator, typing, warnings
import numpy as np
import numfuse as nf
from __main__ import X, install
BACKEND, STRICT = {backend!r}, {strict}
"""
ELSEWHERE = "# A comment.\ndef unrelated(x):\n    return x\n"
ON_CPU = ("exception", "check", "replay", "draws", "output", "run-time size", "between")


def run(folder, seed, version, added=""):
    for number, (title, text) in enumerate(CASES.items()):
        backend = "cpu" if any(word in title for word in ON_CPU) else "reference"
        head = HEAD.format(backend=backend, strict=not title.endswith(("(host)", "(breaks)")))
        body = re.sub(r"<<(.*?)\|(.*?)>>", rf"\{version}", text)
        (folder / f"case_{number:03}.py").write_text(head + added + body)
    settings = {
        "NUMFUSE_CACHE_DIR": str(folder / "cache"),
        "PYTHONHASHSEED": str(seed),
        "PYTHONPATH": os.pathsep.join([str(HERE.parents[1]), os.environ.get("PYTHONPATH", "")]),
    }
    command = [sys.executable, "-B", HERE / "process.py", folder]
    output = subprocess.check_output(command, env=os.environ | settings)
    return dict(zip(CASES, json.loads(output), strict=True))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    return run(folder, 1, 1), run(folder, 2, 1, ELSEWHERE), run(folder, 3, 2)


def test_no_process_gives_a_wrong_result(runs):
    assert not {title: got["fault"] for one in runs for title, got in one.items() if got["fault"]}


def test_an_edit_elsewhere_needs_no_capture(runs):
    first, moved, _ = runs
    for title in CASES:
        assert first[title]["captured"] and not first[title]["loaded"], title
        is_stored = not title.endswith("(never stored)")
        counts = moved[title]["loaded"], moved[title]["captured"]
        want = (first[title]["captured"], 0)[:: 1 if is_stored else -1]
        assert counts == want, (title, first[title]["log"], moved[title]["log"])


def test_an_edit_is_noticed_if_capture_has_read_it(runs):
    _, _, edited = runs
    wrong = [title for title in CASES if bool(edited[title]["captured"]) == ("(kept)" in title)]
    assert not wrong


def test_the_warnings_are_the_same_and_follow_their_lines(runs):
    first, moved, _ = runs
    shift = ELSEWHERE.count("\n")
    assert any(one["warnings"] for one in first.values())
    for title in CASES:
        want = [[kind, text, line + shift] for kind, text, line in first[title]["warnings"]]
        assert moved[title]["warnings"] == want, title
