"""Reads text and JSON files, as people save them."""

import json
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.core.errors import UsageError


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
