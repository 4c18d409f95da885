"""What capture learns between attempts: its log, its budget, and that it only moves upward."""

import logging

import numpy as np
import pytest

import numfuse as nf
from numfuse.errors import CaptureError
from numfuse.frontend import decisions
from numfuse.frontend.decisions import Decision, Decisions, Restart, Topic
from numfuse.frontend.values.representations import Form, Representation

NEED = CaptureError("a need", None, "a hint")


def products(x, n):
    parts = []
    for i in range(len(x) // 2):
        parts.append(x[i] * x[-i])
    return np.zeros(n) + sum(parts)


def logged(caplog, function, *args):
    with caplog.at_level(logging.DEBUG, decisions.__name__):
        nf.jit(function, strict=True).lower(*args)
    records = [record for record in caplog.records if record.name == decisions.__name__]
    return [decisions.LogEntry(*record.args) for record in records]


def test_each_decision_is_logged_with_its_line_and_reason(caplog):
    first, *_, last = logged(caplog, products, np.ones(8), 3)
    start = products.__code__.co_firstlineno
    assert (first.attempt, first.where.line - start) == (1, 2)
    assert "DYNAMIC" in first.what and "`parts`" in first.why
    assert (last.attempt, last.where.line - start, last.what) == (2, 4, Topic.SPECIALISED.value)


def test_one_attempt_decides_on_all_the_lists_of_a_loop(caplog):
    def split(x):
        low, high = [], []
        for value in x:
            low.append(value - 1)
            high.append(value + 1)
        return low, high

    assert {entry.attempt for entry in logged(caplog, split, np.ones(8))} == {1}


def test_capture_ends_when_the_budget_is_spent(monkeypatch):
    monkeypatch.setattr(decisions, "BUDGET", 300)
    with pytest.raises(CaptureError, match=r"gave up after 2 attempts.*compiled as a constant"):
        nf.jit(products, strict=True)(np.ones(8), 3)


def test_only_a_new_decision_restarts():
    store = Decisions()
    with pytest.raises(Restart):
        store.require(Topic.SPECIALISED, "n")
    store.begin_attempt()
    store.require(Topic.SPECIALISED, "n")
    assert len(store.log) == 1


def test_a_representation_never_moves_down():
    store = Decisions()
    for form in (Form.DYNAMIC, Form.TABLE, Form.DYNAMIC, Form.PLAIN):
        store.decide(Representation(form, NEED).given_to(["site"]))
    assert store.representations["site"].form is Form.TABLE and len(store.log) == 2


def test_an_unmet_need_gives_way_to_its_fallback_once():
    store = Decisions(fallbacks={NEED: Decision(Topic.UNCOPIED, ["code"], NEED)})
    for expected in (NEED, None):
        with pytest.raises(Restart):
            store.make_static("site", NEED)
        assert store.static_need("site") is expected
        store.begin_attempt()
    assert store[Topic.UNCOPIED] == {"code": NEED}
    assert store.make_static(None, NEED) is NEED


def test_a_line_that_costs_an_attempt_for_each_item_is_left_to_python(caplog):
    def f(x):
        rows = {}
        for key in range(40):
            row = np.argwhere(np.ones((key % 3 + 1, 2))).tolist()
            row.remove([0, 0])
            rows[key, "a"] = row
        return x * len(rows[7, "a"])

    with caplog.at_level(logging.DEBUG, decisions.__name__), pytest.warns(nf.HostCallWarning):
        assert nf.jit(f)(2.0) == f(2.0)
    assert max(record.args[0] for record in caplog.records) < 20
