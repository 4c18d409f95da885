import pytest

from numfuse.dispatch.breaks import payoff


@pytest.fixture
def always_pays(monkeypatch):
    """A function stays one graph, however little it does beside its host calls and copies."""
    monkeypatch.setattr(payoff, "check", lambda *args, **kwargs: 0.0)
