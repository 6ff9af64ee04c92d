"""A digest of an object that a setting holds, by which two runs' settings can be compared."""

import hashlib
import io
from typing import Any

import cloudpickle


def data_fingerprint(value: Any) -> str | None:
    """Return None for what cannot be pickled."""
    file = io.BytesIO()
    pickler = cloudpickle.Pickler(file)
    pickler.fast = True  # or the bytes would depend on which equal objects are the same one
    try:
        pickler.dump(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
    except Exception:
        return None
    return hashlib.sha256(file.getvalue()).hexdigest()[:16]
