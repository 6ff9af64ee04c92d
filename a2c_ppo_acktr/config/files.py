"""Reads presets and TOML files; layers settings under the flags, and writes them back."""

import dataclasses
import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from a2c_ppo_acktr.config.algorithms import TRAITS, Traits, load_traits
from a2c_ppo_acktr.config.defaults import BY_TASK, asks_for_default
from a2c_ppo_acktr.config.fields import checked
from a2c_ppo_acktr.config.other_libraries import hint_for
from a2c_ppo_acktr.config.schema import FIELDS, Config, chosen_settings, stored_settings, with_given
from a2c_ppo_acktr.config.typos import refuse_typos
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean
from a2c_ppo_acktr.core.files import UNICODE, read_text

_PRESETS = Path(__file__).parents[1] / "presets"
# Two ways to say one thing: a layer that gives either replaces both in the layers below it.
_SYNONYMS = (
    {"use_linear_lr_decay", "lr_schedule"},
    {"cuda", "device"},
    {"num_mini_batch", "minibatch_size"},
)


def load_config(
    *,
    preset: str | None = None,
    file: str | os.PathLike[str] | None = None,
    from_zoo: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Config:
    """Build a ``Config``. Keywords beat the TOML file, then an RL Zoo entry, then the preset."""
    return layered_config(settings, preset, file, from_zoo)


def layered_config(
    settings: Mapping[str, Any],
    preset: str | None,
    file: str | os.PathLike[str] | None,
    from_zoo: str | os.PathLike[str] | None,
    default_preset: str | None = None,
) -> Config:
    """Do what ``load_config`` does, with a preset to use if neither it nor the file names one."""
    given = _checked_layer(settings)
    if file is not None:
        from_file = read_toml(Path(file))
        default_preset = from_file.pop("preset", default_preset)
        given = _merge([_checked_layer(from_file, f"{file}: "), given])
    preset = default_preset if preset is None else preset
    merged = given
    if from_zoo is not None:
        merged = _merge([_read_zoo(from_zoo, merged), merged])
    if preset is not None:
        merged = _merge([_read_preset(preset, _family(merged.get("algo"))), merged])
    if preset is not None or from_zoo is not None:
        chosen = {k: v for k, v in merged.items() if not asks_for_default(k, v)}
        merged = _upstream_values(merged["algo"]) | chosen
    return with_given(Config(**merged), given)


def override(config: Config, settings: Mapping[str, Any]) -> Config:
    """Return a copy with some settings changed, as a layer of flags would change them."""
    layer = _checked_layer(settings)
    changed = Config(**_merge([chosen_settings(config), layer]))
    return with_given(changed, config.given | layer.keys())


def env_setting(env: Any) -> dict[str, Any]:
    """Return the setting that an ``env`` argument stands for, if one was given."""
    if env is None:
        return {}
    if not isinstance(env, str) and (not callable(env) or hasattr(type(env), "step")):
        raise UsageError(
            "env must be a class or a function that builds an environment, since a run needs "
            f"several; not a {type(env).__name__}. Pass its class, or a lambda."
        )
    return {"env_name": env}


def with_env(config: Config, env: Any) -> Config:
    return dataclasses.replace(config, **env_setting(env))


def override_for_play(trained: Config, settings: Mapping[str, Any]) -> Config:
    """Override settings, but merge ``env_kwargs`` into the run's if the environment is the same."""
    config = override(trained, settings)
    if (config.env_name, config.env_backend) != (trained.env_name, trained.env_backend):
        return config
    return dataclasses.replace(config, env_kwargs=trained.env_kwargs | config.env_kwargs)


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def to_toml(config: Config) -> str:
    """Write a file that ``--config`` reads back. Automatic settings are left out."""
    values = {
        name: "auto" if value is None else value
        for name, value in stored_settings(config).items()
        if name not in config.automatic and (value is not None or name in BY_TASK)
    }
    try:
        return tomli_w.dumps(values)
    except TypeError:  # TOML has no null, so such arguments stay JSON
        as_json = {
            name: json.dumps(each) for name, each in values.items() if isinstance(each, dict)
        }
        return tomli_w.dumps(values | as_json)


def _merge(layers: list[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        replaced = {name for pair in _SYNONYMS if pair & layer.keys() for name in pair}
        merged = {name: value for name, value in merged.items() if name not in replaced} | layer
    return merged


def _upstream_values(algo: str) -> dict[str, Any]:
    """Return what a preset or a Zoo entry builds on, in place of the defaults by task."""
    traits = load_traits(algo) if ":" in algo else TRAITS.get(algo, Traits)
    values = {name: FIELDS[name].default for name in BY_TASK}
    return {name: x if x is None else traits.defaults.get(name, x) for name, x in values.items()}


def _preset_file(name: str) -> dict[str, Any]:
    return tomllib.loads((_PRESETS / f"{name}.toml").read_text("utf-8"))


def _read_preset(name: Any, algo: str | None) -> dict[str, Any]:
    """Return a preset's common settings and this algorithm's table, over those of its base."""
    if name not in preset_names():
        raise UsageError(f"--preset must be one of {', '.join(preset_names())}, not {name!r}.")
    preset = _preset_file(name)
    algo, base = algo or preset["algo"], preset.pop("preset", None)
    common = {key: value for key, value in preset.items() if not isinstance(value, dict)}
    own = _checked_layer(common | preset.get(algo, {}), f"preset {name}: ")
    return _merge([_read_preset(base, algo), own]) if base else own


def _read_zoo(path: str | os.PathLike[str], given: dict[str, Any]) -> dict[str, Any]:
    from a2c_ppo_acktr.config.zoo import zoo_settings  # --help need not wait for PyYAML

    if "env_name" not in given:
        raise UsageError("--from-zoo takes the entry for an environment. Add --env-name.")
    settings = zoo_settings(Path(path), given["env_name"], _family(given.get("algo")))
    return _checked_layer(settings, f"{path}: ")


def _family(algo: str | None) -> str | None:
    """Return the built-in algorithm whose presets apply: for a subclass, its base."""
    return load_traits(algo).family if algo and ":" in algo else algo


def _checked_layer(values: Mapping[str, Any], source: str = "") -> dict[str, Any]:
    layer: dict[str, Any] = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name.startswith("no_") and name[3:] in FIELDS and isinstance(value, bool):
            name, value = name[3:], not value
        if name not in FIELDS:
            hint = hint_for(name) or did_you_mean(name, FIELDS)
            if isinstance(value, dict):
                hint = " Settings go at the top of the file, not in a table."
            raise UsageError(f"{source}unknown setting {key!r}.{hint}")
        field = FIELDS[name]
        if field.name in layer:
            raise UsageError(f"{source}{key!r} sets {field.name} a second time. Keep one.")
        try:
            is_unset = asks_for_default(field.name, value)
            layer[field.name] = None if is_unset else checked(field, value)
        except UsageError as error:
            raise UsageError(f"{source}{error}") from None
    return layer


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, UNICODE)  # as TOML demands; a code page could misspell a path
    refuse_typos(path, text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f'{path} is not valid TOML: {error}. Lines look like lr = 3e-4 or algo = "ppo".'
        ) from None
