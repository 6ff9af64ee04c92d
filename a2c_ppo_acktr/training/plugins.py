"""The user's classes in a run: loading them, their keywords, their randomness and their errors."""

import dataclasses
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from a2c_ppo_acktr.algo.a2c import A2C
from a2c_ppo_acktr.algo.acktr import ACKTR
from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.algo.ppo import PPO
from a2c_ppo_acktr.algo.reppo import REPPO
from a2c_ppo_acktr.algo.rewards import RewardTransform
from a2c_ppo_acktr.config.fields import flag
from a2c_ppo_acktr.config.schema import OBJECT, Config, settings_of, stored_settings
from a2c_ppo_acktr.config.views import require_secrets
from a2c_ppo_acktr.core.errors import RunError, UsageError, warn
from a2c_ppo_acktr.core.fingerprints import (
    code_fingerprint,
    helper_fingerprints,
    package_fingerprint,
)
from a2c_ppo_acktr.core.plugins import (
    Reference,
    check_keywords,
    construct,
    given_object,
    is_local,
    keywords_of,
    load_class,
    load_reference,
    name_of,
    user_traceback,
)
from a2c_ppo_acktr.core.seeding import Stream, derive_seed

_BUILT_IN: dict[str, type[Algorithm]] = {"ppo": PPO, "a2c": A2C, "acktr": ACKTR, "reppo": REPPO}
_GLOBAL_GENERATORS = threading.RLock()  # groups update on several threads


def algorithm_class(config: Config) -> type[Algorithm]:
    kind: Any = Algorithm
    return _BUILT_IN.get(config.algo) or load_class(config.algo, "--algo", kind)


def with_classes(config: Config) -> Config:
    """Import the user's classes, and refuse those that do not fit, before anything is opened."""
    require_objects(config)
    require_secrets(config, settings_of(config))
    transform_classes(config)
    callback_classes(config)
    kind = algorithm_class(config)
    if config.takes_algo_kwargs:
        check_keywords(kind, config.algo_kwargs, "--algo-kwargs", Algorithm)
    if config.algo in _BUILT_IN:
        return config
    return dataclasses.replace(config, algo=Reference.to(kind, str(config.algo)))


def require_objects(config: Config, names: Sequence[str] | None = None) -> None:
    """A stored run knows an object only by its kind."""
    for name, value in settings_of(config).items():
        if names is None or name in names:
            for key, item in value.items() if isinstance(value, dict) else ():
                if isinstance(item, dict) and OBJECT in item:
                    raise UsageError(
                        f"The run's {name} held a {item[OBJECT]} as {key!r}, which it does not "
                        f"store. Call a2c_ppo_acktr from Python, and give {name} again."
                    )
    if given_object(config.env_name) is None and "<" in config.env_name:
        raise UsageError(
            f"The run's environment was {config.env_name}, which cannot be imported. Call "
            "a2c_ppo_acktr from Python, and give it again as env=."
        )


def transform_classes(config: Config) -> list[tuple[type[RewardTransform], dict[str, Any]]]:
    base: Any = RewardTransform
    kinds = [load_class(each, "--reward-transform", base) for each in config.reward_transform]
    return _with_keywords(kinds, config.reward_transform_kwargs, "--reward-transform-kwargs", base)


def callback_classes(config: Config) -> list[tuple[type, dict[str, Any]]]:
    kinds = [load_reference(each, "--callback") for each in config.callback]
    for reference, kind in zip(config.callback, kinds, strict=True):
        if not (isinstance(kind, type) and hasattr(kind, "on_update")):
            raise UsageError(
                f"--callback: {reference} must be a class with on_update(run, update)."
            )
    return _with_keywords(kinds, config.callback_kwargs, "--callback-kwargs", object)


def build_callbacks(config: Config, given: Sequence[Any]) -> list[Any]:
    for each in given:
        if isinstance(each, type) or not callable(getattr(each, "on_update", None)):
            raise UsageError(
                f"callbacks: {name_of(each)} must be an instance with on_update(run, update)."
            )
    with user_code(derive_seed(config.seed, Stream.CALLBACK, 0), torch.device("cpu")):
        named = [construct(kind, "--callback", **own) for kind, own in callback_classes(config)]
    for each in (*named, *given):
        if hasattr(each, "state_dict") != hasattr(each, "load_state_dict"):
            raise UsageError(f"{type(each).__name__} needs both state_dict and load_state_dict.")
    return [*named, *given]


def code_fingerprints(config: Config, callbacks: Sequence[Any]) -> dict[str, str]:
    """By the name of each class that takes part in the learning, and of each module behind it."""
    references = [each for each in _classes(config) if not each.startswith("a2c_ppo_acktr.")]
    targets = {str(each): load_reference(each, "A plug-in") for each in references}
    targets |= {name_of(type(each)): type(each) for each in callbacks}
    found = {name: code_fingerprint(target, with_globals=True) for name, target in targets.items()}
    homes = {str(getattr(target, "__module__", "")) for target in targets.values()}
    found |= {name: each for name, each in helper_fingerprints(homes).items() if name not in homes}
    return found | {"a2c_ppo_acktr": package_fingerprint("algo", "maths", "policy")}


def warn_if_local(config: Config) -> None:
    references = (config.env_name, *config.wrapper, *_classes(config), *config.callback)
    local = [str(each) for each in references if is_local(each)]
    for name, value in stored_settings(config).items():
        for key, item in value.items() if isinstance(value, dict) else ():
            local += [f"{key} of {flag(name)}"] if isinstance(item, dict) and OBJECT in item else []
    if local:
        warn(
            f"Only this script or notebook can resume the run, since nothing else can find "
            f"{', '.join(local)}. A class in a module of its own can be found from anywhere."
        )


@contextmanager
def user_code(seed: int, device: torch.device) -> Iterator[None]:
    """The global generators start from ``seed``, so what it draws from them repeats."""
    with _GLOBAL_GENERATORS, torch.random.fork_rng([device] * (device.type == "cuda")):
        before = np.random.get_state(), random.getstate()
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(before[0])
            random.setstate(before[1])


@contextmanager
def showing_user_errors(config: Config, callbacks: Sequence[Any]) -> Iterator[None]:
    try:
        yield
    except (UsageError, RunError):
        raise
    except Exception as error:
        names = [*_classes(config), *(name_of(type(each)) for each in callbacks)]
        if not names:
            raise
        raise RunError(
            f"An exception was raised in a run with {', '.join(names)}. Its last checkpoint is "
            f"whole.\n{user_traceback(error)}"
        ) from error


def _classes(config: Config) -> list[str]:
    named = (config.algo, config.network, config.encoder, *config.reward_transform)
    return [each for each in named if each and ":" in each]


def _with_keywords(
    kinds: list[Any], keywords: Mapping[str, Any], flag: str, base: type
) -> list[tuple[Any, dict[str, Any]]]:
    if len(kinds) == 1:
        check_keywords(kinds[0], keywords, flag, base)
        return [(kinds[0], dict(keywords))]
    known = [keywords_of(kind, base) for kind in kinds]
    for name in keywords if kinds else ():
        if not any(name in each for each in known):
            owners = " nor ".join(kind.__name__ for kind in kinds)
            raise UsageError(f"{flag}: neither {owners} names a keyword {name!r}.")
    return [
        (kind, {name: value for name, value in keywords.items() if name in own})
        for kind, own in zip(kinds, known, strict=True)
    ]
