"""From ``--env-name`` and its companions to something that builds the environment anywhere."""

import dataclasses
import difflib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from a2c_ppo_acktr.config.files import preset_names
from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, warn
from a2c_ppo_acktr.core.plugins import given_object, import_user_module, is_local, load_reference
from a2c_ppo_acktr.core.types import Reading
from a2c_ppo_acktr.envs.base import Env, layers
from a2c_ppo_acktr.envs.faults import explaining_failure
from a2c_ppo_acktr.envs.instance.instance import Instance
from a2c_ppo_acktr.envs.robot_simulators import ROBOT_SIMULATORS
from a2c_ppo_acktr.envs.single import legacy_gym
from a2c_ppo_acktr.envs.single.families import (
    ATARI,
    FAMILIES,
    MUJOCO,
    Family,
    family_of,
    plain_factory,
)
from a2c_ppo_acktr.envs.single.simulators import route_mujoco_warnings
from a2c_ppo_acktr.state.user_code import UserCode

_NEAR_ENOUGH = 0.9  # a likeness to a known id that makes importing more families pointless


class Repeatability(NamedTuple):
    """What a probe has learned of an environment's code."""

    is_stock: bool = False  # none of it is the user's
    sources: frozenset[str] = frozenset()  # the global generators that it draws from
    why_unrepeatable: str | None = None


@dataclass(frozen=True)
class EnvFactory:
    """Builds one environment. It travels to the workers, by value where it has to."""

    name: str
    entry_point: Callable[..., Any]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    wrappers: tuple[Callable[[Env], Env], ...] = ()
    reading: Reading = Reading()  # noqa: RUF009 - a tuple
    use_masks: bool = True
    atari: bool = False
    index_kwarg: str | None = None
    first_index: int = 0
    repeatability: Repeatability = Repeatability()  # noqa: RUF009 - a tuple

    def keywords(self, number: int = 0) -> dict[str, Any]:
        """The arguments of the copy with this number in its batch."""
        index = {self.index_kwarg: self.first_index + number} if self.index_kwarg else {}
        return self.kwargs | index

    def make(self, number: int = 0, /, **extra_kwargs: Any) -> Env:
        route_mujoco_warnings()  # the user's own environment may be built on MuJoCo
        env = legacy_gym.build(self.entry_point, self.keywords(number) | extra_kwargs, self.name)
        route_mujoco_warnings()
        for wrapper in self.wrappers:
            env = legacy_gym.as_gymnasium(wrapper(env), wrapper_label(wrapper))
        return env

    def instance(self, number: int, seed: int) -> Instance:
        return Instance(
            partial(self.make, number),
            seed,
            self.repeatability.sources,
            self.repeatability.is_stock,
        )

    def user_code(self, env: Any = None) -> UserCode:
        """Find the user's code. A built ``env`` may show classes that the entry point hides."""
        classes = [] if env is None else map(type, layers(env))
        return UserCode([self.entry_point, *self.wrappers, *classes], self.kwargs)

    def make_or_explain(self, **extra_kwargs: Any) -> Env:
        """Build the first instance. If that fails, the cause is in what the user asked for."""
        with explaining_failure(self.name, self.keywords()):
            env = self.make(**extra_kwargs)
        if legacy_gym.is_unseedable(env):
            warn(
                f"{self.name} has neither reset(seed=...) nor seed(), so --seed does not reach "
                "it. If it is random, this run cannot be repeated."
            )
        return env


def make_factory(config: EnvConfig) -> EnvFactory:
    name, entry_point, family = _look_up_entry_point(config.env_name)
    wrappers = tuple(load_reference(reference, "--wrapper") for reference in config.wrapper)
    return EnvFactory(
        name,
        entry_point,
        config.env_kwargs,
        wrappers,
        config.reading,
        config.action_masks,
        atari=family is ATARI,
        **numbering(config),
    )


def numbering(config: EnvConfig) -> dict[str, Any]:
    """The fields of a factory that ``--env-index-kwarg`` sets."""
    name = config.env_index_kwarg
    return {"index_kwarg": name, "first_index": config.first_env_index} if name else {}


def wrapper_label(wrapper: Any) -> str:
    """Return a wrapper's name for messages, without a partial's arguments."""
    wrapper = getattr(wrapper, "func", wrapper)
    return f"--wrapper {getattr(wrapper, '__name__', type(wrapper).__name__)}"


def _look_up_entry_point(name: str) -> tuple[str, Callable[..., Any], Family | None]:
    module_name, _, env_id = name.rpartition(":")
    is_nested = "." in env_id and bool(module_name) and env_id.replace(".", "_").isidentifier()
    is_id = env_id in gymnasium.registry
    if given_object(name) is not None or ((is_local(name) or is_nested) and not is_id):
        return str(name), load_reference(name, "--env-name"), None
    own_names = []
    if module_name:
        module = import_user_module(module_name, "--env-name")
        if env_id not in gymnasium.registry and callable(getattr(module, env_id, None)):
            return name, getattr(module, env_id), None
        own_names = [key for key, value in vars(module).items() if callable(value)]
        old_specs = legacy_gym.gym_registry()
        if env_id in old_specs:
            return name, legacy_gym.gym_factory(old_specs[env_id]), None
        own_names += old_specs
    spec = gymnasium.spec(_registered_id(env_id, own_names))
    name = name.removesuffix(env_id) + spec.id
    if family := family_of(spec):
        family.load(name)
        return name, family.entry_point(spec), family
    return name, plain_factory(spec), None


def _registered_id(given: str, own_names: list[str]) -> str:
    env_id = re.sub(r"^dm\.(\w+)\.(\w+)$", r"dm_control/\1-\2-v0", given)  # upstream's spelling
    if found := _look_up(env_id):
        return found
    for family in FAMILIES:
        if family.claims(env_id):
            family.load(given)
    if found := _look_up(env_id):
        return found
    # Ids such as Pong-v4 do not show their family, and mistyped ones may not.
    absent = []
    for family in FAMILIES:
        if family.ids is None:
            continue
        try:
            family.load(given)
        except UsageError:
            absent.append(family.extra)
        if found := _look_up(env_id):
            return found
        known = [name.casefold() for name in (*gymnasium.registry, *own_names)]
        if difflib.get_close_matches(env_id.casefold(), known, cutoff=_NEAR_ENOUGH):
            break
    hint = did_you_mean(env_id, [*gymnasium.registry, *own_names])
    if f"magent-{given}" in preset_names():
        hint += f" For MAgent's game, use --preset magent-{given}."
    if env_id.partition("/")[0] in ROBOT_SIMULATORS:
        hint += " For that simulator's tasks, add --env-backend tensor."
    if absent:
        hint += f" Extras that add more ids, and are not installed: {', '.join(absent)}."
    raise UsageError(
        f"--env-name: there is no environment {given!r}.{hint} "
        "For your own, write module:Id or module:factory."
    )


def _look_up(env_id: str) -> str | None:
    registry = gymnasium.registry
    newer = re.sub(r"-v[23]$", "-v4", env_id)
    if newer != env_id and newer in registry and family_of(registry[newer]) is MUJOCO:
        newer = "Pusher-v5" if newer == "Pusher-v4" else newer  # v4 needs an older MuJoCo
        warn(f"{env_id} needs mujoco-py, which is no longer maintained. Running {newer}.")
        return newer
    if env_id in registry:
        return env_id
    if not re.search(r"-v\d+$", env_id):
        with suppress(gymnasium.error.Error):  # not even the form of an id
            namespace, base, _ = parse_env_id(env_id)
            if (version := find_highest_version(namespace, base)) is not None:
                return get_env_id(namespace, base, version)
    return None
