"""Finds the secrets among a run's keywords, so that they stay out of all that it writes."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

HIDDEN = "<secret>"  # what stands in a secret's place

_SECRET_NAME = re.compile(
    r"api_?key|pass(word|wd|phrase)(?!s?_(file|path))|(secret(s|_value)?|pwd|credentials?|auth"
    r"|authorization|token|(^|_)key|(access|secret|private)_?keys?|(access|api)_?tokens)(_?\d+)?$"
)
# These name an entry of a dictionary or a vocabulary. They set methods apart, so they must show.
_ORDINARY_NAME = re.compile(
    r"(^|_)(obs|observation|state|image|pixel|goal|info|reward|cost|action|mask|input|output"
    r"|metric|sort|start|end|stop|pad|bos|eos|unk)_(key|token)$"
)
SHORTEST = 6  # a shorter text would also be found where it is no secret
_known: set[str] = set()  # every secret that this process has been given


def replace_secrets(
    value: Any, replace: Callable[[str, str], str], path: str = "", is_secret: bool = False
) -> Any:
    """Return ``value`` with each secret in it exchanged for ``replace(its path, the secret)``.

    Every text under a secret's name is a secret. It looks in dictionaries, in lists, and in JSON
    at the end of a text, as ``--wrapper`` has.
    """
    if type(value) is dict:
        return {
            name: replace_secrets(item, replace, f"{path}/{name}", is_secret or _is_secret(name))
            for name, item in value.items()
        }
    if type(value) in (list, tuple) and not all(isinstance(item, int | float) for item in value):
        return type(value)(
            replace_secrets(item, replace, f"{path}/{index}", is_secret)
            for index, item in enumerate(value)
        )
    if isinstance(value, str) and value and is_secret:
        return replace(path, value)
    if isinstance(value, str) and (start := value.find("{")) >= 0:
        with suppress(ValueError):
            keywords = json.loads(value[start:])
            if (replaced := replace_secrets(keywords, replace, path)) != keywords:
                return value[:start] + json.dumps(replaced)
    return value


def hide_secrets(value: Any) -> Any:
    return replace_secrets(value, lambda *_: HIDDEN)


def find_secrets(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return each secret by its path, such as ``/env_kwargs/api_key``, and remember to hide it."""
    found: dict[str, str] = {}
    replace_secrets(dict(settings), found.setdefault)
    _known.update(each for each in found.values() if len(each) >= SHORTEST and each != HIDDEN)
    return found


def without_secrets(text: str) -> str:
    """Hide the known secrets in a message, which may quote a library's or the user's own words."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN).replace(repr(secret)[1:-1], HIDDEN)
    return text


def recorded_command() -> list[str]:
    """Return this process's command line, with its secrets hidden."""
    return [without_secrets(each) for each in hide_secrets(sys.argv)]


def _is_secret(name: object) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]", "_", str(name)).lower()
    return bool(_SECRET_NAME.search(words)) and not _ORDINARY_NAME.search(words)
