"""PettingZoo parallel environments, in the worker pool."""
