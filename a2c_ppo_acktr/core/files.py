"""Reads text and JSON files, as people save them."""

import json
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.core.errors import UsageError

WRITER = "a2c-ppo-acktr"  # signs our files, so that a run can tell them from others

# With more to choose from, a short file's few accents are taken for another alphabet.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_PADDING = "\0\x1a"  # what a power cut, or DOS, leaves at the end


def read_text(path: Path, unicode_only: bool = False) -> str:
    """Every line break becomes ``\\n``. A last character that is only half written is dropped."""
    import chardet  # most commands read no file of the user's

    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    content = data.rstrip(_PADDING.encode())
    found = chardet.detect(content, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise UsageError(f"{path} is not text. Save it as CSV or plain text, in UTF-8.")
    if unicode_only and not (content.isascii() or found["encoding"].lower().startswith("utf")):
        raise UsageError(f"{path} is not UTF-8, so its letters are in doubt. Save it as UTF-8.")
    text = data.decode(found["encoding"], "replace").rstrip(f"{_PADDING}\ufffd")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, missing_ok: bool = False) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())  # from bytes, so a BOM does no harm
    except OSError as error:
        if missing_ok and isinstance(error, FileNotFoundError):
            return {}
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}. Restore or mend it.") from None
    if not isinstance(data, dict):
        raise UsageError(f"{path} does not hold a JSON object. Restore or mend it.")
    return data
