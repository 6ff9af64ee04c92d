"""Repeats and restores one environment: by playing its episode again, and from its table."""
