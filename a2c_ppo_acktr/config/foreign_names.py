"""What other libraries call our settings."""

_OURS = {"batch_size": "--minibatch-size"}


def hint_for(name: str) -> str:
    """Return a sentence, with a leading space, that gives our name for a flag; or nothing."""
    ours = _OURS.get(name.lstrip("-").replace("-", "_"))
    return f" Here that is {ours}." if ours else ""
