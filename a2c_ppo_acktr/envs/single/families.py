"""The simulators that run by id alone: how each is recognised, imported and built."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from a2c_ppo_acktr.core.errors import UsageError, missing_extra
from a2c_ppo_acktr.core.plugins import user_traceback
from a2c_ppo_acktr.envs.single import simulators


def by_value(spec: EnvSpec) -> EnvSpec:
    """Load an entry point that a script names as text, since a worker could not."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        entry_point: Any = load_env_creator(spec.entry_point)
        return replace(spec, entry_point=entry_point)
    return spec


def plain_factory(spec: EnvSpec) -> Callable[..., Any]:
    # The spec, not the id: a worker has not run the code that registered it.
    return partial(gymnasium.make, by_value(spec), disable_env_checker=True)


def _through(build: Callable[..., Any]) -> Callable[[EnvSpec], Callable[..., Any]]:
    return lambda spec: partial(build, plain_factory(spec))


def _atari_factory(spec: EnvSpec) -> Callable[..., Any]:
    from a2c_ppo_acktr.envs.single.atari import AtariGame

    # The id's own frame skip gives way to ours, so that frames are never skipped twice.
    kwargs = {name: value for name, value in spec.kwargs.items() if name != "frameskip"}
    kwargs.setdefault("repeat_action_probability", 0.25)  # as ALE does
    kwargs.setdefault("max_episode_steps", spec.max_episode_steps)
    return partial(AtariGame, **kwargs)


def _dm_control_factory(spec: EnvSpec) -> Callable[..., Any]:
    # The id, since unpickling this spec would import dm_control before a renderer is chosen.
    return partial(simulators.build_dm_control, spec.id)


@dataclass(frozen=True)
class Family:
    extra: str
    ids: str | None  # a pattern that finds its ids; None if Gymnasium itself registers them
    home: str  # the package of its entry points
    modules: tuple[str, ...] = ()  # importing them registers the ids, unless ``register`` does
    register: Callable[[], None] | None = None
    entry_point: Callable[[EnvSpec], Callable[..., Any]] = plain_factory

    def claims(self, env_id: str) -> bool:
        return self.ids is not None and bool(re.search(self.ids, env_id, re.IGNORECASE))

    def load(self, purpose: str) -> None:
        try:
            for module in self.modules:
                import_module(module)
            if self.register:
                self.register()
        except (ModuleNotFoundError, gymnasium.error.DependencyNotInstalled):
            raise missing_extra(purpose, self.extra) from None
        except Exception as error:
            raise UsageError(
                f"{purpose} needs the '{self.extra}' extra, which is installed but fails to load."
                f"\n{user_traceback(error)}"
            ) from None


ATARI = Family(
    "atari", r"^ALE/|NoFrameskip", "ale_py", ("ale_py", "cv2"), entry_point=_atari_factory
)
MUJOCO = Family(
    "mujoco",
    None,
    "gymnasium.envs.mujoco",
    ("gymnasium.envs.mujoco",),
    entry_point=_through(simulators.build_mujoco),
)
# The quickest to import come first, for the search after a mistyped id.
FAMILIES = (
    ATARI,
    MUJOCO,
    Family(
        "box2d",
        None,
        "gymnasium.envs.box2d",
        ("gymnasium.envs.box2d",),
        entry_point=_through(simulators.build_box2d),
    ),
    Family("popgym", r"^popgym-", "popgym", ("popgym",)),
    Family(
        "pybullet",
        r"BulletEnv",
        "pybullet_envs_gymnasium",
        register=simulators.register_pybullet,
        entry_point=_through(simulators.build_pybullet),
    ),
    Family(
        "minigrid",
        r"^(MiniGrid|BabyAI)-",
        "minigrid",
        ("minigrid",),
        entry_point=_through(simulators.build_minigrid),
    ),
    Family(
        "dm-control",
        r"^dm(_control/|\.)",
        "shimmy.registration",
        register=simulators.register_dm_control,
        entry_point=_dm_control_factory,
    ),
    Family(
        "minatar",
        r"^MinAtar/",
        "minatar",
        register=simulators.register_minatar,
        entry_point=_through(simulators.build_minatar),
    ),
)


def family_of(spec: EnvSpec) -> Family | None:
    """Return the family by the code that builds it, since anyone may register any id."""
    entry_point: Any = getattr(spec.entry_point, "func", spec.entry_point)
    if not isinstance(entry_point, str):
        entry_point = getattr(entry_point, "__module__", "")
    module = entry_point.partition(":")[0] + "."
    return next((family for family in FAMILIES if module.startswith(family.home + ".")), None)
