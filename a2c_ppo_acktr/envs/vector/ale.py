"""``--env-backend ale``: ALE's own vector environment, which steps and preprocesses in C++."""

import re
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, missing_extra
from a2c_ppo_acktr.envs.faults import explaining_failure
from a2c_ppo_acktr.envs.refusals import refuse_kwargs, refuse_user_code
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.single.probe import describe
from a2c_ppo_acktr.envs.vector.batch import LaneContext, VectorBackend, VectorDriver
from a2c_ppo_acktr.envs.vector.codecs import ALL

FIRE = 1  # in every action set that has it
_IDS = re.compile(r"\w+NoFrameskip-v[04]|ALE/\w+-v5")


class Lives:
    """Makes each lost life the end of an episode, while the game goes on."""

    def __init__(self, count: int, has_fire: bool) -> None:
        self._has_fire = has_fire
        self._lives = np.zeros(count, np.int32)
        self._lost = np.zeros(count, np.bool_)

    def begin(self, rows: np.ndarray | slice, lives: np.ndarray) -> None:
        self._lives[rows], self._lost[rows] = lives, False

    def count(self, lives: np.ndarray, game_ended: np.ndarray) -> np.ndarray:
        """Return the rows that lost a life and have more."""
        # Some games linger at no lives for a few frames before they end.
        self._lost = (lives < self._lives) & (lives > 0) & ~game_ended
        self._lives[...] = lives
        return self._lost

    def serve(self, actions: np.ndarray) -> np.ndarray:
        """Make FIRE the first action of a new life, since many games wait for it."""
        if self._has_fire:
            actions[self._lost] = FIRE
        return actions


_FIXED: dict[str, Any] = {
    "stack_num": 1,  # the storage stacks
    "reward_clipping": False,  # the raw score is nowhere else
    "episodic_life": False,
    "life_loss_info": False,
    "continuous": False,
    "batch_size": 0,
    "autoreset_mode": "NextStep",  # which leaves the final frame, and waits for our reset
}


def make_ale(config: EnvConfig) -> VectorBackend:
    refuse_user_code(config)
    refuse_kwargs(config, [*_FIXED, "game", "num_envs"])
    try:
        from ale_py.vector_env import AtariVectorEnv
    except ImportError:
        raise missing_extra("--env-backend ale", "atari") from None
    name, known = config.env_name, list(filter(_IDS.fullmatch, gymnasium.registry))
    if name not in known:
        raise UsageError(
            f"--env-backend ale runs ids like PongNoFrameskip-v4 and ALE/Pong-v5, not {name!r}."
            + did_you_mean(name, known)
        )
    # Either id means four frames a step: v5 skips them itself, and v4 leaves it to the trainer.
    registered: dict[str, Any] = gymnasium.spec(name).kwargs | {"frameskip": 4}
    entry_point = partial(AtariVectorEnv, **registered | config.env_kwargs | _FIXED)
    factory = EnvFactory(name, entry_point, reading=config.reading, atari=True)
    with explaining_failure(config.env_name, config.env_kwargs, config.env_backend):
        env = entry_point(num_envs=1)
    screen = gymnasium.spaces.Box(0, 255, (env.single_observation_space.shape or ())[1:], np.uint8)
    spec = describe(factory, screen, env.single_action_space, config.num_processes, False)
    return VectorBackend(
        factory, spec, lambda context: _AleDriver(entry_point(num_envs=len(context.slots)), context)
    ).logging(config)


class _AleDriver(VectorDriver):
    """Steps ALE's batch. It resets each finished game at once, so there are no filler rows."""

    def __init__(self, env: Any, context: LaneContext) -> None:
        self._env, self._context = env, context
        self._lives = Lives(len(context.slots), env.ale.get_action_set()[FIRE].name == "FIRE")
        self._is_stepping = False

    def reset(self) -> None:
        screens, info = self._env.reset(seed=np.array(self._context.seeds))
        self._context.writer.begin()
        self._context.codec.observe(screens[:, 0])
        self._lives.begin(ALL, info["lives"])

    def send(self) -> None:
        self._env.send(self._lives.serve(self._context.codec.actions()))
        self._is_stepping = True

    def recv(self) -> None:
        writer, codec = self._context.writer, self._context.codec
        self._is_stepping = False
        screens, reward, terminated, truncated, info = self._env.recv()
        lost = self._lives.count(info["lives"], terminated)
        writer.outcome(*codec.outcome(reward, terminated | lost, truncated), info, lost)
        codec.observe(screens[:, 0])
        if (over := terminated | truncated).any():
            writer.keep_finals()
            rows = over.nonzero()[0]
            screens, info = self._env.reset(options={"reset_mask": over})
            codec.observe(screens[:, 0], rows)
            self._lives.begin(rows, info["lives"][rows])

    def close(self) -> None:
        if self._is_stepping:  # its threads must not outlive the arrays that they write
            self._env.recv()
        self._env.close()
        self._env = None  # only this stops the threads
