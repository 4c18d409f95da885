"""Every report, on whole programs."""

import copy

import pytest
from harness import assert_same
from programs import first, fourth, second, third

import numfuse as nf

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")]


def agree_with_costs(profile, text, costs):
    for timed, cost in zip(profile.kernels, costs.per_kernel, strict=True):
        # One is counted by the running program, and the other worked out beforehand.
        if cost.is_exact:
            assert (timed.flops, timed.bytes_accessed) == (cost.flops, cost.bytes_accessed)
        assert cost.runs in (None, timed.runs)
    assert text.startswith(f"{profile.name}: {costs.summary}")


@pytest.mark.parametrize(
    "case", [case for one in (first, second, third, fourth) for case in one.CASES]
)
def test_reports(case, monkeypatch):
    monkeypatch.setattr("numfuse.reports.measuring._LONG_RUN", 0)  # One run is enough.
    function, arguments = case()
    fast, before = nf.jit(function), copy.deepcopy(arguments)
    profile, text = nf.profile(fast, *arguments), fast.explain(*arguments)
    if profile.breaks:
        assert profile.python_lines and text.startswith(f"{profile.name}: runs in Python")
    else:
        agree_with_costs(profile, text, fast.lower(*arguments).cost_analysis())
    assert profile.lines and "GB/s" in str(profile)
    report = nf.check(fast, *arguments)
    assert report, report
    assert_same(arguments, before, exact=True)
