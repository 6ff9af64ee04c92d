"""``--env-backend envpool``: the EnvPool library's C++ environments."""

import re
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, missing_extra
from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.envs.faults import explaining_failure
from a2c_ppo_acktr.envs.refusals import refuse_kwargs, refuse_user_code
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.single.probe import describe
from a2c_ppo_acktr.envs.vector.ale import Lives
from a2c_ppo_acktr.envs.vector.batch import LaneContext, VectorBackend, VectorDriver
from a2c_ppo_acktr.envs.vector.codecs import ALL

_RESERVED = ("num_envs", "batch_size", "seed", "env_seed")
_FIXED_FOR_ATARI = {"stack_num": 1, "reward_clip": False, "episodic_life": False}
# Gymnasium's ids for a game, with the chance of a sticky action that each stands for.
_ATARI_IDS = {"{}NoFrameskip-v4": 0.0, "{}NoFrameskip-v0": 0.25, "ALE/{}-v5": 0.25, "{}-v5": 0.0}
# EnvPool does not say what an action means. In these games' action sets, 1 is not FIRE.
GAMES_WITHOUT_FIRE = frozenset(
    {"asterix", "backgammon", "crazy_climber", "freeway", "frogger", "journey_escape", "koolaid"}
    | {"kung_fu_master", "lost_luggage", "ms_pacman", "pacman", "skiing", "surround"}
    | {"tutankham", "video_checkers"}
)
_MASK_KEYS = ("action_mask", "legal_action_mask")


def make_envpool(config: EnvConfig) -> VectorBackend:
    refuse_user_code(config)
    refuse_kwargs(config, _RESERVED)
    try:
        import envpool
        from envpool.registration import registry
    except ImportError:
        raise missing_extra("--env-backend envpool", "envpool") from None
    name, kwargs = config.env_name, config.env_kwargs
    games = _atari_ids(key for key, entry in registry.specs.items() if entry[0] == "envpool.atari")
    task, stickiness = games.get(name, (name, None))
    if task not in registry.specs:
        hint = did_you_mean(name, [*registry.specs, *games])
        raise UsageError(f"--env-name: EnvPool has no environment {name!r}.{hint}")
    if atari := name in games:
        refuse_kwargs(config, _FIXED_FOR_ATARI)
        kwargs = {"repeat_action_probability": stickiness} | kwargs | _FIXED_FOR_ATARI
    entry_point = partial(_make, envpool.make_gymnasium, task, **kwargs)
    factory = EnvFactory(
        name,
        entry_point,
        reading=config.reading,
        use_masks=config.action_masks,
        atari=atari,
    )
    with explaining_failure(config.env_name, config.env_kwargs, config.env_backend):
        env = entry_point(num_envs=1)
        if env.config["max_num_players"] > 1:
            raise UsageError(f"{name} has several players, and --env-backend envpool takes one.")
        has_mask = not atari and _masks(env.reset()[1]) is not None
    space = env.observation_space
    if atari:
        space = gymnasium.spaces.Box(0, 255, _as_screens(space.low[None]).shape[1:], np.uint8)
    spec = describe(factory, space, env.action_space, config.num_processes, has_mask)
    return VectorBackend(factory, spec, partial(_EnvPoolDriver, entry_point, spec)).logging(config)


def _atari_ids(tasks: Iterable[str]) -> dict[str, tuple[str, float]]:
    return {
        form.format(re.sub(r"-v\d+$", "", task)): (task, stickiness)
        for task in tasks
        for form, stickiness in _ATARI_IDS.items()
    }


def _make(make: Callable[..., Any], task: str, /, **kwargs: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")  # of the bounds of its spaces
        env = make(task, **kwargs)
        _ = env.observation_space, env.action_space  # which are built on first use
    return env


def _as_screens(batch: np.ndarray) -> np.ndarray:
    """Return grey screens with no channels, or colour with them last, as other backends do."""
    return batch[:, 0] if batch.shape[1] == 1 else batch.transpose(0, 2, 3, 1)


def _masks(info: dict[str, Any]) -> np.ndarray | None:
    return next((info[key] for key in _MASK_KEYS if key in info), None)


class _EnvPoolDriver(VectorDriver):
    """Steps an EnvPool. It resets each finished game at once, so there are no filler rows."""

    def __init__(
        self, entry_point: Callable[..., Any], spec: GroupSpec, context: LaneContext
    ) -> None:
        self._entry_point, self._spec, self._context = entry_point, spec, context
        self._env: Any = None
        self._lives: Lives | None = None
        self._is_stepping = False

    def reset(self) -> None:
        self.close()  # a pool takes its seeds only when it is built
        count = len(self._context.slots)
        self._env = self._entry_point(num_envs=count, seed=self._context.seeds)
        observations, info = self._env.reset()
        self._context.writer.begin()
        self._context.codec.observe(self._arranged(observations))
        if self._spec.actions.masked:
            self._context.codec.mask(_masks(info))
        if self._spec.atari:
            settings = self._env.config
            has_fire = settings["full_action_space"] or settings["task"] not in GAMES_WITHOUT_FIRE
            self._lives = Lives(count, has_fire)
            self._lives.begin(ALL, info["lives"])

    def send(self) -> None:
        actions = self._context.codec.actions()
        self._env.send(self._lives.serve(actions) if self._lives else actions)
        self._is_stepping = True

    def recv(self) -> None:
        writer, codec = self._context.writer, self._context.codec
        self._is_stepping = False
        observations, reward, terminated, truncated, info = self._env.recv()
        if self._lives:
            # Unlike the flag, this knows of a game that ends on the step of its time limit.
            terminated = terminated | info["terminated"].astype(bool)
            lost = self._lives.count(info["lives"], terminated)
            writer.outcome(*codec.outcome(reward, terminated | lost, truncated), info, lost)
        else:
            writer.outcome(*codec.outcome(reward, terminated, truncated), info)
        codec.observe(self._arranged(observations))
        masks = _masks(info) if self._spec.actions.masked else None
        if (rows := (terminated | truncated).nonzero()[0]).size:
            writer.keep_finals()
            observations, info = self._env.reset(rows.astype(np.int32))
            codec.observe(self._arranged(observations), rows, compact=True)
            if masks is not None:
                masks[rows] = _masks(info)
            if self._lives:
                self._lives.begin(rows, info["lives"])
        if self._spec.actions.masked:
            codec.mask(masks)

    def close(self) -> None:
        if self._is_stepping:
            self._is_stepping = False
            self._env.recv()
        if self._env is not None:
            self._env.close()
            self._env = None  # only this stops the threads

    def _arranged(self, observations: Any) -> Any:
        return _as_screens(observations) if self._spec.atari else observations
