"""Reads text and JSON files, as people save them."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.core.errors import UsageError

WRITER = "a2c-ppo-acktr"  # signs our files, so that a run can tell them from others

UNICODE = ("utf-8", "utf-8-sig", "utf-16")
# With more code pages to choose from, a short file's few accents are taken for another alphabet.
_UNICODE_OR_WESTERN = (*UNICODE, "cp1252")


def read_text(path: Path, encodings: Sequence[str] = _UNICODE_OR_WESTERN) -> str:
    """Read a file that is in one of these encodings. Every line break becomes ``\\n``."""
    import chardet  # most commands read no file of the user's

    try:
        data = path.expanduser().read_bytes()
        found = chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=encodings, no_match_encoding="utf-8"
        )
        return io.TextIOWrapper(io.BytesIO(data), found["encoding"] or "utf-8").read()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not text that can be read. Save it as UTF-8.") from None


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
