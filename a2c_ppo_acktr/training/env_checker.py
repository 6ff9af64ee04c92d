"""Steps the environments of any backend as training would, and says what is wrong with them."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import gymnasium
import numpy as np
import torch

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.errors import EnvError
from a2c_ppo_acktr.core.types import MAIN_GROUP, ActionLayout, GroupSpec
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.base import EnvBatch
from a2c_ppo_acktr.envs.casts import as_numbers
from a2c_ppo_acktr.envs.parts import wrong_bounds
from a2c_ppo_acktr.envs.spaces import leaves, path_name, pick
from a2c_ppo_acktr.policy.action_scale import ActionScale
from a2c_ppo_acktr.rollout.on_device import DeviceEpisodeLog
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.training.devices import pick_device

_COMPARED_STEPS = 211  # a prime, so unlikely to end just where an episode does


@dataclass
class Checkup:
    """What ``check-env`` has found."""

    name: str
    copies: int  # environments, or worlds, that step together
    groups: dict[str, GroupSpec] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)  # training would stop
    warnings: list[str] = field(default_factory=list)  # it would run, but not as it should
    step_seconds: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # of the first group

    @property
    def steps_per_second(self) -> float:
        return self.copies / statistics.fmean(self.step_seconds)


def check_env(config: Config, steps: int) -> Checkup:
    """Play ``steps`` random steps in each copy of the environment, and return the findings.

    A backend that steps its copies in turn is given only one.
    """
    is_single = config.env_backend == "gymnasium"
    copies = 1 if is_single or config.multi_agent else config.num_processes
    findings = Checkup(config.env_name, copies)
    device = pick_device(config) if config.on_device else None
    wrappers = config.wrapper + (f"{__name__}:Watched",) * is_single
    try:
        source = make_envs(env_view(config, copies, wrapper=wrappers), str(device or "cpu"))
        findings.name, findings.groups = source.name, source.groups

        def fresh() -> AbstractContextManager[_RandomPlay]:
            return closing(_RandomPlay(source.open(config.seed, 1), device))

        with fresh() as trial:
            trial.reset()
            opening = trial.play(steps, findings)
            findings.warnings += trial.check_images()
            if trial.episode_log and trial.episode_log.lacked_finals:
                findings.warnings.append(
                    'Truncated episodes have no info["final_obs"] to bootstrap from.'
                )
            if device:  # some simulators allow one instance in a process
                findings.warnings += _repeat(config, lambda: nullcontext(trial), opening, steps)
        if not device:
            with Watched.complaining(findings.warnings):
                findings.warnings += _repeat(config, fresh, opening, steps)
        if is_single and config.num_processes > 1:
            findings.warnings += _side_by_side(config)
    except EnvError as error:
        findings.errors.append(str(error))
        return findings
    if not findings.scores:
        findings.warnings.append(
            f"No episode ended in {steps:,} steps. Returns are logged only when one does: "
            "add a time limit if it has none, or raise --steps."
        )
    return findings


class _RandomPlay:
    """One lane, played at random. Packets on a ``device`` are checked as training checks them."""

    def __init__(self, envs: EnvBatch, device: torch.device | None) -> None:
        self.envs, self.close, self._device = envs, envs.close, device
        self._storage = device and RolloutStorage(envs.groups[MAIN_GROUP], 1, device)
        self.episode_log = self._storage and DeviceEpisodeLog(self._storage)
        self._packets: Mapping[str, Any] = {}
        self._scales = {name: ActionScale(spec, True) for name, spec in envs.groups.items()}

    def reset(self) -> None:
        self._packets = cast(Any, self.envs.reset()[0])
        if self.episode_log:
            self.episode_log.add(self._packets[MAIN_GROUP], 0)

    def play(self, steps: int, findings: Checkup | None = None) -> list[int]:
        """Take the same random actions every time; return a digest of each of the first steps."""
        generator, digests = np.random.default_rng(0), []
        for step in range(steps):
            actions = {name: self._random_actions(name, generator) for name in self._packets}
            start = time.perf_counter()
            self.envs.send(0, actions)
            packets = self.envs.recv(0).values()
            records = [self._on_host(packet.records) for packet in packets]  # waits for the device
            seconds, scores = time.perf_counter() - start, self._scores()
            if step < _COMPARED_STEPS:
                digests.append(hash(tuple(rows.tobytes() for rows in records)))
            if findings:
                findings.step_seconds.append(seconds)
                findings.scores += scores
        return digests

    def check_images(self) -> Iterator[str]:
        """Yield a warning for each image whose latest values do not fit its declared bounds."""
        for group, packet in self._packets.items():
            for part in self.envs.groups[group].parts:
                largest = abs(self._on_host(packet.obs[part.name]).astype(float)).max()
                yield from filter(None, [wrong_bounds(part, largest)])

    def _random_actions(self, group: str, generator: np.random.Generator) -> Any:
        masks = self._on_host(self._packets[group].action_mask)
        rows = _untrained_actions(self.envs.groups[group].actions, masks, generator)
        actions = self._scales[group].to_env(torch.from_numpy(rows))
        return actions.to(self._device) if self._device else actions.numpy()

    def _scores(self) -> list[float]:
        group, packet = next(iter(self._packets.items()))
        if self._storage and self.episode_log:
            self.episode_log.add(packet, 1)
            episodes = self.episode_log.settle(1)
            self._storage.after_update()
            return [episode.score for episode in episodes]
        rounds = [each.returns[group] for each in self.envs.finished_rounds()]
        return rounds or packet.score[packet.game_over].tolist()

    def _on_host(self, rows: Any) -> Any:
        return rows.cpu().numpy() if self._device else rows


def _untrained_actions(
    layout: ActionLayout, masks: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    scores = generator.random((len(masks), layout.logits)) + (masks if layout.masked else 0)
    choices = [each.argmax(1) for each in np.split(scores, np.cumsum(layout.choices), 1)[:-1]]
    values = generator.standard_normal((len(masks), layout.continuous))
    return np.column_stack([*choices, values]).astype(np.float32)


def _repeat(
    config: Config,
    another: Callable[[], AbstractContextManager[_RandomPlay]],
    opening: list[int],
    steps: int,
) -> list[str]:
    """Play the opening again, then save what follows it and resume from that."""
    count = len(opening)
    with another() as trial:
        trial.reset()
        repeated, state = trial.play(count), trial.envs.state_dict()
        unbroken = trial.play(max(count, steps - count) if Watched.complaints else count)[:count]
        if cause := trial.envs.why_unrepeatable():
            return [cause]
    if repeated != opening:
        return [
            "The same seed and actions gave another course, so runs cannot be repeated. "
            + (
                "Let reset(seed=...) start everything again, and seed a torch.Generator of your "
                "own there."
                if config.on_device
                else "Call super().reset(seed=seed), and draw only from self.np_random."
            )
        ]
    with another() as trial:
        trial.reset()
        reason = trial.envs.load_state_dict(state)
        if not reason and (doubt := trial.envs.why_inexact()):
            return [f"A run might not be resumed exactly: {doubt}."]
        if not reason and trial.play(count) == unbroken:
            return []
    hidden = "state_dict() leaves something out" if config.on_device else "it has hidden state"
    advice = " Give the environment state_dict() and load_state_dict() methods."
    is_walked = config.env_backend in ("gymnasium", "pettingzoo")
    return [f"A run could not be resumed exactly: {reason or hidden}.{advice * is_walked}"]


def _side_by_side(config: Config) -> list[str]:
    try:
        with closing(make_envs(env_view(config, 2, num_workers=0)).open(config.seed, 1)) as envs:
            envs.reset()
    except EnvError as error:
        return [
            "Two copies cannot be open in one process. If they want the same port or file, give "
            f"each its own number with --env-index-kwarg NAME.\n{error}"
        ]
    return []


class Watched(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Looks at the raw observations, for faults that training puts up with."""

    complaints: ClassVar[list[list[str]]] = []  # where they go; nowhere while steps are timed

    @classmethod
    @contextmanager
    def complaining(cls, complaints: list[str]) -> Iterator[None]:
        cls.complaints.append(complaints)
        try:
            yield
        finally:
            cls.complaints.pop()

    def reset(self, **options: Any) -> Any:
        return self._inspect(self.env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._inspect(self.env.step(action))

    def _inspect(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        for said in self.complaints:
            said += [text for text in self._faults(result[0]) if text not in said]
        return result

    def _faults(self, observation: Any) -> Iterator[str]:
        for path, space in leaves(self.observation_space):
            if isinstance(space, gymnasium.spaces.Box):
                name, raw = path_name("observation", path), pick(observation, path)
                value = as_numbers(raw, name)
                kind = str(getattr(raw, "dtype", type(raw).__name__)).removeprefix("torch.")
                if kind != space.dtype.name:
                    yield f"The {name} is {kind}, but its space says {space.dtype}. Cast it."
                value = value.astype(space.dtype) if space.dtype.kind == "f" else value
                if (value < space.low).any() or (value > space.high).any():
                    yield f"The {name} goes outside the bounds of its space, {space}. Widen them."
