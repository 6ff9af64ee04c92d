"""Steps one environment as training would, and says what is wrong with it."""

import itertools
import statistics
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
import numpy as np

from a2c_ppo_acktr.core.errors import EnvError
from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.envs.faults import Heartbeat, Watchdog
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.single.probe import probe, random_steps
from a2c_ppo_acktr.envs.single.stepper import Stepper
from a2c_ppo_acktr.envs.spaces import leaves, path_name, pick
from a2c_ppo_acktr.transport.packet import Packet

COMPARED_STEPS = 211  # a prime, so unlikely to end just where an episode does
_WIDE_ACTION = 10.0  # an untrained policy's actions have a standard deviation of 1


@dataclass
class Findings:
    name: str
    spec: GroupSpec | None = None
    errors: list[str] = field(default_factory=list)  # training would stop
    warnings: list[str] = field(default_factory=list)  # it would run, but not as it should
    step_seconds: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    @property
    def steps_per_second(self) -> float:
        return 1 / statistics.fmean(self.step_seconds)


def check_env(factory: EnvFactory, steps: int, seed: int, timeout: float) -> Findings:
    findings, heartbeat = Findings(factory.name), Heartbeat()
    try:
        spec = findings.spec = probe(factory, 1, timeout, timed=False).spec
        findings.warnings += action_warnings(spec)
        with closing(Watchdog(heartbeat, timeout, factory.name)):
            with closing(_Trial(factory, spec, seed, heartbeat)) as trial:
                for seconds in itertools.islice(trial.steps(), steps):
                    findings.step_seconds.append(seconds)
                    if trial.packet.game_over[0]:
                        findings.scores.append(float(trial.packet.score[0]))
            findings.warnings += _repeatability_warnings(factory, spec, seed, heartbeat, steps)
    except EnvError as error:
        findings.errors.append(str(error))
        return findings
    if not findings.scores:
        findings.warnings.append(no_episode_warning(steps))
    return findings


def no_episode_warning(steps: int) -> str:
    return (
        f"No episode ended in {steps:,} steps. Returns are logged only when one does: "
        "add a time limit if it has none, or raise --steps."
    )


class _Trial:
    """One instance, behind the stepper that training uses."""

    def __init__(
        self, factory: EnvFactory, spec: GroupSpec, seed: int, heartbeat: Heartbeat
    ) -> None:
        self._spec, self.packet = spec, Packet.over(spec, 1)
        self.stepper = Stepper(factory, spec, self.packet, range(1), seed, heartbeat)
        self.stepper.build()
        self.stepper.reset()

    def steps(self) -> Iterator[float]:
        return random_steps(self.stepper, self._spec, self.packet)

    def play(self, count: int) -> list[bytes]:
        return [self.packet.records.tobytes() for _ in itertools.islice(self.steps(), count)]

    def close(self) -> None:
        self.stepper.close()


def _repeatability_warnings(
    factory: EnvFactory, spec: GroupSpec, seed: int, heartbeat: Heartbeat, steps: int
) -> list[str]:
    complaints: dict[str, None] = {}  # ordered, and each said once
    watched = replace(factory, wrappers=(*factory.wrappers, lambda env: _Watched(env, complaints)))
    with (
        closing(_Trial(watched, spec, seed, heartbeat)) as inspected,
        closing(_Trial(factory, spec, seed, heartbeat)) as original,
        closing(_Trial(factory, spec, seed, heartbeat)) as restored,
    ):
        count = min(steps, COMPARED_STEPS)
        if inspected.play(steps)[:count] != original.play(count):
            return [
                *complaints,
                "Two instances with the same seed and actions behaved differently, so runs cannot "
                "be repeated. Call super().reset(seed=seed), and draw only from self.np_random.",
            ]
        reason = restored.stepper.restore(original.stepper.save())
        if reason or restored.play(count) != original.play(count):
            return [
                *complaints,
                f"A run could not be resumed exactly: {reason or 'it has hidden state'}. Give "
                "the environment state_dict() and load_state_dict() methods.",
            ]
    return list(complaints)


class _Watched(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Looks at the raw observations, for faults that training puts up with."""

    def __init__(self, env: gymnasium.Env[Any, Any], complaints: dict[str, None]) -> None:
        super().__init__(env)
        self._complaints = complaints

    def reset(self, **options: Any) -> Any:
        return self._inspect(self.env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._inspect(self.env.step(action))

    def _inspect(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        for path, space in leaves(self.observation_space):
            if not isinstance(space, gymnasium.spaces.Box):
                continue
            name, value = path_name("observation", path), np.asarray(pick(result[0], path))
            if value.dtype != space.dtype:
                self._complaints[
                    f"The {name} is {value.dtype}, but its space says {space.dtype}. Cast it."
                ] = None
            value = value.astype(space.dtype)
            if (value < space.low).any() or (value > space.high).any():
                self._complaints[
                    f"The {name} goes outside the bounds of its space, {space}. Widen them."
                ] = None
        return result


def action_warnings(spec: GroupSpec) -> list[str]:
    return [
        f"The {path_name('action', path)} space, {space}, is far from [-1, 1], where the policy "
        "starts exploring. Rescale it, as gymnasium.wrappers.RescaleAction does."
        for path, space in leaves(spec.action_space)
        if isinstance(space, gymnasium.spaces.Box)
        and space.is_bounded()
        and (
            (space.low >= 1).any()
            or (space.high <= -1).any()
            or max(space.high.max(), -float(space.low.min())) > _WIDE_ACTION
        )
    ]
