"""Plays a saved policy in one environment or one world of agents, into a window or a video."""

import dataclasses
import itertools
import math
import os
import sys
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from a2c_ppo_acktr.config.files import override_for_play
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import Episode, GroupSpec
from a2c_ppo_acktr.deploy import rendering
from a2c_ppo_acktr.deploy.enjoy_options import EnjoyOptions
from a2c_ppo_acktr.deploy.policy import Policy
from a2c_ppo_acktr.envs.base import LIFE_LOST, Env
from a2c_ppo_acktr.envs.faults import env_error
from a2c_ppo_acktr.envs.infos import recorded_score
from a2c_ppo_acktr.envs.single.factory import EnvFactory, make_factory
from a2c_ppo_acktr.envs.single.probe import probe
from a2c_ppo_acktr.envs.single.stepper import mask_method
from a2c_ppo_acktr.envs.spaces import require_same_spaces
from a2c_ppo_acktr.envs.wrapper_statistics import freeze_one
from a2c_ppo_acktr.runs.folder import RunFolder, file_name
from a2c_ppo_acktr.runs.manifest import stored_config
from a2c_ppo_acktr.runs.outputs import Output, named_output
from a2c_ppo_acktr.runs.policies import (
    SavedPolicy,
    read_policies,
    saved_policy,
)
from a2c_ppo_acktr.training.evaluation import Matchup, saved_evaluator

_MOST_PICTURES_PER_SECOND = 50  # a GIF can show no more
_STEPS_PER_SECOND = 20


def enjoy(
    run: str | os.PathLike[str],
    options: EnjoyOptions,
    settings: Mapping[str, Any],
    matchup: Matchup,
    report: Callable[[int, Episode], None],
) -> None:
    """Show the policy, and ``report`` each game. ``settings`` replace those of the run."""
    video, state = prepare_screen(options), read_policies(run, options.best)
    trained = stored_config(state, str(run))
    matchup.require_sides(trained, run)
    if video is None:
        rendering.require_display()
    if options.sample is not None:
        settings = {**settings, "eval_deterministic": not options.sample}
    config = override_for_play(trained, settings)
    if config.multi_agent:
        games = _rounds(run, config, options, settings, matchup, video)
    else:
        games = _episodes(saved_policy(state, str(run), trust=config.trust), config, options, video)
    with closing(games):
        for number, episode in enumerate(games, 1):
            report(number, episode)


def _episodes(
    saved: SavedPolicy, config: Config, options: EnjoyOptions, video: Output | None
) -> Generator[Episode, None, None]:
    factory, spec = _make_env(config, saved)
    noise_seed = derive_seed(config.seed, Stream.NOISE)
    policy = Policy(saved, config.eval_deterministic, noise_seed, spec)
    count = options.episodes or (1 if video else None)
    with closing(rendering.make_rendering(factory)) as env:
        freeze_one(env, saved.wrapper_statistics)
        speed = options.fps or rendering.steps_per_second(env)
        stride = math.ceil(speed / _MOST_PICTURES_PER_SECOND)
        screen = (
            rendering.recording(video, speed / stride)
            if video
            else rendering.window(factory.name, speed / stride)
        )
        with screen as show, suppress(rendering.WindowClosed):
            stage = _Stage(env, factory.name, policy, spec.actions.masked, show, stride)
            for index in itertools.islice(itertools.count(), count):
                seed = derive_seed(config.seed, Stream.EVALUATION, index)
                yield stage.play(seed, options.max_steps)


def prepare_screen(options: EnjoyOptions) -> Output | None:
    """Set up rendering, and return the video's file, or None for a window."""
    video = None
    if options.video is not None:
        video = named_output(options.video, "--video", (".mp4", ".gif"), "enjoy")
    rendering.prepare_rendering(offscreen=video is not None)
    return video


@dataclasses.dataclass
class _Stage:
    env: Env
    name: str
    policy: Policy
    masked: bool
    show: Callable[[np.ndarray], None]
    stride: int  # steps from one picture to the next

    def play(self, seed: int, longest: int) -> Episode:
        """Play one whole game, through every life."""
        observation, info = self._reset(seed)
        score = 0.0
        self._draw()
        for length in range(1, longest + 1):
            action = self.policy(observation, self._mask(info))
            observation, reward, terminated, truncated, info = self._call(self.env.step, action)
            score += np.asarray(reward).item()
            game_over = truncated or (terminated and not info.get(LIFE_LOST))
            if game_over or length % self.stride == 0:
                self._draw()
            if game_over:
                return Episode(recorded_score(info, score), length, 0)
            if terminated:
                observation, info = self._reset(None)
        warn(f"An episode was cut after {longest} steps (--max-steps).")
        return Episode(score, longest, 0)

    def _reset(self, seed: int | None) -> Any:
        self.policy.reset()
        return self._call(self.env.reset, seed=seed)

    def _mask(self, info: dict[str, Any]) -> Any:
        if not self.masked:
            return None
        mask, method = info.get("action_mask"), mask_method(self.env)
        return self._call(method) if mask is None and method else mask

    def _draw(self) -> None:
        self.show(rendering.take_picture(self.env, self.name))

    def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except Exception as error:
            raise env_error(error, self.name, 0) from None


def locate(path: Path, env_name: str | None) -> Path:
    """Return this environment's newest policy, if ``path`` is a folder of ``--save-dir``."""
    if env_name is None or not path.is_dir() or RunFolder(path).manifest.exists():
        return path
    runs_as = make_factory(env_view(Config(env_name=env_name))).name
    candidates = [path / f"{file_name(name)}.pt" for name in (runs_as, env_name)]
    for candidate in candidates:
        of_later_runs = path.glob(f"{candidate.stem}.run[0-9]*.pt")
        if found := [file for file in (candidate, *of_later_runs) if file.is_file()]:
            newest = max(found, key=lambda file: file.stat().st_mtime_ns)
            if len(found) > 1:
                warn(f"Playing {newest}, the newest of {len(found)} policies for {env_name}.")
            return newest
    others = sorted(str(file) for pattern in ("*.pt", "*/*.pt") for file in path.glob(pattern))
    hint = f"There are: {', '.join(others[:5])}." if others else "Train one first."
    raise UsageError(f"There is no policy {candidates[0]}. {hint}")


def _make_env(config: Config, saved: SavedPolicy) -> tuple[EnvFactory, GroupSpec]:
    """Find the run's environment on the gymnasium backend, the only one that renders."""
    alone = env_view(config, 1, env_backend="gymnasium")
    try:
        factory = make_factory(alone)
        spec = probe(factory, 1, config.env_timeout)
        require_same_spaces(saved.spec, spec, factory.name)
    except UsageError as error:
        if config.env_backend == "gymnasium":
            raise
        raise UsageError(
            f"{error}\nThe run used --env-backend {config.env_backend}, and only a single "
            "Gymnasium environment can be shown. Name its match with --env-name and --env-kwargs."
        ) from None
    return factory, spec


def _rounds(
    run: str | os.PathLike[str],
    config: Config,
    options: EnjoyOptions,
    settings: Mapping[str, Any],
    matchup: Matchup,
    video: Output | None,
) -> Generator[Episode, None, None]:
    speed = options.fps or _STEPS_PER_SECOND
    drawn = {"render_mode": "rgb_array"} if config.env_backend == "pettingzoo" else {}
    own = {
        "env_kwargs": config.env_kwargs | drawn,
        "num_workers": 0,
        "eval_episodes": options.episodes or (1 if video else sys.maxsize),
        "eval_max_steps": sys.maxsize,
    }
    steps = 0  # of the round on show
    with (
        saved_evaluator(run, options.best, {**settings, **own}, matchup, copies=1) as evaluator,
        rendering.recording(video, speed)
        if video
        else rendering.window(config.env_name, speed) as show,
        suppress(rendering.WindowClosed),
    ):
        envs: Any = evaluator.collector.envs

        def draw() -> None:
            nonlocal steps
            show(envs.picture())
            if (steps := steps + 1) > options.max_steps:
                warn(f"The round was cut after {options.max_steps} steps (--max-steps).")
                raise rendering.WindowClosed

        for episode in evaluator.play(draw):
            yield episode
            steps = 0
