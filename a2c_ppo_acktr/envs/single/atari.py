"""An Atari game with upstream's preprocessing, in one class that drives the emulator directly."""

from typing import Any

import ale_py
import cv2
import gymnasium
import numpy as np
from gymnasium import spaces

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import LIFE_LOST
from a2c_ppo_acktr.state.rebuild import NotRestored

_SIZE = (84, 84)
_FRAMES_PER_SECOND = 60
_NOOP, _FIRE, _AFTER_FIRE = 0, 1, 2  # places in the game's action set
_COUNTERS = ("_last_action", "_lives", "_steps", "_unreported", "_game_goes_on")


class AtariGame(gymnasium.Env[np.ndarray, Any]):
    """Single frames and raw rewards; an episode is one life. Other arguments go to ALE."""

    def __init__(
        self,
        *,
        frameskip: int = 4,
        noop_max: int = 30,
        obs_type: str = "grayscale",
        repeat_action_probability: float = 0.0,
        max_episode_steps: int | None = None,
        **ale_kwargs: Any,
    ) -> None:
        _check(frameskip, noop_max, repeat_action_probability, max_episode_steps, ale_kwargs)
        cv2.setNumThreads(0)  # the processes already take every core
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # before it prints its banner
        # Actions stick here and not in ALE, whose saved state leaves out the last action.
        self._console = ale_py.AtariEnv(
            frameskip=1, repeat_action_probability=0.0, obs_type=obs_type, **ale_kwargs
        )
        self.ale = ale = self._console.ale
        self._skip, self._noop_max = frameskip, noop_max
        self._stickiness = repeat_action_probability
        self._step_limit = None if max_episode_steps == -1 else max_episode_steps
        meanings = self.get_action_meanings()
        self._codes = [getattr(ale_py.Action, meaning).value for meaning in meanings]
        self._opening = (_FIRE, _AFTER_FIRE) if meanings[_FIRE] == "FIRE" else ()

        raw_shape = self._console.observation_space.shape or ()
        self._older, self._newer = np.zeros((2, *raw_shape), np.uint8)
        self._grab = {"grayscale": ale.getScreenGrayscale, "rgb": ale.getScreenRGB}.get(obs_type)
        shape = (*_SIZE, *raw_shape[2:]) if self._grab else raw_shape
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.action_space = self._console.action_space
        self.render_mode = self._console.render_mode
        self.metadata = self._console.metadata | {"render_fps": _FRAMES_PER_SECOND / frameskip}

        # Going back to this state takes far less time than loading the ROM again.
        self._switched_on = self._clone()
        self._before_game = self._switched_on
        self._played = bytearray()  # the action of every frame of this game
        self._last_action = self._lives = self._steps = 0
        self._unreported = 0  # points won inside ``reset``; the next step's reward includes them
        self._game_goes_on = False

    def get_action_meanings(self) -> list[str]:
        return self._console.get_action_meanings()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """After a lost life, and with no seed, go on with the game. Otherwise start a new one."""
        super().reset(seed=seed)
        if seed is None and self._game_goes_on:
            self._unreported += self._play(_NOOP, self._skip)
        else:
            self._start_game(self._clone() if seed is None else self._switched_on)
            self._last_action, self._steps = self._codes[_NOOP], 0
            noops = int(self.np_random.integers(1, self._noop_max + 1)) if self._noop_max else 0
            self._unreported = self._play(_NOOP, noops)
            self._older.fill(0)
        # If the game ends in here the emulator stands still, and the next step reports the end.
        for action in self._opening:
            self._unreported += self._play(action, self._skip)
        self._lives, self._game_goes_on = self.ale.lives(), False
        return self._observe(), {"lives": self._lives}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        ale = self.ale
        reward, self._unreported = self._unreported + self._play(action, self._skip), 0
        self._steps += 1
        lives, game_over = ale.lives(), ale.game_over(with_truncation=False)
        # Some games show no lives for a few frames before they end: that is one end, not two.
        life_lost = 0 < lives < self._lives and not game_over
        timed_out = ale.game_truncated() or self._steps == self._step_limit
        self._lives, self._game_goes_on = lives, life_lost and not timed_out
        info = {"lives": lives, LIFE_LOST: life_lost}
        return self._observe(), float(reward), game_over or life_lost, timed_out, info

    def render(self) -> Any:
        return self._console.render()

    def close(self) -> None:
        self._console.close()

    def state_dict(self) -> State:
        """The game's start and its actions. ALE's copy of a game in play lacks part of the video
        chip's state: restored from one, Breakout draws other pixels and Qbert takes another course.
        """
        return {name: getattr(self, name) for name in _COUNTERS} | {
            "before_game": self._before_game,
            "played": bytes(self._played),
            "ram": self.ale.getRAM().tobytes(),
            "generator": self.np_random.bit_generator.state,
        }

    def load_state_dict(self, state: State) -> None:
        try:
            self._start_game(state["before_game"])
        except (RuntimeError, SystemError) as error:
            raise NotRestored(f"was saved by another emulator or game ({error})") from None
        self._played += state["played"]
        for code in self._played:
            self.ale.act(code)
        if self.ale.getRAM().tobytes() != state["ram"]:
            raise NotRestored("took another course when its game was played again")
        self.np_random.bit_generator.state = state["generator"]
        for name in _COUNTERS:
            setattr(self, name, state[name])

    def _clone(self) -> bytes:
        return self.ale.cloneState(include_rng=True).serialize()

    def _start_game(self, before_game: bytes) -> None:
        self._before_game = before_game
        self.ale.restoreState(ale_py.ALEState(before_game))
        self.ale.reset_game()
        self._played.clear()

    def _play(self, action: int, frames: int) -> int:
        """Hold an action, keep the last frame but one, and return the points won."""
        wanted = self._codes[action]
        codes = [wanted] * frames
        if self._stickiness:
            for frame, luck in enumerate(self.np_random.random(frames).tolist()):
                if luck >= self._stickiness:
                    self._last_action = wanted
                codes[frame] = self._last_action
        self._played.extend(codes)
        points, act = 0, self.ale.act
        for code in codes[:-1]:
            points += act(code)
        if self._grab and self._skip > 1:
            self._grab(self._older)
        return points + act(codes[-1]) if codes else 0

    def _observe(self) -> np.ndarray:
        if not self._grab:
            return self.ale.getRAM()
        self._grab(self._newer)
        np.maximum(self._newer, self._older, out=self._newer)  # sprites flicker on alternate frames
        return cv2.resize(self._newer, _SIZE, interpolation=cv2.INTER_AREA)


def _check(skip: Any, noops: Any, stickiness: Any, limit: Any, ale_kwargs: dict[str, Any]) -> None:
    whole_numbers = [("frameskip", skip, 1), ("noop_max", noops, 0)]
    if limit not in (None, -1):  # Gymnasium's two ways to say that there is none
        whole_numbers.append(("max_episode_steps", limit, 1))
    for name, value, least in whole_numbers:
        if type(value) is not int or value < least:
            raise UsageError(
                f"--env-kwargs: {name} must be a whole number, {least} or more, not {value!r}."
            )
    if not (isinstance(stickiness, int | float) and 0 <= stickiness <= 1):
        raise UsageError(
            f"--env-kwargs: repeat_action_probability must be from 0 to 1, not {stickiness!r}."
        )
    for name in ("continuous", "sound_obs"):
        if ale_kwargs.get(name):
            raise UsageError(
                f"--env-kwargs: the Atari preprocessing does not support {name}. "
                "Build that environment yourself, and name it as --env-name module:factory."
            )
