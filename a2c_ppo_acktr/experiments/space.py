"""The ``[search]`` table: what each searched setting may be."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from a2c_ppo_acktr.config.fields import checked, value_type
from a2c_ppo_acktr.config.files import preset_names
from a2c_ppo_acktr.config.schema import FIELDS
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, naming
from a2c_ppo_acktr.experiments.suite_file import SEARCH, SuiteFile

_FORMS = "{ low = 1e-5, high = 1e-2, log = true } or { choices = [32, 64] }"
_DIGITS = 6  # of a sampled number, so that what is printed is what ran


class Dimension(NamedTuple):
    """One searched setting. Optuna knows a choice by its index, since it may be a list."""

    distribution: BaseDistribution
    choices: list[Any] | None = None

    def setting(self, sampled: Any) -> Any:
        if self.choices is not None:
            return self.choices[sampled]
        if isinstance(range_ := self.distribution, FloatDistribution):
            rounded = float(f"{sampled:.{12 if range_.step else _DIGITS}g}")
            return min(max(rounded, range_.low), range_.high)
        return sampled

    def sampled(self, setting: Any) -> Any:
        if self.choices is None:
            return setting
        return [_spelled(choice) for choice in self.choices].index(_spelled(setting))


Space = dict[str, Dimension]


def is_point_of(space: Space, settings: Mapping[str, Any]) -> bool:
    """Return whether ``settings`` has just the searched keys, each with a number or a choice."""
    try:
        values = [dimension.sampled(settings[key]) for key, dimension in space.items()]
    except (KeyError, TypeError, ValueError):
        return False
    return len(settings) == len(space) and all(isinstance(each, int | float) for each in values)


def read_space(file: SuiteFile) -> Space:
    if not file.search:
        raise UsageError(
            f"there is nothing to search. Add {SEARCH}, with lines like lr = {_FORMS}."
        )
    if file.variants:
        raise UsageError(f"tune takes no [variants] or [grid]. Make them choices in {SEARCH}.")
    space = {}
    for key, entry in file.search.items():
        name = key.partition(".")[0]
        if name not in FIELDS and name != "preset":
            raise UsageError(f"{SEARCH} has an unknown setting {key!r}.{did_you_mean(key, FIELDS)}")
        for env_name, settings in file.overrides.items():
            if key in settings:
                raise UsageError(f"[overrides.{env_name}] and {SEARCH} both set {key}. Keep one.")
        with naming(f"{SEARCH} {key}"):
            space[key] = _dimension(key, {"choices": entry} if isinstance(entry, list) else entry)
    return space


def _dimension(key: str, entry: Any) -> Dimension:
    if not isinstance(entry, dict) or not entry:
        raise UsageError(f"write it like {_FORMS}. A fixed value goes under [settings].")
    known = ("choices",) if "choices" in entry else ("low", "high", "log", "step")
    for word in entry:
        if word not in known:
            hint = did_you_mean(word, (*known, "choices")) or f" Write it like {_FORMS}."
            raise UsageError(f"{word!r} does not belong here.{hint}")
    return _choices(key, entry["choices"]) if "choices" in entry else Dimension(_range(key, entry))


def _choices(key: str, choices: Any) -> Dimension:
    if not isinstance(choices, list) or not choices:
        raise UsageError("choices must be a list, and not an empty one.")
    for choice in choices:
        if key in FIELDS:
            checked(FIELDS[key], choice)
        elif key == "preset" and choice not in preset_names():
            raise UsageError(f"the presets are {', '.join(preset_names())}, not {choice!r}.")
    if len(set(map(_spelled, choices))) < len(choices):
        raise UsageError("a choice is listed twice. Keep one.")
    return Dimension(CategoricalDistribution(range(len(choices))), choices)


def _range(key: str, entry: dict[str, Any]) -> BaseDistribution:
    if not {"low", "high"} <= entry.keys():
        raise UsageError("a range needs both low and high.")
    log, numbers = entry.get("log", False), {k: v for k, v in entry.items() if k != "log"}
    if not isinstance(log, bool):
        raise UsageError(f"log must be true or false, not {log!r}.")
    for word, value in numbers.items():
        if type(value) not in (int, float) or not math.isfinite(value):
            raise UsageError(f"{word} must be a finite number, without quotes, not {value!r}.")
    low, high, step = entry["low"], entry["high"], entry.get("step")
    if low >= high:
        fault = "reversed. Swap its ends" if low > high else "empty. Fix the value in [settings]"
        raise UsageError(f"the range from {low:g} to {high:g} is {fault}.")
    if log and low <= 0:
        raise UsageError(f"a log range cannot reach or cross zero, and low is {low:g}. Raise it.")
    if step is not None and (log or not 0 < step <= high - low):
        raise UsageError("step must be above 0, within the range, and without log.")
    kind = _kind(key, list(numbers.values()))
    for end in (low, high) if key in FIELDS else ():
        checked(FIELDS[key], end)
    if kind is int:
        if step is not None and step != int(step):
            raise UsageError(f"step must be a whole number, not {step}.")
        return IntDistribution(int(low), int(high), log, int(step or 1))
    return FloatDistribution(low, high, log, step)


def _kind(key: str, numbers: list[Any]) -> type:
    """Return int or float. A plug-in's keyword is whole if its range is written so."""
    if "." in key:
        return int if all(isinstance(each, int) for each in numbers) else float
    kind = value_type(FIELDS[key])[0] if key in FIELDS else str
    if kind not in (int, float):
        raise UsageError("it is not one number, so it has no range. Give it { choices = [...] }.")
    return int if kind is int else float


def _spelled(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
