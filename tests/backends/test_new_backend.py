"""The example back end, installed as another package would install it."""

import numpy as np
import pytest
from harness import check
from new_backend import FirstDevice, halve_until_small

import numfuse as nf


def test_an_entry_point_names_it(tmp_path, monkeypatch):
    (package := tmp_path / "first-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: first\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[numfuse.backends]\nfirst = new_backend:FirstDevice")
    with pytest.raises(ValueError, match="unknown backend 'first'"):
        nf.jit(abs, backend="first")
    monkeypatch.syspath_prepend(tmp_path)
    check(halve_until_small, np.arange(6.0), backends=["first"])


def test_it_keeps_the_promise():
    check(lambda x, i: x[i], np.arange(3.0), 3, backends=[FirstDevice()])
    slope = nf.jit(nf.grad(lambda x: halve_until_small(x.copy()).sum()), backend=FirstDevice())
    assert slope(np.arange(4.0)).tolist() == [0, 0, 0.25, 0.25]
    with pytest.raises(nf.backends.Unsupported):
        nf.jit(lambda x: print(x), backend=FirstDevice())(np.ones(2))
