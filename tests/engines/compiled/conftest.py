import pytest

from a2c_ppo_acktr.engines.compiled import cache


@pytest.fixture
def replayed(monkeypatch):
    """Tapes are replayed by torch, which leaves out only the C++. Yields those that were loaded."""
    loaded = set()

    def load(tapes):
        loaded.update(map(repr, tapes.values()))
        return [tape.replay for tape in tapes.values()]

    monkeypatch.setattr(cache, "load", load)
    monkeypatch.setenv("CXX", "true")
    return loaded
