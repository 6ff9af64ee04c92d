"""Keeps a run's secrets in ``secrets.json``, which only its owner can read, and nowhere else."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.config.schema import Config, settings_of
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.core.secrets import SHORTEST, find_secrets
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.runs.files import json_bytes, staged, writing
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.ownership import SIGNATURE, sort_run_files


def store_secrets(folder: RunFolder, config: Config) -> None:
    if secrets := find_secrets(settings_of(config)):
        folder.make_way(folder.secrets.name)
        with writing(folder.secrets), staged(folder.secrets) as partial:
            partial.touch(0o600, exist_ok=False)
            partial.write_bytes(json_bytes(SIGNATURE | {"secrets": secrets}))
        names = ", ".join(dict.fromkeys(path.rpartition("/")[2] for path in secrets))
        warn(f"Only {folder.secrets} holds {names}. Leave that file out when you share the run.")


def secrets_beside(source: Path) -> dict[str, str]:
    """Return the secrets of a run folder, given the folder, its ``run.json`` or a checkpoint."""
    path = source.expanduser().absolute()
    if not path.is_dir():
        path = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    ours, _ = sort_run_files(path, ["secrets.json"])
    return read_json(ours[0])["secrets"] if ours else {}


def concealed(state: State, config: Config) -> State:
    """Return ``state`` with placeholders for the secrets, which an environment may have kept."""
    return dict(_exchanged(state, _placeholders(config)))


def revealed(state: State, config: Config) -> State:
    """Return a ``concealed`` state with the secrets that ``config`` has now."""
    return dict(_exchanged(state, {new: old for old, new in _placeholders(config).items()}))


def _placeholders(config: Config) -> dict[str, str]:
    """Return one for each secret as it is, and as JSON or JSON within JSON would spell it."""
    found: dict[str, str] = {}
    for path, secret in find_secrets(settings_of(config)).items():
        for depth in range(3) if len(secret) >= SHORTEST else ():
            found.setdefault(secret, f"<secret {re.sub('[^a-zA-Z0-9_]', '.', path)} {depth}>")
            secret = json.dumps(secret)[1:-1]
    return dict(sorted(found.items(), key=lambda pair: -len(pair[0])))


def _exchanged(value: Any, exchanges: Mapping[str, str]) -> Any:
    if exchanges and type(value) is dict:
        return {_exchanged(k, exchanges): _exchanged(v, exchanges) for k, v in value.items()}
    if exchanges and type(value) in (list, tuple):
        return type(value)(_exchanged(item, exchanges) for item in value)
    for old, new in exchanges.items() if isinstance(value, str) else ():
        value = value.replace(old, new)
    return value
