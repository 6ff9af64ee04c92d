"""Decides whether the code that a stored run names may be imported and called.

A run signs those names, with their keywords, by a key that only this user can read. A file cannot
claim to be the user's without the key, and a signature that is copied fits no other names.
A checkpoint signs the saved state of the user's code in the same way.
"""

import hashlib
import hmac
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.config.algorithms import BUILT_IN_NETWORKS
from a2c_ppo_acktr.config.fields import flag
from a2c_ppo_acktr.config.schema import Config, stored_settings
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.plugins import Untrusted
from a2c_ppo_acktr.core.secrets import hide_secrets
from a2c_ppo_acktr.core.types import State

_KEY_BYTES = 32
_CLAIM = "may_name_any_code"  # the key by which a snapshot of the user's code is known
# The settings that can name code, each with the settings that decide how it is called.
_ARGUMENTS = {
    "env_name": ("env_kwargs", "eval_env_kwargs", "env_index_kwarg", "env_backend"),
    "wrapper": (),
    "algo": ("algo_kwargs",),
    "network": ("network_kwargs",),
    "encoder": (),
    "reward_transform": ("reward_transform_kwargs",),
    "callback": ("callback_kwargs",),
}
_STOCK_GAME = re.compile(r"(pettingzoo|mpe2|magent2)(\.\w+)+_v\d+:(parallel_env|env|raw_env)")
_GYM_BRIDGE = re.compile(r"GymV\d+Environment")  # it imports the module that its env_id names


def signatures(config: Config) -> list[str]:
    """Return what lets this user call the code that ``config`` names, when it is read again."""
    if any(
        isinstance(each, Untrusted) for n in _ARGUMENTS for each in _as_list(getattr(config, n))
    ):
        return []
    return sign(list(_named_code(stored_settings(config)).values()))


def sign(lines: list[str]) -> list[str]:
    """Return a signature of the calls that ``lines`` describe, or none if there are no calls."""
    return [hmac.new(_key(), json.dumps(lines).encode(), "sha256").hexdigest()] if lines else []


def _refusal(lines: list[str], found: Any, source: object) -> UsageError | None:
    """Return why ``source`` may not make these calls, or None if their signature is ``found``."""
    if all(isinstance(found, list) and each in found for each in sign(lines)):
        return None
    top = f"Nothing shows that you trained {source}, and it names this to import and call:"
    advice = "If you trust that code and those arguments, add --trust; in Python, trust=True."
    return UsageError("\n".join([top, *(f"  {line}" for line in lines), advice]))


def mark_untrusted(settings: dict[str, Any], found: Any, source: str) -> dict[str, Any]:
    """Return stored settings, whose names of code are ``Untrusted`` unless they were signed."""
    named = _named_code(hide_secrets(settings))
    if (error := _refusal(list(named.values()), found, source)) is None:
        return settings
    marked = {name: [Untrusted.of(n, error) for n in _as_list(settings[name])] for name in named}
    return settings | {
        name: each[0] if isinstance(settings[name], str) else each for name, each in marked.items()
    }


def recorded_calls(checkpoint: State) -> list[str]:
    """Return a line for each call of ``run.envs`` that a resume of this checkpoint would repeat."""
    trainer, env_name = checkpoint["trainer"], checkpoint["config"]["env_name"]
    ranks = (trainer, *trainer.get("other_ranks", ()))
    calls = (call for rank in ranks for call in rank["envs"].get("calls", ()))
    return list(dict.fromkeys(f"on {json.dumps(env_name)}: {call[:3]!a}" for call in calls))


def require_own_calls(checkpoint: State, source: Path) -> None:
    if error := _refusal(recorded_calls(checkpoint), checkpoint.get("signatures"), source):
        raise error


def state_digests(checkpoint: State) -> list[str]:
    """Return a digest of each snapshot in a checkpoint that claims to name any class or method."""
    digests = []
    for snapshot in (each for each in _snapshots(checkpoint) if each[_CLAIM]):
        digest, buffers = hashlib.sha256(), snapshot["buffers"]
        sizes = {name: len(data) for name, data in buffers.items()}
        digest.update(ascii(snapshot | {"buffers": sizes}).encode())
        for data in buffers.values():
            digest.update(data)
        digests.append(digest.hexdigest())
    return digests


def settle_state_claims(checkpoint: State, trust: bool) -> None:
    """Let a checkpoint's snapshots name any code only with ``trust``, or if they were signed."""
    is_own = not _refusal(state_digests(checkpoint), checkpoint.get("signatures"), "")
    for snapshot in list(_snapshots(checkpoint)):
        snapshot[_CLAIM] = trust or (is_own and snapshot[_CLAIM])


def _snapshots(value: Any) -> Iterator[State]:
    if isinstance(value, dict) and _CLAIM in value:
        yield value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _snapshots(item)


def _named_code(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return each stored setting that names code, with a line that shows how it would be called."""
    lines = {}
    for name, arguments in _ARGUMENTS.items():
        if any(_is_code(name, each) for each in _as_list(settings.get(name))):
            shown = (each for each in (name, *arguments) if settings.get(each))
            lines[name] = " ".join(f"{flag(each)} {json.dumps(settings[each])}" for each in shown)
    return lines


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_code(setting: str, name: Any) -> bool:
    if setting == "env_name" and _STOCK_GAME.fullmatch(str(name)):
        return False
    if setting == "network" and name in BUILT_IN_NETWORKS:
        return False
    return ":" in str(name) or bool(_GYM_BRIDGE.search(str(name)))


def _key() -> bytes:
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return _key_at(Path(home, "a2c-ppo-acktr", "key"))


@cache
def _key_at(path: Path) -> bytes:
    """Read the key, after making it if there is none. Only its owner can read the file."""
    with suppress(OSError):
        if path.is_absolute() and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:
                file.write(os.urandom(_KEY_BYTES))
                os.link(file.name, path)  # of several runs that start together, the first wins
    with suppress(OSError):
        if path.is_absolute() and len(key := path.read_bytes()) == _KEY_BYTES:
            return key
    warn(f"Cannot keep a key at {path}, so later commands will need --trust for your own code.")
    return os.urandom(_KEY_BYTES)
