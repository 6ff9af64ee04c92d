"""What each simulator needs to run quietly, with no display, and the same way every time."""

import ctypes
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np

from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import Env
from a2c_ppo_acktr.state.rebuild import NotRestored

_MINATAR_ZOOM = 32


def route_mujoco_warnings(replace: bool = False) -> None:
    """Send MuJoCo's warnings to our log. It would write them to a file in the working folder."""
    mujoco: Any = sys.modules.get("mujoco")
    if hasattr(mujoco, "set_mju_user_warning") and (replace or not mujoco.get_mju_user_warning()):
        mujoco.set_mju_user_warning(_on_mujoco_warning)


def _on_mujoco_warning(message: str) -> None:
    if "settotalmass" not in message:  # a remark on the stock models, made for every instance
        warn(f"MuJoCo: {message}")


def build_mujoco(make: Callable[..., Env], /, **kwargs: Any) -> Env:
    import_module("mujoco")
    route_mujoco_warnings(replace=True)
    return make(**kwargs)


def register_dm_control() -> None:
    import_module("mujoco")
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.platform == "linux" and not has_display and "MUJOCO_GL" not in os.environ:
        # dm_control picks its renderer on import, and would pick the one that needs a window.
        for renderer in ("egl", "off"):
            os.environ["MUJOCO_GL"] = renderer
            with suppress(Exception):  # PyOpenGL has many ways to say that a library is missing
                import_module("dm_control._render")
                break
        del os.environ["MUJOCO_GL"]
    import_module("dm_control.suite")
    with redirect_stderr(io.StringIO()):  # it imports old gym, if there, which prints a farewell
        import_module("shimmy")


def build_dm_control(env_id: str, /, **kwargs: Any) -> Env:
    register_dm_control()
    route_mujoco_warnings(replace=True)
    if env_id.startswith("dm_control/lqr-"):  # its model is drawn when it is built, before any seed
        kwargs["task_kwargs"] = {"random": 0} | kwargs.get("task_kwargs", {})
    env = gymnasium.make(env_id, disable_env_checker=True, **kwargs)
    # Shimmy gives the milliseconds of a step as the frame rate.
    env.unwrapped.metadata = env.metadata | {"render_fps": 1 / env.get_wrapper_attr("dt")}
    return env


def register_pybullet() -> None:
    with _muted():
        import_module("pybullet")
    import_module("pybullet_envs_gymnasium")


def build_pybullet(make: Callable[..., Env], /, **kwargs: Any) -> Env:
    register_pybullet()
    env = make(**kwargs)
    with _muted():  # the first reset connects, prints, and starts an episode unlike later ones
        env.reset(seed=0)
    return _NeverRestored(env) if "Flagrun" in type(env.unwrapped).__name__ else env


class _NeverRestored(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Refuses a restore: Flagrun's props outlast an episode, so a replay can be wrong unseen."""

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        raise NotRestored("keeps bodies from earlier episodes, which cannot be saved")


@contextmanager
def _muted() -> Iterator[None]:
    """Discard what native code prints."""
    flush = ctypes.CDLL(None).fflush
    flush(None)
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    nowhere = os.open(os.devnull, os.O_WRONLY)
    try:
        for descriptor in originals:
            os.dup2(nowhere, descriptor)
        yield
    finally:
        flush(None)
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        os.close(nowhere)


def build_box2d(make: Callable[..., Env], /, **kwargs: Any) -> Env:
    return _NewWorldEachEpisode(make(**kwargs))


class _NewWorldEachEpisode(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Makes a new Box2D world at each reset, since a used one would not replay an episode."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        game: Any = self.unwrapped
        if type(game).__name__ != "LunarLander":  # which does this itself
            game._destroy()
            game.world = type(game.world)(gravity=tuple(game.world.gravity))
        return self.env.reset(seed=seed, options=options)


def build_minigrid(make: Callable[..., Env], /, **kwargs: Any) -> Env:
    return _QuietReset(make(**kwargs))


class _QuietReset(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Silences the line that BabyAI prints for every layout that it rejects."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        with redirect_stdout(io.StringIO()):
            return self.env.reset(seed=seed, options=options)


def register_minatar() -> None:
    module = import_module("minatar.gym")
    if "MinAtar/Breakout-v1" not in gymnasium.registry:
        module.register_envs()


def build_minatar(make: Callable[..., Env], /, **kwargs: Any) -> Env:
    return _MinAtar(make(**kwargs))


class _MinAtar(gymnasium.Wrapper[Any, Any, Any, Any]):
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:  # the action that sticks would outlast the seed
            self.get_wrapper_attr("game").last_action = 0
        return self.env.reset(seed=seed, options=options)

    def render(self) -> Any:
        frame = self.env.render()
        if self.render_mode != "rgb_array":
            return frame
        pixels = (np.asarray(frame) * 255).astype(np.uint8)  # it draws 10x10 floats
        return pixels.repeat(_MINATAR_ZOOM, 0).repeat(_MINATAR_ZOOM, 1)
