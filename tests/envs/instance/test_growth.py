"""A long run does not grow its checkpoints, unless a replay needs what it has done."""

from contextlib import closing

from a2c_ppo_acktr.runs.checkpoints import serialise
from tests.support.continuations import play, source_of
from tests.support.unruly import UNRULY, Walk


class Endless(Walk):
    def step(self, action):
        seen, reward, _, *rest = super().step(action)
        return seen, reward * self.steps, False, *rest


class EndlessAndOpaque(Endless):
    def reset(self, **options):
        self.position = iter(range(10**6))
        return super().reset(**options)

    def noise(self):
        return next(self.position)


class Adjustable(Walk):
    def lengthen(self, by):
        self.stride += by


def growth(name, grow):
    """Return the bytes that a second ``grow`` adds, and check that the result is restored."""
    source, sizes = source_of(name), []
    with closing(source.open(1, 1)) as envs, closing(source.open(1, 1)) as restored:
        envs.reset()
        for _ in range(2):
            grow(envs)
            sizes.append(len(serialise(state := envs.state_dict())))
        assert (restored.load_state_dict(state), restored.why_inexact()) == (None, None)
        assert play(restored, 9) == play(envs, 9)
    return sizes[1] - sizes[0]


def test_an_endless_episode_costs_nothing_or_else_the_size_of_its_actions():
    assert growth(f"{__name__}:Endless", lambda envs: play(envs, 4200)) < 100
    assert 4 * 1200 - 100 < growth(f"{__name__}:EndlessAndOpaque", lambda x: play(x, 1200)) < 5000


def test_calls_of_earlier_episodes_are_forgotten_or_counted():
    def calls(arguments):
        def grow(envs):
            for by in arguments:
                envs.call("lengthen", by)
            play(envs, 7)  # to the next episode

        return grow

    assert growth(f"{__name__}:Adjustable", calls(range(100))) < 100
    assert growth(f"{UNRULY}:Dial", calls([1] * 100)) < 100
