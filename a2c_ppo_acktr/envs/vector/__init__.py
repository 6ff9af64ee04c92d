"""Backends whose library steps a whole batch at once."""
