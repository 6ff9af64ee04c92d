"""Which of a stored run's settings make it another method, and how a label shows them."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from a2c_ppo_acktr.config import sections
from a2c_ppo_acktr.config.algorithms import ALL_OWN_SETTINGS, TRAITS
from a2c_ppo_acktr.config.fields import names_of
from a2c_ppo_acktr.config.schema import OBJECT, Config, stored_settings

DEFAULTS = json.loads(json.dumps(stored_settings(Config())))
# What decides only where a run happens, what it writes, or how it rounds.
_NEUTRAL = {
    *(names_of(sections.MachineSettings) - {"precision"}),
    *(names_of(sections.OutputSettings) - {"stop_at"}),
    *("env_name", "seed", "use_linear_lr_decay", "log_info"),
}
_OF_EVALUATION = {name for name in _NEUTRAL if name.startswith("eval_")}
_PLUG_INS = ("algo", "network", "reward_transform", "callback")  # each has its NAME_kwargs
_OFF_IF_UNSET = ("network", "init_from", "stop_at")


def learning_settings(config: Mapping[str, Any], unused: Collection[str] = ()) -> dict[str, Any]:
    """Return the settings that can change what is learned, the algorithm first.

    For an algorithm of the user's, only the run can say which settings were ``unused``.
    """
    settings = {"algo": None} | DEFAULTS | dict(config)
    stops_by_evaluation = (settings["stop_at"] or "").strip().startswith("eval")
    neutral = _NEUTRAL - _OF_EVALUATION if stops_by_evaluation else _NEUTRAL
    left_out = neutral | (_unread(settings) if settings["algo"] in TRAITS else set(unused))
    return {name: value for name, value in settings.items() if name not in left_out}


def _unread(settings: Mapping[str, Any]) -> set[str]:
    """Return the settings that a built-in algorithm does not read, given the others."""
    traits = TRAITS[settings["algo"]]
    unread = set(ALL_OWN_SETTINGS - traits.own_settings - {"alpha"})
    for counts, names in (
        (settings["gail"], names_of(sections.GailSettings) - {"gail"}),
        (settings["use_gae"] is not False, {"gae_lambda"}),
        ((settings["optimiser"] or traits.optimiser_kind) == "rmsprop", {"alpha"}),
        (settings["lr_schedule"] == "adaptive", {"desired_kl"}),
        (not settings["minibatch_size"], {"num_mini_batch"}),
    ):
        unread |= set() if counts else names
    return unread - {"eps"} if settings["gail"] else unread


def with_keywords_apart(methods: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Split ``algo_kwargs`` into ``algo_kwargs.decay`` and so on, so that labels name one key."""
    spread = [dict(settings) for settings in methods]
    for owner in _PLUG_INS:
        name = f"{owner}_kwargs"
        for settings in spread:
            own = settings.pop(name, None)
            fellows = [each for each in methods if each.get(owner) == settings.get(owner)]
            keys = sorted({key for each in fellows for key in each.get(name, ())})
            settings |= {f"{name}.{key}": (own or {}).get(key, "default") for key in keys}
    return spread


def algorithm_names(algorithms: Collection[str]) -> dict[str, str]:
    """Return a short name for each algorithm: its class's, unless another has that too."""
    short = {a: a.upper() if a in TRAITS else re.split("[:.]", a)[-1] for a in algorithms}
    taken = list(short.values())
    return {a: name if a in TRAITS or taken.count(name) == 1 else a for a, name in short.items()}


def show_setting(name: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value)) or ("all" if name == "train_groups" else "none")
    elif isinstance(value, float):
        value = f"{value:.12g}"
    elif isinstance(value, dict) and OBJECT in value:
        value = f"<{value[OBJECT]} {str(value.get('digest'))[:6]}>"
    elif value is None:
        value = "none" if name in _OFF_IF_UNSET or "." in name else "auto"
    elif not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return f"{name}={value}"
