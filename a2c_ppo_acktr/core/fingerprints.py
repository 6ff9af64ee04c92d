"""A digest of an object that a setting holds, by which two runs' settings can be compared."""

import hashlib
import io
from typing import Any

import cloudpickle


def data_fingerprint(value: Any) -> str | None:
    """Return a digest of the value, or None if it cannot be pickled.

    Run folders hold it, and a resume compares it, so it is part of the run format.
    """
    file = io.BytesIO()
    pickler = cloudpickle.Pickler(file)
    pickler.fast = True  # or the bytes would depend on which equal objects are the same one
    try:
        pickler.dump(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
    except Exception:
        return None
    return hashlib.sha256(file.getvalue()).hexdigest()[:16]
