"""Whenever a restore claims to be exact, the environment goes on as an unbroken one does."""

import random

import pytest

from tests.support.continuations import resume_outcome, source_of
from tests.support.mixes import KINDS, NOT_RESTORED, PLACES, RESTORED

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def outcome(parts, before, hidden):
    kwargs = {"parts": parts, "hidden_for": before * hidden}
    return resume_outcome(source_of("tests.support.mixes:mixed", env_kwargs=kwargs), before, 20)


@pytest.mark.parametrize("kind", KINDS)
def test_state_that_outlasts_episodes_is_restored_or_named(kind):
    found = outcome([[kind, "attribute", True]], 31, hidden=True)
    assert found == "exact" if kind in RESTORED else "Mixed.part0" in found


@pytest.mark.parametrize("seed", range(60))
def test_a_random_mix(seed):
    draw = random.Random(seed)
    kinds = draw.choices(list(KINDS), k=draw.randint(1, 5))
    parts = [[kind, draw.choice(PLACES), draw.random() < 0.7] for kind in kinds]
    found = outcome(parts, draw.randint(0, 40), hidden=draw.random() < 0.5)
    assert found != "wrong", parts
    if not NOT_RESTORED.keys() & kinds:
        assert found == "exact", parts
