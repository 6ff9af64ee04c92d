"""The user's classes in a run: loading them, their keywords, their randomness and their errors."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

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
from a2c_ppo_acktr.state.digests import OUR_CODE, digest_text
from a2c_ppo_acktr.state.generators import ALL_SOURCES, GlobalGenerators
from a2c_ppo_acktr.state.kinds import attributes
from a2c_ppo_acktr.state.user_code import CODE, KEYWORD, UserCode

_BUILT_IN: dict[str, type[Algorithm]] = {"ppo": PPO, "a2c": A2C, "acktr": ACKTR, "reppo": REPPO}
_OUR_METHODS = ("algo", "maths", "policy")


def algorithm_class(config: Config) -> type[Algorithm]:
    """Return the class that ``--algo`` names."""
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
    """Refuse settings that held Python objects, which a stored run only describes."""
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
    """Return each ``--reward-transform`` class with the keywords that it takes."""
    base: Any = RewardTransform
    kinds = [load_class(each, "--reward-transform", base) for each in config.reward_transform]
    return _with_keywords(kinds, config.reward_transform_kwargs, "--reward-transform-kwargs", base)


def callback_classes(config: Config) -> list[tuple[type, dict[str, Any]]]:
    """Return each ``--callback`` class with the keywords that it takes."""
    kinds = [load_reference(each, "--callback") for each in config.callback]
    for reference, kind in zip(config.callback, kinds, strict=True):
        if not (isinstance(kind, type) and hasattr(kind, "on_update")):
            raise UsageError(
                f"--callback: {reference} must be a class with on_update(run, update)."
            )
    return _with_keywords(kinds, config.callback_kwargs, "--callback-kwargs", object)


def build_callbacks(config: Config, given: Sequence[Any]) -> list[Any]:
    """Return the callbacks that the settings name, followed by the ``given`` instances."""
    for each in given:
        if isinstance(each, type) or not callable(getattr(each, "on_update", None)):
            raise UsageError(
                f"callbacks: {name_of(each)} must be an instance with on_update(run, update)."
            )
    named = user_generators("cpu").call_seeded(
        derive_seed(config.seed, Stream.CALLBACK, 0),
        lambda: [construct(kind, "--callback", **own) for kind, own in callback_classes(config)],
    )
    for each in (*named, *given):
        if hasattr(each, "state_dict") != hasattr(each, "load_state_dict"):
            raise UsageError(f"{type(each).__name__} needs both state_dict and load_state_dict.")
    return [*named, *given]


def code_fingerprints(config: Config, callbacks: Sequence[Any] = ()) -> dict[str, str]:
    """Return digests of the user's code in a run, and of the data that it names, by name.

    They cover the environment, its wrappers, the plug-ins, and the attributes of the callbacks.
    The entry ``a2c_ppo_acktr`` is for our own learning code, which a user may edit too.
    """
    builders: list[Any] = [*map(type, callbacks), str(config.env_name)]
    for each in (config.env_name, *config.wrapper, *_classes(config), *config.callback):
        with suppress(UsageError):  # an id names no code, and the plan explains any other fault
            builders += [load_reference(each, "")] if ":" in each or given_object(each) else []
    settings = [each for each in settings_of(config).values() if isinstance(each, dict)]
    builders += [value for each in settings for value in each.values() if callable(value)]
    held = {
        f"{name} of {type(each).__name__}": value
        for each in callbacks
        for name, value in attributes(each).items()
    }
    root = Path(__file__).parents[1]
    files = (file for folder in _OUR_METHODS for file in sorted((root / folder).rglob("*.py")))
    ours = digest_text("".join(file.read_text("utf-8") for file in files))
    return UserCode(builders, held).fingerprints() | {OUR_CODE: ours}


def without_state(code: Mapping[str, str], other: Mapping[str, str]) -> dict[str, str]:
    """Return ``code`` without the data that differs in ``other``, since that is state."""
    return {
        name: digest
        for name, digest in code.items()
        if name.startswith((CODE, OUR_CODE)) or other.get(name, digest) == digest
    }


def fingerprint_label(name: str) -> str:
    """Return what a message calls the fingerprint of this name."""
    return CODE + name if name == OUR_CODE else name


def edits(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Say what has been edited between two fingerprints. A callback's table names its own edits."""
    names = [each for each in sorted(then.keys() & now.keys()) if then[each] != now[each]]
    return [
        f"{fingerprint_label(name)} has changed since the checkpoint"
        for name in names
        if not name.startswith(KEYWORD)
    ]


def warn_if_local(config: Config) -> None:
    """Warn if the run has classes or objects that only this script can supply again."""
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


def user_generators(device: Any) -> GlobalGenerators:
    """Return global generators for a plug-in's ``call_seeded``. No device means one thread."""
    return GlobalGenerators(0, ALL_SOURCES, device)


@contextmanager
def showing_user_errors(config: Config, callbacks: Sequence[Any]) -> Iterator[None]:
    """Turn an exception in a run with plug-ins into a ``RunError`` with the user's traceback."""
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
